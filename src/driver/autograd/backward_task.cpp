#include "driver/autograd/backward_task.h"

#include <nanobind/stl/vector.h>

#include <numeric>

#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

std::unique_lock<std::mutex> lock_without_gil(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock.owns_lock()) return lock;
  nb::gil_scoped_release unlocked;
  lock.lock();
  return lock;
}

// Those of the ports at these edges of a node that autograd will not go on to.
void add_unwanted(const AutogradNode& node, const std::function<bool(size_t port)>& is_asked, IndexSet& unwanted) {
  std::vector<size_t> ports = node.plan().inputs;
  std::ranges::copy(node.plan().results, std::back_inserter(ports));
  std::vector<size_t> edges(ports.size());
  std::iota(edges.begin(), edges.end(), 0);
  std::erase_if(edges, [&](size_t edge) { return !is_asked(ports[edge]); });
  if (edges.empty()) return;
  for (nb::handle edge : torch::bridge().edges_not_taken(node.context, nb::cast(edges)))
    insert(unwanted, ports[nb::cast<size_t>(edge)]);
}

}  // namespace

BackwardTask::BackwardTask(std::shared_ptr<Tape> tape)
    : tape_(std::move(tape)),
      partition_(tape_->derivative().partition()),
      stale_(tape_->stale()),
      arrived_(partition_.parts.size()),
      waiting_(partition_.parts.size()),
      gradients_(partition_.ports.size()) {
  keeps_graph_ = torch::bridge().keeps_graph();
  creates_graph_ = torch::bridge().is_grad_enabled();
  is_partial_ = !torch::bridge().runs_every_node();
  asked_ = is_partial_ && partition_.parts.size() + partition_.views.size() > 1 ? torch::bridge().edges_asked_for()
                                                                                : nb::tuple();
  replays_ = creates_graph_ || has_lost_an_output() || !tape_->derivative().has_right_sizes(tape_->numbers());
  // Asking autograd takes longer than a few generated kernels do.
  bool may_gain = !keeps_graph_ || replays_ || !stale_.empty() || tape_->derivative().calls_library();
  if (is_partial_ && may_gain && !tape_->derivative().sends_messages()) unwanted_ = find_unwanted();
}

// Whether the caller has overwritten an output that compiled code would read and eager would not.
bool BackwardTask::has_lost_an_output() const {
  Derivative& derivative = tape_->derivative();
  return std::ranges::any_of(stale_, [&](size_t place) {
    auto only_reads = [&](const SavedUse& use) { return contains(use.reads, place) && !contains(use.watches, place); };
    return derivative.kept()[place].is_output && std::ranges::any_of(derivative.saved_uses(), only_reads);
  });
}

// Each leaf that `autograd.grad` does want costs a C++ exception to find out, so a few are asked about first.
IndexSet BackwardTask::find_unwanted() const {
  auto among = [&](const std::function<bool(size_t)>& is_asked) {
    IndexSet unwanted;
    for (size_t index = 0; index < tape_->plans().size(); ++index) {
      if (const AutogradNode* node = tape_->node(index)) add_unwanted(*node, is_asked, unwanted);
    }
    return unwanted;
  };
  const IndexSet& telling = tape_->derivative().telling_inputs();
  IndexSet unwanted = among([&](size_t port) { return contains(telling, port); });
  if (!unwanted.empty()) unite(unwanted, among([&](size_t port) { return !contains(telling, port); }));
  return unwanted;
}

Tensors BackwardTask::visit(const AutogradNode& node, Tensors cotangents) {
  std::unique_lock lock = lock_without_gil(mutex_);
  const NodePlan& plan = node.plan();
  arrive(plan, std::move(cotangents));
  IndexSet observed;
  for (size_t i = 0; i < plan.results.size(); ++i) {
    if (is_observed(node, i)) observed.push_back(plan.results[i]);
  }
  if (!observed.empty() || !plan.inputs.empty()) {
    IndexSet stops = observed;
    std::erase_if(stops, [&](size_t port) { return !partition_.views.contains(port); });
    run_arrived(stops);
    finish_inputs(node);
  }
  if (replay_) replay_->advance(arrived_);
  Tensors edges;
  for (size_t port : plan.inputs) edges.push_back(take(port));
  for (size_t port : plan.results) edges.push_back(contains(observed, port) ? take(port) : nb::object());
  edges.resize(edges.size() + plan.links.size());
  return edges;
}

void BackwardTask::arrive(const NodePlan& plan, Tensors cotangents) {
  if (!plan.part) return;
  cotangents.resize(plan.outputs.size());
  for (const nb::object& cotangent : cotangents)
    replays_ |= cotangent.is_valid() && !torch::bridge().is_plain_tensor(cotangent);
  arrived_[*plan.part] = waiting_[*plan.part] = true;
  if (replays_) {
    IndexSet steps = partition_.parts[*plan.part].steps;
    if (!unwanted_.empty()) steps = steps_towards_wanted(partition_, steps, unwanted_);
    tape_->check(steps, stale_);
    if (!replay_) replay_.emplace(*tape_, unpacked_, unwanted_, creates_graph_);
    if (!keeps_graph_) tape_->spend(steps, unpacked_);
  }
  for (size_t i = 0; i < cotangents.size(); ++i)
    accumulate(replay_ ? replay_->gradient(plan.outputs[i]) : gradients_[plan.outputs[i]], std::move(cotangents[i]));
}

bool BackwardTask::is_observed(const AutogradNode& node, size_t result) const {
  return replays_ || asked_.is_none() || partition_.is_input(partition_.root(node.plan().results[result])) ||
         torch::is_true(node.watches[result].attr("is_observed")(asked_));
}

void BackwardTask::run_arrived(const IndexSet& stops) {
  BackwardScope scope{std::exchange(waiting_, std::vector<bool>(waiting_.size())), stops, unwanted_};
  Tensors cotangents(gradients_.size());
  for (const auto& [port, part] : partition_.part_of) {
    if (scope.parts[part]) cotangents[port] = std::move(gradients_[port]);
  }
  if (std::ranges::none_of(cotangents, &nb::object::is_valid)) return;
  Derivative& derivative = tape_->derivative();
  Numbers numbers = tape_->numbers();
  Derivative::Variant& variant = derivative.variant_for(scope, cotangents, numbers);
  Tensors arguments = tape_->arguments(variant, unpacked_);
  if (!keeps_graph_) tape_->spend(variant.compiled.steps, unpacked_);
  for (nb::object& cotangent : cotangents) {
    if (cotangent.is_valid()) arguments.push_back(std::move(cotangent));
  }

  torch::Modes current = torch::Modes::current();
  torch::ModeScope modes(current, current.without_autocast());
  std::optional<Tensors> results = variant.runner.replay(arguments, numbers);
  derivative.note_cuda_graph(results.has_value());
  if (!results && variant.milestones) {
    passes_.push_back(std::make_unique<BackwardPass>(variant.runner.plain(), *variant.milestones, std::move(arguments),
                                                     std::move(numbers)));
    return;
  }
  if (!results) results = variant.runner.plain().run(std::move(arguments), numbers);
  for (size_t i = 0; i < results->size(); ++i)
    accumulate(gradients_[variant.compiled.targets[i]], std::move((*results)[i]));
}

void BackwardTask::finish_inputs(const AutogradNode& node) {
  const std::vector<size_t>& inputs = node.plan().inputs;
  if (inputs.empty() || passes_.empty()) return;
  nb::object edges = node.context.attr("next_functions");
  for (const auto& pass : passes_) {
    Tensors totals(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      nb::object total =
          pass->could_add_to_total(inputs[i]) ? torch::bridge().unobserved_total(edges[i][0]) : nb::none();
      if (!total.is_none()) totals[i] = std::move(total);
    }
    Tensors found = pass->finish(inputs, totals);
    for (size_t i = 0; i < inputs.size(); ++i) accumulate(gradients_[inputs[i]], std::move(found[i]));
  }
}

nb::object BackwardTask::take(size_t port) {
  nb::object gradient = std::move(gradients_[port]);
  if (replay_) accumulate(gradient, std::move(replay_->gradient(port)));
  return gradient;
}

}  // namespace fulmen::driver
