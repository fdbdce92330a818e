#include "driver/stages/branch_speculation.h"

#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

constexpr size_t kRepeatsBeforeGuessing = 2;

// PyTorch has the better report of a kernel that has failed.
uint64_t wait_for(const kernels::PendingRead& read) {
  try {
    nb::gil_scoped_release unlocked;
    return read.wait();
  } catch (const std::runtime_error&) {
    torch::bridge().torch.attr("cuda").attr("synchronize")();
    throw;
  }
}

}  // namespace

bool BranchSpeculation::guess(const StageRef& stage) {
  if (!stage->call || stage->truth_repeats < kRepeatsBeforeGuessing) return false;
  nb::handle tensor = stage->call->tested_tensor(call_.slots);
  if (!torch::is_on_gpu(tensor) || !kernels::has_streams()) return false;
  TensorType type = torch::type_of(tensor);
  const char* address = torch::byte_range(tensor).begin;
  void* stream = torch::current_stream(type.device);
  if (!is_basic(type.dtype) || type.numel() != 1 || address == nullptr ||
      kernels::is_capturing(type.device.index, stream)) {
    return false;
  }
  size_t bytes = item_size(type.dtype);
  uint64_t sign = is_floating(type.dtype) ? uint64_t{1} << (8 * bytes - 1) : 0;
  open_.push_back(
      {call_.path.size(), std::make_unique<kernels::PendingRead>(address, bytes, type.device.index, stream), ~sign});
  call_.path.push_back({stage, EagerCall::outcome_of(nb::bool_(stage->last_truth), {})});
  return true;
}

bool BranchSpeculation::confirm() {
  for (const auto& [position, read, true_bits] : std::exchange(open_, {})) {
    nb::object truth = nb::bool_((wait_for(*read) & true_bits) != 0);
    Visit visit = call_.path[position];
    visit.stage->note_truth(truth);
    call_.release(*visit.stage);
    if (truth.is(visit.outcome.result)) continue;
    call_.path.resize(position);
    call_.path.push_back({visit.stage, EagerCall::outcome_of(truth, {})});
    return false;
  }
  return true;
}

}  // namespace fulmen::driver
