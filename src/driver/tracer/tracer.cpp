#include "driver/tracer/tracer.h"

#include <utility>

#include "base/error.h"
#include "driver/tracer/function_transforms.h"
#include "driver/tracer/grad_fn_name.h"
#include "driver/tracer/subclasses/handlers.h"
#include "interpreter/objects.h"
#include "interpreter/refusal.h"
#include "torch/arrays.h"
#include "torch/bridge.h"
#include "torch/numbers/symbolic_node.h"

namespace fulmen::driver {

using interpreter::CallKind;
using torch::bridge;
using torch::text_of;

namespace {

std::string description(const TensorType& type, bool requires_grad) {
  return cat(type, is_contiguous(type) ? "" : cat(", strides (", join(type.strides), ")"),
             requires_grad ? ", requires grad" : "");
}

std::string laziness(nb::handle tensor) {
  return cat(bridge().is_conj(tensor) ? ", conjugated" : "", bridge().is_neg(tensor) ? ", negated" : "");
}

std::string describe(nb::handle tensor) {
  std::optional<std::string> obstacle = obstacle_of(tensor);
  if (obstacle) return *obstacle;
  return cat(description(torch::type_of(tensor), torch::requires_grad(tensor)), laziness(tensor));
}

// Whether a later call finds the object in a slot, or may use this very one.
bool is_lasting(const interpreter::Reentry& reentry, nb::handle object) {
  PyObject* raw = object.ptr();
  if (reentry.existed_before(object) || (interpreter::is_singleton(object) && !PyType_Check(raw))) return true;
  return PyFunction_Check(raw) && PyFunction_GET_CLOSURE(raw) == nullptr && PyFunction_GET_DEFAULTS(raw) == nullptr &&
         PyFunction_GET_KW_DEFAULTS(raw) == nullptr;
}

// Whether it is a call of a factory with `requires_grad=True`, which PyTorch sets behind the dispatcher's back.
bool asks_for_leaf(nb::handle function, nb::handle kwargs) {
  static const std::unordered_set<std::string_view> kFactories = {
      "zeros", "ones", "empty", "full", "rand", "randn", "eye", "arange", "linspace", "logspace", "tensor"};
  if (PyDict_GetItemString(kwargs.ptr(), "requires_grad") != Py_True || nb::borrow<nb::dict>(kwargs).contains("out"))
    return false;
  std::string name = text_of(nb::getattr(function, "__name__", nb::str("")));
  return name.starts_with("new_") || name.ends_with("_like") || kFactories.contains(name);
}

}  // namespace

interpreter::TensorGuard Tracer::adopt(nb::handle tensor, Slot slot, const std::string& name,
                                       const interpreter::Origin& origin) {
  // The program may still pass it along. What it does with it runs for real.
  if (std::optional<std::string> obstacle = obstacle_of(tensor)) {
    untraceable_[tensor.ptr()] = origin.path;
    // Its class is guarded already, and the rest of it once it is used.
    if (subclasses_.adopt(tensor)) return {[](nb::handle /*other*/) { return true; }, *obstacle, describe};
    return {[](nb::handle other) { return obstacle_of(other).has_value(); }, *obstacle, describe};
  }
  const TensorType& type = segmenter_.adopt(tensor, slot, name, origin);
  bool requires_grad = torch::requires_grad(tensor);
  if (std::string bits = laziness(tensor); !bits.empty()) {
    auto matches = [spec = torch::TensorSpec(type), bits, requires_grad](nb::handle other) {
      return spec.fit(other) == torch::TensorSpec::Fit::kExact && laziness(other) == bits &&
             torch::requires_grad(other) == requires_grad;
    };
    return {matches, cat(description(type, requires_grad), bits), describe};
  }
  auto matches = [spec = torch::TensorSpec(type), kind = nb::borrow(tensor.type()), requires_grad](nb::handle other) {
    return other.type().is(kind) && spec.describes(other) && torch::requires_grad(other) == requires_grad;
  };
  return {matches, description(type, requires_grad), describe};
}

nb::handle Tracer::proxy_for(nb::handle tensor) {
  tensor = subclasses_.plain_view(tensor);
  auto found = untraceable_.find(tensor.ptr());
  if (found != untraceable_.end())
    throw Unsupported(torch::bridge().name_untraceable_tensor(found->second.c_str(), describe(tensor).c_str()));
  if (subclasses_.wrappers.contains(tensor)) refuse_use("it uses", tensor);
  return segmenter_.proxy_for(tensor);
}

// For what works on the trace's values, and would lose a tensor's class or its lazy negation.
nb::handle Tracer::plain_proxy_for(nb::handle tensor, const char* use) {
  if (subclasses_.contains(tensor)) refuse_use(use, tensor);
  nb::handle proxy = proxy_for(tensor);
  if (bridge().is_neg(proxy)) throw Unsupported(cat(use, " a lazily negated tensor"));
  return proxy;
}

void Tracer::check_constant(nb::handle argument, nb::handle callable) {
  if (argument.is_none() || PyLong_CheckExact(argument.ptr()) || torch::program_number_type(argument) != nullptr ||
      bridge().is_constant(argument))
    return;
  throw Unsupported(cat("it passes a `", Py_TYPE(argument.ptr())->tp_name, "` to ", bridge().name_of(callable)));
}

Slot Tracer::result_slot(nb::handle proxy) {
  if (torch::is_array_stand_in(proxy)) return torch::array_slot(proxy);
  std::optional<Arg> number = torch::symbolic_from(proxy);
  return number ? segmenter_.request_number(*number) : segmenter_.request(proxy);
}

bool Tracer::is_proxy(nb::handle object) const { return segmenter_.is_proxy(object); }

nb::handle Tracer::visible_type(nb::handle tensor) const {
  return is_proxy(tensor) && !has_given_class(tensor) ? nb::handle(bridge().tensor_class) : class_of_tensor(tensor);
}

std::optional<nb::object> Tracer::get_attribute(nb::handle tensor, nb::handle name) {
  if (!is_tensor(tensor)) return array_attribute(tensor, name);
  if (std::optional<nb::object> overridden = subclasses_.access_override(tensor, name)) return overridden;
  if (subclasses_.wrappers.contains(tensor)) {
    if (nb::handle assigned = gradients_.find(tensor); assigned && text_of(name) == "grad") return nb::borrow(assigned);
    nb::object known = subclasses_.wrappers.attribute(tensor, name);
    return known.is_valid() ? known : subclasses_.outside_attribute(tensor, name);
  }
  nb::handle proxy = proxy_for(tensor);
  if (PySet_Contains(bridge().metadata_attributes.ptr(), name.ptr()) == 1)
    return torch::with_program_numbers(nb::getattr(proxy, name));
  if (PySet_Contains(bridge().recorded_attributes.ptr(), name.ptr()) == 1) {
    return call_with_policy(Policy::kRecord, bridge().getattr, nb::make_tuple(tensor, name), {});
  }
  std::string attribute = text_of(name);
  if (attribute == "data") {
    nb::handle assigned = data_.find(tensor);
    return call_with_policy(Policy::kRecord, bridge().read_data, nb::make_tuple(assigned ? assigned : tensor), {});
  }
  if (std::optional<nb::object> gradient = attribute == "grad" ? gradient_of(tensor) : std::nullopt) return gradient;
  if (!is_proxy(tensor))
    return subclasses_.contains(tensor) ? std::optional(subclasses_.outside_attribute(tensor, name)) : std::nullopt;
  if (attribute.starts_with('_')) throw Unsupported(cat("it reads `", attribute, "` of a tensor that it computed"));
  if (attribute == "is_leaf" && !segmenter_.is_transforming()) return nb::bool_(backward_.is_leaf(proxy));
  // Until it requires a gradient, a tensor has no history.
  if (!torch::requires_grad(proxy) && (attribute == "grad_fn" || attribute == "is_leaf"))
    return nb::getattr(proxy, name);
  // A compiled node stands for many of eager's, and has other inputs.
  if (attribute == "grad_fn" && !segmenter_.is_transforming() && backward_.is_leaf(proxy)) return nb::none();
  if (attribute == "grad_fn")
    throw interpreter::WhollyUnsupported(
        "it reads the `grad_fn` of a tensor that it computed, as `register_backward_hook` does");
  return call_with_policy(Policy::kEager, bridge().getattr, nb::make_tuple(tensor, name), {});
}

void Tracer::set_attribute(nb::handle tensor, nb::handle name, nb::handle value) {
  if (subclasses_.access_override(tensor, name, value)) return;
  if (text_of(name) == "grad") return assign_gradient(tensor, value);
  if (text_of(name) == "data") return assign_data(tensor, value);
  if (text_of(name) != "requires_grad") throw Unsupported(cat("it assigns to a tensor's `", text_of(name), "`"));
  if (value.is(Py_True) && is_proxy(tensor) && !data_.find(tensor).is_valid() && segmenter_.make_leaf(tensor)) return;
  call_with_policy(Policy::kEager, bridge().setattr, nb::make_tuple(tensor, name, value), {});
}

Policy Tracer::policy_of(nb::handle callable) {
  auto found = policies_.find(callable.ptr());
  if (found != policies_.end()) return found->second.second;
  auto policy = nb::cast<Policy>(bridge().classify(callable));
  // Remembering a closure would keep the proxies in it alive.
  bool is_closure = PyFunction_Check(callable.ptr()) && PyFunction_GET_CLOSURE(callable.ptr()) != nullptr;
  if (policy != Policy::kUnknown || (PyFunction_Check(callable.ptr()) && !is_closure)) {
    policies_[callable.ptr()] = {nb::borrow(callable), policy};
  }
  return policy;
}

CallKind Tracer::classify(nb::handle callable) {
  // Eager runs such a region first without gradients and then with them, and only the second is traced.
  if (callable.is(bridge().is_grad_enabled) && checkpoints_.is_in_reentrant_region() &&
      segmenter_.capture().is_in_user_code())
    throw Unsupported("a reentrant checkpointed region asks whether gradients are enabled");
  switch (policy_of(callable)) {
    case Policy::kUnknown:
      return CallKind::kUnknown;
    case Policy::kPure:
      return CallKind::kPure;
    case Policy::kPureOnSizes:
      return CallKind::kPureOnSizes;
    case Policy::kQuery:
      return CallKind::kQuery;
    case Policy::kReadSetting:
      return segmenter_.settings().were_changed() ? CallKind::kPure : CallKind::kQuery;
    case Policy::kArray:
      return CallKind::kArray;
    case Policy::kWrapper:
      return CallKind::kWrapper;
    case Policy::kDisabled:
      if (!fullgraph_) throw interpreter::QuietlyUnsupported();
      return CallKind::kWrapper;
    case Policy::kDefer:
      return CallKind::kDeferred;
    default:
      return CallKind::kTraced;
  }
}

nb::object Tracer::call(nb::handle callable, nb::handle args, nb::handle kwargs) {
  Policy policy = policy_of(callable);
  if (policy != Policy::kRecord && policy != Policy::kEager && policy != Policy::kArray)
    return call_with_policy(policy, callable, args, kwargs);
  if (nb::object result = call_on_outside_array(callable, args, kwargs); result.is_valid()) return result;
  nb::object plain = policy == Policy::kRecord ? with_python_numbers(callable, args) : nb::borrow(args);
  std::optional<nb::object> overridden = subclasses_.call_override(callable, plain, kwargs);
  return overridden ? *overridden : call_with_policy(policy, callable, plain, kwargs);
}

nb::object Tracer::call_with_policy(Policy policy, nb::handle callable, nb::handle args, nb::handle kwargs) {
  try {
    switch (policy) {
      case Policy::kRefuse:
        throw Unsupported(cat("it calls ", bridge().name_of(callable)));
      case Policy::kScope:
        return open_scopes_.answer(callable, args, segmenter_.capture());
      case Policy::kOverrideCheck:
        return subclasses_.answer(callable, args, kwargs);
      case Policy::kWriteSetting:
        return segmenter_.change_setting(
            [&] { return checked(PyObject_Call(callable.ptr(), args.ptr(), kwargs.ptr())); });
      case Policy::kInferenceFlag: {
        bool& flag = segmenter_.in_inference_mode;
        return nb::bool_(std::exchange(flag, nb::len(args) > 0 ? torch::is_true(args[0]) : flag));
      }
      case Policy::kFunctionTransform:
        settle_data_for(args);
        return transform_function(segmenter_, text_of(callable.attr("__name__")),
                                  torch::map_leaves(args, [&](nb::handle leaf) {
                                    return nb::borrow(is_tensor(leaf) ? plain_proxy_for(leaf, "it transforms") : leaf);
                                  }));
      default:
        settle_data_for(args);
        if (kwargs.is_valid()) settle_data_for(kwargs);
        std::optional<nb::object> result = subclasses_.call(policy, callable, args, kwargs);
        if (result) return *result;
        nb::object plain = call_on_proxies(policy, callable, args, kwargs);
        return policy == Policy::kRecord ? subclasses_.wrappers.untracked(std::move(plain), args) : plain;
    }
  } catch (SegmentFailed& error) {
    failure.emplace(std::move(error));
    throw Unsupported("compiled code raised");
  }
}

nb::object Tracer::snapshot(nb::handle tensor) {
  if (!is_tensor(tensor) && recipe(tensor).is_valid()) return nb::borrow(tensor);
  if (!is_tensor(tensor)) return call_with_policy(Policy::kEager, bridge().copy, nb::make_tuple(tensor), {});
  // A copy of a leaf would print differently, and only a write under no_grad could change it.
  if (subclasses_.contains(tensor)) refuse_use("it prints", tensor);
  proxy_for(tensor);
  settle_data_for(tensor);
  if ((!is_proxy(tensor) && torch::requires_grad(tensor)) || segmenter_.is_inner_leaf(tensor))
    return nb::borrow(tensor);
  auto record = [&](const char* name, nb::handle operand) {
    return call_with_policy(Policy::kRecord, bridge().torch.attr(name), nb::make_tuple(operand), {});
  };
  if (!torch::requires_grad(tensor) || segmenter_.is_transforming()) return record("clone", tensor);
  nb::object name = grad_fn_name(segmenter_, tensor);
  nb::object copy = record("clone", record("detach", tensor));
  segmenter_.capture().defer(bridge().printing.attr("give_grad_fn"),
                             nb::make_tuple(copy, name.is_none() ? nb::object(nb::str("CompiledBackward")) : name));
  return copy;
}

// PyTorch sees no real tensor while tracing, so nothing can read a value unnoticed.
nb::object Tracer::call_on_proxies(Policy policy, nb::handle callable, nb::handle args, nb::handle kwargs) {
  bool has_arrays = policy == Policy::kArray;
  // Fulmen's own real calls only hand such objects on, as to the `ctx` of an autograd function.
  bool takes_objects = policy == Policy::kEager && PyFunction_Check(callable.ptr());
  auto to_proxy = [&](nb::handle leaf) {
    if (is_tensor(leaf)) return nb::borrow(proxy_for(leaf));
    if (std::optional<Arg> number = torch::symbolic_from(leaf)) return torch::to_program(*number);
    if (array_type(leaf) == nullptr) {
      if (takes_objects && !bridge().is_constant(leaf) && is_lasting(segmenter_.reentry, leaf))
        return segmenter_.refer_to(leaf);
      check_constant(leaf, callable);
      return nb::borrow(leaf);
    }
    has_arrays |= policy == Policy::kRecord;
    if (policy == Policy::kRecord) policy = Policy::kEager;
    return real_array(leaf);
  };
  nb::object positional = torch::map_leaves(args, to_proxy);
  nb::object keywords = kwargs.is_valid() ? torch::map_leaves(kwargs, to_proxy) : nb::dict();
  if (policy == Policy::kRecord && asks_for_leaf(callable, keywords)) {
    nb::del(keywords["requires_grad"]);
    nb::object made = segmenter_.call(callable, positional, keywords);
    set_attribute(made, nb::str("requires_grad"), Py_True);
    return made;
  }
  nb::object shows_grad_fn;
  if (policy == Policy::kEager &&
      PySequence_Contains(bridge().printing.attr("SHOWING_METHODS").ptr(), callable.ptr()) == 1 && is_proxy(args[0]) &&
      torch::requires_grad(args[0]) && !segmenter_.is_transforming()) {
    nb::object name = grad_fn_name(segmenter_, args[0]);
    if (!name.is_none()) callable = shows_grad_fn = bridge().printing.attr("showing")(callable, name);
  }
  EagerCall::Effects effects{.mutates = policy == Policy::kEagerWriting,
                             .is_random = policy == Policy::kEagerSeeding,
                             .runs_backward = policy == Policy::kEagerBackward,
                             .reshapes = policy == Policy::kEagerWriting};
  if (has_arrays) effects = effects_on_arrays(policy, callable, positional, keywords);
  nb::object result = policy == Policy::kRecord   ? segmenter_.call(callable, positional, keywords)
                      : policy == Policy::kAnswer ? answer(callable, positional)
                                                  : segmenter_.call_eagerly(callable, positional, keywords, effects);
  if (result.is(hook_handles_) || result.is(checkpoints_.reruns())) return result;
  if (policy != Policy::kAnswer) checkpoints_.follow(result);
  return torch::map_leaves(result, [&](nb::handle leaf) {
    if (std::optional<Arg> number = torch::symbolic_from(leaf)) return torch::to_program(*number);
    nb::handle real = segmenter_.is_proxy(leaf) ? segmenter_.proxies().real_behind(leaf) : nb::handle();
    return nb::borrow(real.is_valid() ? subclasses_.owner_of(real) : leaf);
  });
}

}  // namespace fulmen::driver
