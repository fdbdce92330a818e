#include "driver/autograd/replay.h"

#include "base/error.h"
#include "driver/autograd/node.h"
#include "torch/arguments.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

nb::object with_history(nb::handle history, nb::handle tensor) { return torch::bridge().with_history(history, tensor); }

// Null if autograd has dropped all the nodes that read it.
nb::object history_of_result(const Tape& tape, size_t port) {
  for (size_t index = 0; index < tape.plans().size(); ++index) {
    const std::vector<size_t>& results = tape.plans()[index].results;
    auto found = std::ranges::find(results, port);
    if (found != results.end() && tape.node(index) != nullptr)
      return tape.node(index)->watches[found - results.begin()].attr("history");
  }
  return {};
}

}  // namespace

void accumulate(nb::object& total, nb::object addend) {
  if (!addend.is_valid() || addend.is_none()) return;
  total = total.is_valid() ? torch::bridge().add_gradients(total, addend) : std::move(addend);
}

Replay::Replay(Tape& tape, Tape::Unpacked& unpacked, const IndexSet& unwanted)
    : tape_(tape),
      replayable_(tape.derivative().replayable()),
      partition_(replayable_.partition),
      wanted_(wanted_values(partition_, unwanted)),
      local_(partition_.parts.size()),
      entries_(partition_.parts.size()),
      gradients_(partition_.ports.size()) {
  for (size_t port = 0; port < partition_.ports.size(); ++port) {
    if (partition_.ports[port]) port_of_[partition_.ports[port]] = port;
  }
  torch::Modes current = torch::Modes::current();
  torch::ModeScope scope(current, current.without_autocast().with_grad(true));
  load_sources(unpacked);
  torch::Entered rewound(tape.rewind());
  run_steps();
  local_.clear();
  std::erase_if(tensors_, [&](const auto& entry) { return !port_of_.contains(entry.first); });
}

void Replay::load_sources(Tape::Unpacked& unpacked) {
  const std::vector<Derivative::Kept>& kept = tape_.derivative().kept();
  for (size_t place = 0; place < kept.size(); ++place) {
    const Value& value = kept[place].value;
    nb::object tensor =
        tape_.derivative().replay_sources().values.contains(value) ? tape_.tensor(place, unpacked) : nb::object();
    if (tensor.is_valid()) tensors_[value] = std::move(tensor);
  }
}

void Replay::run_steps() {
  const ReplaySources& sources = tape_.derivative().replay_sources();
  const std::vector<OpRef>& ops = partition_.opened.ops;
  std::vector<std::vector<size_t>> parts(ops.size());
  for (size_t part = 0; part < partition_.parts.size(); ++part) {
    for (size_t step : partition_.parts[part].steps) parts[step].push_back(part);
  }
  bool can_draw = true;
  for (size_t step = 0; step < ops.size(); ++step) {
    const OpRef& op = ops[step];
    // A step past the trace's own copies an output.
    if ((step < sources.runs.size() && !sources.runs[step]) || (op->has(kRandom) && !can_draw)) continue;
    auto is_reached = [&](const Value& result) { return partition_.reached.contains(result); };
    if (std::ranges::any_of(op->results, is_reached)) {
      can_draw &= run(op, parts[step].at(0), tensors_) || !op->has(kRandom);
      continue;
    }
    can_draw &= run(op, std::nullopt, tensors_) || !op->has(kRandom);
    for (size_t part : parts[step]) run(op, part, local_[part]);
  }
}

bool Replay::run(const OpRef& op, std::optional<size_t> part, ValueMap<nb::object>& results) {
  Tensors operands;
  for (const Value& value : op->args.tensors()) operands.push_back(operand(value, part));
  if (!std::ranges::all_of(operands, &nb::object::is_valid)) return false;
  torch::Modes current = torch::Modes::current();
  torch::ModeScope scope(current, current.with_grad(part && !op->no_grad));
  auto tensor = [&](size_t i) -> nb::handle { return operands[i]; };
  bool is_copy = op->info->target == "aten::copy";  // PyTorch differentiates only its in-place form.
  Tensors made = is_copy ? Tensors{operands[0].attr("clone")().attr("copy_")(operands[1])}
                         : torch::results_of(*op, torch::PreparedCall(op)(tensor, tape_.numbers()));
  for (size_t i = 0; i < made.size(); ++i) results[op->results[i]] = std::move(made[i]);
  return true;
}

nb::object Replay::operand(const Value& value, std::optional<size_t> part) {
  if (part && local_[*part].contains(value)) return local_[*part].at(value);
  auto found = tensors_.find(value);
  if (found == tensors_.end()) return {};
  if (!part) return found->second;
  const ValueMap<Value>& finals = tape_.derivative().replay_sources().finals;
  auto port = port_of_.find(finals.contains(value) ? finals.at(value) : value);
  if (port == port_of_.end()) return found->second;
  if (!partition_.is_input(port->second) && !contains(partition_.parts[*part].reads, port->second))
    return found->second;
  nb::object alias = local_[*part][value] = alias_for_part(port->second, found->second);
  if (wanted_.contains(port->first)) entries_[*part].emplace_back(port->second, alias);
  return alias;
}

// A second derivative goes on from there through the real input or result.
nb::object Replay::alias_for_part(size_t port, const nb::object& tensor) const {
  nb::object history = partition_.is_input(port)    ? tape_.history_of(port)
                       : partition_.is_result(port) ? history_of_result(tape_, port)
                                                    : nb::object();
  if (!history.is_valid() || history.is(tensor)) return tensor.attr("view_as")(tensor);
  // The alias has a version of its own, so it must not share memory that the caller may overwrite.
  bool is_callers = partition_.is_input(partition_.root(port));
  return with_history(history, is_callers ? tensor.attr("detach")().attr("clone")() : tensor);
}

void Replay::advance(const std::vector<bool>& arrived, bool creates_graph) {
  for (size_t part = partition_.parts.size(); part-- > 0;) {
    const std::optional<size_t>& twin = replayable_.twins[part];
    if (!twin || arrived[*twin]) differentiate(part, creates_graph);
  }
}

void Replay::differentiate(size_t part, bool creates_graph) {
  Tensors roots;
  Tensors cotangents;
  for (size_t port : partition_.parts[part].gives) {
    if (!gradients_[port].is_valid()) continue;
    auto root = tensors_.find(partition_.ports[port]);
    if (root == tensors_.end()) {
      throw std::runtime_error(
          "this backward pass runs compiled code again, but one of its inputs has since been modified by an inplace "
          "operation, or freed by an earlier backward pass");
    }
    roots.push_back(root->second);
    cotangents.push_back(std::move(gradients_[port]));
  }
  if (roots.empty() || entries_[part].empty()) return;
  nb::list aliases;
  for (const auto& [port, alias] : entries_[part]) aliases.append(alias);
  nb::object found =
      torch::bridge().gradients(torch::to_list(roots), torch::to_list(cotangents), aliases, creates_graph);
  for (size_t i = 0; i < entries_[part].size(); ++i) accumulate(gradients_[entries_[part][i].first], found[i]);
}

}  // namespace fulmen::driver
