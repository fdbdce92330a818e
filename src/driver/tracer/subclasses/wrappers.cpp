// Calls of PyTorch on wrappers, down to their `__torch_dispatch__`.
#include "driver/tracer/subclasses/wrappers.h"

#include <algorithm>

#include "base/error.h"
#include "driver/tracer/subclasses/handlers.h"
#include "driver/tracer/tracer.h"
#include "interpreter/objects.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

using torch::bridge;
using torch::is_true;

nb::object helper(const char* name) { return bridge().wrappers.attr(name); }

class Deeper {
 public:
  explicit Deeper(int& depth) : depth_(depth) { ++depth_; }
  Deeper(const Deeper&) = delete;
  Deeper& operator=(const Deeper&) = delete;
  ~Deeper() { --depth_; }

 private:
  int& depth_;
};

}  // namespace

void Wrappers::adopt(nb::handle tensor) {
  wrappers_[tensor.ptr()] = {.tensor = nb::borrow(tensor), .real = nb::borrow(tensor)};
  from_outside_.push_back(tensor);
}

nb::object Wrappers::make(nb::handle args, nb::handle kwargs) {
  // PyTorch words the error for a class that cannot be a wrapper.
  nb::object tensor = bridge().tensor_base.attr("_make_wrapper_subclass")(args[0], nb::tuple());
  nb::object outline = helper("new_outline")(args[nb::slice(1, static_cast<int>(nb::len(args)))], kwargs);
  if (outline.is_none() || !is_true(bridge().subclasses.attr("is_traceable")(args[0]))) refuse_use("it makes", tensor);
  forget_unreachable();
  nb::object arguments = torch::with_program_numbers(helper("arguments_of")(outline));
  wrappers_[tensor.ptr()] = {.tensor = tensor, .outline = outline, .arguments = arguments};
  made_.push_back(tensor);
  return tensor;
}

// They would keep the tensors that they hold alive, and so in the results of the next stage.
void Wrappers::forget_unreachable() {
  for (size_t i = made_.size(); i-- > 0;) {
    if (Py_REFCNT(made_[i].ptr()) > 1 || at(made_[i]).real.is_valid()) continue;
    wrappers_.erase(made_[i].ptr());
    made_.erase(made_.begin() + static_cast<ptrdiff_t>(i));
  }
}

nb::handle Wrappers::outline_of(nb::handle tensor) {
  if (!contains(tensor)) return tracer_.proxy_for(tensor);
  if (at(tensor).outline.is_valid()) return at(tensor).outline;
  const interpreter::Reentry& reentry = segmenter_.reentry;
  nb::object metadata = reentry.query(helper("metadata_of"), nb::make_tuple(tensor));
  nb::object sizes = reentry.item(metadata, nb::str("sizes"));
  nb::object strides = reentry.item(metadata, nb::str("strides"));
  nb::object offset = strides.is_none() ? nb::none() : reentry.item(metadata, nb::str("offset"));
  nb::object outline = helper("make")(helper("Proxy"), sizes, strides, offset, reentry.item(metadata, nb::str("rest")));
  // When a stage is retraced, a real call may have changed it since.
  bridge().set_proxy_requires_grad(outline, requires_grad_for_real(segmenter_, tensor));
  return at(tensor).outline = outline;
}

nb::object Wrappers::outlines_of(nb::handle tree) {
  return torch::map_leaves(
      tree, [&](nb::handle leaf) { return nb::borrow(torch::is_tensor(leaf) ? outline_of(leaf) : leaf); });
}

nb::object Wrappers::attribute(nb::handle wrapper, nb::handle name) {
  std::string text = torch::text_of(name);
  if (PySet_Contains(bridge().metadata_attributes.ptr(), name.ptr()) == 1)
    return torch::with_program_numbers(nb::getattr(outline_of(wrapper), name));
  if (text == "data" || PySet_Contains(bridge().recorded_attributes.ptr(), name.ptr()) == 1) {
    nb::object result = call(bridge().getattr, nb::make_tuple(wrapper, name), nb::dict());
    if (text == "data" && contains(result)) at(result).base.reset();
    return result;
  }
  if (!at(wrapper).arguments.is_valid()) return {};
  bool has_history = torch::requires_grad(outline_of(wrapper));
  if (text == "grad" || (!has_history && (text == "grad_fn" || text == "is_leaf")))
    return nb::getattr(outline_of(wrapper), name);
  return tracer_.call_with_policy(Policy::kEager, bridge().getattr, nb::make_tuple(wrapper, name), {});
}

nb::object Wrappers::call(nb::handle function, nb::handle args, nb::handle kwargs) {
  std::unordered_map<PyObject*, nb::object> tensors;  // By their outlines.
  nb::object first;
  auto to_outlines = [&](nb::handle tree) {
    return torch::map_leaves(tree, [&](nb::handle leaf) {
      if (!torch::is_tensor(leaf)) return nb::borrow(leaf);
      if (!first.is_valid() && contains(leaf)) first = nb::borrow(leaf);
      nb::handle outline = outline_of(leaf);
      tensors[outline.ptr()] = nb::borrow(leaf);
      return nb::borrow(outline);
    });
  };
  auto from_outlines = [&](nb::handle tree) {
    return torch::with_program_numbers(torch::map_leaves(tree, [&](nb::handle leaf) {
      if (!torch::is_tensor(leaf)) return nb::borrow(leaf);
      if (!tensors.contains(leaf.ptr())) refuse_use("PyTorch needs the memory of", first);
      return tensors[leaf.ptr()];
    }));
  };
  nb::object outlines = to_outlines(nb::make_tuple(args, kwargs));
  if (segmenter_.is_transforming()) refuse_use("a function transform meets", first);
  for (const nb::object& leaf : torch::leaves(outlines)) {
    if (!torch::is_tensor(leaf)) tracer_.check_constant(leaf, function);
  }

  torch::Modes modes = torch::Modes::current();
  nb::object probe = helper("Probe")(function, outlines[0], outlines[1], depth_ > 0 || segmenter_.in_inference_mode);
  while (true) {
    nb::object step = probe.attr("advance")();
    if (step.is_none()) refuse_use("PyTorch needs the memory of", first);
    nb::object called = step[0];
    nb::object arguments = from_outlines(step[1]);
    if (called.is_none()) {
      for (nb::handle leaf : from_outlines(probe.attr("new_leaves")))
        segmenter_.reentry.call(bridge().tensor_base.attr("requires_grad_"), nb::make_tuple(leaf));
      return arguments;
    }
    nb::object result;
    {
      torch::ModeScope cast_already(modes, modes.without_autocast());
      result = std::ranges::any_of(torch::leaves(arguments), [&](nb::handle leaf) { return contains(leaf); })
                   ? dispatch(called, arguments[0], arguments[1])
                   : tracer_.call_with_policy(Policy::kRecord, called, arguments[0], arguments[1]);
    }
    nb::object reader = helper("NUMBER_READERS").attr("get")(function, false);
    if (!reader.is(Py_False) && torch::program_number_type(result) != nullptr)
      return reader.is_none() ? result : segmenter_.reentry.call(reader, nb::make_tuple(result));
    probe.attr("answers").attr("append")(to_outlines(result));
  }
}

nb::object Wrappers::dispatch(nb::handle overload, nb::handle args, nb::handle kwargs) {
  const torch::Operator& op = torch::Operator::of(overload);
  Tensors operands = torch::leaves(nb::make_tuple(args, kwargs));
  torch::Modes modes = torch::Modes::current();
  bool is_tracked = modes.grad && depth_ == 0 && std::ranges::any_of(operands, [&](nb::handle leaf) {
                      return torch::is_tensor(leaf) && torch::requires_grad(outline_of(leaf));
                    });
  std::erase_if(operands, [&](nb::handle leaf) { return !contains(leaf); });
  if (op.changes_metadata) refuse_use("it replaces the memory or the shape of", operands[0]);
  Tensors targets = torch::leaves(op.facts.attr("mutated")(args, kwargs));
  if (!targets.empty() && has_waiting_histories()) attach_histories();
  if (!targets.empty() && is_tracked) check_tracked_write(overload, args, kwargs, targets);

  nb::object result;
  {
    torch::ModeScope beneath_autograd(modes, modes.with_grad(false));
    Deeper deeper(depth_);
    segmenter_.reentry.slot_of(overload);  // It is no object that the program has made.
    result = call_handlers(segmenter_.reentry, "__torch_dispatch__", operands, overload, args, kwargs);
  }
  if (is_true(op.facts.attr("updates_first_argument"))) result = args[0];
  if (depth_ > 0) return result;
  if (op.may_alias) note_views(overload, args, kwargs, result, is_tracked);
  if (is_tracked) return track(overload, args, kwargs, std::move(result), !targets.empty());
  for (const nb::object& target : targets) note_write(target);
  return result;
}

}  // namespace fulmen::driver
