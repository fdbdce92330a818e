#include "codegen/cpu/regions.h"

#include <algorithm>

#include "fusion/regions.h"
#include "symbolic/polynomial.h"

namespace fulmen::codegen {
namespace {

using fusion::Program;

// Each region lengthens the compilation, which a small kernel or a small gain would not repay.
constexpr int64_t kLeastElements = 1 << 14;
constexpr int64_t kMostRegions = 32;
constexpr double kLeastSpeedUp = 1.3;

struct Choice {
  std::vector<CpuRegion> regions;
  double cycles = 0;  // For each element.
};

Choice choose(const Program& program, SizeClass& sizes, int64_t& spare_regions, bool is_region) {
  CpuLayout layout = lay_out_for_cpu(program, sizes);
  Choice whole{{{program, layout}}, layout.cycles};
  std::vector<Program> parts = fusion::divide_at_test(program);
  if (parts.empty() && is_region) parts = fusion::divide_by_phase(program);
  if (parts.empty() || std::ssize(parts) - 1 > spare_regions) return whole;
  spare_regions -= std::ssize(parts) - 1;
  Choice divided;
  for (const Program& part : parts) {
    Choice best = choose(part, sizes, spare_regions, true);
    divided.cycles +=
        best.cycles * static_cast<double>(content(part.kept)) / static_cast<double>(content(program.kept));
    std::ranges::move(best.regions, std::back_inserter(divided.regions));
  }
  return divided.cycles * kLeastSpeedUp < whole.cycles ? divided : whole;
}

}  // namespace

std::vector<CpuRegion> choose_regions(const Program& program, SizeClass& sizes) {
  bool is_pointwise = program.reduced == 1 && !program.rows_are_contiguous && program.run == 0;
  if (!is_pointwise || program.kept.range().high < kLeastElements) return {{program, lay_out_for_cpu(program, sizes)}};
  int64_t spare_regions = kMostRegions - 1;
  return choose(program, sizes, spare_regions, false).regions;
}

}  // namespace fulmen::codegen
