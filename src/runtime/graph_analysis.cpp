#include "runtime/graph_analysis.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "fusion/kernel.h"
#include "kernels/flash_attention/stages.h"
#include "ops/attention.h"
#include "ops/matmul.h"
#include "ops/prims.h"

namespace fulmen {
namespace {

using Step = Plan::Step;

// Rough figures for a current data-centre GPU and its host, in seconds. Hosts differ by a factor of two, and these are
// for a slow one: a graph that was not needed costs only its copies.
constexpr double kPerByte = 1 / 2.5e12;
constexpr double kPerHalfFlop = 1 / 6e14;
constexpr double kPerFloatFlop = 1 / 4e13;
constexpr double kShortestKernel = 2e-6;
constexpr double kHostView = 4e-6;
constexpr double kHostLaunch = 12e-6;
constexpr double kHostOperand = 3e-6;  // Of a kernel, beyond the first few.
constexpr double kUsualOperands = 2;
constexpr double kHostCall = 36e-6;
constexpr double kHostCudnn = 100e-6;
constexpr double kHostMargin = 1.4;  // For guards and autograd, and for runs of small kernels that drain the queue.
constexpr double kGapSaved = 1.5e-6;
constexpr double kReplay = 40e-6;

// Unless the host is the limit, a graph must not hold more than this for any one value.
constexpr double kMostBytesForGaps = 32 << 20;

// Less than this is copied out of a graph sooner than a kernel is launched.
constexpr double kLeastBytesAfterGraph = 4 << 20;

// The operators that only launch kernels. With and without a final `_`, and in all overloads.
constexpr std::string_view kCapturable =
    " mv addmv dot _addmm_activation convolution convolution_backward"
    " native_dropout native_dropout_backward bernoulli rand rand_like randn randn_like randint randint_like normal "
    "uniform"
    " exponential multinomial embedding embedding_dense_backward index index_put _index_put_impl index_copy index_add"
    " index_select index_fill gather scatter scatter_add scatter_reduce cumsum cumprod sort topk histc argmax argmin "
    "max min"
    " max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d"
    " _adaptive_avg_pool2d_backward native_batch_norm _native_batch_norm_legit native_batch_norm_backward"
    " cudnn_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm "
    "native_layer_norm_backward"
    " upsample_nearest2d upsample_nearest2d_backward upsample_bilinear2d upsample_bilinear2d_backward"
    " upsample_bicubic2d upsample_bicubic2d_backward unfold unfold_backward diagonal diagonal_backward"
    " write write_view after reserve_philox sort_lookups prefix_scan ";

std::string_view name_of(const Op& op) {
  std::string_view name = op.info->target;
  if (name.empty()) return op.info->name;
  if (!name.starts_with("aten::")) return {};
  name.remove_prefix(std::string_view("aten::").size());
  name = name.substr(0, name.find('.'));
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

bool is_library_attention(const Op& op) { return name_of(op).starts_with("_scaled_dot_product_"); }

// Its first float is the rate of dropout.
bool is_attention_without_dropout(const Op& op) {
  auto rate = std::ranges::find_if(op.args.positional, &Arg::is_float);
  return is_library_attention(op) && (rate == op.args.positional.end() || *rate == Arg(0.0));
}

bool is_simple_matmul(const Op& op) {
  std::optional<ops::Matmul> matmul = op.is(Family::kLibrary) ? ops::matmul_of_call(op) : std::nullopt;
  return matmul && !matmul->is_scaled && !matmul->is_grouped;
}

// Its seed is on the GPU if forward is captured, and backward takes it to be there only if it is captured too.
bool keeps_seed_on_host(const Op& op) {
  return name_of(op).starts_with("_scaled_dot_product_efficient") && !is_attention_without_dropout(op);
}

bool can_draw_between_graphs(const Op& op) {
  return !name_of(op).empty() && !op.has(kExternal | kWrites | kAliases) && !keeps_seed_on_host(op);
}

// PyTorch reads these operands on the host: the deviations, to check them, the range of a histogram that has none
// given, and the value to fill with.
bool reads_an_operand(const Op& op) {
  std::string_view name = name_of(op);
  if (name == "normal") return op.args.positional.size() > 1 && op.args[1].is_tensor();
  if (name == "histc") return op.args.get(2, 0) == op.args.get(3, 0);
  return name == "index_fill" && op.args.tensors().size() > 2;
}

bool is_capturable_call(const Op& op) {
  std::string_view name = name_of(op);
  if (op.has(kExternal) || !op.args.keyword("generator").is_none() || keeps_seed_on_host(op) || reads_an_operand(op))
    return false;
  // A mask is turned into indices on the host.
  auto is_mask = [](const Value& value) { return value.dtype() == DType::kBool || value.dtype() == DType::kU8; };
  if (name.find("index") != std::string_view::npos && std::ranges::any_of(op.args.tensors(), is_mask)) return false;
  // Where it has no kernel for groups, PyTorch reads their offsets on the host.
  if (std::optional<ops::Matmul> matmul = ops::matmul_of_call(op)) return !matmul->is_grouped;
  return is_library_attention(op) || (!name.empty() && kCapturable.find(cat(" ", name, " ")) != std::string_view::npos);
}

double count(const Expr& expr, const Numbers& numbers) { return static_cast<double>(evaluate(expr, numbers)); }

double bytes(const Value& value, const Numbers& numbers) {
  double total = item_size(value.dtype());
  for (int dim = 0; dim < value.rank(); ++dim) total *= value.strides()[dim] == 0 ? 1 : count(value.size(dim), numbers);
  return total;
}

bool allocates(const Step& step, int index) {
  auto result = std::ranges::find(step.results, index);
  if (result == step.results.end() || step.kind == Step::kView) return false;
  return step.kind == Step::kLaunch ? step.destinations[result - step.results.begin()] < 0 : !step.op->has(kWrites);
}

double flops(const Step& step, const Numbers& numbers) {
  Values operands = step.op->args.tensors();
  std::string_view name = step.kind == Step::kCall ? name_of(*step.op) : "";
  if (auto matmul = ops::matmul_of_call(*step.op))  // A scaled one runs at twice the speed.
    return (matmul->is_scaled ? 1 : 2) * count(matmul->multiplications(), numbers);
  if (step.op->is(Family::kFusion) && fusion::fusion_of(*step.op).instance != nullptr) {
    double total = 0;
    for (const OpRef& op : step.op->body) {
      total +=
          2 * count(kernels::flash::is_stage(*op) ? kernels::flash::multiplications(*op) : ops::multiplications_of(*op),
                    numbers);
    }
    return total;
  }
  bool is_backward = name.ends_with("backward");
  if (name.starts_with("convolution")) {
    const Value& weight = operands[is_backward ? 2 : 1];
    const Value& image = is_backward ? operands[0] : step.op->result();
    return (is_backward ? 4 : 2) * count(image.numel(), numbers) * count(weight.numel(), numbers) /
           std::max(1.0, count(weight.size(0), numbers));
  }
  if (step.kind != Step::kCall || !is_library_attention(*step.op)) return 0;
  return (is_backward ? 20 : 8) * count(operands[0].numel() * operands[2].size(-2), numbers);
}

double host_seconds(const Step& step) {
  if (step.kind == Step::kView) return kHostView;
  auto operands = static_cast<double>(step.args.size() + step.results.size());
  if (step.kind != Step::kCall) return kHostLaunch + std::max(operands - kUsualOperands, 0.0) * kHostOperand;
  if (name_of(*step.op) == "convolution_backward") return 2 * kHostCudnn;
  return is_library_attention(*step.op) || name_of(*step.op) == "convolution" ? kHostCudnn : kHostCall;
}

}  // namespace

bool accepts_any_values(const Op& op) {
  if (op.has(kRandom | kWrites | kExternal) || op.is(prims::kCheckIndex)) return false;
  if (op.is(Family::kLibrary)) {
    return is_simple_matmul(op) || is_library_attention(op) || name_of(op) == "convolution" || ops::is_attention(op);
  }
  return std::ranges::all_of(op.body, [](const OpRef& inner) { return accepts_any_values(*inner); });
}

std::vector<bool> unread_inputs(const Plan& plan) {
  std::vector<bool> is_unread(plan.registers.size(), true);
  for (int index : plan.outputs) is_unread[index] = false;
  for (const Step& step : plan.steps) {
    bool ignores_seed = step.kind == Step::kCall && is_attention_without_dropout(*step.op);
    for (int index : step.args) {
      const Value& value = plan.registers[index];
      if (!ignores_seed || value.rank() > 0 || is_floating(value.dtype())) is_unread[index] = false;
    }
  }
  is_unread.resize(plan.input_count);
  return is_unread;
}

std::optional<Device> capturable_device(const Plan& plan) {
  std::optional<Device> device;
  for (const Step& step : plan.steps) {
    if (step.kind == Step::kCall && !(is_draw(step) ? can_draw_between_graphs : is_capturable_call)(*step.op))
      return std::nullopt;
    for (const std::vector<int>* registers : {&step.args, &step.results}) {
      for (int index : *registers) {
        Device place = plan.registers[index].device();
        if (!place.is_cuda() && step.kind == Step::kCall && is_library_attention(*step.op)) continue;
        if (!place.is_cuda() || device.value_or(place) != place) return std::nullopt;
        if (step.kind != Step::kView) device = place;
      }
    }
  }
  return device;
}

bool can_capture_draws(const Plan& plan) {
  return std::ranges::all_of(plan.steps,
                             [](const Step& step) { return !is_draw(step) || is_capturable_call(*step.op); });
}

double output_bytes(const Plan& plan, const Numbers& numbers, size_t count) {
  std::span<const int> last = std::span(plan.outputs).last(count);
  std::unordered_set<int> outputs(last.begin(), last.end());
  double total = 0;
  for (const Step& step : plan.steps) {
    for (int index : step.results) {
      if (outputs.contains(index) && allocates(step, index)) total += bytes(plan.registers[index], numbers);
    }
  }
  return total;
}

bool is_bound_by_launches(const Plan& plan, const Numbers& numbers, bool draws_between_graphs, size_t lent) {
  double cost = kHostMargin * kReplay;
  double host = 0;
  double gpu = 0;
  double gaps = 0;
  double largest = 0;
  for (const Step& step : plan.steps) {
    host += kHostMargin * host_seconds(step);
    if (step.kind == Step::kView) continue;
    double moved = 0;
    double written = 0;
    for (int index : step.results) written += allocates(step, index) ? bytes(plan.registers[index], numbers) : 0;
    // An update touches little of its largest operand.
    for (int index : step.args) {
      if (std::ranges::count(step.destinations, index) == 0) moved += bytes(plan.registers[index], numbers);
    }
    if (step.kind == Step::kCall && step.op->has(kWrites)) moved = 0;
    bool is_half = !step.args.empty() && item_size(plan.registers[step.args[0]].dtype()) <= 2;
    gpu += std::max({kShortestKernel, (moved + written) * kPerByte,
                     flops(step, numbers) * (is_half ? kPerHalfFlop : kPerFloatFlop)});
    gaps += kGapSaved;
    largest = std::max(largest, written);
    if (draws_between_graphs && is_draw(step)) cost += host_seconds(step) + 2 * kHostLaunch + 2 * written * kPerByte;
  }
  cost += 2 * (output_bytes(plan, numbers, plan.outputs.size()) - output_bytes(plan, numbers, lent)) * kPerByte;
  return std::max(host - gpu, 0.0) + (host > gpu || largest <= kMostBytesForGaps ? gaps : 0) > cost + gpu / 100;
}

std::vector<bool> steps_after_graph(const Plan& plan, const Numbers& numbers, size_t lent) {
  std::vector<bool> is_after(plan.steps.size());
  if (!plan.written_inputs.empty()) return is_after;
  std::unordered_set<int> needed_within;  // Roots.
  for (int index : std::span(plan.outputs).last(lent)) needed_within.insert(plan.roots[index]);
  for (const Step& step : plan.steps) {
    for (int index : step.kind == Step::kView ? std::vector<int>() : step.args) needed_within.insert(plan.roots[index]);
  }
  auto total_bytes = [&](const std::vector<int>& registers) {
    double total = 0;
    for (int index : registers) total += bytes(plan.registers[index], numbers);
    return total;
  };
  auto is_input = [&](int index) { return static_cast<size_t>(plan.roots[index]) < plan.input_count; };
  std::unordered_set<int> made_after;
  for (size_t position = 0; position < plan.steps.size(); ++position) {
    const Step& step = plan.steps[position];
    auto stays_within = [&](int index) { return needed_within.contains(index) || !allocates(step, index); };
    is_after[position] = step.kind == Step::kView
                             ? made_after.contains(plan.roots[step.args[0]])
                             : step.kind == Step::kLaunch && std::ranges::none_of(step.results, stays_within) &&
                                   std::ranges::none_of(step.args, is_input) &&
                                   total_bytes(step.results) >= std::max(kLeastBytesAfterGraph, total_bytes(step.args));
    if (is_after[position]) made_after.insert(step.results.begin(), step.results.end());
  }
  return is_after;
}

std::vector<Batch> batch_steps(const Plan& plan) {
  std::vector<Batch> batches;
  for (size_t next = 0; next < plan.steps.size();) {
    std::vector<size_t> before;
    std::vector<size_t> products;
    std::vector<size_t> after;
    std::unordered_set<int> pending;  // The registers that the products give, and views of those.
    for (; next < plan.steps.size() && products.size() < kLaneCount; ++next) {
      const Step& step = plan.steps[next];
      bool waits = std::ranges::any_of(step.args, [&](int index) { return pending.contains(index); });
      if (step.kind == Step::kView) {
        (waits ? after : before).push_back(next);
      } else if (is_simple_matmul(*step.op) && !waits) {
        products.push_back(next);
      } else {
        if (products.empty()) before.push_back(next++);
        break;
      }
      if (waits || step.kind != Step::kView) pending.insert(step.results.begin(), step.results.end());
    }
    Batch& batch = batches.emplace_back(Batch{before, before.size(), products.size()});
    for (const std::vector<size_t>* more : {&products, &after})
      batch.steps.insert(batch.steps.end(), more->begin(), more->end());
  }
  return batches;
}

}  // namespace fulmen
