#pragma once

#include "driver/tracer/assigned_field.h"
#include "driver/tracer/checkpoints.h"
#include "driver/tracer/inner_backward.h"
#include "driver/tracer/open_scopes.h"
#include "driver/tracer/outside_arrays.h"
#include "driver/tracer/policy.h"
#include "driver/tracer/segmenter.h"
#include "driver/tracer/subclasses/subclasses.h"
#include "torch/numbers/program_numbers.h"

namespace fulmen::driver {

// Answers the interpreter's questions about tensors and PyTorch's functions.
class Tracer : public interpreter::TensorTracer {
 public:
  Tracer(Segmenter& segmenter, bool fullgraph);

  void attach(interpreter::Reentry reentry) override { segmenter_.reentry = reentry; }
  bool is_tensor(nb::handle object) const override { return torch::is_tensor(object); }
  bool is_proxy(nb::handle object) const override;
  interpreter::TensorGuard adopt(nb::handle tensor, Slot slot, const std::string& name,
                                 const interpreter::Origin& origin) override;
  Slot result_slot(nb::handle proxy) override;
  nb::object recipe(nb::handle object) override;
  nb::object snapshot(nb::handle tensor) override;
  nb::handle visible_type(nb::handle tensor) const override;
  std::optional<nb::object> get_attribute(nb::handle tensor, nb::handle name) override;
  void set_attribute(nb::handle tensor, nb::handle name, nb::handle value) override;
  PyTypeObject* number_type(nb::handle object) const override { return torch::program_number_type(object); }
  bool varies(nb::handle number, const interpreter::Origin& origin) override {
    return segmenter_.symbolizer().varies(number, origin);
  }
  nb::object adopt_number(nb::handle number, Slot slot, const interpreter::Origin& origin) override {
    return segmenter_.symbolizer().number(number, slot, origin.path);
  }
  nb::object pinned(nb::handle object) override { return torch::with_pinned_numbers(object); }
  nb::object example(nb::handle object) override { return torch::with_current_numbers(object); }
  nb::object compute(nb::handle function, nb::handle arguments) override {
    return torch::call_on_numbers(function, arguments);
  }
  PyTypeObject* array_type(nb::handle object) const override;
  interpreter::CallKind classify(nb::handle callable) override;
  nb::object call(nb::handle callable, nb::handle args, nb::handle kwargs) override;

  // These are beneath the overrides of tensor subclasses, and the second is beneath wrappers too.
  nb::object call_with_policy(Policy policy, nb::handle callable, nb::handle args, nb::handle kwargs);
  nb::object call_on_proxies(Policy policy, nb::handle callable, nb::handle args, nb::handle kwargs);

  nb::handle proxy_for(nb::handle tensor);
  static void check_constant(nb::handle argument, nb::handle callable);  // Refuses one that a trace cannot keep.

  // Leaves to the epilogue what has only been simulated, or will be put back: assignments to tensors' `grad` and
  // `data`, checkpoints' reruns, settings, and the scopes that the program is still inside.
  void defer_state();

  EffectOrder effect_order() const { return checkpoints_.effect_order(); }

  // The error of a stage that ended the tracing.
  std::optional<SegmentFailed> failure;

 private:
  Policy policy_of(nb::handle callable);
  nb::handle plain_proxy_for(nb::handle tensor, const char* use);

  nb::object array_attribute(nb::handle array, nb::handle name);
  nb::object call_on_outside_array(nb::handle callable, nb::handle args, nb::handle kwargs);
  nb::object real_array(nb::handle array);
  nb::object with_python_numbers(nb::handle callable, nb::handle args);
  EagerCall::Effects effects_on_arrays(Policy policy, nb::handle callable, nb::handle args, nb::handle kwargs) const;

  std::optional<nb::object> gradient_of(nb::handle tensor);
  void assign_gradient(nb::handle tensor, nb::handle gradient);
  void assign_data(nb::handle tensor, nb::handle data);
  void settle_data_for(nb::handle arguments);
  const TensorType& type_of(nb::handle tensor);
  nb::object answer(nb::handle question, nb::handle args);

  Segmenter& segmenter_;
  Subclasses subclasses_{*this, segmenter_};
  OutsideArrays arrays_{segmenter_};
  Checkpoints checkpoints_;
  InnerBackward backward_;
  AssignedField gradients_;
  AssignedField data_;
  nb::list hook_handles_;
  OpenScopes open_scopes_;
  nb::object autocast_settings_;  // As the piece found them.
  bool fullgraph_;
  std::unordered_map<PyObject*, std::string> untraceable_;  // The paths of the tensors that have no stand-in.
  std::unordered_map<PyObject*, std::pair<nb::object, Policy>> policies_;
};

}  // namespace fulmen::driver
