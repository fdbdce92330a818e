#include <algorithm>
#include <cmath>

#include "ops/accumulation.h"
#include "ops/aten/numbers.h"
#include "ops/aten/registry.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

// The operand of a reduction, with the dimensions to reduce.
struct Reduction {
  Term x;
  Dims dims;
  bool keep_dims;

  Reduction(Builder& b, const Arg& operand, const Arg& dim, const Arg& keep)
      : x{b, operand.tensor()}, dims(dimensions(dim, x.value.rank())), keep_dims(keep == Arg(true)) {}
  Reduction(Builder& b, const Args& args) : Reduction(b, args[0], args[1], args[2]) {}

  Expr count() const { return extent(x, dims); }
  Term apply(const OpInfo& reduction, const Value& operand) const {
    return x.of(reduce(x.b, reduction, operand, dims, true));
  }

  // From a result that still has the reduced dimensions.
  Value finish(const Term& kept, DType dtype) const {
    Value result = convert(x.b, keep_dims ? kept.value : squeeze(x.b, kept, dims), dtype);
    return with_strides(x.b, result, contiguous_strides(result.sizes()));
  }
  Value finish(const Term& kept) const { return finish(kept, x.value.dtype()); }

  Term restore_dims(const Value& result) const { return x.of(keep_dims ? result : unsqueeze(x.b, result, dims)); }
};

DType requested_dtype(const Args& args, DType fallback) {
  const Arg& dtype = args.keyword("dtype");
  require(dtype.is_none() || is_basic(dtype.as<DType>()));
  return dtype.is_none() ? fallback : dtype.as<DType>();
}

Rule accumulation(const OpInfo& reduction) {
  return [&reduction](Builder& b, const Args& args) {
    Reduction r(b, args);
    DType dtype = requested_dtype(args, is_floating(r.x.value.dtype()) ? r.x.value.dtype() : DType::kI64);
    return r.finish(r.apply(reduction, r.x.to(dtype)), dtype);
  };
}

Value mean(Builder& b, const Args& args) {
  Reduction r(b, args);
  DType dtype = requested_dtype(args, r.x.value.dtype());
  require(is_floating(dtype));
  return r.finish(r.x.to(dtype).mean(r.dims), dtype);
}

Rule extremum(const OpInfo& reduction) {
  return [&reduction](Builder& b, const Args& args) {
    Reduction r(b, args);
    require(r.count() > 0);
    return r.finish(r.apply(reduction, r.x));
  };
}

// Ties share the gradient, and NaNs tie with each other.
void whole_extremum_derivative(Backward& d) {
  d.give(d[0], [&] {
    Term x{d.builder, d[0].tensor()};
    Term ties = x.eq(d.result()) | x.is_nan();
    Term g = x.of(d.grad()).wide();
    return where(ties, g / ties.to(g.value.dtype()).sum(all_dims(x.value.rank())), 0);
  });
}

// The first position of the extreme value, or of a NaN.
Term first_position(const Reduction& r, const Term& extreme) {
  const Value& x = r.x;
  Shape sizes(x.rank(), 1);
  for (int dim : r.dims) sizes[dim] = x.size(dim);
  Value position = reshape(r.x.b, r.x.b.emit_one(kIota, {r.count(), x.device()}), sizes);
  return r.apply(kAmin, where(r.x.wide().eq(extreme) | r.x.is_nan(), position, r.count()));
}

Rule arg_extremum(const OpInfo& reduction) {
  return [&reduction](Builder& b, const Args& args) {
    Reduction r(b, args);
    require(r.count() > 0 && r.x.value.dtype() != DType::kBool);
    return r.finish(first_position(r, r.apply(reduction, r.x)), DType::kI64);
  };
}

MultiRule extremum_with_position(const OpInfo& reduction) {
  return [&reduction](Builder& b, const Args& args) {
    Reduction r(b, args);
    require(r.count() > 0);
    Term extreme = r.apply(reduction, r.x);
    return Values{r.finish(extreme), r.finish(first_position(r, extreme), DType::kI64)};
  };
}

void extremum_with_position_derivative(Backward& d) {
  Reduction r(d.builder, d.op.args);
  d.give(d[0], [&] {
    Value position = positions(d.builder, r.x.value.sizes(), r.dims[0], r.x.value.device());
    return where(r.restore_dims(d.op.results[1]).eq(position), r.restore_dims(d.grad()), 0);
  });
}

Rule truth(const OpInfo& reduction) {
  return [&reduction](Builder& b, const Args& args) {
    Reduction r(b, args);
    require(r.count() != 0 && args[1] != Arg(Arg::List()));
    return r.finish(r.apply(reduction, r.x.to(DType::kBool)),
                    r.x.value.dtype() == DType::kU8 ? DType::kU8 : DType::kBool);
  };
}

Values variance_and_mean(Builder& b, const Args& args) {
  Reduction r(b, args[0], args[1], args.keyword("keepdim"));
  double correction = args.keyword("correction").is_none() ? 1 : args.keyword("correction").number();
  require(is_floating(r.x.value.dtype()) && std::abs(correction) < INT32_MAX);
  auto whole = static_cast<int64_t>(correction);
  require(r.count() > std::max<int64_t>(whole, 0));  // Otherwise eager warns.
  Term center = r.x.mean(r.dims);
  Term deviation = r.x.wide() - center;
  Arg freedom =
      correction == std::trunc(correction) ? r.count() - whole : arithmetic(center, kSub, r.count(), correction);
  return {r.finish((deviation * deviation).sum(r.dims) / freedom), r.finish(center)};
}

Values deviation_and_mean(Builder& b, const Args& args) {
  Args wide = args;
  wide.positional[0] = Term{b, args[0].tensor()}.wide();
  Values results = variance_and_mean(b, wide);
  DType dtype = args[0].tensor().dtype();
  Term variance{b, results[0]};
  Term root = where(variance.eq(0), 0, variance)(kSqrt);  // The choice stops an infinite gradient, as eager does.
  return {root.to(dtype), convert(b, results[1], dtype)};
}

Value nansum(Builder& b, const Args& args) {
  require_floating(args[0]);
  Term x{b, args[0].tensor()};
  Args cleaned = args;
  cleaned.positional[0] = where(x.is_nan(), 0, x);
  return accumulation(kSum)(b, cleaned);
}

Value count_nonzero(Builder& b, const Args& args) {
  Reduction r(b, args[0], args[1], false);
  return r.finish(r.apply(kSum, r.x.ne(0).to(DType::kI64)), DType::kI64);
}

Value dot(Builder& b, const Args& args) {
  Term x{b, args[0].tensor()};
  const Value& y = args[1].tensor();
  require(y.rank() == 1 && x.value.dtype() == y.dtype() && is_floating(y.dtype()));
  require(decide_equal(x.value.sizes(), y.sizes()));
  return squeeze(b, (x.wide() * x.of(y).wide()).sum({0}).to(y.dtype()), {0});
}

Value logsumexp(Builder& b, const Args& args) {
  Reduction r(b, args);
  require(is_floating(r.x.value.dtype()) && r.count() != 0 && !args[1].dims().empty());
  Term largest = r.apply(kAmax, r.x);
  Term shift = where(largest(kAbs).eq(kInfinity), 0, largest);
  return r.finish((r.x.wide() - shift)(kExp).sum(r.dims)(kLog) + shift);
}

void logsumexp_derivative(Backward& d) {
  Reduction r(d.builder, d.op.args);
  d.give(d[0],
         [&] { return r.restore_dims(d.grad()).wide() * (r.x.wide() - r.restore_dims(d.result()).wide())(kExp); });
}

Value euclidean_norm(Builder& b, const Args& args) {
  Reduction r(b, args[0], args[2], args[3]);
  require(is_floating(r.x.value.dtype()) && args.get(1, 2).number() == 2 && args.keyword("dtype").is_none());
  require(r.count() != 0);
  if (decide_equal(r.count(), 1)) return r.finish(r.x(kAbs));  // As in eager, so that it cannot overflow.
  return r.finish((r.x.wide() * r.x.wide()).sum(r.dims)(kSqrt));
}

void euclidean_norm_derivative(Backward& d) {
  Reduction r(d.builder, d[0], d[2], d[3]);
  Term norm = r.restore_dims(d.result()).wide();
  d.give(d[0], [&] { return r.restore_dims(d.grad()).wide() * where(norm.eq(0), 0, r.x.wide() / norm); });
}

// (x, dim)
Rule cumulative(const OpInfo& reduction) {
  return [&reduction](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    DType dtype = requested_dtype(args, is_floating(x.dtype()) ? x.dtype() : DType::kI64);
    require(dtype != DType::kBool && (is_floating(dtype) || &reduction != &kLogSumExp));
    return convert(b, scan(b, reduction, convert(b, x, dtype), dimension(args[1], x.rank())), dtype);
  };
}

void logcumsumexp_derivative(Backward& d) { give_log_sum_exp_gradient(d, dimension(d[1], d.result().rank()), false); }

// The gradient is an op of its own, because the derivative of its body would be wrong at zeros.
void cumprod_derivative(Backward& d) {
  const Value& x = d[0].tensor();
  if (x.dtype() != d.result().dtype()) return by_pytorch_formula(d);
  d.give(x, [&] { return d.builder.emit_one(aten("cumprod_backward"), {d.grad(), x, d[1], d.result()}); });
}

// (grad, x, dim, result). Before the first zero an element divides the products from there on. That zero has those
// products without itself, and the elements after it have no gradient.
Value cumprod_gradient(Builder& b, const Args& args) {
  const Value& operand = args[1].tensor();
  for (const Value& each : args.tensors())
    require(each.dtype() == operand.dtype() && is_floating(each.dtype()) &&
            decide_equal(each.sizes(), operand.sizes()));
  int dim = dimension(args[2], operand.rank());
  Term x = Term{b, operand}.wide();
  Term zeros = x.of(scan(b, kSum, x.eq(0), dim));
  Term is_first_zero = zeros.eq(1) & x.eq(0);
  Term terms = x.of(args[0].tensor()).wide() * scan(b, kProd, where(is_first_zero, 1, x), dim);
  Term before = x.of(scan(b, kSum, where(zeros.eq(0), terms, 0), dim, true));
  Term at_zero = x.of(scan(b, kSum, where(zeros.eq(1), terms, 0), dim, true));
  return where(zeros.eq(0), before / x, where(is_first_zero, at_zero, 0)).to(operand.dtype());
}

}  // namespace

void define_reductions(Registry& r) {
  r.computed("sum sum.dim_IntList", accumulation(kSum));
  r.computed("prod prod.dim_int", accumulation(kProd), by_pytorch_formula);
  r.computed("cumsum", cumulative(kSum));
  r.computed("cumprod", cumulative(kProd), cumprod_derivative);
  r.computed("cumprod_backward", cumprod_gradient, by_pytorch_formula);
  r.computed("logcumsumexp", cumulative(kLogSumExp), logcumsumexp_derivative);
  r.computed("mean mean.dim", mean);
  r.computed("amax", extremum(kAmax));
  r.computed("amin", extremum(kAmin));
  r.computed("max", extremum(kAmax), whole_extremum_derivative);
  r.computed("min", extremum(kAmin), whole_extremum_derivative);
  r.computed_many("max.dim", extremum_with_position(kAmax), extremum_with_position_derivative);
  r.computed_many("min.dim", extremum_with_position(kAmin), extremum_with_position_derivative);
  r.computed("argmax", arg_extremum(kAmax));
  r.computed("argmin", arg_extremum(kAmin));
  r.computed("any any.dim any.dims", truth(kAmax));
  r.computed("all all.dim all.dims", truth(kAmin));
  r.computed("var.correction", [](Builder& b, const Args& args) { return variance_and_mean(b, args)[0]; });
  r.computed_many("var_mean.correction", variance_and_mean);
  r.computed("std.correction", [](Builder& b, const Args& args) { return deviation_and_mean(b, args)[0]; });
  r.computed_many("std_mean.correction", deviation_and_mean);
  r.computed("nansum", nansum);
  r.computed("count_nonzero count_nonzero.dim_IntList", count_nonzero);
  r.computed("dot vdot", dot);
  r.computed("logsumexp", logsumexp, logsumexp_derivative);
  r.computed("linalg_vector_norm", euclidean_norm, euclidean_norm_derivative);
}

}  // namespace fulmen::ops
