#include "base/min_cut.h"

#include <algorithm>

#include "base/interruption.h"

namespace fulmen {

int MinCut::add_node() {
  outgoing_.emplace_back();
  return static_cast<int>(outgoing_.size()) - 1;
}

void MinCut::add_edge(int from, int to, int64_t capacity) {
  outgoing_[from].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({to, capacity});
  outgoing_[to].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({from, 0});
}

void MinCut::measure_distances() {
  distance_.assign(outgoing_.size(), -1);
  distance_[kSink] = 0;
  std::vector<int> queue = {kSink};
  for (size_t next = 0; next < queue.size(); ++next) {
    int node = queue[next];
    for (int edge : outgoing_[node]) {
      int from = edges_[edge].to;
      if (edges_[edge ^ 1].spare == 0 || distance_[from] >= 0) continue;
      distance_[from] = distance_[node] + 1;
      queue.push_back(from);
    }
  }
}

bool MinCut::augment() {
  std::vector<int> path;
  for (int node = kSource; node != kSink; node = path.empty() ? kSource : edges_[path.back()].to) {
    size_t& next = cursor_[node];
    auto leads_on = [&](int edge) {
      return edges_[edge].spare > 0 && distance_[edges_[edge].to] == distance_[node] - 1;
    };
    while (next < outgoing_[node].size() && !leads_on(outgoing_[node][next])) ++next;
    if (next < outgoing_[node].size()) {
      path.push_back(outgoing_[node][next]);
      continue;
    }
    if (path.empty()) return false;
    distance_[node] = -1;  // A dead end.
    path.pop_back();
  }
  int64_t flow = kInfinite;
  for (int edge : path) flow = std::min(flow, edges_[edge].spare);
  for (int edge : path) {
    edges_[edge].spare -= flow;
    edges_[edge ^ 1].spare += flow;
  }
  return true;
}

std::vector<bool> MinCut::solve() {
  for (measure_distances(); distance_[kSource] >= 0; measure_distances()) {
    cursor_.assign(outgoing_.size(), 0);
    while (augment()) check_for_interruption();
  }
  std::vector<bool> with_sink;
  with_sink.reserve(distance_.size());
  for (int distance : distance_) with_sink.push_back(distance >= 0);
  return with_sink;
}

}  // namespace fulmen
