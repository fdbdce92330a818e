#include "kernels/matmul/hopper_matmul.h"

#include <algorithm>

#include "kernels/matmul/hopper_epilogue.h"
#include "ops/matmul.h"
#include "symbolic/polynomial.h"

namespace fulmen::kernels {
namespace {

constexpr int64_t kLongestSide = 1 << 30;

// With fewer, the estimates do not hold.
constexpr int64_t kLeastRows = 256;
constexpr int64_t kLeastColumns = 64;

// The share of the library's time that a kernel must be estimated to stay under.
constexpr double kMostShare = 0.95;

// Microseconds. A shorter product gains too little for the time that the kernel takes to compile.
constexpr double kLeastTime = 6;

// Without an epilogue, a kernel has to beat the library's tuned algorithm, which also suits its tiles to each number of
// rows. Short products may also run side by side in a CUDA graph.
constexpr double kMostShareWithoutEpilogue = 0.9;
constexpr double kLeastTimeWithoutEpilogue = 40;

// What is loaded ahead for one element has to stay in registers.
constexpr int kMostBytesAhead = 8;

bool is_within(const Expr& size, int64_t least) {
  return size.is_constant() && size.value() >= least && size.value() <= kLongestSide;
}

// TMA takes lines that do not overlap, and that start at multiples of 16 bytes.
bool suits_tma(const Matrix& operand) {
  int along = operand.strides[1] == 1 ? 1 : 0;
  const Expr& length = operand.sizes[along];
  const Expr& stride = operand.strides[1 - along];
  return operand.strides[along] == 1 && is_within(length, 2) && is_within(stride, length.value()) &&
         stride.value() % ops::kHalfAlignment == 0 && content(operand.view->offset) % ops::kHalfAlignment == 0;
}

bool is_possible(const Product& product) {
  const Expr& m = product.input.sizes[0];
  const Expr& n = product.weight.sizes[0];
  bool has_plain_bias = product.bias.view == nullptr || product.bias.strides == Shape{0, 1};
  return (!m.is_constant() || is_within(m, 2)) && is_within(n, kMatmulLanes) && n.value() % kMatmulLanes == 0 &&
         is_within(product.weight.sizes[1], kPanelSide) && suits_tma(product.input) && suits_tma(product.weight) &&
         has_plain_bias;
}

std::optional<size_t> find_epilogue(const Site& site) {
  size_t position = site.position;
  for (size_t later = position + 1; later < std::min(site.launches.size(), position + kReach); ++later) {
    const Launch& launch = site.launches[later];
    if (!launch.can_be_hook() || launch.is_final || !launch.destinations.empty()) continue;
    auto between = std::span(site.launches).subspan(position + 1, later - position - 1);
    bool is_ready = std::ranges::none_of(between, [&](const Launch& other) { return launch.needs(other); });
    if (is_ready && launch.follows(site.op().result()) && epilogue_cost(launch.program)) return later;
  }
  return std::nullopt;
}

void add_epilogue(HopperMatmul& kernel, const Launch& joined, const Launch& epilogue, const Value& product) {
  ValueMap<std::string> handed = {{product, "products"}};
  int bytes_ahead = 0;
  for (const Value& argument : epilogue.arguments) {
    if (argument == product || !epilogue.follows(argument) ||
        (bytes_ahead += item_size(argument.dtype())) > kMostBytesAhead)
      continue;
    handed[argument] = cat("loaded.w", kernel.loaded.size());
    kernel.loaded.push_back({joined.buffer_of(argument), argument.dtype()});
  }
  kernel.epilogue = hook_of(joined, epilogue, Hook::kThread, handed);
  kernel.epilogue->lanes = kMatmulLanes;
  kernel.epilogue->program = with_cheaper_math(std::move(kernel.epilogue->program));
}

// Empty if it would gain too little.
Candidates candidates(const Site& site, const Product& product, std::optional<size_t> epilogue) {
  std::vector<const Launch*> members = {&site.launch()};
  const Value& result = site.op().result();
  if (epilogue) members.push_back(&site.launches[*epilogue]);
  Launch joined = join_launches(members, epilogue && site.readers.at(result) == 1 ? ValueSet{result} : ValueSet{});
  joined.program.kept = result.numel();
  auto kernel = std::make_shared<HopperMatmul>();
  joined.instance = kernel;
  kernel->input = window_of(joined, site.graph, product.input);
  kernel->operands = windows_of(joined, site.graph, product, result);
  if (epilogue) add_epilogue(*kernel, joined, *members[1], result);

  int multiprocessors = site.target.gpu.multiprocessors;
  MatmulSizes sizes = kernel->sizes(guess(product.input.sizes[0]));
  double rival = library_time(sizes, multiprocessors);
  double time = choose_matmul_tiling({&sizes, 1}, multiprocessors).time;
  bool is_faster = epilogue ? time / rival < kMostShare && rival >= kLeastTime
                            : time / rival < kMostShareWithoutEpilogue && rival >= kLeastTimeWithoutEpilogue &&
                                  result.numel().is_constant();
  if (!site.is_forced && !is_faster) return {};

  Candidates all;
  auto add = [&](const std::string& tiling, double estimate) {
    all.push_back({.configuration = tiling,
                   .time = estimate,
                   .absorbed = epilogue ? std::vector{*epilogue} : std::vector<size_t>(),
                   .saved = rival - library_time({sizes.m, sizes.n, sizes.k}, multiprocessors),
                   .build = [joined, kernel, tiling] {
                     kernel->tiling = tiling;
                     return joined;
                   }});
  };
  add("", time);
  if (!site.is_forced) return all;
  for (const MatmulChoice& choice : matmul_tilings({&sizes, 1}, multiprocessors))
    add(choice.tiling.name(), choice.time);
  return all;
}

bool has_estimates(const Product& product) {
  return guess(product.input.sizes[0]) >= kLeastRows && guess(product.weight.sizes[0]) >= kLeastColumns;
}

struct HopperTemplate final : Template {
  HopperTemplate() : Template("hopper_matmul", kKernel) {}

  bool handles(const Op& op) const override { return op.result().device().is_cuda() && is_product(op); }

  Answer propose(const Site& site) const override {
    if (!site.target.gpu.has_wgmma || !site.target.gpu.has_tma) return Refusal{"the GPU lacks wgmma or TMA"};
    std::optional<Product> product = as_dense_product(site.graph, site.op(), site.position);
    if (!product || !ops::is_half_on_gpu(site.op().result()) || !is_possible(*product))
      return Refusal{"it does not take these operands"};
    if (!site.is_forced && !has_estimates(*product)) return Refusal{"M or N is small"};
    // Each block has a fixed share of the tiles, so one that waits for a collective's multiprocessor holds up the
    // whole.
    if (site.has_collectives) return Refusal{"the program has collectives"};
    std::optional<size_t> epilogue = find_epilogue(site);
    Candidates all = candidates(site, *product, epilogue);
    if (all.empty() && epilogue) all = candidates(site, *product, std::nullopt);
    return all.empty() ? Answer(Refusal{"it would gain too little"}) : std::move(all);
  }
};

struct LibraryTemplate final : Template {
  LibraryTemplate() : Template("library_matmul", kLibrary) {}

  bool handles(const Op& op) const override { return ops::is_half_on_gpu(op.result()) && is_product(op); }

  Answer propose(const Site& site) const override {
    std::optional<Product> product = as_dense_product(site.graph, site.op(), site.position);
    if (!product || !has_estimates(*product) || !site.target.gpu.has_wgmma) return Candidates();
    MatmulSizes sizes{guess(product->input.sizes[0]), guess(product->weight.sizes[0]), guess(product->weight.sizes[1])};
    return Candidates{{.time = library_time(sizes, site.target.gpu.multiprocessors)}};
  }
};

}  // namespace

MatmulSizes HopperMatmul::sizes(int64_t m) const {
  const Window& weight = operands.weight;
  auto has_aligned_lines = [](const Window& operand) { return line_stride(operand).value() % kPanelSide == 0; };
  MatmulSizes sizes{m, weight.sizes[0].value(), weight.sizes[1].value(),
                    has_aligned_lines(input) && has_aligned_lines(weight)};
  if (epilogue) sizes.epilogue = epilogue_cost(epilogue->program).value_or(EpilogueCost());
  double item = item_size(weight.dtype);
  sizes.fused_bytes = (epilogue ? sizes.epilogue.bytes - item : 0) + (operands.result.is_stored() ? item : 0);
  return sizes;
}

const Template& hopper_matmul_template() {
  static const HopperTemplate kTemplate;
  return kTemplate;
}

const Template& library_matmul_template() {
  static const LibraryTemplate kTemplate;
  return kTemplate;
}

}  // namespace fulmen::kernels
