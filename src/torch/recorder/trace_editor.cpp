#include "torch/recorder/trace_editor.h"

#include <nanobind/stl/shared_ptr.h>

#include <utility>

#include "ops/tensor.h"
#include "passes/autodiff/autodiff.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/modes.h"
#include "torch/recorder/scratch_recorder.h"
#include "torch/recorder/users_ops.h"
#include "torch/tensor.h"
#include "torch/users_fault.h"

namespace fulmen::torch {
namespace {

class RecorderWithConstants : public ScratchRecorder {
 public:
  using ScratchRecorder::ScratchRecorder;

 private:
  Value literal(nb::handle tensor) override { return emit_constant(builder(), tensor); }
};

bool is_under_no_grad(const Op& op) { return op.no_grad || (!op.body.empty() && is_under_no_grad(*op.body.back())); }

Arg with_named_symbols(const Arg& arg) {
  if (arg.is_symbolic()) return print(arg);
  Arg::List items;
  for (const Arg& item : arg.children()) items.push_back(with_named_symbols(item));
  if (arg.is<Subtrace>()) return Subtrace{arg.as<Subtrace>().function, std::move(items)};
  return arg.is<Arg::List>() ? items : arg;
}

}  // namespace

bool is_alike(const Value& a, const Value& b) {
  return a.dtype() == b.dtype() && a.device() == b.device() &&
         (a.sizes() == b.sizes() || (Assumptions::current() != nullptr && decide_equal(a.sizes(), b.sizes())));
}

TraceEditor::Loan::Loan(const Trace& source, ValueSet active) : editor_(std::make_shared<TraceEditor>(source)) {
  editor_->assumptions_ = Assumptions::current();
  editor_->active_ = std::move(active);
  for (const OpRef& op : source.ops) propagate_requires_grad(*op, editor_->active_);
  editor_->note_frozen(source.ops);
}

nb::object TraceEditor::Loan::python() const { return nb::cast(editor_); }

void TraceEditor::note_frozen(const std::vector<OpRef>& ops) {
  for (const OpRef& op : ops) {
    if (op->no_grad) frozen_.insert(op->results.begin(), op->results.end());
    note_frozen(op->body);
  }
}

nb::object TraceEditor::to_python(const Arg& arg) const {
  return torch::to_python(is_live() ? arg : with_named_symbols(arg),
                          [](const Value& value) { return nb::cast(value); });
}

nb::tuple TraceEditor::to_python(const Args& args) const {
  nb::dict keywords;
  for (const auto& [name, arg] : args.keywords) keywords[name.c_str()] = to_python(arg);
  return nb::make_tuple(nb::tuple(to_python(args.positional)), keywords);
}

Value TraceEditor::new_value(nb::handle sizes, nb::handle strides, nb::handle dtype, nb::handle device,
                             bool requires_grad) {
  Args parts;
  try {
    parts = args_from(nb::make_tuple(sizes, strides, dtype, device), nb::dict(), {});
  } catch (const Declined&) {
    reject(cat("a trace cannot hold a ", text_of(dtype), " tensor on ", text_of(device)));
  }
  TensorType type = contiguous_type(parts[2].as<DType>(), parts[3].as<Device>(), parts[0].shape());
  if (!strides.is_none()) type.strides = preserved_strides({type.dtype, type.device, type.sizes, parts[1].shape()});
  Value value = Builder(names_).new_value(std::move(type));
  if (requires_grad && is_differentiable(value.dtype())) active_.insert(value);
  return value;
}

// Empty for a leaf that is no tensor.
Value TraceEditor::operand(Builder& b, nb::handle leaf) {
  if (nb::isinstance<Value>(leaf)) return nb::cast<Value>(leaf);
  if (!is_tensor(leaf)) return {};
  if (!bridge().is_plain_tensor(leaf))
    reject(cat("a trace cannot hold a tensor that is ", bridge().describe_tensor(leaf)));
  Value constant = emit_constant(b, leaf);
  if (torch::requires_grad(leaf)) active_.insert(constant);
  return constant;
}

TraceEditor::Recording TraceEditor::record(nb::handle function, nb::handle args, nb::handle kwargs, const Op* origin) {
  Trace recorded = names_.without_ops();
  Builder b(recorded);
  if (origin != nullptr) b.at(*origin);
  Trace scratch = b.scratch_trace();
  RecorderWithConstants recorder(b, scratch);
  Modes modes = Modes::current();
  ModeScope scope(modes, modes.without_autocast().with_grad(origin == nullptr || !is_under_no_grad(*origin)));
  nb::object given = map_leaves(nb::make_tuple(args, kwargs), [&](nb::handle leaf) {
    Value value = operand(b, leaf);
    if (value && is_symbolic(value.type()) && !is_live())
      reject(cat(value.name(), " has symbolic sizes, so it can be used only while its trace is being compiled"));
    return value ? recorder.proxy(value, active_.contains(value)) : nb::borrow(leaf);
  });
  nb::object returned = recorder.record_or_pin(function, given[0], given[1]);
  if (!returned.is_valid()) return {};
  Values results = recorder.splice(leaves(returned), Views::kWhole);
  for (const OpRef& op : recorded.ops) propagate_requires_grad(*op, active_);
  auto next = results.begin();
  return {std::move(recorded.ops), map_leaves(returned, [&](nb::handle leaf) {
            const Value& value = *next++;
            return value ? nb::cast(value) : nb::borrow(leaf);
          })};
}

Value TraceEditor::fit(Builder& b, const Value& value, const Value& original) {
  if (value == original) return value;
  bool must_freeze = active_.contains(value) && frozen_.contains(original);
  bool must_move =
      is_alike(value, original) && is_dense(original.type()) && !same_layout(value.type(), original.type());
  if (!must_freeze && !must_move) return value;
  bool no_grad = std::exchange(b.no_grad, must_freeze);
  Value copy = ops::copy(b, value, must_move ? original.strides() : preserved_strides(value.type()));
  b.no_grad = no_grad;
  if (!must_freeze && active_.contains(value)) active_.insert(copy);
  return copy;
}

}  // namespace fulmen::torch
