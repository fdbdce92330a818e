#pragma once

#include <span>

#include "kernels/matmul/operands.h"

// How the Hopper matmul divides its work, and how long it takes. `cuda_hopper.inc` explains the terms.
namespace fulmen::kernels {

inline constexpr int64_t kPanelSide = 64;

// What an epilogue does for one element.
struct EpilogueCost {
  double instructions = 0;
  double bytes = 0;  // That it would read and write as a kernel of its own.
};

struct HopperProblem : MatmulSizes {
  bool has_aligned_lines;  // Whether the strides of both operands are multiples of 128 bytes.
  EpilogueCost epilogue;
  double fused_bytes;   // That the kernel reads and writes for one element, apart from a and b.
  double bytes_of_row;  // That a adds to those, for each of its rows.
  int64_t taps = 1;     // Each has the whole K.
  bool is_b_k_major = true;
};

struct HopperTiling {
  int64_t m, n;
  bool is_ping_pong;
  int64_t cluster_m = 1, cluster_n = 1;
  int64_t stages = 0, shared_bytes = 0;
  double time = 0;

  int64_t cluster_blocks() const { return cluster_m * cluster_n; }
  std::string name() const;
};

// With the time that each takes for all of these together. The fastest comes first.
std::vector<HopperTiling> hopper_tilings(std::span<const HopperProblem> problems, const Gpu& gpu);

// Of the problem's epilogue as a kernel of its own.
double separate_epilogue_time(const HopperProblem& problem);

}  // namespace fulmen::kernels
