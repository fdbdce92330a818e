#include "codegen/cpu/regions.h"

#include <algorithm>

#include "loops/regions.h"
#include "symbolic/polynomial.h"

namespace fulmen::codegen {
namespace {

using loops::Program;

// Each region lengthens the compilation, which a small kernel or a small gain would not repay.
constexpr int64_t kLeastElements = 1 << 14;
constexpr int64_t kMostDivisionsAtTests = 23;
constexpr int64_t kMostDivisionsByPhase = 6;
constexpr int64_t kMostCopiesOfCostlyOps = 16;
constexpr double kLeastSpeedUp = 1.3;

struct Choice {
  std::vector<CpuRegion> regions;
  double cycles = 0;  // For each element.
};

int64_t count_costly_ops(const Program& program) {
  return std::ranges::count_if(program.instructions, [](const loops::Instruction& instruction) {
    return instruction.op != nullptr && instruction.op->is_costly;
  });
}

class Chooser {
 public:
  explicit Chooser(SizeClass& sizes) : sizes_(sizes) {}

  Choice choose(const Program& program, bool is_region) {
    CpuLayout layout = lay_out_for_cpu(program, sizes_);
    Choice whole{{{program, layout}}, layout.cycles};
    std::vector<Program> parts = loops::divide_at_test(program);
    bool by_phase = parts.empty() && is_region;
    if (by_phase) parts = loops::divide_by_phase(program);
    int64_t& spare = by_phase ? spare_for_phases_ : spare_for_tests_;
    int64_t copies = -count_costly_ops(program);
    for (const Program& part : parts) copies += count_costly_ops(part);
    if (parts.empty() || std::ssize(parts) - 1 > spare || copies > spare_copies_) return whole;
    spare -= std::ssize(parts) - 1;
    spare_copies_ -= copies;
    Choice divided;
    for (const Program& part : parts) {
      Choice best = choose(part, true);
      divided.cycles +=
          best.cycles * static_cast<double>(content(part.kept)) / static_cast<double>(content(program.kept));
      std::ranges::move(best.regions, std::back_inserter(divided.regions));
    }
    return divided.cycles * kLeastSpeedUp < whole.cycles ? divided : whole;
  }

 private:
  SizeClass& sizes_;
  // Phases repeat the same code and gain less, so they must not use up the divisions that the tests need.
  int64_t spare_for_tests_ = kMostDivisionsAtTests;
  int64_t spare_for_phases_ = kMostDivisionsByPhase;
  int64_t spare_copies_ = kMostCopiesOfCostlyOps;
};

}  // namespace

std::vector<CpuRegion> choose_regions(const Program& program, SizeClass& sizes) {
  bool is_pointwise = program.reduced == 1 && !program.rows_are_contiguous && program.run == 0;
  if (!is_pointwise || program.kept.range().high < kLeastElements) return {{program, lay_out_for_cpu(program, sizes)}};
  return Chooser(sizes).choose(program, false).regions;
}

}  // namespace fulmen::codegen
