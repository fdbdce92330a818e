#include "fusion/group.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/interruption.h"
#include "loops/cost.h"
#include "loops/guess.h"
#include "ops/collectives.h"
#include "passes/autodiff/inline_backward.h"

namespace fulmen::fusion {
namespace {

using namespace loops;

// Kernels further apart in the order are not merged. That keeps grouping linear and lifetimes short.
constexpr int kWindow = 96;

// How many later readers of a tensor each of its readers is paired with.
constexpr size_t kSiblings = 4;

struct Group {
  Step step;
  std::vector<int> needs;  // Groups that must run earlier. Some may since have been merged into others.
  double cost = 0;
  int slot = 0;  // In the order.
  int merged_into = kNone;
};

struct Candidate {
  int first, second;
  int64_t shared_bytes;
};

class Grouper {
 public:
  Grouper(const Trace& trace, const Graph& graph) : graph_(graph), group_of_node_(graph.size(), kNone) {
    int last_effect = kNone;
    for (const OpRef& op : trace.ops) {
      if (!graph.owns(*op)) {
        add_foreign(op, last_effect);
      } else if (int node = graph.find(op->result()); graph[node].is_anchor) {
        add_anchor(node);
      }
    }
  }

  std::vector<Step> run() {
    std::vector<Candidate> candidates = list_candidates();
    // One merge can make another possible, as when a norm's sum joins the residual that its output also reads.
    for (bool changed = true; changed;) {
      changed = false;
      for (const Candidate& candidate : candidates) changed |= try_merge(find(candidate.first), find(candidate.second));
    }
    note_refusals();
    std::vector<Step> steps;
    for (int id : order_) {
      if (id != kNone) steps.push_back(std::move(groups_[id].step));
    }
    return steps;
  }

 private:
  int add(Group group, const std::vector<int>& reads) {
    for (int read : reads) {
      if (group_of_node_[read] != kNone) group.needs.push_back(group_of_node_[read]);
    }
    int id = static_cast<int>(groups_.size());
    group.slot = static_cast<int>(order_.size());
    order_.push_back(id);
    groups_.push_back(std::move(group));
    return id;
  }

  void add_foreign(const OpRef& op, int& last_effect) {
    std::vector<int> reads;
    for (const Value& operand : op->args.tensors()) reads.push_back(graph_[graph_.find(operand)].root);
    int id = add({.step = {.op = op}}, reads);
    if (is_barrier(*op) || collectives::brackets_reduction(*op))
      order_.insert(order_.end(), kWindow, kNone);  // Out of reach for every merge.
    for (const Value& result : op->results) group_of_node_[graph_.find(result)] = id;
    if (!op->is_effectful()) return;
    if (last_effect != kNone) groups_[id].needs.push_back(last_effect);
    last_effect = id;
  }

  void add_anchor(int node) {
    check_for_interruption();
    Group group{.step = {.members = {node}, .lowered = lower(graph_, {node})}};
    const Lowered& lowered = group.step.lowered;
    FULMEN_CHECK(lowered.refusal == nullptr, "cannot lower ", print(*graph_[node].op), ": ", lowered.refusal);
    group.cost = cost_of(lowered.program);
    group_of_node_[node] = add(std::move(group), graph_[node].reads);
  }

  int find(int id) const {
    while (groups_[id].merged_into != kNone) id = groups_[id].merged_into;
    return id;
  }

  // Producers with their readers, and readers of one tensor with each other.
  std::vector<Candidate> list_candidates() const {
    std::vector<Candidate> candidates;
    auto propose = [&](int first, int second, int64_t bytes) {
      Candidate candidate{group_of_node_[first], group_of_node_[second], bytes};
      if (candidate.second - candidate.first <= kWindow) candidates.push_back(candidate);
    };
    for (int id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      std::vector<int> readers(node.readers.rbegin(), node.readers.rend());
      for (size_t position = 0; position < readers.size(); ++position) {
        if (node.is_anchor) propose(id, readers[position], 2 * node.bytes());
        for (size_t other = position + 1; other < std::min(readers.size(), position + 1 + kSiblings); ++other) {
          if (is_substantial(id, readers[position])) propose(readers[position], readers[other], node.bytes());
        }
      }
    }
    std::ranges::sort(candidates, {}, [](const Candidate& candidate) {
      return std::tuple(-candidate.shared_bytes, candidate.second - candidate.first, candidate.first);
    });
    return candidates;
  }

  // Sharing a small table is no reason to tie together kernels from different parts of a model.
  bool is_substantial(int read, int reader) const {
    const Program& program = groups_[group_of_node_[reader]].step.lowered.program;
    return graph_[read].likely_numel * 4 >= guess(program.kept) * guess(program.reduced);
  }

  bool try_merge(int first, int second) {
    if (groups_[first].slot > groups_[second].slot) std::swap(first, second);
    if (first == second || refusals_.contains({first, second})) return false;
    const char* refusal = merge(first, second);
    if (refusal != nullptr) refusals_[{first, second}] = refusal;
    return refusal == nullptr;
  }

  // Gives the reason if it does not merge them.
  const char* merge(int first, int second) {
    const Group& early = groups_[first];
    const Group& late = groups_[second];
    if (late.slot - early.slot > kWindow) return "they are far apart";
    std::vector<bool> follows = followers(early.slot, late.slot);
    bool has_detour = std::ranges::any_of(late.needs, [&](int need) {
      int distance = groups_[find(need)].slot - early.slot;
      return distance > 0 && follows[distance];
    });
    if (has_detour) return "something else must run between them";
    if (would_hold_memory(early, late, follows)) return "a large tensor would be freed later";

    check_for_interruption();
    Group merged;
    std::ranges::merge(early.step.members, late.step.members, std::back_inserter(merged.step.members));
    merged.step.lowered = lower(graph_, merged.step.members);
    if (merged.step.lowered.refusal != nullptr) return merged.step.lowered.refusal;
    merged.cost = cost_of(merged.step.lowered.program);
    if (merged.cost >= early.cost + late.cost) return "one kernel would be slower";
    for (const Group* part : {&early, &late}) {
      for (int need : part->needs) {
        need = find(need);
        if (need != first && need != second && std::ranges::count(merged.needs, need) == 0)
          merged.needs.push_back(need);
      }
    }
    int id = static_cast<int>(groups_.size());
    groups_.push_back(std::move(merged));
    reorder(groups_[first].slot, follows, id);
    for (int part : {first, second}) groups_[part] = {.merged_into = id};
    return nullptr;
  }

  // A merge delays the first half and all that follows from it. Sharing something small is not worth keeping a large
  // tensor alive while other library calls run.
  bool would_hold_memory(const Group& early, const Group& late, const std::vector<bool>& follows) const {
    int64_t shared = 0;
    for (const std::vector<int>* touched : {&early.step.lowered.arguments, &early.step.lowered.results}) {
      for (int node : *touched) {
        if (std::ranges::count(late.step.lowered.arguments, node) > 0)
          shared = std::max(shared, graph_[node].likely_numel);
      }
    }
    bool is_held = false;
    for (size_t distance = 0; distance < follows.size(); ++distance) {
      int id = order_[early.slot + distance];
      if (id == kNone) continue;
      const Step& step = groups_[id].step;
      if (!follows[distance] && is_held && step.op != nullptr) return true;
      is_held |= follows[distance] &&
                 std::ranges::any_of(step.lowered.arguments, [&](int node) { return graph_[node].dwarfs(shared); });
    }
    return false;
  }

  // For each slot in [begin, end), whether its group is or depends on the one at `begin`.
  std::vector<bool> followers(int begin, int end) const {
    std::vector<bool> follows(end - begin);
    follows[0] = true;
    for (int slot = begin + 1; slot < end; ++slot) {
      if (order_[slot] == kNone) continue;
      follows[slot - begin] = std::ranges::any_of(groups_[order_[slot]].needs, [&](int need) {
        int distance = groups_[find(need)].slot - begin;
        return distance >= 0 && follows[distance];
      });
    }
    return follows;
  }

  // Puts the merged group after the steps between its halves, except those that need the first half.
  void reorder(int begin, const std::vector<bool>& follows, int merged) {
    std::vector<int> before = {kNone};
    std::vector<int> after = {merged};
    for (size_t distance = 1; distance < follows.size(); ++distance) {
      (follows[distance] ? after : before).push_back(order_[begin + distance]);
    }
    before.insert(before.end(), after.begin(), after.end());
    for (int id : before) {
      if (id != kNone) groups_[id].slot = begin;
      order_[begin++] = id;
    }
  }

  void note_refusals() {
    for (const auto& [pair, reason] : refusals_) {
      auto [first, second] = pair;
      if (find(first) != first || find(second) != second) continue;
      const Value& other = graph_[groups_[first].step.lowered.results[0]].value;
      groups_[second].step.refusals.push_back(cat("not merged with the kernel of ", other.name(), ": ", reason));
    }
  }

  const Graph& graph_;
  std::vector<Group> groups_;
  std::vector<int> order_;  // A topological order of the groups, with kNone in the slots that merging has freed.
  std::vector<int> group_of_node_;
  std::map<std::pair<int, int>, const char*> refusals_;
};

}  // namespace

std::vector<Step> group(const Trace& trace, const Graph& graph) { return Grouper(trace, graph).run(); }

}  // namespace fulmen::fusion
