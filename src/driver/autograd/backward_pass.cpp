#include "driver/autograd/backward_pass.h"

#include <algorithm>

#include "torch/modes.h"

namespace fulmen::driver {

BackwardPass::BackwardPass(const torch::PlanRunner& runner, const Milestones& milestones, torch::Tensors arguments,
                           Numbers numbers)
    : milestones_(&milestones) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    nb::object& tensor = arguments[i];
    if (milestones.reads[i].end == 0) {
      tensor.reset();
    } else if (tensor.is_valid() && torch::is_tensor(tensor)) {
      watched_.push_back({tensor, torch::version_of(tensor), torch::byte_range(tensor), milestones.reads[i]});
    }
  }
  run_ = std::make_unique<torch::PlanRunner::Resumable>(runner, std::move(arguments), std::move(numbers));
}

bool BackwardPass::could_add_to_total(size_t input) const {
  const std::optional<size_t>& product = milestones_->gradients.at(input).product;
  return product && *product >= run_->position();
}

torch::Tensors BackwardPass::finish(const std::vector<size_t>& inputs, const torch::Tensors& totals) {
  torch::Tensors gradients;
  torch::Modes current = torch::Modes::current();
  torch::ModeScope scope(current, current.without_autocast());
  size_t end = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Milestones::Gradient& gradient = milestones_->gradients.at(inputs[i]);
    end = std::max(end, gradient.end);
    if (totals.at(i).is_valid() && could_add_to_total(inputs[i])) add_to_total(gradient, totals[i]);
  }
  check_arguments(end);
  run_->advance(end);
  for (size_t input : inputs) {
    int output = milestones_->gradients[input].output;
    gradients.push_back(output < 0 ? nb::object() : run_->take(output));
  }
  return gradients;
}

void BackwardPass::add_to_total(const Milestones::Gradient& gradient, const nb::object& total) {
  torch::ByteRange memory = torch::byte_range(total);
  auto overlaps = [&](const Watched& watched) { return watched.memory.overlaps(memory); };
  if (!gradient.product || !run_->fits(gradient.output, total) || std::ranges::any_of(watched_, overlaps)) return;
  run_->divert(*gradient.product, gradient.is_transposed ? total.attr("t")() : total);
}

// Checks those that the steps up to `end` read, and lets go of those that no later step does.
void BackwardPass::check_arguments(size_t end) {
  bool has_paused = run_->position() > 0;
  for (const Watched& watched : watched_) {
    if (has_paused && watched.reads.begin < end && watched.version != torch::version_of(watched.tensor)) {
      throw std::runtime_error("a tensor needed for gradient computation has been modified by an inplace operation");
    }
  }
  std::erase_if(watched_, [&](const Watched& watched) { return watched.reads.end <= end; });
}

}  // namespace fulmen::driver
