#include "kernels/convolution/depthwise_tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codegen/cuda/lanes.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kCacheLineBytes = 128;
constexpr int64_t kSectorBytes = 32;

// The loops are unrolled, and the sums stay in registers.
constexpr int64_t kMostTaps = 49;
constexpr int64_t kMostStride = 4;
constexpr int64_t kMostSpan = 64;
constexpr int64_t kMostResults = 64;
constexpr int64_t kMostRegisters = 224;
constexpr int64_t kOtherRegisters = 28;
constexpr int64_t kRegistersOfMultiprocessor = 1 << 16;
constexpr int64_t kMostResidentBlocks = 6;

constexpr int64_t kGradientBlocksOfMultiprocessor = 4;
constexpr int64_t kLeastPixelsOfPart = 96;

// The first of each makes a tile that is offered even if it does not fit.
constexpr std::array<std::pair<int64_t, int64_t>, 6> kShapes = {{{2, 4}, {4, 7}, {2, 7}, {4, 4}, {1, 8}, {1, 14}}};
constexpr std::array<int64_t, 3> kLanes = {2, 4, 8};

constexpr double kInstructionsOfMultiprocessor = 128 * 1750 * 0.75;  // In a microsecond.
constexpr double kPerInstructionOfThread = 1.5e-3;
constexpr double kPerLoad = 6;  // In instructions.
constexpr double kLaunch = 2;

double real(int64_t count) { return static_cast<double>(count); }

int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

// A thread holds its tile, a line of sources, and the taps or their sums for as long as the tile's rows use them.
int64_t registers_of(const Stencil& stencil, const DepthwiseTile& tile, bool sums_pixels) {
  const auto& [down, across] = stencil.axes;
  int64_t taps = sums_pixels ? stencil.taps() : std::min(tile.rows, down.taps) * across.taps;
  int64_t sources = std::min(across.sources(tile.columns), across.taps * tile.columns);
  return (tile.rows * tile.columns + taps + sources) * tile.lanes + kOtherRegisters;
}

double time_of(const Stencil& stencil, const DepthwiseTile& tile, const Shape& sizes, const Gpu& gpu) {
  const auto& [down, across] = stencil.axes;
  double results = real(tile.rows * tile.columns);
  double loads = real(down.sources(tile.rows) * across.sources(tile.columns));
  double products = results * real(stencil.taps()) / real(down.spread * across.spread);
  double instructions =
      (products + loads + results) * real(tile.lanes) + (loads + results + real(stencil.taps())) * kPerLoad;
  double threads = real(guess(sizes[0]) * divide_up(guess(sizes[1]), tile.rows)) *
                   real(divide_up(guess(sizes[2]), tile.columns) * stencil.channels / tile.lanes);
  double sources_of_result = real(down.stride * across.stride) / real(down.spread * across.spread);
  double bytes = real(guess(product(sizes))) * item_size(stencil.dtype) * (1 + sources_of_result);
  double arithmetic = threads * instructions / (kInstructionsOfMultiprocessor * gpu.multiprocessors);
  return kLaunch + std::hypot(arithmetic, bytes / gpu.bandwidth) + instructions * kPerInstructionOfThread;
}

}  // namespace

int64_t Axis::sources(int64_t results) const {
  return ((results - 1) * stride + (taps - 1) * std::abs(dilation)) / spread + 1;
}

Stencil::Stencil(DType dtype, int64_t channels, const Shape& window, const Args& args)
    : dtype(dtype), channels(channels) {
  for (size_t dim = 0; dim < axes.size(); ++dim) {
    auto number = [&](size_t position) { return args[position].shape()[dim].value(); };
    axes[dim] = {.taps = window[dim].value(), .stride = number(2), .dilation = number(4), .padding = number(3)};
  }
}

Stencil Stencil::transposed() const {
  Stencil other = *this;
  for (Axis& axis : other.axes) axis = {axis.taps, axis.spread, -axis.dilation, -axis.padding, axis.stride};
  return other;
}

// A power of two keeps slabs within cache lines, but a narrow one would waste most of each sector.
int64_t Stencil::slab() const {
  int64_t widest = kCacheLineBytes / item_size(dtype);
  int64_t aligned = std::gcd(channels, widest);
  if (aligned * item_size(dtype) >= kSectorBytes) return aligned;
  while (widest > 2 && channels % widest != 0) widest -= 2;
  return widest;
}

bool Stencil::is_supported() const {
  auto is_short = [](const Axis& axis) {
    return axis.stride <= kMostStride && axis.sources(1) <= kMostSpan && axis.padding <= kMostSpan;
  };
  return channels % 2 == 0 && slab() * item_size(dtype) >= kSectorBytes && taps() <= kMostTaps &&
         std::ranges::all_of(axes, is_short);
}

int64_t Stencil::gradient_parts(int64_t pixels, const Gpu& gpu) const {
  int64_t resident = kGradientBlocksOfMultiprocessor * gpu.multiprocessors * slab() / channels;
  return std::max<int64_t>(1, std::min(resident, pixels / kLeastPixelsOfPart));
}

std::vector<DepthwiseTile> Stencil::tiles(const Shape& sizes, bool sums_pixels, const Gpu& gpu) const {
  std::vector<DepthwiseTile> all;
  for (int64_t lanes : kLanes) {
    if (slab() % lanes != 0 || lanes * item_size(dtype) > codegen::kVectorBytes) continue;
    for (auto [rows, columns] : kShapes) {
      DepthwiseTile tile{round_up(sizes[1] == 1 ? 1 : rows, axes[0].spread), round_up(columns, axes[1].spread), lanes};
      int64_t registers = registers_of(*this, tile, sums_pixels);
      bool fits = tile.rows * tile.columns * lanes <= kMostResults && registers <= kMostRegisters;
      if (!(fits || all.empty()) || std::ranges::count(all, tile.name(), &DepthwiseTile::name) != 0) continue;
      tile.resident_blocks =
          std::clamp<int64_t>(kRegistersOfMultiprocessor / kDepthwiseThreads / registers, 2, kMostResidentBlocks);
      tile.time = time_of(*this, tile, sizes, gpu);
      all.push_back(tile);
    }
  }
  std::ranges::stable_sort(all, {}, &DepthwiseTile::time);
  return all;
}

}  // namespace fulmen::kernels
