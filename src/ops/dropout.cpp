#include "ops/dropout.h"

#include "ops/tensor.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

// Below this, the two launches that put the generator's state on the device cost more than fusion saves.
constexpr int64_t kLeastElements = 1 << 22;

constexpr int64_t kLongestRun = 8;
constexpr int64_t kWords = 4;

// (count, device): the seed and the offset of the device's generator, which then moves on by `count`.
const OpInfo kReservePhilox = {
    .module = "prims", .name = "reserve_philox", .effects = kRandom, .shape = [](const Args& args) {
      return std::vector(2, contiguous_type(DType::kI64, args[1].as<Device>(), {}));
    }};

// The first word that is not below `probability` once cuRAND has made it a float in (0, 1].
int64_t first_word_dropped(float probability) {
  int64_t low = 0;
  int64_t high = int64_t{1} << 32;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (static_cast<float>(middle) * 0x1p-32F + 0x1p-33F < probability) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace

const OpInfo kPhilox = {.module = "prims",
                        .name = "philox",
                        .family = Family::kElementwise,
                        .shape = [](const Args& args) { return prims::kAdd.shape(args); },
                        .scalar = "fm_philox({0}, {1}, {2}, {3})",
                        .is_costly = true};

bool is_large_dropout(const Op& op) {
  if (op.info->target != "aten::native_dropout" || !op.args[1].is<double>() || op.args[2] == Arg(false)) return false;
  const Value& x = op.args[0].tensor();
  double rate = op.args[1].number();
  return x.device().is_cuda() && (is_half(x.dtype()) || x.dtype() == DType::kF32) && rate > 0 && rate < 1 &&
         x.numel().estimate() >= kLeastElements && is_contiguous(x.type()) && floor_mod(x.numel(), kLongestRun) == 0;
}

Values dropout_by_philox(Builder& b, const Op& dropout, DrawingOrder order) {
  Term x{b, dropout.args[0].tensor()};
  Device device = x.value.device();
  Expr elements = x.value.numel();
  Values state = b.emit(kReservePhilox, {steps_within(elements, order.threads * kWords) * kWords, device});

  Term run = x.of(unsqueeze(b, b.emit_one(prims::kIota, {floor_div(elements, order.run), device}), {1}));
  Term place = x.of(b.emit_one(prims::kIota, {order.run, device}));
  Term turn = run / order.threads;
  Term counter = x.of(state[1]) / kWords + turn * (order.run / kWords) + place / kWords;
  Value words = apply(b, kPhilox, {state[0], counter, run - turn * order.threads, place & (kWords - 1)});

  auto kept = static_cast<float>(1 - dropout.args[1].number());
  Term mask = x.of(reshape(b, x.of(words) < first_word_dropped(kept), x.value.sizes()));
  auto scale = static_cast<double>(static_cast<float>(1.0 / kept));
  return {(x.wide() * mask.to(DType::kF32) * scale).to(x.value.dtype()), mask};
}

}  // namespace fulmen::ops
