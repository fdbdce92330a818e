// What autograd knows of wrappers: their histories, bases and versions. The real calls that tell it wait as long as
// they can, so that a run of operators on wrappers stays in one segment.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "driver/tracer/subclasses/handlers.h"
#include "driver/tracer/tracer.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

using torch::bridge;
using torch::is_true;

nb::object helper(const char* name) { return bridge().wrappers.attr(name); }

}  // namespace

// The arguments of `run_steps`, which makes real objects in the middle of a call.
class Wrappers::Steps {
 public:
  explicit Steps(Wrappers& wrappers) : wrappers_(wrappers), segmenter_(wrappers.segmenter_) {}

  // Both give what stands for the result in later steps.
  nb::object add(const char* function, nb::handle args) {
    nb::object described = describe(args);
    steps.append(nb::make_tuple(segmenter_.refer_to(helper(function)), described));
    return helper("ResultOf")(steps.size() - 1);
  }

  nb::object describe(nb::handle tree) {
    auto existed = [this](nb::handle object) { return segmenter_.reentry.existed_before(object); };
    return helper("map_tree")(
        nb::cpp_function([this](nb::handle leaf) { return describe_leaf(leaf); }, nb::arg().none()), tree,
        nb::arg("is_leaf") = nb::cpp_function(existed, nb::arg().none()));
  }

  nb::list steps;
  nb::list wrappers_made;
  nb::list results;  // For each of those.

 private:
  nb::object describe_leaf(nb::handle leaf) {
    bool is_wrapper = wrappers_.contains(leaf);
    if (is_wrapper && wrappers_.real_of(leaf).is_valid()) return segmenter_.refer_to(wrappers_.real_of(leaf));
    if (!is_wrapper && torch::is_tensor(leaf)) return nb::borrow(leaf);
    if (segmenter_.reentry.existed_before(leaf) || PyType_Check(leaf.ptr())) return segmenter_.refer_to(leaf);
    if (auto found = made_.find(leaf.ptr()); found != made_.end()) return found->second;
    if (!is_wrapper && !is_true(helper("is_plain_instance")(leaf))) return nb::borrow(leaf);
    nb::object made = is_wrapper ? add("rebuild", wrappers_.recipe(leaf)[nb::slice(1, 4)])
                                 : add("new_instance", nb::make_tuple(leaf.type()));
    made_[leaf.ptr()] = made;
    add("fill", nb::make_tuple(leaf, helper("state_of")(leaf)));
    if (is_wrapper) {
      wrappers_made.append(leaf);
      results.append(made);
    }
    return made;
  }

  Wrappers& wrappers_;
  Segmenter& segmenter_;
  std::unordered_map<PyObject*, nb::object> made_;
};

nb::object Wrappers::realize(const std::vector<nb::object>& objects, bool wants_result) {
  Steps steps(*this);
  nb::object last = nb::none();
  for (const WaitingCall& call : std::exchange(waiting_, {})) last = steps.add(call.function, call.args);
  has_waiting_histories_ = false;
  for (const nb::object& object : objects) {
    if (contains(object)) steps.describe(object);
  }
  if (steps.steps.size() == 0) return nb::none();
  forget_unreachable();
  nb::object wanted = nb::make_tuple(steps.results, wants_result ? last : nb::none());
  nb::object made =
      tracer_.call_on_proxies(Policy::kEager, helper("run_steps"), nb::make_tuple(steps.steps, wanted), {});
  for (size_t i = 0; i < steps.wrappers_made.size(); ++i) at(steps.wrappers_made[i]).real = made[0][i];
  return after_real_call(torch::leaves(steps.wrappers_made), made[1]);
}

nb::object Wrappers::after_real_call(const std::vector<nb::object>& operands, nb::handle result) {
  for (const nb::object& operand : operands) {
    if (!contains(operand) || !at(operand).outline.is_valid()) continue;
    bridge().set_proxy_requires_grad(at(operand).outline, requires_grad_for_real(segmenter_, real_of(operand)));
  }
  return torch::map_leaves(result, [&](nb::handle leaf) {
    auto made = std::ranges::find_if(made_, [&](nb::handle wrapper) { return real_of(wrapper).is(leaf); });
    return nb::borrow(made == made_.end() ? leaf : *made);
  });
}

// Beneath autograd, a view knows nothing of its base. Under `no_grad`, which stands for that here, it does.
nb::object Wrappers::untracked(nb::object result, nb::handle args) {
  if (depth_ == 0) return result;
  Tensors operands = torch::leaves(args);
  return torch::map_leaves(result, [&](nb::handle leaf) {
    bool is_tracked = segmenter_.is_proxy(leaf) && segmenter_.requires_grad(segmenter_.root_of(leaf)) &&
                      std::ranges::none_of(operands, [&](nb::handle operand) { return operand.is(leaf); });
    return is_tracked
               ? tracer_.call_on_proxies(Policy::kRecord, bridge().torch.attr("detach"), nb::make_tuple(leaf), {})
               : nb::borrow(leaf);
  });
}

// The write itself comes before the real call, which could then no longer refuse it, nor save what it overwrites.
void Wrappers::check_tracked_write(nb::handle overload, nb::handle args, nb::handle kwargs, const Tensors& targets) {
  nb::list non_leaves;
  for (const nb::object& target : targets) {
    if (contains(target) && (at(target).base.is_valid() || at(target).has_views))
      refuse_use("it writes with gradients to a view of", target);
    nb::object is_leaf = segmenter_.reentry.attribute(target, "is_leaf");
    if (!is_true(is_leaf)) non_leaves.append(outline_of(target));
  }
  nb::object operands = outlines_of(nb::make_tuple(args, kwargs));
  if (targets.size() == 1 &&
      !helper("rehearse")(overload, operands[0], operands[1], outline_of(targets[0]), non_leaves).is_none())
    return;
  Tensors leaves = torch::leaves(nb::make_tuple(args, kwargs));
  refuse_use("autograd must see a write that involves",
             *std::ranges::find_if(leaves, [&](nb::handle leaf) { return contains(leaf); }));
}

nb::object Wrappers::track(nb::handle overload, nb::handle args, nb::handle kwargs, nb::object result, bool mutates) {
  bool is_needed_now = mutates;
  if (!mutates) {
    nb::object outlines = outlines_of(nb::make_tuple(args, kwargs, result));
    nb::object flags = helper("rehearse")(overload, outlines[0], outlines[1], outlines[2], nb::tuple());
    if (PySequence_Contains(flags.ptr(), Py_True) != 1) return result;
    Tensors leaves = torch::leaves(result);
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (!is_true(flags[i])) continue;
      is_needed_now |= !contains(leaves[i]);
      if (contains(leaves[i])) bridge().set_proxy_requires_grad(outline_of(leaves[i]), true);
    }
  }
  waiting_.push_back({"attach", nb::make_tuple(overload, args, kwargs, result)});
  has_waiting_histories_ = true;
  if (!is_needed_now) return result;
  // The ops that follow need a plain result with its history.
  result = realize({}, true);
  return after_real_call(torch::leaves(args), result);
}

void Wrappers::note_views(nb::handle overload, nb::handle args, nb::handle kwargs, nb::handle result, bool is_tracked) {
  nb::object base = args[0];
  if (!contains(base)) return;
  bool is_detached = torch::Operator::of(overload).target == "aten::detach";
  for (const nb::object& view : torch::leaves(result)) {
    if (!contains(view) || view.is(base) || real_of(view).is_valid()) continue;
    at(view).base = base;
    at(base).has_views |= !is_detached;
    if (!is_tracked && !is_detached && view.is(result) && !segmenter_.in_inference_mode)
      at(view).view = nb::make_tuple(overload, args, kwargs, torch::Modes::current().grad);
  }
}

// Autograd can have saved only a real wrapper.
void Wrappers::note_write(nb::handle target) {
  while (contains(target) && !real_of(target).is_valid() && at(target).base.is_valid()) target = at(target).base;
  if (contains(target) && real_of(target).is_valid()) waiting_.push_back({"count_write", nb::make_tuple(target)});
}

std::optional<nb::object> Wrappers::answer(nb::handle question, nb::handle args) {
  if (wrappers_.empty()) return std::nullopt;
  std::string name = torch::text_of(question.attr("__name__"));
  // Both hooks and backward passes ask for these.
  if (name == "hook_handles" && has_waiting_histories()) attach_histories();
  if (name == "tensors_requiring_grad") {
    nb::list found(tracer_.call_on_proxies(Policy::kAnswer, question, args, {}));
    for (nb::handle wrapper : made_) {
      if (real_of(wrapper).is_valid() && torch::requires_grad(outline_of(wrapper))) found.append(wrapper);
    }
    for (nb::handle wrapper : std::vector(from_outside_)) {
      bool was_made = std::ranges::any_of(made_, [&](nb::handle made) { return real_of(made).is(wrapper); });
      if (!was_made && torch::requires_grad(outline_of(wrapper))) found.append(wrapper);
    }
    return found;
  }
  if (std::ranges::none_of(torch::leaves(args), [&](nb::handle leaf) { return contains(leaf); })) return std::nullopt;
  if (name == "existed_before") return nb::bool_(!at(args[0]).arguments.is_valid());
  if (name == "close_region") {  // A checkpoint's. The histories of its results are no part of the trace.
    attach_histories();
    auto unless_wrapper = [&](nb::handle leaf) { return contains(leaf) ? nb::none() : nb::borrow(leaf); };
    return tracer_.call_on_proxies(Policy::kAnswer, question, torch::map_leaves(args, unless_wrapper), {});
  }
  if (name == "make_leaf") return nb::bool_(false);
  return name == "find_history" ? std::optional(nb::none()) : std::nullopt;
}

void Wrappers::defer_waiting_calls() {
  for (const WaitingCall& call : std::exchange(waiting_, {}))
    segmenter_.capture().defer(helper(call.function), call.args);
}

nb::object Wrappers::recipe(nb::handle wrapper) {
  const Wrapper& made = at(wrapper);
  if (made.real.is_valid()) return nb::make_tuple(segmenter_.refer_to(helper("same")), made.real);
  return nb::make_tuple(segmenter_.refer_to(helper("rebuild")), wrapper.type(), made.arguments,
                        made.view.is_valid() ? made.view : nb::none());
}

}  // namespace fulmen::driver
