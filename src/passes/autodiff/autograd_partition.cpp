#include "passes/autodiff/autograd_partition.h"

#include <queue>

#include "ops/prims.h"
#include "passes/autodiff/autodiff.h"
#include "passes/autodiff/history.h"

namespace fulmen {
namespace {

bool keeps_history(const Op& op) {
  return op.is(Family::kView) || op.has(kAliases) || op.is(prims::kCopy) || op.is(prims::kOverwrite);
}

class Partitioner {
 public:
  Partitioner(AutogradPartition& partition, const ValueSet& active) : p_(partition), active_(active) {
    for (size_t step = 0; step < p_.opened.ops.size(); ++step) {
      for (const Value& result : p_.opened.ops[step]->results) step_of_[result] = step;
    }
  }

  void run(const Values& returned_views) {
    for (const Value& input : p_.opened.inputs) add_port(active_.contains(input) ? input : Value());
    Values originals = before_overwrites(p_.opened, p_.opened.outputs);
    for (size_t i = 0; i < originals.size(); ++i) add_output(p_.opened.outputs[i], originals[i]);
    add_views(returned_views);
    gather_parts();
    connect_parts();
    sort_parts();
  }

 private:
  using Part = AutogradPartition::Part;

  size_t add_port(const Value& value) {
    if (value) port_of_[value] = p_.ports.size();
    p_.ports.push_back(value);
    return p_.ports.size() - 1;
  }

  // An executor may have given two results one value. Each still needs a step of its own.
  void add_output(const Value& output, const Value& original) {
    Value port = !active_.contains(output) ? Value() : active_.contains(original) ? original : output;
    if (port_of_.contains(port)) {
      Trace scratch = p_.opened.without_ops();
      port = Builder(scratch).emit_one(prims::kCopy, {output, output.strides()});
      step_of_[port] = p_.opened.ops.size();
      p_.opened.ops.push_back(scratch.ops[0]);
    }
    add_port(port);
  }

  // The port that a value is a view of, with the steps between them.
  std::optional<AutogradPartition::View> base_of(Value value) const {
    IndexSet steps;
    do {
      auto step = step_of_.find(value);
      if (step == step_of_.end() || !keeps_history(*p_.opened.ops[step->second])) return std::nullopt;
      insert(steps, step->second);
      value = p_.opened.ops[step->second]->args[0].tensor();
    } while (!port_of_.contains(value));
    return AutogradPartition::View{port_of_.at(value), steps};
  }

  void add_views(const Values& returned) {
    for (const Value& view : returned)
      add_port(active_.contains(view) && !port_of_.contains(view) && base_of(view) ? view : Value());
    for (size_t port = p_.first_view; port < p_.first_inner; ++port) {
      std::optional<AutogradPartition::View> view = p_.ports[port] ? base_of(p_.ports[port]) : std::nullopt;
      if (!view) continue;
      shared_steps_.insert(view->steps.begin(), view->steps.end());
      p_.views.emplace(port, *std::move(view));
    }
  }

  Values active_operands(size_t step) const {
    Values operands = p_.opened.ops[step]->args.tensors();
    std::erase_if(operands, [&](const Value& operand) { return !active_.contains(operand); });
    return operands;
  }

  bool is_on_way_to_view(const Value& value) const {
    return !port_of_.contains(value) && shared_steps_.contains(step_of_.at(value));
  }

  void gather_parts() {
    ValueMap<IndexSet> nearest;
    for (size_t port = p_.first_output; port < p_.first_view; ++port) {
      if (p_.ports[port]) nearest[p_.ports[port]] = {port};
    }
    std::map<IndexSet, size_t> known;
    for (size_t step = p_.opened.ops.size(); step-- > 0;) {
      IndexSet results;
      for (const Value& result : p_.opened.ops[step]->results) {
        auto found = nearest.extract(result);
        if (!found) continue;
        unite(results, found.mapped());
        p_.reached.insert(result);
      }
      if (results.empty()) continue;
      auto [entry, is_new] = known.emplace(results, p_.parts.size());
      if (is_new) p_.parts.push_back({.results = results});
      p_.parts[entry->second].steps.push_back(step);
      part_of_step_[step] = entry->second;
      for (const Value& operand : active_operands(step)) {
        if (!port_of_.contains(operand) && !is_on_way_to_view(operand)) unite(nearest[operand], results);
      }
    }
    for (Part& part : p_.parts) std::ranges::reverse(part.steps);
  }

  void connect_parts() {
    for (size_t index = 0; index < p_.parts.size(); ++index) {
      Part& part = p_.parts[index];
      for (size_t step : IndexSet(part.steps)) {
        for (const Value& operand : active_operands(step)) note_read(index, operand);
      }
    }
    for (size_t port = p_.first_output; port < p_.ports.size(); ++port) {
      if (p_.ports[port] && !p_.views.contains(port))
        insert(p_.parts[p_.part_of[port] = part_of_step_.at(step_of_.at(p_.ports[port]))].gives, port);
    }
  }

  void note_read(size_t index, const Value& operand) {
    Part& part = p_.parts[index];
    if (auto port = port_of_.find(operand); port != port_of_.end() && port->second < p_.first_inner) {
      insert(part.reads, port->second);
    } else if (is_on_way_to_view(operand)) {
      AutogradPartition::View way = base_of(operand).value();  // NOLINT(bugprone-unchecked-optional-access)
      unite(part.steps, way.steps);
      insert(part.reads, way.base);
    } else if (part_of_step_.at(step_of_.at(operand)) != index) {
      insert(part.reads, port != port_of_.end() ? port->second : add_port(operand));
    }
  }

  // Backward runs the parts in reverse, so they stay as close to the program's order as their edges allow.
  void sort_parts() {
    auto sources = [&](size_t index) {
      IndexSet found;
      for (size_t port : p_.parts[index].reads) {
        if (size_t root = p_.root(port); !p_.is_input(root)) insert(found, p_.part_of.at(root));
      }
      return found;
    };
    std::vector<size_t> readers(p_.parts.size());
    for (size_t index = 0; index < p_.parts.size(); ++index) {
      for (size_t source : sources(index)) ++readers[source];
    }
    std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;  // They were found from the last.
    for (size_t index = 0; index < p_.parts.size(); ++index) {
      if (readers[index] == 0) ready.push(index);
    }
    std::vector<size_t> places(p_.parts.size());
    for (size_t place = places.size(); !ready.empty();) {
      size_t index = ready.top();
      ready.pop();
      places[index] = --place;
      unite(p_.parts[index].reach, p_.parts[index].results);
      for (size_t source : sources(index)) {
        unite(p_.parts[source].reach, p_.parts[index].reach);
        if (--readers[source] == 0) ready.push(source);
      }
    }
    std::vector<Part> sorted(p_.parts.size());
    for (size_t index = 0; index < places.size(); ++index) sorted[places[index]] = std::move(p_.parts[index]);
    p_.parts = std::move(sorted);
    for (auto& [port, index] : p_.part_of) index = places[index];
  }

  AutogradPartition& p_;
  const ValueSet& active_;
  ValueMap<size_t> step_of_;
  ValueMap<size_t> port_of_;
  std::unordered_map<size_t, size_t> part_of_step_;
  std::unordered_set<size_t> shared_steps_;
};

}  // namespace

AutogradPartition::AutogradPartition(const Trace& trace, const Values& returned_views, const ValueSet& active)
    : opened(open_for_autodiff(trace)),
      first_output(trace.inputs.size()),
      first_view(first_output + trace.outputs.size()),
      first_inner(first_view + returned_views.size()) {
  Partitioner(*this, active).run(returned_views);
}

size_t AutogradPartition::root(size_t port) const {
  for (auto view = views.find(port); view != views.end(); view = views.find(port)) port = view->second.base;
  return port;
}

ValueSet wanted_values(const AutogradPartition& partition, const IndexSet& unwanted) {
  ValueSet wanted;
  for (size_t port = 0; port < partition.first_inner; ++port) {
    if (partition.ports[port] && !contains(unwanted, port)) wanted.insert(partition.ports[port]);
  }
  for (const OpRef& op : partition.opened.ops) propagate_requires_grad(*op, wanted);
  return wanted;
}

IndexSet steps_towards_wanted(const AutogradPartition& partition, IndexSet steps, const IndexSet& unwanted) {
  ValueSet wanted = wanted_values(partition, unwanted);
  auto is_wanted = [&](const Value& operand) { return wanted.contains(operand); };
  std::erase_if(
      steps, [&](size_t step) { return std::ranges::none_of(partition.opened.ops[step]->args.tensors(), is_wanted); });
  return steps;
}

ScopedTrace::ScopedTrace(const AutogradPartition& partition, const BackwardScope& scope,
                         const Values& cotangents_by_port)
    : trace(partition.opened.without_ops()) {
  IndexSet candidates;
  IndexSet reads;
  for (size_t index = 0; index < scope.parts.size(); ++index) {
    if (!scope.parts[index]) continue;
    unite(candidates, partition.parts[index].steps);
    for (size_t port : partition.parts[index].reads) {
      for (; partition.views.contains(port) && !contains(scope.stops, port); port = partition.views.at(port).base)
        unite(candidates, partition.views.at(port).steps);
      if (!partition.part_of.contains(port) || !scope.parts[partition.part_of.at(port)]) insert(reads, port);
    }
  }
  ValueSet wanted = wanted_values(partition, scope.unwanted);
  trace.inputs.clear();
  trace.outputs.clear();
  for (size_t port : reads) {
    if (!wanted.contains(partition.ports[port])) continue;
    sources.push_back(port);
    trace.inputs.push_back(partition.ports[port]);
  }
  for (size_t step : candidates) trace.ops.push_back(partition.opened.ops[step]);
  for (size_t port = 0; port < cotangents_by_port.size(); ++port) {
    if (!cotangents_by_port[port]) continue;
    trace.outputs.push_back(partition.ports[port]);
    cotangents.push_back(cotangents_by_port[port]);
  }
  History history(trace, trace.outputs, trace.inputs);
  auto used = history.ops.begin();
  for (size_t step : candidates) {
    if (used == history.ops.end() || *used != partition.opened.ops[step]) continue;
    steps.push_back(step);
    ++used;
  }
  trace.ops = std::move(history.ops);
  active = std::move(history.active);
}

}  // namespace fulmen
