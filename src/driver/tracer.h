#pragma once

#include "driver/segmenter.h"

namespace fulmen::driver {

// Answers the interpreter's questions about tensors and PyTorch's functions.
class Tracer : public interpreter::TensorTracer {
 public:
  explicit Tracer(Segmenter& segmenter) : segmenter_(segmenter) {}

  bool is_tensor(nb::handle object) const override { return torch::is_tensor(object); }
  bool is_proxy(nb::handle object) const override;
  interpreter::TensorGuard adopt(nb::handle tensor, Slot slot, const std::string& name) override;
  Slot result_slot(nb::handle proxy) override { return segmenter_.request(proxy); }
  nb::object snapshot(nb::handle tensor) override;
  nb::handle visible_type(nb::handle tensor) const override;
  std::optional<nb::object> get_attribute(nb::handle tensor, nb::handle name) override;
  void set_attribute(nb::handle tensor, nb::handle name, nb::handle value) override;
  interpreter::CallKind classify(nb::handle callable) override;
  nb::object call(nb::handle callable, nb::handle args, nb::handle kwargs) override;

  // The error of a stage that ended the tracing.
  std::optional<SegmentFailed> failure;

 private:
  // As in `fulmen._pytorch.policy.Policy`.
  enum class Policy : uint8_t {
    kUnknown,
    kRecord,
    kPure,
    kQuery,
    kDefer,
    kWrapper,
    kEager,
    kEagerSeeding,
    kReadSetting,
    kWriteSetting,
    kInferenceFlag,
    kCheckpointFlag,
    kExpose,
    kRefuse
  };

  Policy policy_of(nb::handle callable);
  nb::object call_with_policy(Policy policy, nb::handle callable, nb::handle args, nb::handle kwargs);
  nb::object call_on_proxies(Policy policy, nb::handle callable, nb::handle args, nb::handle kwargs);

  Segmenter& segmenter_;
  int checkpoints_ = 0;
  bool has_batched_ = false;
  std::unordered_map<PyObject*, std::pair<nb::object, Policy>> policies_;
};

}  // namespace fulmen::driver
