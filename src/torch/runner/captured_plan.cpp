#include "torch/runner/captured_plan.h"

#include <algorithm>

#include "runtime/graph_analysis.h"
#include "torch/bridge.h"

namespace fulmen::torch {
namespace {

uint64_t size_of(const ByteRange& range) { return range.end - range.begin; }

}  // namespace

GraphPool::OnDevice::OnDevice(int device) : memory(bridge().graph_pool(device)), turns(device) {}

CapturedPlan::CapturedPlan(const PlanRunner& runner, const Tensors& inputs, const Numbers& numbers,
                           const std::vector<Access>& access, const DrawnTypes& drawn, Device device, GraphPool& pool)
    : device_(device), written_(runner.plan().written_inputs) {
  bool is_random = std::ranges::any_of(runner.plan().steps, is_draw);
  has_generator_ = is_random && drawn.empty();
  capture_ = pool.on(device).memory.attr("capture")(has_generator_);
  auto cut_at_draws = [&](const Plan::Step& step, Tensors& registers, const std::function<void()>& execute) {
    if (has_generator_ || !is_draw(step)) return execute();
    draws_.emplace_back(runner, step, registers, drawn);
    capture_.attr("cut")();
  };
  Tensors seen = inputs;
  Tensors outputs;
  {
    Entered capturing(capture_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (access[i] == Access::kNone) continue;
      if (access[i] == Access::kCopied) seen[i] = TensorSpec(type_of(inputs[i])).allocate();
      ByteRange memory = byte_range(seen[i]);
      if (size_of(memory) > 0) (access[i] == Access::kCopied ? copied_ : fixed_).push_back({i, memory});
    }
    outputs = runner.run(seen, numbers, capture_, cut_at_draws);
  }
  launches_ = leaves(capture_.attr("finish")());
  kernels::prepare_copies(std::max(outputs.size(), copied_.size()), device.index);
  for (size_t i = 0; i < outputs.size(); ++i) outputs_.push_back(describe_output(outputs, i, seen, is_random));
  ++pool.captures;
}

CapturedPlan::Output CapturedPlan::describe_output(const Tensors& outputs, size_t index, const Tensors& inputs,
                                                   bool is_random) const {
  const nb::object& output = outputs[index];
  auto position_in = [&](const Tensors& tensors) {
    return static_cast<size_t>(std::ranges::find(tensors, output.ptr(), &nb::object::ptr) - tensors.begin());
  };
  if (size_t input = position_in(inputs); input < inputs.size()) return {Output::kInput, input};
  if (!is_on_gpu(output)) {
    require(output.is_none() || !is_random);  // Attention gives a seed even when it draws nothing.
    return {Output::kConstant, 0, output};
  }
  if (size_t earlier = position_in(outputs); earlier < index) return {Output::kEarlierOutput, earlier};
  TensorType type = type_of(output);
  ByteRange memory = byte_range(output);
  for (const std::vector<Input>* group : {&fixed_, &copied_}) {
    for (const Input& input : *group) {
      if (!memory.overlaps(input.memory) || memory.begin < input.memory.begin || memory.end > input.memory.end)
        continue;
      require(type_of(inputs[input.index]).dtype == type.dtype);
      nb::int_ offset((memory.begin - input.memory.begin) / item_size(type.dtype));
      return {Output::kViewOfInput, input.index, offset, TensorSpec(type)};
    }
  }
  return {Output::kCopy, 0, {}, TensorSpec(type), memory};
}

bool CapturedPlan::accepts(const std::vector<void*>& addresses) const {
  if (has_generator_ && !bridge().is_only_thread()) return false;
  return std::ranges::all_of(fixed_, [&](const Input& input) { return addresses[input.index] == input.memory.begin; });
}

Tensors CapturedPlan::replay(const PlanRunner& runner, const Tensors& inputs, const Numbers& numbers,
                             const std::vector<void*>& addresses, GraphPool& pool) const {
  void* stream = current_stream(device_);
  kernels::Turns& turns = pool.on(device_).turns;
  std::vector<kernels::Transfer> copies_in;
  for (const auto& [index, memory] : copied_)
    copies_in.push_back({addresses[index], const_cast<char*>(memory.begin), size_of(memory)});

  // All that may fail for want of memory comes first, since a graph may write to its inputs.
  Tensors results;
  std::vector<kernels::Transfer> copies_out;
  for (const Output& output : outputs_) {
    if (output.kind == Output::kCopy) {
      void* target = nullptr;
      output.spec->fit(results.emplace_back(output.spec->allocate()),
                       &target);  // NOLINT(bugprone-unchecked-optional-access)
      if (size_of(output.memory) > 0) copies_out.push_back({output.memory.begin, target, size_of(output.memory)});
    } else if (output.kind == Output::kViewOfInput) {
      results.push_back(
          output.spec->view(inputs[output.index], output.object));  // NOLINT(bugprone-unchecked-optional-access)
    } else {
      nb::object same = output.kind == Output::kConstant
                            ? output.object
                            : (output.kind == Output::kInput ? inputs : results)[output.index];
      results.push_back(std::move(same));
    }
  }
  announce_writes(inputs, written_);
  turns.begin(stream);
  kernels::copy_all(copies_in, device_.index, stream);
  launches_[0]();
  try {
    for (size_t i = 0; i < draws_.size(); ++i) {
      draws_[i].run(runner, numbers, device_, stream);
      launches_[i + 1]();
    }
  } catch (const nb::python_error&) {
    turns.end(stream);
    throw;
  }
  kernels::copy_all(copies_out, device_.index, stream);
  turns.end(stream);
  ++pool.replays;
  return results;
}

}  // namespace fulmen::torch
