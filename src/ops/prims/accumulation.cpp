#include "ops/accumulation.h"

#include <limits>

#include "base/error.h"
#include "ops/backward.h"
#include "ops/tensor.h"

namespace fulmen::prims {
namespace {

using ops::Term;

std::vector<TensorType> contiguous_like_first(const Args& args) {
  const Value& x = args[0].tensor();
  return {contiguous_type(x.dtype(), x.device(), x.sizes())};
}

void scan_derivative(Backward& d) {
  const OpInfo& reduction = reduction_named(d[2]);
  auto dim = static_cast<int>(d[1].integer());
  bool is_reversed = d[3].as<bool>();
  if (&reduction == &kProd) return by_pytorch_formula(d);
  if (&reduction == &kLogSumExp) return give_log_sum_exp_gradient(d, dim, is_reversed);
  d.give(d[0], [&] { return scan(d.builder, kSum, d.grad(), dim, !is_reversed); });
}

}  // namespace

const OpInfo kPrefixScan = {
    .module = "prims", .name = "prefix_scan", .shape = contiguous_like_first, .derivative = scan_derivative};

const OpInfo kScatterReduce = {
    .module = "prims", .name = "scatter_reduce", .shape = contiguous_like_first, .derivative = by_pytorch_formula};

// Equal operands may be infinite, and then have no difference.
const OpInfo kLogSumExp = {.module = "prims",
                           .name = "logsumexp",
                           .family = Family::kReduction,
                           .scalar = "fm_maximum({0}, {1}) + fm_log1p(fm_exp({0} == {1} ? 0 : -fm_abs({0} - {1})))",
                           .is_costly = true};

const OpInfo& reduction_named(const Arg& name) {
  for (const OpInfo* reduction : {&kSum, &kProd, &kAmax, &kAmin, &kLogSumExp}) {
    if (reduction->name == name.as<std::string>()) return *reduction;
  }
  FULMEN_FAIL("no reduction is called ", name.as<std::string>());
}

Arg identity_of(const OpInfo& reduction, DType dtype) {
  if (&reduction == &kSum) return 0;
  if (&reduction == &kProd) return 1;
  bool starts_low = &reduction != &kAmin;
  if (is_floating(dtype)) return (starts_low ? -1 : 1) * std::numeric_limits<double>::infinity();
  if (dtype == DType::kBool || dtype == DType::kU8) return starts_low ? 0 : 255;
  int64_t largest = std::numeric_limits<int64_t>::max() >> (64 - 8 * item_size(dtype));
  return starts_low ? -largest - 1 : largest;
}

Value scan(Builder& b, const OpInfo& reduction, const Value& x, int dim, bool is_reversed) {
  DType wide = is_floating(x.dtype()) ? math_type(x.dtype()) : promote(x.dtype(), DType::kI32);
  return b.emit_one(kPrefixScan, {ops::convert(b, x, wide), dim, reduction.name, is_reversed});
}

// The positive and the negative cotangents are each added up in logarithms, where nothing overflows.
void give_log_sum_exp_gradient(Backward& d, int dim, bool is_reversed) {
  d.give(d[0], [&] {
    Term grad = Term{d.builder, d.grad()}.wide();
    double lowest = grad.value.dtype() == DType::kF64 ? std::numeric_limits<double>::lowest()
                                                      : std::numeric_limits<float>::lowest();
    Term size = grad(kAbs)(kLog);
    auto part = [&](const Term& is_chosen) {
      Term exponent = where(is_chosen, size, lowest) - grad.of(d.result()).wide();
      return (grad.of(scan(d.builder, kLogSumExp, exponent, dim, !is_reversed)) + grad.of(d[0].tensor()).wide())(kExp);
    };
    Term positive = part(grad > 0);
    return positive - part(grad < 0);
  });
}

}  // namespace fulmen::prims
