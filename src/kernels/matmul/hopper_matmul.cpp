#include "kernels/matmul/hopper_matmul.h"

#include <algorithm>

#include "kernels/matmul/hopper_epilogue.h"
#include "kernels/matmul/library.h"
#include "ops/matmul.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kLeastMeasuredN = 64;

struct Caution {
  double margin;  // The estimate is divided by this, so that its error does not decide.
  double
      least_time;  // Of the library. A shorter matmul gains too little for the time that the kernel takes to compile.
};
constexpr Caution kWithEpilogue = {0.95, 6};

// Alone it has to beat the library's tuned algorithm. Short calls may also run side by side in a CUDA graph.
constexpr Caution kAlone = {0.9, 40};

// What is loaded ahead for one element has to stay in registers.
constexpr int kMostBytesAhead = 8;

// TMA takes lines that do not overlap, and that start at multiples of 16 bytes.
bool suits_tma(const Matrix& operand) {
  int along = is_k_major(operand) ? 1 : 0;
  const Expr& length = operand.sizes[along];
  const Expr& stride = line_stride(operand);
  return operand.strides[along] == 1 && is_fixed_side(length, 2) && is_fixed_side(stride, length.value()) &&
         stride.value() % ops::kHalfAlignment == 0 && content(operand.view->offset) % ops::kHalfAlignment == 0;
}

std::optional<Refusal> refusal(const Site& site, const Operands& matmul) {
  if (!site.target.gpu.has_wgmma || !site.target.gpu.has_tma) return Refusal{"the GPU lacks wgmma or TMA"};
  if (!is_half(matmul.dtype()) || matmul.packing) return Refusal{"the operands are not of a half type"};
  if (matmul.m().is_constant() && !is_fixed_side(matmul.m(), 2)) return Refusal{"M is below 2, or huge"};
  if (!is_fixed_side(matmul.n()) || matmul.n().value() % kEpilogueLanes != 0)
    return Refusal{cat("N is not a fixed multiple of ", kEpilogueLanes)};
  if (!is_fixed_side(matmul.k(), kPanelSide)) return Refusal{cat("K is symbolic, or below ", kPanelSide)};
  if (!suits_tma(matmul.a) || !suits_tma(matmul.b))
    return Refusal{"an operand's lines do not start at multiples of 16 bytes"};
  if (matmul.bias.view != nullptr && matmul.bias.strides != Shape{0, 1})
    return Refusal{"the bias is not a dense vector"};
  // Each block has a fixed share of the tiles, so one that waits for a collective's multiprocessor holds up the whole.
  if (site.has_collectives) return Refusal{"the program has collectives"};
  if (!site.is_forced && (guess(matmul.m()) < kLeastLargeM || guess(matmul.n()) < kLeastMeasuredN))
    return Refusal{"it has not been measured with so small an M or N"};
  return std::nullopt;
}

bool can_be_epilogue(const Launch& launch) {
  return !launch.is_final && launch.destinations.empty() && epilogue_cost(launch.program);
}

Launch join(const MatmulGroup& group, const Value& result, const std::shared_ptr<HopperMatmul>& kernel) {
  Values ahead;
  ValueMap<std::string> handed;
  int bytes = 0;
  for (const Value& argument : group.epilogue() != nullptr ? group.epilogue()->arguments : Values()) {
    if (argument == result || !group.epilogue()->follows(argument)) continue;
    if ((bytes += item_size(argument.dtype())) > kMostBytesAhead) break;
    handed[argument] = cat("loaded.w", ahead.size());
    ahead.push_back(argument);
  }
  Launch joined = group.join(kernel, std::move(handed));
  for (const Value& argument : ahead) kernel->loaded.push_back({joined.buffer_of(argument), argument.dtype()});
  if (kernel->epilogue) {
    kernel->epilogue->lanes = kEpilogueLanes;
    kernel->epilogue->program = with_cheaper_math(std::move(kernel->epilogue->program));
  }
  return joined;
}

// Empty if the matmul is too short.
Candidates candidates(const Site& site, const Operands& matmul, const MatmulGroup& group) {
  auto kernel = std::make_shared<HopperMatmul>();
  Launch joined = join(group, site.op().result(), kernel);
  HopperProblem problem = kernel->problem(guess(matmul.m()));
  double saved = separate_epilogue_time(problem);
  Caution caution = kernel->epilogue ? kWithEpilogue : kAlone;
  if (!site.is_forced && library_time(problem, site.target.gpu) + saved < caution.least_time) return {};
  Candidates all;
  auto add = [&](const std::string& tiling, double time) {
    all.push_back({.configuration = tiling,
                   .time = time / caution.margin,
                   .absorbed = group.absorbed(),
                   .saved = saved,
                   .build = [joined, kernel, tiling] {
                     kernel->tiling = tiling;
                     return joined;
                   }});
  };
  std::vector<HopperTiling> tilings = hopper_tilings({&problem, 1}, site.target.gpu);
  add("", tilings[0].time);
  for (const HopperTiling& tiling : site.is_forced ? tilings : std::vector<HopperTiling>())
    add(tiling.name(), tiling.time);
  return all;
}

struct HopperMatmulTemplate final : MatmulTemplate {
  HopperMatmulTemplate() : MatmulTemplate("hopper_matmul", kKernel, Device::kCuda) {}

  Answer propose_for(const Site& site, const Operands& matmul) const override {
    if (std::optional<Refusal> refused = refusal(site, matmul)) return *refused;
    MatmulGroup group(site, matmul);
    group.add_epilogue(can_be_epilogue);
    if (site.is_forced) return candidates(site, matmul, group);
    Candidates all = group.epilogue() != nullptr ? candidates(site, matmul, group) : Candidates();
    // The library suits its tiles to each value of a symbolic M.
    if (matmul.m().is_constant()) {
      for (Candidate& alone : candidates(site, matmul, MatmulGroup(site, matmul))) {
        if (!all.empty()) alone.configuration = "without-epilogue";
        all.push_back(std::move(alone));
      }
    }
    if (!all.empty()) return all;
    return Refusal{matmul.m().is_constant() || group.epilogue() != nullptr
                       ? "the matmul is too short to repay compiling a kernel"
                       : "M is symbolic, and there is no epilogue to gain from"};
  }
};

}  // namespace

HopperProblem HopperMatmul::problem(int64_t m) const {
  const Window& b = matmuls[0].b;
  auto has_aligned_lines = [](const Window& operand) { return line_stride(operand).value() % kPanelSide == 0; };
  HopperProblem problem{{b.dtype, m, b.sizes[0].value(), b.sizes[1].value()},
                        has_aligned_lines(a) && has_aligned_lines(b)};
  if (epilogue) problem.epilogue = epilogue_cost(epilogue->program).value_or(EpilogueCost());
  double item = item_size(b.dtype);
  problem.fused_bytes = (epilogue ? problem.epilogue.bytes - item : 0) + (matmuls[0].result.is_stored() ? item : 0);
  return problem;
}

const Template& hopper_matmul_template() {
  static const HopperMatmulTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
