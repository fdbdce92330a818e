#pragma once

#include <cstdint>
#include <vector>

namespace fulmen {

// A flow network, solved by Dinic's algorithm.
class MinCut {
 public:
  static constexpr int64_t kInfinite = int64_t{1} << 60;
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;

  int add_node();
  void add_edge(int from, int to, int64_t capacity);

  // For each node, whether it is on the sink's side of the minimum cut that lies closest to the sink.
  std::vector<bool> solve();

 private:
  struct Edge {
    int to;
    int64_t spare;
  };

  void measure_distances();
  bool augment();

  std::vector<Edge> edges_;  // Edge `i ^ 1` is the reverse of edge `i`.
  std::vector<std::vector<int>> outgoing_{2};
  std::vector<int> distance_;  // To the sink, or -1.
  std::vector<std::size_t> cursor_;
};

}  // namespace fulmen
