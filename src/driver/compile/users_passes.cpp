#include "driver/compile/users_passes.h"

#include <algorithm>

#include "ops/tensor.h"
#include "passes/aliases.h"
#include "passes/mutation/functionalize.h"
#include "torch/arguments.h"

namespace fulmen::driver {
namespace {

// Without mutation, a view of a written input would be one of its new contents. The caller must get one of the input.
class ViewsOfWrittenInputs {
 public:
  explicit ViewsOfWrittenInputs(const Trace& acquired) : aliases_(acquired), outputs_(acquired.outputs) {
    for (const OpRef& op : functionalize(acquired).ops) {
      if (op->is(prims::kWrite)) written_.insert(op->args[0].tensor());
    }
  }

  Trace leave_out(Trace trace) const {
    std::erase_if(trace.outputs, [&](const Value& output) { return written_.contains(aliases_.root(output)); });
    return trace;
  }

  Trace put_back(Trace trace) const {
    Builder b(trace);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Value value = aliases_.root(outputs_[i]);
      if (!written_.contains(value)) continue;
      for (const OpRef& view : aliases_.path(outputs_[i])) {
        Op again = *view;
        again.args.positional[0] = value;
        again.results = {value = b.new_value(view->result().type())};
        if (!again.constant_results.empty()) again.constant_results = again.results;
        b.append(std::move(again));
      }
      trace.outputs.insert(trace.outputs.begin() + static_cast<int>(i), value);
    }
    return trace;
  }

 private:
  Aliases aliases_;
  Values outputs_;
  ValueSet written_;
};

// The program may write to a result later, so results share memory only where they did before the transform.
Trace with_sharing_as_in(const Trace& original, Trace trace) {
  Aliases before(original);
  Aliases after(trace);
  ValueMap<Value> origins;
  for (const Value& input : trace.inputs) origins[input] = input;
  Builder b(trace);
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    Value& output = trace.outputs[i];
    Value origin = before.root(original.outputs[i]);
    if (origins.emplace(after.root(output), origin).first->second != origin)
      output = ops::copy(b, output, preserved_strides(output.type()));
  }
  return trace;
}

}  // namespace

bool UsersPasses::is_needed(const Backends& backends) {
  return !backends.transforms.empty() || std::ranges::any_of(backends.executors, &Executor::is_users);
}

UsersPasses::UsersPasses(const Trace& acquired, ValueSet inputs_requiring_grad, const Backends& backends,
                         Context context)
    : active_inputs_(std::move(inputs_requiring_grad)), context_(std::move(context)) {
  log_.run("the interpreter", [&] { return acquired; });
  ViewsOfWrittenInputs views(acquired);
  log_.apply("removal of mutation",
             [&](const Trace& trace) { return functionalize(views.leave_out(trace), Views::kWhole); });
  for (const torch::UsersPass& transform : backends.transforms) {
    log_.apply(transform.name, [&](const Trace& trace) {
      nb::tuple extras = nb::make_tuple(context_.example_inputs, context_.literals, context_.prologue.c_str(),
                                        context_.epilogue.c_str());
      Trace edited = transform(trace, active_inputs_, extras, context_.epilogue.empty());
      return with_sharing_as_in(trace, with_constants_as_inputs(edited));
    });
  }
  log_.apply("users' executors", [&](const Trace& trace) {
    if (std::ranges::none_of(backends.executors, &Executor::is_users)) return views.put_back(trace);
    ValueSet active = values_requiring_grad(trace, active_inputs_);
    return views.put_back(with_constants_as_inputs(claim_operators(trace, backends.executors, active)));
  });
}

// As inputs, they get gradients.
Trace UsersPasses::with_constants_as_inputs(const Trace& trace) {
  Rewriter rewriter(trace);
  Values added;
  std::unordered_map<PyObject*, Value> inputs;
  size_t first = trace.inputs.size() - constants_.size();
  for (size_t i = 0; i < constants_.size(); ++i) inputs[constants_[i].ptr()] = trace.inputs[first + i];
  for (const OpRef& op : trace.ops) {
    if (!op->is(torch::kConstant)) {
      rewriter.keep(op);
      continue;
    }
    nb::object tensor = torch::to_python(op->args[0], {});
    auto [input, is_new] = inputs.emplace(tensor.ptr(), op->result());
    if (!is_new) {
      rewriter.replace(op->result(), input->second);
      continue;
    }
    added.push_back(op->result());
    constants_.push_back(tensor);
    context_.example_inputs.append(tensor);
    if (torch::requires_grad(tensor)) active_inputs_.insert(op->result());
  }
  Trace result = rewriter.finish();
  result.inputs.insert(result.inputs.end(), added.begin(), added.end());
  return result;
}

}  // namespace fulmen::driver
