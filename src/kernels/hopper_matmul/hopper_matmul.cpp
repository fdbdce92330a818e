#include "kernels/hopper_matmul/hopper_matmul.h"

#include <algorithm>

#include "kernels/hopper_matmul/epilogue.h"
#include "kernels/matmul/library.h"
#include "ops/matmul.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kLeastMeasuredN = 32;

struct Caution {
  double margin;  // The estimate is divided by this, so that its error does not decide.
  double
      least_time;  // Of the library. A shorter matmul gains too little for the time that the kernel takes to compile.
};
constexpr Caution kWithEpilogue = {0.95, 6};

// Alone it has to beat the library's tuned algorithm. Short calls may also run side by side in a CUDA graph.
constexpr Caution kAlone = {0.9, 40};

// A call of cuDNN takes the host much longer than a launch does.
constexpr Caution kForConvolution = {1, 6};

// What is loaded ahead for one of a thread's columns has to stay in registers.
constexpr int kRowsOfThread = 4;
constexpr int kMostBytesAhead = 32;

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
  if (!is_fixed_side(matmul.k(), 2)) return Refusal{"K is symbolic, or below 2"};
  // No GPU has the memory for 2^31 such rows.
  if (!matmul.m().is_constant() && std::max(matmul.n().value(), matmul.k().value()) < kPanelSide)
    return Refusal{cat("M is symbolic, and N and K are below ", kPanelSide)};
  if (matmul.bias.view != nullptr && matmul.bias.strides != Shape{0, 1})
    return Refusal{"the bias is not a dense vector"};
  // Each block has a fixed share of the tiles, so one that waits for a collective's multiprocessor holds up the whole.
  if (site.has_collectives) return Refusal{"the program has collectives"};
  if (!site.is_forced && (guess(matmul.m()) < kLeastLargeM || guess(matmul.n()) < kLeastMeasuredN))
    return Refusal{"it has not been measured with so small an M or N"};
  return std::nullopt;
}

Launch join(const MatmulGroup& group, const Operands& matmul, const std::shared_ptr<HopperMatmul>& kernel) {
  const Launch* epilogue = group.epilogue();
  if (epilogue == nullptr) return group.join(kernel);
  EpilogueIndices indices(epilogue->program, matmul.n());
  bool sums = epilogue->program.reduced != 1;
  Values ahead;
  ValueMap<std::string> handed;
  int bytes = 0;
  for (const Value& argument : epilogue->arguments) {
    bool is_of_columns = epilogue->reads_only_at(argument, indices.column);
    if (argument == matmul.result.view->value) continue;
    if (!is_of_columns && !epilogue->reads_only_at(argument, indices.element)) continue;
    int needed = item_size(argument.dtype()) * (is_of_columns ? 1 : kRowsOfThread);
    if (bytes + needed > kMostBytesAhead) continue;
    bytes += needed;
    handed[argument] = cat("loaded.w", ahead.size(), is_of_columns || sums ? "" : "[v]");
    ahead.push_back(argument);
    kernel->loaded.push_back({{.dtype = argument.dtype()}, is_of_columns});
  }
  Launch joined = group.join(kernel, std::move(handed));
  for (size_t position = 0; position < ahead.size(); ++position)
    kernel->loaded[position].window.buffer = joined.buffer_of(ahead[position]);
  Hook& hook = kernel->epilogue.value();
  hook.lanes = kEpilogueLanes;
  if (sums) hook.scope = Hook::kWarp;
  return joined;
}

// Empty if the matmul is too short.
Candidates candidates(const Site& site, const Operands& matmul, const MatmulGroup& group,
                      const std::optional<ImplicitRows>& windows, double library_time) {
  auto kernel = std::make_shared<HopperMatmul>();
  kernel->windows = windows;
  Launch joined = join(group, matmul, kernel);
  HopperProblem problem = kernel->problem(guess(matmul.m()));
  double saved = separate_epilogue_time(problem);
  Caution caution = windows ? kForConvolution : kernel->epilogue ? kWithEpilogue : kAlone;
  if (!site.is_forced && library_time + saved < caution.least_time) return {};
  Candidates all;
  auto add = [&](const std::string& tiling, double time) {
    all.push_back({.configuration = tiling,
                   .time = time / caution.margin,
                   .absorbed = group.absorbed(),
                   .saved = saved,
                   .place = group.place(),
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
    if (!suits_tma(matmul.a) || !suits_tma(matmul.b))
      return Refusal{"an operand's lines do not start at multiples of 16 bytes"};
    return propose_hopper(site, matmul, std::nullopt, library_time(matmul.sizes(), site.target.gpu));
  }
};

}  // namespace

Answer propose_hopper(const Site& site, const Operands& matmul, const std::optional<ImplicitRows>& windows,
                      double library_time) {
  if (std::optional<Refusal> refused = refusal(site, matmul)) return *refused;
  MatmulGroup group(site, matmul);
  group.add_late_epilogue(
      [&](const Launch& launch) { return can_be_epilogue(launch, site.op().result(), matmul.n()); });
  if (site.is_forced) return candidates(site, matmul, group, windows, library_time);
  Candidates all = group.epilogue() != nullptr ? candidates(site, matmul, group, windows, library_time) : Candidates();
  // The library suits its tiles to each value of a symbolic M.
  if (matmul.m().is_constant()) {
    for (Candidate& alone : candidates(site, matmul, MatmulGroup(site, matmul), windows, library_time)) {
      if (!all.empty()) alone.configuration = "without-epilogue";
      all.push_back(std::move(alone));
    }
  }
  if (!all.empty()) return all;
  return Refusal{matmul.m().is_constant() || group.epilogue() != nullptr
                     ? "it is too short to repay compiling a kernel"
                     : "M is symbolic, and there is no epilogue to gain from"};
}

HopperProblem HopperMatmul::problem(int64_t m) const {
  const Window& b = matmuls[0].b;
  auto has_aligned_lines = [](const Window& operand) { return line_stride(operand).value() % kPanelSide == 0; };
  HopperProblem problem{{b.dtype, m, b.sizes[0].value(), b.sizes[1].value()},
                        has_aligned_lines(a) && has_aligned_lines(b)};
  problem.is_b_k_major = is_k_major(b);
  problem.bytes_of_row = static_cast<double>(problem.k * item_size(b.dtype));
  if (windows) {
    problem.taps = windows->taps();
    int64_t pixels = 1;
    for (const ImageWindows::Axis& axis : windows->axes) pixels *= std::min(axis.taps, axis.stride);
    problem.bytes_of_row =
        static_cast<double>(pixels * std::min(problem.k, line_stride(a).value()) * item_size(b.dtype));
  }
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
