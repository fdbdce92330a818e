#include "driver/tracer/subclasses/subclasses.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "driver/tracer/subclasses/handlers.h"
#include "driver/tracer/subclasses/storage_offset.h"
#include "driver/tracer/tracer.h"
#include "interpreter/objects.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

using torch::bridge;
using torch::is_true;

nb::object helper(const char* name) { return bridge().subclasses.attr(name); }

nb::dict or_empty(nb::handle kwargs) { return kwargs.is_valid() ? nb::borrow<nb::dict>(kwargs) : nb::dict(); }

std::vector<nb::object> leaves_of(nb::handle args, nb::handle kwargs) {
  return torch::leaves(nb::make_tuple(args, or_empty(kwargs)));
}

}  // namespace

bool Subclasses::adopt(nb::handle tensor) {
  if (!is_true(helper("can_trace")(tensor))) return false;
  if (is_true(helper("is_wrapper")(tensor.type()))) {
    wrappers.adopt(tensor);
  } else {
    views_[tensor.ptr()];
  }
  return has_any_ = true;
}

bool Subclasses::contains(nb::handle object) const {
  return has_any_ && (has_given_class(object) || views_.contains(object.ptr()) || wrappers.contains(object));
}

bool Subclasses::are_enabled() {
  return !segmenter_.are_overrides_off && is_true(segmenter_.reentry.query(helper("are_enabled"), nb::tuple()));
}

bool Subclasses::overrides(nb::handle object) {
  return contains(object) && are_enabled() &&
         !segmenter_.reentry.attribute(class_of_tensor(object), "__torch_function__").is(helper("NO_OVERRIDE"));
}

std::optional<nb::object> Subclasses::call_override(nb::handle function, nb::handle args, nb::handle kwargs) {
  // PyTorch's Python functions look for overrides themselves.
  if (!has_any_ || segmenter_.are_overrides_off || PyFunction_Check(function.ptr())) return std::nullopt;
  std::vector<nb::object> tensors = leaves_of(args, kwargs);
  std::erase_if(tensors, [&](nb::handle leaf) { return !overrides(leaf); });
  if (tensors.empty()) return std::nullopt;
  nb::object placeholders = torch::map_leaves(nb::make_tuple(args, or_empty(kwargs)), [&](nb::handle leaf) {
    return torch::is_tensor(leaf) ? helper("placeholder")(overrides(leaf)) : torch::with_current_numbers(leaf);
  });
  nb::object seen = helper("overridden_as")(function, placeholders[0], placeholders[1]);
  if (seen.is_none()) return std::nullopt;
  try {
    return call_handlers(segmenter_.reentry, "__torch_function__", tensors, seen[0], args,
                         is_true(seen[1]) ? nb::object(or_empty(kwargs)) : nb::object());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError) || nb::len(args) != 2 || !is_true(helper("is_binary_operator")(function)))
      throw;
    return nb::borrow(Py_NotImplemented);
  }
}

std::optional<nb::object> Subclasses::access_override(nb::handle tensor, nb::handle name, nb::handle value) {
  if (!overrides(tensor) || !nb::hasattr(bridge().tensor_base, name) || name.equal(nb::str("__class__")))
    return std::nullopt;
  nb::object accessor = nb::getattr(bridge().tensor_base, name).attr(value.is_valid() ? "__set__" : "__get__");
  return call_handlers(segmenter_.reentry, "__torch_function__", {nb::borrow(tensor)}, accessor,
                       value.is_valid() ? nb::make_tuple(tensor, value) : nb::make_tuple(tensor), {});
}

nb::handle Subclasses::plain_view(nb::handle tensor) {
  if (!has_any_ || !views_.contains(tensor.ptr())) return tensor;
  if (!views_[tensor.ptr()].is_valid()) {
    nb::object view = segmenter_.reentry.query(helper("plain_view"), nb::make_tuple(tensor));
    owners_[view.ptr()] = tensor;
    views_[tensor.ptr()] = std::move(view);
  }
  return views_[tensor.ptr()];
}

nb::handle Subclasses::owner_of(nb::handle view) const {
  auto found = owners_.find(view.ptr());
  return found == owners_.end() ? view : found->second;
}

nb::object Subclasses::outside_attribute(nb::handle tensor, nb::handle name) {
  return segmenter_.reentry.query(helper("plain_attribute"), nb::make_tuple(tensor, name));
}

std::optional<nb::object> Subclasses::call(Policy policy, nb::handle function, nb::handle args, nb::handle kwargs) {
  if (policy == Policy::kEager && function.is(helper("read_storage_offset")) && nb::len(args) == 1) {
    if (wrappers.contains(args[0])) return wrappers.call(function, args, nb::dict());
    if (nb::object offset = storage_offset(segmenter_, tracer_.proxy_for(args[0])); offset.is_valid()) return offset;
  }
  if (!has_any_) return std::nullopt;
  nb::dict keywords = or_empty(kwargs);
  if (policy == Policy::kAnswer) return wrappers.answer(function, args);
  if (wrappers.has_waiting_histories() &&
      (policy != Policy::kRecord || is_true(helper("may_write")(function, keywords))))
    wrappers.attach_histories();

  std::vector<nb::object> operands = leaves_of(args, kwargs);
  auto first = [&](auto&& is_wanted) {
    auto found = std::ranges::find_if(operands, is_wanted);
    return found == operands.end() ? nb::handle() : nb::handle(*found);
  };
  nb::handle any = first([&](nb::handle leaf) { return contains(leaf); });
  if (any.is_valid() && PySequence_Contains(bridge().printing.attr("SHOWING_METHODS").ptr(), function.ptr()) == 1)
    refuse_use("it makes text of", any);
  nb::handle real = first([&](nb::handle leaf) { return contains(leaf) && !has_given_class(leaf); });
  if (!real.is_valid()) return std::nullopt;
  if (policy == Policy::kEager || policy == Policy::kEagerBackward)
    return call_for_real(policy, function, args, keywords);
  if (policy == Policy::kEagerWriting || is_true(helper("may_change_metadata")(function, keywords))) {
    nb::handle target = keywords.contains("out") ? nb::handle(keywords["out"]) : operands[0];
    if (policy == Policy::kEagerWriting || target.is(real) || !torch::is_tensor(target))
      refuse_use("it replaces the memory or the shape of", real);
  }
  if (!first([&](nb::handle leaf) { return wrappers.contains(leaf); }).is_valid()) return std::nullopt;
  return policy == Policy::kRecord ? wrappers.call(function, args, keywords)
                                   : call_for_real(Policy::kEager, function, args, keywords);
}

// Such a call concerns the tensor itself, or its place in autograd's graph, so a view would not do.
nb::object Subclasses::call_for_real(Policy policy, nb::handle function, nb::handle args, nb::handle kwargs) {
  std::vector<nb::object> operands = leaves_of(args, kwargs);
  for (const nb::object& gradient : policy == Policy::kEagerBackward ? torch::leaves(args[0]) : Tensors()) {
    if (contains(gradient)) refuse_use("its backward pass adds to a gradient that is", gradient);
  }
  wrappers.realize(operands);
  nb::object references = torch::map_leaves(nb::make_tuple(args, kwargs), [&](nb::handle leaf) {
    if (wrappers.contains(leaf)) return segmenter_.refer_to(wrappers.real_of(leaf));
    return views_.contains(leaf.ptr()) ? segmenter_.refer_to(leaf) : nb::borrow(leaf);
  });
  nb::object result =
      tracer_.call_on_proxies(policy, helper("without_overrides")(function), references[0], references[1]);
  for (const nb::object& operand : operands) {
    auto view = views_.find(operand.ptr());
    if (view == views_.end() || !view->second.is_valid()) continue;
    bool required_grad = torch::requires_grad(segmenter_.proxy_for(view->second));
    if (requires_grad_for_real(segmenter_, operand) != required_grad) view->second.reset();
  }
  return wrappers.after_real_call(operands, result);
}

// Any other class that overrides PyTorch's functions is refused, as is a tensor that cannot be traced.
bool Subclasses::has_overrides(nb::handle objects) {
  bool found = false;
  for (const nb::object& leaf : torch::leaves(objects)) {
    if (contains(leaf)) {
      found = found || overrides(leaf);
    } else if (torch::is_tensor(leaf)) {
      tracer_.proxy_for(leaf);
    } else if (nb::hasattr(leaf.type(), "__torch_function__")) {
      throw Unsupported(cat("it passes a `", Py_TYPE(leaf.ptr())->tp_name, "`, which overrides PyTorch's functions"));
    }
  }
  return found;
}

nb::object Subclasses::give_class(nb::handle tensor, nb::handle type) {
  if (!segmenter_.is_proxy(tensor)) refuse_use("it changes the class of", tensor);
  if (!type.is(bridge().tensor_class) && (segmenter_.is_transforming() || !is_true(helper("give_class")(tensor, type))))
    throw Unsupported(cat("it makes a tensor of the subclass ", interpreter::as_type(type)->tp_name));
  has_any_ |= has_given_class(tensor);
  return nb::borrow(tensor);
}

nb::object Subclasses::answer(nb::handle question, nb::handle args, nb::handle kwargs) {
  std::string name = torch::text_of(question.attr("__name__"));
  if (name == "swap_overrides_off") return nb::bool_(std::exchange(segmenter_.are_overrides_off, is_true(args[0])));
  if (name == "give_class") return give_class(args[0], args[1]);
  if (name == "_is_torch_function_enabled") return nb::bool_(are_enabled());
  if (name != "_make_wrapper_subclass") return nb::bool_(has_overrides(args));
  has_any_ = true;
  return wrappers.make(args, or_empty(kwargs));
}

nb::object Subclasses::recipe(nb::handle tensor) {
  if (!contains(tensor)) return {};
  if (wrappers.contains(tensor)) return wrappers.recipe(tensor);
  nb::object plain = bridge().array_stand_in(bridge().tensor_class, segmenter_.request(tensor));
  return nb::make_tuple(segmenter_.refer_to(helper("with_class")), plain, class_of_tensor(tensor));
}

}  // namespace fulmen::driver
