#include "torch/runner/draws.h"

#include "base/error.h"
#include "runtime/graph_analysis.h"
#include "runtime/kernels/cuda_streams.h"
#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

size_t position_of(const PlanRunner& runner, const Plan::Step& step) { return &step - runner.plan().steps.data(); }

}  // namespace

Tensors rehearse(const PlanRunner& runner, Tensors inputs, const Numbers& numbers, DrawnTypes& types) {
  DrawnTypes seen;
  bool is_on_host = false;
  auto watch = [&](const Plan::Step& step, const Tensors& registers, const std::function<void()>& execute) {
    execute();
    if (!is_draw(step)) return;
    auto& results = seen[position_of(runner, step)];
    for (int index : step.results) {
      const nb::object& result = registers[index];
      results.push_back(is_on_gpu(result) ? std::optional(type_of(result)) : std::nullopt);
      is_on_host |= !results.back() && !result.is_none();
    }
  };
  Tensors outputs = runner.run(std::move(inputs), numbers, {}, watch);
  if (!is_on_host) types = std::move(seen);
  return outputs;
}

Draw::Draw(const PlanRunner& runner, const Plan::Step& step, Tensors& registers, const DrawnTypes& types)
    : position_(position_of(runner, step)) {
  for (int index : step.args) {
    const nb::object& arg = registers[index];
    require(arg.is_none() || is_on_gpu(arg));
    args_.push_back(arg.is_none() ? arg : bridge().borrowed(arg));
  }
  for (size_t i = 0; i < step.results.size(); ++i) {
    nb::object& result = registers[step.results[i]] = nb::none();
    if (const std::optional<TensorType>& type = types.at(position_)[i]) {
      TensorSpec spec(*type);
      result = spec.allocate();
      results_.push_back({i, spec, byte_range(result)});
    }
  }
}

void Draw::run(const PlanRunner& runner, const Numbers& numbers, Device device, void* stream) const {
  Tensors drawn = runner.call(position_, args_, numbers);
  std::vector<kernels::Transfer> copies;
  for (const auto& [index, spec, memory] : results_) {
    void* source = nullptr;
    FULMEN_CHECK(spec.fit(drawn[index], &source) <= TensorSpec::Fit::kSameLayout,
                 "a random op changed the type of its result to ", bridge().describe_tensor(drawn[index]));
    auto bytes = static_cast<uint64_t>(memory.end - memory.begin);
    if (bytes > 0) copies.push_back({source, const_cast<char*>(memory.begin), bytes});
  }
  kernels::copy_all(copies, device.index, stream);
}

}  // namespace fulmen::torch
