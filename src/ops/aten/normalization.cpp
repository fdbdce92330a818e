#include <algorithm>

#include "ops/aten/numbers.h"
#include "ops/aten/registry.h"
#include "symbolic/assumptions.h"

namespace fulmen::ops {
namespace {

using namespace prims;

Term floating_operand(Builder& b, const Arg& operand) {
  require(is_floating(operand.tensor().dtype()) && operand.tensor().numel() != 0);
  return Term{b, operand.tensor()}.wide();
}

Value contiguous(const Term& x, DType dtype) {
  return with_strides(x.b, x.to(dtype), contiguous_strides(x.value.sizes()));
}

struct Softmax {
  Dims dims;
  Term x, largest, shifted, total;
  DType dtype;

  Softmax(Builder& b, const Args& args)
      : dims{dimension(args[1], args[0].tensor().rank())},
        x(floating_operand(b, args[0])),
        largest(x.of(reduce(b, kAmax, x, dims, true))),
        shifted(x - largest),
        total(shifted(kExp).sum(dims)),
        dtype(args[2] == Arg(true) ? DType::kF32 : args[0].tensor().dtype()) {
    require(args[2] != Arg(true) || x.value.device().is_cuda());
  }

  Term probabilities() const { return shifted(kExp) * (1 / total); }
};

// Attention's variant, in which a row that is masked out entirely gives zeros.
Value safe_softmax(Builder& b, const Args& args) {
  require(args[2].is_none());
  Softmax s(b, args);
  return contiguous(where(s.largest.eq(-kInfinity), 0, s.probabilities()), s.dtype);
}

void softmax_derivative(Backward& d) {
  Term y = Term{d.builder, d.result()}.wide();
  Term g = y.of(d.grad()).wide();
  d.give(d[0], [&] { return y * (g - (g * y).sum({dimension(d[1], y.value.rank())})); });
}

void log_softmax_derivative(Backward& d) {
  Term y = Term{d.builder, d.result()}.wide();
  Term g = y.of(d.grad()).wide();
  d.give(d[0], [&] { return g - y(kExp) * g.sum({dimension(d[1], y.value.rank())}); });
}

// x scaled to unit variance over `dims`, after centring if asked: the core of every norm.
struct Standardized {
  Dims dims;
  bool is_centered;
  Term mean, deviation, variance, scale, value;

  Standardized(const Term& x, Dims over, const Arg& epsilon, bool centered = true)
      : dims(std::move(over)),
        is_centered(centered),
        mean(centered ? x.mean(dims) : x),
        deviation(centered ? x - mean : x),
        variance((deviation * deviation).mean(dims)),
        scale((variance + epsilon)(kRsqrt)),
        value(deviation * scale) {}

  // In one pass, from the moments about a guess at the mean. The squares cancel as far as the guess is off.
  Standardized(const Term& x, Dims over, const Arg& epsilon, const Term& guess)
      : dims(std::move(over)),
        is_centered(true),
        mean(guess + (x - guess).mean(dims)),
        deviation(x - mean),
        variance(variance_about(guess, x, dims)),
        scale((variance + epsilon)(kRsqrt)),
        value(deviation * scale) {}

  static Term variance_about(const Term& guess, const Term& x, const Dims& dims) {
    Term shifted = x - guess;
    Term miss = shifted.mean(dims);
    return ((shifted * shifted).mean(dims) - miss * miss)(kMaximum, 0);
  }

  Term gradient(const Term& g) const {
    Term along = g - value * (g * value).mean(dims);
    return (is_centered ? along - g.mean(dims) : along) * scale;
  }
};

// A norm's optional weight and bias, viewed in `sizes` so that they broadcast.
struct Affine {
  Arg weight, bias;
  Shape sizes;

  Term parameter(const Term& like, const Arg& which) const {
    const Value& x = which.tensor();
    require(math_type(x.dtype()) == like.value.dtype() && decide_equal(x.numel(), product(sizes)));
    return like.of(reshape(like.b, x, sizes)).wide();
  }
  Term scaled(const Term& x) const { return weight.is_none() ? x : x * parameter(x, weight); }
  Term operator()(const Term& x) const { return bias.is_none() ? scaled(x) : scaled(x) + parameter(x, bias); }

  void give_gradients(Backward& d, const Term& g, const Term& x) const {
    d.give(weight, [&] { return reshape(g.b, sum_to(g.b, g * x, sizes), weight.tensor().sizes()); });
    d.give(bias, [&] { return reshape(g.b, sum_to(g.b, g, sizes), bias.tensor().sizes()); });
  }
};

// Layer norm and RMS norm.
struct TrailingNorm {
  Affine affine;
  Standardized core;

  TrailingNorm(Builder& b, const Args& args, bool centered)
      : affine{args[2], centered ? args[3] : Arg(), args[1].shape()},
        core(floating_operand(b, args[0]), trailing_dims(args), epsilon(args[centered ? 4 : 3]), centered) {}

  static const Arg& epsilon(const Arg& given) {
    require(given.is_number());
    return given;
  }

  static Dims trailing_dims(const Args& args) {
    const Value& x = args[0].tensor();
    Shape sizes = args[1].shape();
    require(!sizes.empty() && sizes.size() <= x.sizes().size());
    require(decide_equal(sizes, std::span(x.sizes()).last(sizes.size())) && product(sizes) > 0);
    Values tensors = args.tensors();
    for (size_t i = 1; i < tensors.size(); ++i) {
      require(tensors[i].dtype() == x.dtype() && decide_equal(tensors[i].sizes(), sizes));
    }
    Dims dims = all_dims(x.rank());
    return {dims.end() - static_cast<ptrdiff_t>(sizes.size()), dims.end()};
  }
};

Values layer_norm(Builder& b, const Args& args) {
  TrailingNorm n(b, args, true);
  const Value& x = args[0].tensor();
  auto statistic = [&](const Term& kept) {
    return contiguous(kept, x.device().is_cuda() ? math_type(x.dtype()) : x.dtype());
  };
  return {contiguous(n.affine(n.core.value), x.dtype()), statistic(n.core.mean), statistic(n.core.scale)};
}

Values rms_norm(Builder& b, const Args& args) {
  TrailingNorm n(b, args, false);
  return {contiguous(n.affine(n.core.value), args[0].tensor().dtype()),
          contiguous(n.core.scale, n.core.scale.value.dtype())};
}

Derivative trailing_norm_derivative(bool centered) {
  return [centered](Backward& d) {
    TrailingNorm n(d.builder, d.op.args, centered);
    Term g = Term{d.builder, d.grad()}.wide();
    d.give(d[0], [&] { return n.core.gradient(n.affine.scaled(g)); });
    n.affine.give_gradients(d, g, n.core.value);
  };
}

Affine per_channel(const Value& x, const Arg& weight, const Arg& bias) {
  require(x.rank() >= 2);
  Shape sizes(x.rank(), 1);
  sizes[1] = x.size(1);
  return {weight, bias, sizes};
}

Dims all_but_channels(const Value& x) {
  Dims dims = all_dims(x.rank());
  dims.erase(dims.begin() + 1);
  return dims;
}

// The guess is the mean at one position. Its squared error is at most the variance times the number of positions,
// so what float32 loses to it stays below the rounding of a half type.
Standardized over_batch(Builder& b, const Value& input, const Arg& epsilon) {
  constexpr int64_t kLeastElements = 1 << 22;
  constexpr int64_t kMostPositions = 1 << 14;
  Term x = floating_operand(b, input);
  Dims dims = all_but_channels(input);
  Expr positions = extent(input, {dims.begin() + 1, dims.end()});
  if (!is_half(input.dtype()) || input.numel().estimate() < kLeastElements || !positions.is_constant() ||
      positions == 1 || positions.value() > kMostPositions) {
    return {x, dims, epsilon};
  }
  Value sample = b.emit_one(kDetach, {input});
  for (int dim = 2; dim < input.rank(); ++dim) sample = slice(b, sample, dim, floor_div(input.size(dim), 2), 1);
  return {x, dims, epsilon, x.of(sample).wide().mean(dims)};
}

// (input, weight, bias, eps): also gives the mean and the variance.
Values normalize_batch(Builder& b, const Args& args) {
  const Value& input = args[0].tensor();
  Standardized core = over_batch(b, input, args[3]);
  Term result = per_channel(input, args[1], args[2])(core.value).to(input.dtype());
  return {with_strides(b, result, suggested_strides(input.type(), input.sizes())), core.mean, core.variance};
}

// The weight scales the result afterwards, so that the three gradients share two sums and one pass makes those.
void normalize_batch_derivative(Backward& d) {
  Affine affine = per_channel(d[0].tensor(), d[1], d[2]);
  Standardized core = over_batch(d.builder, d[0].tensor(), d[3]);
  Term g = Term{d.builder, d.grad()}.wide();
  d.give(d[0], [&] { return affine.scaled(core.gradient(g)); });
  auto total = [&](const Term& terms, const Arg& like) {
    return reshape(d.builder, terms.sum(core.dims), like.tensor().sizes());
  };
  d.give(d[1], [&] { return total(g * core.value, d[1]); });
  d.give(d[2], [&] { return total(g, d[2]); });
}

const OpInfo kNormalizeBatch = {.module = "prims",
                                .name = "normalize_batch",
                                .family = Family::kComposite,
                                .decompose = normalize_batch,
                                .derivative = normalize_batch_derivative,
                                .has_constant_extras = true};

// Of the arguments below.
Shape batch_norm_strides(const Args& args) {
  const TensorType& x = args[0].tensor().type();
  if (x.device.is_cuda()) {
    bool uses_cudnn = args[8] == Arg(true) && x.rank() >= 3 && x.dtype != DType::kBF16 && args[1].is_tensor() &&
                      args[2].is_tensor() && !is_half(args[1].tensor().dtype());
    return uses_cudnn ? suggested_strides(x, x.sizes) : preserved_strides(x);
  }
  if (is_contiguous(x)) return contiguous_strides(x.sizes);
  TensorType last = x;
  if (x.rank() == 4 || x.rank() == 5) last.strides = channels_last_strides(x.sizes);
  return x.rank() > 3 && x.rank() < 6 && same_layout(x, last) ? last.strides : suggested_strides(x, x.sizes);
}

// (input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)
Value batch_norm(Builder& b, const Args& args) {
  const Value& input = args[0].tensor();
  Term x = floating_operand(b, input);
  Affine affine = per_channel(input, args[1], args[2]);
  require(input.size(1) > 0);  // Otherwise eager fails to read the first weight.
  auto running = [&](size_t position) {
    require(args[position].tensor().rank() == 1);
    return affine.parameter(x, b.emit_one(kDetach, {args[position]}));
  };
  if (args[5] != Arg(true)) {
    Term result = affine((x - running(3)) * (running(4) + args[7])(kRsqrt)).to(input.dtype());
    return with_strides(b, result, batch_norm_strides(args));
  }

  Expr count = extent(input, all_but_channels(input));
  require(count > 1);
  Values results = b.emit(kNormalizeBatch, {input, args[1], args[2], args[7]});
  auto update = [&](size_t position, const Term& observed) {
    if (args[position].is_none()) return;
    const Value& buffer = args[position].tensor();
    Term blended =
        running(position) * arithmetic(x, kSub, 1, args[6]) + x.of(b.emit_one(kDetach, {observed})) * args[6];
    b.emit(kWrite, {buffer, reshape(b, blended.to(buffer.dtype()), buffer.sizes())});
  };
  update(3, x.of(results[1]));
  update(4, x.of(results[2]) * arithmetic(x, kDiv, count, count - 1));
  return with_strides(b, results[0], batch_norm_strides(args));
}

// Of (input, weight, bias, eps, groups). Statistics have the input's rank, with one element for each channel of an
// image.
class GroupNorm {
 public:
  GroupNorm(Builder& b, const Args& args)
      : affine(per_channel(args[0].tensor(), args[1], args[2])),
        b_(b),
        input_(args[0].tensor()),
        groups_{input_.size(0), args[4].as<Expr>(), floor_div(input_.size(1), args[4].as<Expr>())} {
    // With channels last a group is spread over the whole image, so a large one is measured a line at a time.
    constexpr int64_t kLargestWholeGroup = 1 << 14;
    Term x = floating_operand(b, input_);
    bool is_planar = is_contiguous(input_.type());
    Shape sizes = groups_;
    sizes.insert(sizes.end(), input_.sizes().begin() + 2, input_.sizes().end());
    Expr members = product({sizes.begin() + 2, sizes.end()});
    if (is_planar) sizes = {sizes[0], sizes[1], members};
    Dims within = all_dims(static_cast<int>(sizes.size()));
    within.erase(within.begin(), within.begin() + 2);
    if (is_planar || input_.rank() < 4 || members.estimate() <= kLargestWholeGroup) {
      Standardized core(x.of(reshape(b, x, sizes)), within, args[3]);
      value = reshape(b, core.value, input_.sizes());
      scale_of_group_ = core.scale;
      return;
    }
    Dims along = {input_.rank() - 1};
    Term line_mean = x.mean(along);
    Term deviation = x - line_mean;
    Term line_variance = (deviation * deviation).mean(along);
    Term mean = to_channels(over_groups(line_mean));
    Term miss = line_mean - mean;
    scale_of_group_ = (over_groups(line_variance + miss * miss) + args[3])(kRsqrt);
    value = (x - mean) * scale();
  }

  Term scale() const { return to_channels(scale_of_group_); }

  // The mean over each group.
  Term over_groups(const Term& x) const {
    Shape sizes = groups_;
    sizes.insert(sizes.end(), x.value.sizes().begin() + 2, x.value.sizes().end());
    Dims within = all_dims(static_cast<int>(sizes.size()));
    return x.of(reshape(b_, x, sizes)).mean({within.begin() + 2, within.end()});
  }

  Term to_channels(const Value& of_groups) const {
    Shape sizes(input_.rank(), 1);
    std::copy_n(input_.sizes().begin(), 2, sizes.begin());
    return {b_, reshape(b_, broadcast(b_, reshape(b_, of_groups, {groups_[0], groups_[1], 1}), groups_), sizes)};
  }

  Affine affine;
  Value value;

 private:
  Builder& b_;
  Value input_;
  Shape groups_;  // Images, groups, and channels in a group.
  Value scale_of_group_;
};

Values normalize_groups(Builder& b, const Args& args) {
  GroupNorm norm(b, args);
  const TensorType& x = args[0].tensor().type();
  return {copy(b, norm.affine(Term{b, norm.value}).to(x.dtype), preserved_strides(x))};
}

// All three gradients follow from two sums for each channel of each image, which one pass makes.
void normalize_groups_derivative(Backward& d) {
  GroupNorm norm(d.builder, d.op.args);
  Term g = Term{d.builder, d.grad()}.wide();
  Dims pixels = all_dims(g.value.rank());
  pixels.erase(pixels.begin(), pixels.begin() + 2);
  Term plain = g.sum(pixels);
  Term along = (g * norm.value).sum(pixels);
  auto group_mean = [&](const Term& sums) {
    return norm.to_channels(norm.over_groups(norm.affine.scaled(sums)) / extent(g, pixels));
  };
  d.give(d[0], [&] {
    return (norm.affine.scaled(g) - g.of(norm.value) * group_mean(along) - group_mean(plain)) * norm.scale();
  });
  d.give(d[1], [&] { return reshape(d.builder, along.sum({0}), d[1].tensor().sizes()); });
  d.give(d[2], [&] { return reshape(d.builder, plain.sum({0}), d[2].tensor().sizes()); });
}

const OpInfo kNormalizeGroups = {.module = "prims",
                                 .name = "normalize_groups",
                                 .family = Family::kComposite,
                                 .decompose = normalize_groups,
                                 .derivative = normalize_groups_derivative};

// (input, groups, weight, bias, eps, cudnn_enabled)
Value group_norm(Builder& b, const Args& args) {
  const Value& input = args[0].tensor();
  const Expr& groups = args[1].as<Expr>();
  require(input.rank() >= 2 && groups > 0);
  Expr channels = floor_div(input.size(1), groups);
  require(decide_equal(channels * groups, input.size(1)));
  require(channels * product({input.sizes().begin() + 2, input.sizes().end()}) > 0);
  Value result = b.emit_one(kNormalizeGroups, {input, args[2], args[3], args.get(4, 1e-5), groups});
  bool is_planar = input.device().is_cuda() || is_contiguous(input.type());
  return with_strides(b, result,
                      is_planar ? contiguous_strides(input.sizes()) : suggested_strides(input.type(), input.sizes()));
}

}  // namespace

void define_normalizations(Registry& r) {
  r.computed(
      "_softmax",
      [](Builder& b, const Args& args) {
        Softmax s(b, args);
        return contiguous(s.probabilities(), s.dtype);
      },
      softmax_derivative);
  r.computed("_safe_softmax", safe_softmax, softmax_derivative);
  r.computed(
      "_log_softmax",
      [](Builder& b, const Args& args) {
        Softmax s(b, args);
        return contiguous(s.shifted - s.total(kLog), s.dtype);
      },
      log_softmax_derivative);
  r.computed_with_extras("native_layer_norm", layer_norm, trailing_norm_derivative(true));
  r.computed_with_extras("_fused_rms_norm", rms_norm, trailing_norm_derivative(false));
  r.computed("batch_norm", batch_norm);
  r.computed("group_norm", group_norm);
}

}  // namespace fulmen::ops
