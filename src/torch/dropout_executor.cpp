#include "torch/dropout_executor.h"

#include "ops/dropout.h"
#include "torch/bridge.h"
#include "torch/tensor.h"

namespace fulmen::torch {

Executor dropout_executor(std::function<bool(Device)> is_fused) {
  auto implement = [is_fused = std::move(is_fused)](Builder& b, const Op& op,
                                                    const ValueSet& /*active*/) -> std::optional<Values> {
    if (!ops::is_large_dropout(op) || !is_fused(op.result().device())) return std::nullopt;
    nb::object order = bridge().drawing_order(to_python(op.result().device()), to_python(op.result().dtype()));
    if (order.is_none()) return std::nullopt;
    return ops::dropout_by_philox(b, op, {nb::cast<int64_t>(order[0]), nb::cast<int64_t>(order[1])});
  };
  return {.name = "dropout", .implement = std::move(implement)};
}

}  // namespace fulmen::torch
