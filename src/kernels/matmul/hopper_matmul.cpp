#include "kernels/matmul/hopper_matmul.h"

#include <algorithm>

#include "loops/guess.h"
#include "kernels/matmul/matmul_epilogue.h"
#include "kernels/matmul/products.h"
#include "kernels/matmul/small_products.h"
#include "ops/collectives.h"
#include "ops/matrix_product.h"
#include "symbolic/polynomial.h"

namespace fulmen::fusion {
namespace {

constexpr int kHopper = 90;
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

class MatmulFuser {
 public:
  MatmulFuser(Launches& launches, const Graph& graph, const Values& outputs, MatmulTarget target)
      : launches_(launches), graph_(graph), target_(target), readers_(count_readers(launches, graph, outputs)) {}

  void fuse_at(size_t position) {
    std::optional<Product> product = as_dense_product(graph_, *launches_[position].op, position);
    if (!product || !is_possible(*product)) return;
    if (std::optional<size_t> epilogue = find_epilogue(position);
        epilogue && replace(*product, &launches_[*epilogue])) {
      launches_[*epilogue] = {};
      return;
    }
    replace(*product, nullptr);
  }

 private:
  std::optional<size_t> find_epilogue(size_t position) const {
    for (size_t later = position + 1; later < std::min(launches_.size(), position + kReach); ++later) {
      const Launch& launch = launches_[later];
      if (!launch.can_be_part() || launch.is_final || !launch.destinations.empty()) continue;
      auto between = std::span(launches_).subspan(position + 1, later - position - 1);
      bool is_ready = std::ranges::none_of(between, [&](const Launch& other) { return launch.needs(other); });
      if (is_ready && follows(launch, launches_[position].results[0]) && epilogue_cost(launch.program)) return later;
    }
    return std::nullopt;
  }

  bool replace(const Product& product, const Launch* epilogue) {
    Launch joined = join(product, epilogue);
    if (!target_.is_forced && !is_faster(joined.program)) return false;
    launches_[product.position] = std::move(joined);
    return true;
  }

  bool is_faster(const Program& program) const {
    MatmulSizes sizes = matmul_sizes(program, guess(program.windows[kInputWindow].sizes[0]));
    if (sizes.m < kLeastRows || sizes.n < kLeastColumns) return false;
    double rival = library_time(sizes, target_.multiprocessors);
    double share = choose_matmul_tiling({&sizes, 1}, target_.multiprocessors).time / rival;
    if (!program.parts.empty()) return share < kMostShare && rival >= kLeastTime;
    return share < kMostShareWithoutEpilogue && rival >= kLeastTimeWithoutEpilogue && program.kept.is_constant();
  }

  Launch join(const Product& product, const Launch* epilogue) const {
    std::vector<const Launch*> members = {&launches_[product.position]};
    const Value& result = members[0]->results[0];
    ValueSet hidden;
    if (epilogue != nullptr) members.push_back(epilogue);
    if (epilogue != nullptr && readers_.at(result) == 1) hidden.insert(result);
    Launch joined = join_launches(Program::kMatmul, members, hidden);
    joined.program.kept = result.numel();
    joined.program.multiprocessors = target_.multiprocessors;
    joined.program.windows = {window_of(joined, graph_, product.input)};
    add_product_windows(joined, graph_, product, result);
    if (epilogue != nullptr) add_epilogue(joined, *epilogue, result);
    return joined;
  }

  static void add_epilogue(Launch& joined, const Launch& epilogue, const Value& product) {
    Part part = part_of(joined, epilogue, Part::kEpilogue);
    part.program = with_cheaper_math(std::move(part.program));
    std::vector<Window>& windows = joined.program.windows;
    int bytes_ahead = 0;
    for (size_t own = 0; own < epilogue.arguments.size(); ++own) {
      const Value& argument = epilogue.arguments[own];
      if (argument == product) {
        part.windows[own] = result_window(0);
      } else if (follows(epilogue, argument) && (bytes_ahead += item_size(argument.dtype())) <= kMostBytesAhead) {
        part.windows[own] = static_cast<int>(windows.size());
        windows.push_back({part.buffers[own], argument.dtype()});
      }
    }
    joined.program.parts.push_back(std::move(part));
  }

  Launches& launches_;
  const Graph& graph_;
  MatmulTarget target_;
  ValueMap<size_t> readers_;
};

}  // namespace

MatmulSizes matmul_sizes(const Program& program, int64_t m) {
  const Window& weight = program.windows[weight_window(0)];
  auto has_aligned_lines = [](const Window& operand) { return line_stride(operand).value() % kPanelSide == 0; };
  MatmulSizes sizes{m, weight.sizes[0].value(), weight.sizes[1].value(),
                    has_aligned_lines(program.windows[kInputWindow]) && has_aligned_lines(weight)};
  if (!program.parts.empty()) sizes.epilogue = epilogue_cost(program.parts[0].program).value_or(EpilogueCost());
  double item = item_size(weight.dtype);
  bool stores_product = program.windows[result_window(0)].buffer != kNone;
  sizes.fused_bytes = (program.parts.empty() ? 0 : sizes.epilogue.bytes - item) + (stores_product ? item : 0);
  return sizes;
}

void fuse_matmuls(Launches& launches, const Graph& graph, const Trace& trace,
                  const std::function<bool(Device)>& enabled, Machine machine) {
  // Each block has a fixed share of the tiles, so one that waits for a collective's multiprocessor holds up the whole.
  if (machine.architecture != kHopper || machine.matmul.multiprocessors == 0 || collectives::has_collectives(trace))
    return;
  MatmulFuser fuser(launches, graph, trace.outputs, machine.matmul);
  for (size_t position = 0; position < launches.size(); ++position) {
    const Launch& launch = launches[position];
    if (launch.op == nullptr || launch.results.size() != 1) continue;
    if (ops::is_half_on_gpu(launch.results[0]) && enabled(launch.results[0].device())) fuser.fuse_at(position);
  }
  drop_joined(launches);
}

}  // namespace fulmen::fusion
