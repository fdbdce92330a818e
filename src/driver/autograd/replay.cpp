#include "driver/autograd/replay.h"

#include "base/error.h"
#include "driver/autograd/node.h"
#include "passes/uses.h"
#include "torch/arguments.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

Tensors tensors_of(nb::handle sequence) {
  Tensors tensors;
  for (nb::handle item : sequence) tensors.push_back(nb::borrow(item));
  return tensors;
}

Tensors call(const OpRef& op, const Tensors& operands, const Numbers& numbers) {
  // PyTorch differentiates only the in-place form.
  if (op->info->target == "aten::copy") return {operands[0].attr("clone")().attr("copy_")(operands[1])};
  return torch::results_of(*op, torch::PreparedCall(op)([&](size_t i) -> nb::handle { return operands[i]; }, numbers));
}

void call_all(const std::vector<OpRef>& ops, ValueMap<nb::object>& tensors, const Numbers& numbers) {
  for (const OpRef& op : ops) {
    Tensors operands;
    for (const Value& value : op->args.tensors()) operands.push_back(tensors.at(value));
    Tensors made = call(op, operands, numbers);
    for (size_t i = 0; i < made.size(); ++i) tensors.emplace(op->results[i], std::move(made[i]));
  }
}

[[noreturn]] void refuse_lost(const Value& value) {
  throw std::runtime_error(cat("this backward pass needs ", value.name(), " of compiled code, ", value.type(),
                               ", but an input that it comes from has been modified by an inplace operation"));
}

// The backward of a skipped op. It takes the `read` values and a cotangent for each result.
struct SkippedBackward {
  Derivative::Formula formula;
  Numbers numbers;
  Values read;
  Value lost;  // One of those, if any is.

  nb::list operator()(nb::handle saved, nb::handle cotangents) const {
    if (lost) refuse_lost(lost);
    const Values& results = formula.forward.ops[0]->results;
    ValueMap<nb::object> tensors;
    for (size_t i = 0; i < read.size(); ++i) tensors[read[i]] = saved[i];
    for (size_t i = 0; i < formula.forward.outputs.size(); ++i)
      tensors[formula.backward.inputs[i]] =
          cotangents[std::ranges::find(results, formula.forward.outputs[i]) - results.begin()];
    torch::Modes current = torch::Modes::current();
    torch::ModeScope scope(current, current.without_autocast());
    call_all(formula.backward.ops, tensors, numbers);
    Tensors gradients;
    for (const Value& gradient : formula.backward.outputs) gradients.push_back(tensors[gradient]);
    return torch::to_list(gradients);
  }
};

}  // namespace

void accumulate(nb::object& total, nb::object addend) {
  if (!addend.is_valid() || addend.is_none()) return;
  total = total.is_valid() ? torch::bridge().add_gradients(total, addend) : std::move(addend);
}

Replay::Replay(Tape& tape, Tape::Unpacked& unpacked, const IndexSet& unwanted, bool creates_graph)
    : tape_(tape),
      unpacked_(unpacked),
      replayable_(tape.derivative().replayable()),
      partition_(replayable_.partition),
      creates_graph_(creates_graph),
      wanted_(wanted_values(partition_, unwanted)),
      local_(partition_.parts.size()),
      entries_(partition_.parts.size()),
      gradients_(partition_.ports.size()) {
  for (size_t port = 0; port < partition_.ports.size(); ++port) {
    if (partition_.ports[port]) port_of_[partition_.ports[port]] = port;
  }
  for (const OutputMaker& maker : tape.derivative().output_makers()) {
    if (creates_graph) makers_.emplace(maker.result, &maker);
  }
  torch::Modes current = torch::Modes::current();
  torch::ModeScope scope(current, current.without_autocast().with_grad(true));
  run_from_sources(false);
  if (reads_lost_) run_from_sources(true);
  local_.clear();
  recovered_.clear();
  std::erase_if(tensors_, [&](const auto& entry) { return !port_of_.contains(entry.first); });
}

// A write through `data` or NumPy leaves no trace, so it first tries without the inputs that are neither saved nor
// copied.
void Replay::run_from_sources(bool trusts_inputs) {
  tensors_.clear();
  lost_.clear();
  std::ranges::fill(local_, ValueMap<nb::object>());
  for (auto& entries : entries_) entries.clear();
  const Derivative& derivative = tape_.derivative();
  for (size_t place = 0; place < derivative.kept().size(); ++place) {
    const Derivative::Kept& kept = derivative.kept()[place];
    nb::object tensor =
        derivative.replay_sources().values.contains(kept.value) ? tape_.tensor(place, unpacked_) : nb::object();
    if (!tensor.is_valid()) continue;
    if (trusts_inputs || place < derivative.saved_count() || tape_.is_copy(place))
      tensors_[kept.value] = std::move(tensor);
  }
  run_steps();
}

void Replay::run_steps() {
  const ReplaySources& sources = tape_.derivative().replay_sources();
  const std::vector<OpRef>& ops = partition_.opened.ops;
  std::vector<std::vector<size_t>> parts(ops.size());
  for (size_t part = 0; part < partition_.parts.size(); ++part) {
    for (size_t step : partition_.parts[part].steps) parts[step].push_back(part);
  }
  for (size_t step = 0; step < ops.size(); ++step) {
    const OpRef& op = ops[step];
    // A step past the trace's own copies an output.
    if (step < sources.runs.size() && !sources.runs[step]) continue;
    auto is_reached = [&](const Value& result) { return partition_.reached.contains(result); };
    if (std::ranges::any_of(op->results, is_reached)) {
      run(op, parts[step].at(0), tensors_);
      continue;
    }
    run(op, std::nullopt, tensors_);
    for (size_t part : parts[step]) run(op, part, local_[part]);
  }
}

void Replay::run(const OpRef& step, std::optional<size_t> part, ValueMap<nb::object>& results) {
  auto is_whole = [&](const Op& op) {
    return std::ranges::count_if(op.args.tensors(), [&](const Value& operand) { return !fetch(operand); }) == 0;
  };
  // The last step of an output gives way to the op that the program called, whose formula may read other values.
  OpRef op = step;
  if (auto maker = makers_.find(step->result()); maker != makers_.end() && step->results.size() == 1) {
    if (!maker->second->op->is_effectful() && is_whole(*maker->second->op)) op = maker->second->op;
  }
  bool is_tracked = part && !op->no_grad;
  bool is_skipped = !is_whole(*op) || (op->has(kRandom) && !(is_dropout(*op) && fetch(op->results[1])));
  if (is_skipped && !is_tracked) return;
  Tensors operands;
  for (const Value& value : op->args.tensors()) operands.push_back(operand(value, part));
  torch::Modes current = torch::Modes::current();
  torch::ModeScope scope(current, current.with_grad(is_tracked));
  auto results_for = [&](const Tensors& given) { return is_skipped ? skip(op, given) : apply(op, given); };
  Tensors histories;
  for (const Value& result : op->results) {
    auto maker = makers_.find(result);
    bool is_output = is_tracked && maker != makers_.end();
    histories.push_back(is_output ? history_of(partition_.first_output + maker->second->output) : nb::object());
  }
  auto for_python = [&](nb::handle given) { return torch::to_list(results_for(tensors_of(given))); };
  Tensors made = std::ranges::none_of(histories, &nb::object::is_valid)
                     ? results_for(operands)
                     : tensors_of(torch::bridge().through_real_results(
                           nb::cpp_function(for_python), torch::to_list(operands), torch::to_list(histories)));
  for (size_t i = 0; i < made.size(); ++i) results[op->results[i]] = std::move(made[i]);
}

Tensors Replay::apply(const OpRef& op, const Tensors& operands) {
  if (!op->has(kRandom)) return call(op, operands, tape_.numbers());
  const nb::object& mask = tensors_.at(op->results[1]);
  auto number = [&](size_t position) { return torch::to_python(op->args[position], {}, &tape_.numbers()); };
  return {torch::bridge().drop_again(mask, operands[0], number(1), number(2)), mask};
}

Tensors Replay::skip(const OpRef& op, const Tensors& operands) {
  Numbers numbers = tape_.numbers();
  Derivative::Formula formula = tape_.derivative().formula_of(op, numbers);
  SkippedBackward backward{std::move(formula), std::move(numbers)};
  const Values& outputs = backward.formula.forward.outputs;
  Values every = backward.formula.forward.inputs;
  nb::list distinct;
  Values listed = op->args.tensors();
  for (const Value& value : every) distinct.append(operands[std::ranges::find(listed, value) - listed.begin()]);
  nb::list results;
  nb::list constant;
  for (const Value& result : op->results) {
    fetch(result);
    if (std::ranges::count(outputs, result) == 0) constant.append(results.size());
    results.append(tensors_.at(result));
    every.push_back(result);
  }
  SoleUses uses(backward.formula.backward);
  nb::list read;
  for (size_t i = 0; i < every.size(); ++i) {
    if (uses.count(every[i]) == 0) continue;
    read.append(i);
    backward.read.push_back(every[i]);
    if (lost_.contains(every[i])) backward.lost = every[i];
  }
  reads_lost_ |= static_cast<bool>(backward.lost);
  return tensors_of(torch::bridge().skip_op(nb::cpp_function(std::move(backward)), read, results, constant, *distinct));
}

// Sees that `tensors_` has it, and says whether with its values.
bool Replay::fetch(const Value& value) {
  if (tensors_.contains(value)) return !lost_.contains(value);
  nb::object tensor = recover(value);
  if (!tensor.is_valid()) {
    lost_.insert(value);
    TensorType type = torch::evaluate(value.type(), tape_.numbers());
    type.strides.assign(type.rank(), 0);
    tensor = torch::TensorSpec(type).allocate();
  }
  tensors_[value] = std::move(tensor);
  return !lost_.contains(value);
}

// Null if it does not follow from the saved values.
nb::object Replay::recover(const Value& value) {
  Derivative& derivative = tape_.derivative();
  const Recovery& recovery = derivative.recovery();
  if (!recoverable_) {
    ValueSet known;
    for (size_t place = 0; place < derivative.saved_count(); ++place) {
      nb::object tensor = tape_.tensor(place, unpacked_);
      if (!tensor.is_valid()) continue;
      recovered_[derivative.kept()[place].value] = tensor;
      for (Value same = derivative.kept()[place].value; same; same = recovery.original(same)) {
        known.insert(same);
        recovered_.emplace(same, tensor);
      }
    }
    recoverable_ = recovery.reach(std::move(known));
  }
  if (!recoverable_->contains(value)) return {};
  torch::Modes current = torch::Modes::current();
  torch::ModeScope scope(current, current.with_grad(false));
  call_all(recovery.ops_towards(value, [&](const Value& x) { return recovered_.contains(x); }), recovered_,
           tape_.numbers());
  const nb::object& found = recovered_.at(recovery.merged(value));
  return found.is_none() ? found : found.attr("detach")();
}

nb::object Replay::operand(const Value& value, std::optional<size_t> part) {
  if (part && local_[*part].contains(value)) return local_[*part].at(value);
  const nb::object& tensor = tensors_.at(value);
  if (!part) return tensor;
  const ValueMap<Value>& finals = tape_.derivative().replay_sources().finals;
  auto port = port_of_.find(finals.contains(value) ? finals.at(value) : value);
  if (port == port_of_.end()) return tensor;
  if (!partition_.is_input(port->second) && !contains(partition_.parts[*part].reads, port->second)) return tensor;
  nb::object alias = local_[*part][value] = alias_for_part(port->second, tensor);
  if (wanted_.contains(port->first)) entries_[*part].emplace_back(port->second, alias);
  return alias;
}

// Null between parts, and once autograd has freed all that leads there.
nb::object Replay::history_of(size_t port) const {
  if (partition_.is_input(port)) return tape_.history_of(port);
  for (size_t index = tape_.plans().size(); partition_.is_result(port) && index-- > 0;) {
    nb::object history = tape_.node(index) != nullptr ? tape_.node(index)->history_of(port) : nb::none();
    if (!history.is_none()) return history;
  }
  return {};
}

// A second derivative goes on from there through the real input or result.
nb::object Replay::alias_for_part(size_t port, const nb::object& tensor) const {
  nb::object history = history_of(port);
  if (!history.is_valid() && !torch::requires_grad(tensor)) return tensor.attr("detach")().attr("requires_grad_")();
  if (!history.is_valid() || history.is(tensor)) return tensor.attr("view_as")(tensor);
  // The alias has a version of its own, so it must not share memory that the caller may overwrite.
  bool is_callers = partition_.is_input(partition_.root(port));
  return torch::bridge().with_history(history, is_callers ? tensor.attr("detach")().attr("clone")() : tensor);
}

void Replay::advance(const std::vector<bool>& arrived) {
  for (size_t part = partition_.parts.size(); part-- > 0;) {
    const std::optional<size_t>& twin = replayable_.twins[part];
    if (!twin || arrived[*twin]) differentiate(part);
  }
}

void Replay::differentiate(size_t part) {
  Tensors roots;
  Tensors cotangents;
  for (size_t port : partition_.parts[part].gives) {
    if (!gradients_[port].is_valid()) continue;
    roots.push_back(tensors_.at(partition_.ports[port]));
    cotangents.push_back(std::move(gradients_[port]));
  }
  if (roots.empty() || entries_[part].empty()) return;
  nb::list aliases;
  for (const auto& [port, alias] : entries_[part]) aliases.append(alias);
  nb::object found =
      torch::bridge().first_gradients(torch::to_list(roots), torch::to_list(cotangents), aliases, creates_graph_);
  for (size_t i = 0; i < entries_[part].size(); ++i) accumulate(gradients_[entries_[part][i].first], found[i]);
}

}  // namespace fulmen::driver
