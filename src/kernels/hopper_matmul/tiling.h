#pragma once

#include <span>

#include "kernels/template.h"

// How the Hopper matmul divides its work, and how long it takes. `cuda_work.inc` explains the terms.
namespace fulmen::kernels {

inline constexpr int64_t kPanelSide = 64;

// Their table is in shared memory.
inline constexpr int64_t kMostGroups = 1024;

// What an epilogue does for one element.
struct EpilogueCost {
  double instructions = 0;
  double bytes = 0;  // That it would read and write as a kernel of its own.
};

// One launch of the kernel, with a likely value for each symbolic size.
struct HopperProblem {
  // With two weights, each column of either counts as one, with half of the epilogue.
  struct Member {
    int64_t m, n, matrices;
    double steps;
    double instructions;                    // Of the epilogue, for one element.
    double bytes_of_row, bytes_of_weights;  // That it reads and writes in all.

    void fields(Fields& f) { f(m, n, matrices, steps, instructions, bytes_of_row, bytes_of_weights); }
  };
  std::vector<Member> members;

  bool has_aligned_lines = true;  // Whether the strides of all operands are multiples of 128 bytes.
  bool is_b_k_major = true;
  int64_t weights = 1, mirror = 0;
  int64_t loaded_registers = 0;  // For the epilogue.
  int64_t groups = 0;
  bool has_groups_of_rows = false;
  int64_t most_splits = 1;

  void fields(Fields& f) {
    f(members, has_aligned_lines, is_b_k_major, weights, mirror, loaded_registers, groups, has_groups_of_rows,
      most_splits);
  }
};

struct HopperTiling {
  int64_t m, n;
  bool is_ping_pong;
  int64_t cluster_m = 1, cluster_n = 1, splits = 1;
  int64_t stages = 0, shared_bytes = 0;
  double time = 0;

  int64_t cluster_blocks() const { return cluster_m * cluster_n * splits; }
  std::string name() const;
};

// With the time that each takes for all of these, which differ only in their sizes. The fastest comes first.
std::vector<HopperTiling> hopper_tilings(std::span<const HopperProblem> problems, const Gpu& gpu);

// Of a matmul with aligned operands and no epilogue, in the best tiling. Unless `parts` is 0, it is a matmul in parts.
double hopper_time(int64_t m, int64_t n, int64_t k, int64_t parts, const Gpu& gpu);

// Of an epilogue as a kernel of its own.
double separate_epilogue_time(const EpilogueCost& cost, double elements);

}  // namespace fulmen::kernels
