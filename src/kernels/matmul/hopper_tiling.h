#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// How the Hopper matmul divides its work, and how long it and its rival take. `cuda_matmul.inc` explains the
// terms. Times are in microseconds.
namespace fulmen::kernels {

inline constexpr int64_t kPanelSide = 64;

// What an epilogue does for one element.
struct EpilogueCost {
  double instructions = 0;
  double bytes = 0;  // That it would read and write as a kernel of its own.
};

struct MatmulSizes {
  int64_t m, n, k;
  bool has_aligned_lines;  // Whether the strides of both operands are multiples of 128 bytes.
  EpilogueCost epilogue;
  double fused_bytes;  // That the matmul reads and writes for one element, apart from its operands.
};

struct MatmulTiling {
  int64_t m, n;
  bool is_ping_pong;
  int64_t cluster_m = 1, cluster_n = 1;

  int64_t cluster_blocks() const { return cluster_m * cluster_n; }
  int64_t stages() const;
  int64_t shared_bytes() const;
  std::string name() const;
};

struct MatmulChoice {
  MatmulTiling tiling;
  double time;
};

// Each tiling, with its time for all of these together.
std::vector<MatmulChoice> matmul_tilings(std::span<const MatmulSizes> problems, int multiprocessors);

// The one that takes the least.
MatmulChoice choose_matmul_tiling(std::span<const MatmulSizes> problems, int multiprocessors);

// The time of cuBLASLt, followed by a kernel for the epilogue if there is one.
double library_time(const MatmulSizes& problem, int multiprocessors);

}  // namespace fulmen::kernels
