#include "kernels/template.h"

#include <algorithm>

#include "loops/cost.h"

namespace fulmen::kernels {
namespace {

// From the end of one kernel until the next is at work.
constexpr double kGpuLaunch = 2;
constexpr double kCpuLaunch = 1;

// What a call of PyTorch adds to that.
constexpr double kLibraryCall = 2;

double launch_time(Device device) { return device.is_cuda() ? kGpuLaunch : kCpuLaunch; }

double bandwidth(Device device, const Target& target) {
  return device.is_cuda() ? target.gpu.bandwidth : target.cpu.bandwidth;
}

double roofline(const Op& op, double flops, const Target& target) {
  double bytes = 0;
  for (const Values& tensors : {op.args.tensors(), op.results}) {
    for (const Value& tensor : tensors) bytes += static_cast<double>(guess(tensor.numel())) * item_size(tensor.dtype());
  }
  Device device = op.result().device();
  double arithmetic = flops / (device.is_cuda() ? target.gpu.flops : target.cpu.flops());
  return launch_time(device) + std::max(bytes / bandwidth(device, target), arithmetic);
}

}  // namespace

bool Options::allows(std::string_view name) const { return std::ranges::count(templates, name, &Template::name) != 0; }

double Site::kernel_time(double flops) const { return roofline(op(), flops, target); }

double Site::library_time(double flops) const { return kernel_time(flops) + kLibraryCall; }

Candidate Site::absorbing(std::vector<size_t> positions, double flops) const {
  Candidate candidate{.time = kernel_time(flops), .absorbed = std::move(positions)};
  Device device = op().result().device();
  for (size_t position : candidate.absorbed) {
    const Launch& other = launches[position];
    double apart = other.op != nullptr ? roofline(*other.op, 0, target)
                                       : loops::cost_of(other.program) / bandwidth(device, target);
    candidate.saved += apart;
    candidate.time += std::max(0.0, apart - launch_time(device));
  }
  return candidate;
}

}  // namespace fulmen::kernels
