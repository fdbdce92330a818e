#include "driver/autograd/tape.h"

#include "base/text.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

constexpr int64_t kMostBytesCopiedForReplay = 256 << 10;

[[noreturn]] void refuse_second_pass() {
  PyErr_SetObject(PyExc_RuntimeError, torch::bridge().second_backward_error().ptr());
  throw nb::python_error();
}

[[noreturn]] void refuse_overwritten(const Value& value) {
  throw std::runtime_error(cat(
      "one of the variables needed for gradient computation has been modified by an inplace operation: ", value.name(),
      " of compiled code, ", value.type()));
}

bool has_history(nb::handle tensor) { return torch::requires_grad(tensor) && !torch::is_true(tensor.attr("is_leaf")); }

bool is_small(nb::handle tensor) { return nb::cast<int64_t>(tensor.attr("nbytes")) <= kMostBytesCopiedForReplay; }

nb::object detached(nb::handle tensor) { return tensor.attr("detach")(); }

}  // namespace

Tape::Tape(std::shared_ptr<Derivative> derivative, const Source& tensor_at, Tensors saved, Numbers numbers)
    : derivative_(std::move(derivative)),
      plans_(derivative_->nodes()),
      nodes_(plans_.size()),
      numbers_(std::move(numbers)),
      histories_(derivative_->partition().first_output) {
  bool has_hooks = torch::bridge().has_saved_tensor_hooks();
  kept_.reserve(derivative_->kept().size());
  for (const Derivative::Kept& plan : derivative_->kept()) {
    size_t place = kept_.size();
    keep(plan, place < saved.size() ? std::move(saved[place]) : tensor_at(plan.input.value_or(0)), has_hooks);
  }
  for (size_t input = 0; input < histories_.size(); ++input) {
    if (!derivative_->partition().ports[input]) continue;
    nb::object tensor = tensor_at(input);
    histories_[input] = has_history(tensor) ? torch::bridge().history_alone(tensor) : tensor;
  }
}

// A tensor with a history is kept without it, since a write could make that history lead back to this tape.
void Tape::keep(const Derivative::Kept& plan, nb::object tensor, bool has_hooks) {
  if (has_hooks) tensor = torch::redeem(std::move(tensor));
  if (!torch::is_tensor(tensor)) {
    kept_.push_back({std::move(tensor)});
    return;
  }
  bool is_for_replay = kept_.size() >= derivative_->saved_count();
  if (plan.input && has_history(tensor)) {
    tensor = detached(tensor);
    // Compiled code does not copy large logits, which as a leaf nobody is likely to overwrite.
    if (!is_for_replay && !plan.is_watched) tensor = tensor.attr("clone")();
  } else if (plan.is_output) {
    tensor = detached(tensor);
  }
  int64_t version = torch::version_of(tensor);
  if (version < 0 && plan.is_watched) {
    PyErr_SetString(PyExc_RuntimeError, "Inference tensors cannot be saved for backward.");
    throw nb::python_error();
  }
  // Hooks are there to free memory, which the model and autograd would not do for these.
  bool stays =
      is_for_replay && (torch::requires_grad(tensor) || nb::isinstance(tensor, torch::bridge().parameter_class));
  bool is_packed = has_hooks && !stays && version >= 0;
  // A replay is slower without an input. Most programs never replay, so only those that have pay for the copy.
  if (is_for_replay && !is_packed && derivative_->has_replayed() && is_small(tensor)) {
    nb::object copy = detached(tensor).attr("clone")();
    kept_.push_back({.tensor = copy, .version = torch::version_of(copy), .is_copy = true});
    return;
  }
  nb::object counter = is_packed && is_for_replay ? torch::bridge().version_alone(tensor) : nb::object();
  kept_.push_back({is_packed ? torch::bridge().pack_saved(tensor) : std::move(tensor), version, is_packed, counter});
}

void Tape::set_node(size_t index, AutogradNode* node) {
  nodes_[index] = node;
  if (node == nullptr && uses_ != nullptr) free_unneeded();
}

bool Tape::is_stale(const Kept& kept) const {
  return kept.tensor.is_valid() && !kept.is_packed && torch::is_tensor(kept.tensor) &&
         torch::version_of(kept.tensor) != kept.version;
}

IndexSet Tape::stale() const {
  IndexSet found;
  for (size_t place = 0; place < derivative_->saved_count(); ++place) {
    if (is_stale(kept_[place])) found.push_back(place);
  }
  return found;
}

nb::object Tape::tensor(size_t kept, Unpacked& unpacked) const {
  Kept found = kept_[kept];
  if (!found.is_packed) return is_stale(found) ? nb::object() : torch::redeem(found.tensor);
  if (found.counter.is_valid() && torch::version_of(found.counter) != found.version) return {};
  if (found.tensor.is_valid() && !unpacked.contains(kept))
    unpacked.emplace(kept, torch::bridge().unpack_saved(found.tensor));
  return found.tensor.is_valid() ? unpacked.at(kept) : nb::object();
}

void Tape::check(const IndexSet& steps, const IndexSet& stale) const {
  auto is_freed = [&](size_t step) { return contains(spent_, step) && contains(derivative_->saving_steps(), step); };
  if (!spent_.empty() && std::ranges::any_of(steps, is_freed)) refuse_second_pass();
  for (size_t place : stale) {
    const Derivative::Kept& plan = derivative_->kept()[place];
    auto watches = [&](size_t step) { return contains(derivative_->saved_uses()[step].watches, place); };
    if (plan.is_watched && std::ranges::any_of(steps, watches)) refuse_overwritten(plan.value);
  }
}

Tensors Tape::arguments(const Derivative::Variant& variant, Unpacked& unpacked) const {
  IndexSet overwritten = stale();
  check(variant.compiled.steps, overwritten);
  Tensors arguments(derivative_->saved_count());
  for (size_t place : variant.reads) {
    const Derivative::Kept& plan = derivative_->kept()[place];
    if (contains(overwritten, place)) refuse_overwritten(plan.value);
    const nb::object& found = arguments[place] = kept_[place].is_packed ? tensor(place, unpacked) : kept_[place].tensor;
    if (!found.is_valid()) refuse_second_pass();
    if (plan.spec && plan.spec->fit(found) == torch::TensorSpec::Fit::kOtherType) {
      throw std::runtime_error(cat("backward needs ", plan.value.name(), " as ", plan.value.type(),
                                   ", but its `data` has been replaced by ", torch::bridge().describe_tensor(found)));
    }
  }
  // Under a checkpoint, it is unpacking that makes the function run again.
  for (size_t place = 0; place < arguments.size() && unpacked.empty() && variant.has_saving_steps; ++place) {
    if (kept_[place].is_packed) tensor(place, unpacked);
  }
  return arguments;
}

void Tape::spend(const IndexSet& steps, Unpacked& unpacked) {
  unite(spent_, steps);
  free_unneeded();
  std::erase_if(unpacked, [&](const auto& entry) { return !kept_[entry.first].tensor.is_valid(); });
}

// Those that have not run, and still can.
std::vector<size_t> Tape::steps_left() const {
  std::vector<size_t> left;
  for (size_t index = 0; index < plans_.size() && spent_.size() < derivative_->steps().size(); ++index) {
    if (nodes_[index] == nullptr || !plans_[index].part) continue;
    const IndexSet& steps = derivative_->partition().parts[*plans_[index].part].steps;
    std::ranges::set_difference(steps, spent_, std::back_inserter(left));
  }
  return left;
}

// Freeing a tensor may drop other nodes of this tape, so the tensors go last.
void Tape::free_unneeded() {
  std::vector<size_t> left = steps_left();
  if (!left.empty() && uses_ == nullptr) uses_ = &derivative_->saved_uses();
  std::erase_if(
      left, [&](size_t step) { return (*uses_)[step].reads.empty() && !contains(derivative_->saving_steps(), step); });
  if (left.empty()) {
    uses_ = nullptr;
    std::vector<Kept> freed = std::exchange(kept_, std::vector<Kept>(kept_.size()));
    Tensors histories = std::exchange(histories_, Tensors(histories_.size()));
    return;
  }
  std::vector<bool> is_needed(kept_.size(), true);  // What no step uses is there for a replay.
  auto mark = [&](size_t step, bool needed) {
    for (size_t place : (*uses_)[step].reads) is_needed[place] = needed;
    for (size_t place : (*uses_)[step].watches) is_needed[place] = needed;
  };
  for (size_t step : derivative_->steps()) mark(step, false);
  for (size_t step : left) mark(step, true);
  std::vector<Kept> freed;
  for (size_t place = 0; place < kept_.size(); ++place) {
    if (!is_needed[place]) freed.push_back(std::exchange(kept_[place], {}));
  }
}

}  // namespace fulmen::driver
