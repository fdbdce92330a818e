#include "kernel_reference.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "loops/scatters.h"
#include "ops/accumulation.h"

namespace fulmen::testing {
namespace {

using Position = std::vector<int64_t>;

Number rounded_half(float number, int digits, int min_exponent, Number largest) {
  if (!std::isfinite(number) || number == 0) return number;
  int unit = std::max(std::ilogb(number), min_exponent) - digits + 1;
  Number result = std::ldexp(std::nearbyint(std::ldexp(Number{number}, -unit)), unit);
  return std::abs(result) > largest ? result * INFINITY : result;
}

Position position_of(int64_t flat, const Value& value) {
  Position position(value.rank());
  for (int dim = value.rank() - 1; dim >= 0; flat /= value.size(dim--).value())
    position[dim] = flat % value.size(dim).value();
  return position;
}

int64_t flat_of(const Position& position, const Value& value) {
  int64_t flat = 0;
  for (int dim = 0; dim < value.rank(); ++dim) flat = flat * value.size(dim).value() + position[dim];
  return flat;
}

Number extreme(Number a, Number b, bool wants_larger) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return (a > b) == wants_larger ? a : b;
}

template <class T>
Number arithmetic(const OpInfo* op, T a, T b) {
  if (op == &prims::kAdd || op == &prims::kSum) return a + b;
  if (op == &prims::kSub) return a - b;
  if (op == &prims::kMul || op == &prims::kProd) return a * b;
  if constexpr (std::is_integral_v<T>) {
    if (op == &prims::kBitwiseAnd) return a & b;
    if (op == &prims::kBitwiseOr) return a | b;
    if (op == &prims::kBitwiseXor) return a ^ b;
    auto [x, y] = std::pair(static_cast<int64_t>(a), static_cast<int64_t>(b));
    if (op == &prims::kDiv) return static_cast<T>(x / y);
    if (op == &prims::kFmod) return static_cast<T>(x % y);
    if (op == &prims::kPow) return b == 0 ? 1 : a * static_cast<T>(arithmetic<T>(op, a, b - 1));
  } else {
    if (op == &prims::kDiv) return a / b;
    if (op == &prims::kFmod) return std::fmod(a, b);
    if (op == &prims::kPow) return std::pow(Number{a}, Number{b});
    if (op == &prims::kAtan2) return std::atan2(Number{a}, Number{b});
    if (op == &prims::kCopysign) return std::copysign(a, b);
  }
  FULMEN_FAIL("no reference for ", op->name);
}

Number binary(const OpInfo* op, Number a, Number b, DType dtype) {
  if (op == &prims::kMaximum || op == &prims::kAmax) return extreme(a, b, true);
  if (op == &prims::kMinimum || op == &prims::kAmin) return extreme(a, b, false);
  const std::initializer_list<std::pair<const OpInfo*, bool>> comparisons = {
      {&prims::kEq, a == b}, {&prims::kNe, a != b}, {&prims::kLt, a < b},
      {&prims::kLe, a <= b}, {&prims::kGt, a > b},  {&prims::kGe, a >= b}};
  for (auto [comparison, holds] : comparisons) {
    if (op == comparison) return holds ? 1 : 0;
  }
  if (dtype == DType::kF64) return arithmetic<double>(op, static_cast<double>(a), static_cast<double>(b));
  if (is_floating(dtype)) return arithmetic<float>(op, static_cast<float>(a), static_cast<float>(b));
  Number bits = arithmetic<uint64_t>(op, static_cast<int64_t>(a), static_cast<int64_t>(b));
  return static_cast<int64_t>(static_cast<uint64_t>(bits));
}

Number unary(const OpInfo* op, Number x, DType dtype) {
  static const std::map<std::string, Number (*)(Number)> kFunctions = {
      {"abs", fabsl},    {"floor", floorl}, {"ceil", ceill}, {"trunc", truncl}, {"round", rintl},  {"exp", expl},
      {"exp2", exp2l},   {"expm1", expm1l}, {"log", logl},   {"log2", log2l},   {"log10", log10l}, {"log1p", log1pl},
      {"erf", erfl},     {"erfc", erfcl},   {"sin", sinl},   {"cos", cosl},     {"tan", tanl},     {"asin", asinl},
      {"acos", acosl},   {"atan", atanl},   {"sinh", sinhl}, {"cosh", coshl},   {"tanh", tanhl},   {"asinh", asinhl},
      {"acosh", acoshl}, {"atanh", atanhl}};
  if (op == &prims::kConvert || op == &prims::kCopy || op == &prims::kCheckIndex) return x;
  if (op == &prims::kNeg) return -x;
  if (op == &prims::kSign) return x > 0 ? 1 : x < 0 ? -1 : 0;
  if (op == &prims::kBitwiseNot) return dtype == DType::kBool ? 1 - x : -1 - x;
  if (op == &prims::kSqrt) return std::sqrt(static_cast<double>(x));
  if (op == &prims::kRsqrt) return 1 / std::sqrt(x);
  return kFunctions.at(op->name)(x);
}

Number number_of(const Arg& arg, DType dtype) {
  return rounded(arg.is<double>() ? Number{arg.number()} : static_cast<Number>(arg.integer()), math_type(dtype));
}

Elements elementwise(const Op& op, const ValueMap<Elements>& known) {
  DType dtype = op.args.tensors().back().dtype();
  bool is_unary =
      op.args.positional.size() == 1 || op.is(prims::kConvert) || op.is(prims::kCopy) || op.is(prims::kCheckIndex);
  std::vector<const Elements*> tensors;
  for (const Arg& arg : op.args.positional) tensors.push_back(arg.is_tensor() ? &known.at(arg.tensor()) : nullptr);
  Elements result(op.result().numel().value());
  for (size_t flat = 0; flat < result.size(); ++flat) {
    auto operand = [&](size_t n) { return tensors[n] != nullptr ? (*tensors[n])[flat] : number_of(op.args[n], dtype); };
    result[flat] = op.is(prims::kWhere) ? operand(operand(0) != 0 ? 1 : 2)
                   : is_unary           ? unary(op.info, operand(0), dtype)
                                        : binary(op.info, operand(0), operand(1), dtype);
  }
  return result;
}

Elements reduction(const Op& op, const Elements& source) {
  const Value& x = op.args[0].tensor();
  Shape strides = contiguous_strides(op.result().sizes());
  for (int dim : op.args[1].dims()) strides.insert(strides.begin() + dim, 0);
  std::vector<int64_t> targets = offsets_of(x.sizes(), strides);
  Number of_nothing = op.is(prims::kAmax) ? -INFINITY : op.is(prims::kAmin) ? INFINITY : op.is(prims::kProd) ? 1 : 0;
  Elements result(op.result().numel().value(), of_nothing);
  std::vector<bool> has_begun(result.size());
  DType wide = is_floating(x.dtype()) ? DType::kF64 : DType::kI64;
  for (size_t flat = 0; flat < source.size(); ++flat) {
    int64_t target = targets[flat];
    result[target] = has_begun[target] ? binary(op.info, result[target], source[flat], wide) : source[flat];
    has_begun[target] = true;
  }
  return result;
}

Number combined(const Arg& reduction, Number a, Number b, DType dtype) {
  return rounded(binary(&prims::reduction_named(reduction), a, b, math_type(dtype)), math_type(dtype));
}

Elements scanned(const Op& op, Elements elements) {
  const Value& x = op.result();
  int64_t dim = op.args[1].integer();
  int64_t step = op.args[3].as<bool>() ? -1 : 1;
  for (int64_t count = 0; count < std::ssize(elements); ++count) {
    int64_t flat = step > 0 ? count : std::ssize(elements) - 1 - count;
    Position before = position_of(flat, x);
    before[dim] -= step;
    if (before[dim] < 0 || before[dim] == x.sizes()[dim]) continue;
    elements[flat] = combined(op.args[2], elements[flat_of(before, x)], elements[flat], x.dtype());
  }
  return elements;
}

Elements scattered(const Op& op, const ValueMap<Elements>& known) {
  Elements result = known.at(op.args[0].tensor());
  const Value& source = op.args[3].tensor();
  for (int64_t flat = 0; flat < source.numel(); ++flat) {
    Position position = position_of(flat, source);
    position[op.args[1].integer()] = static_cast<int64_t>(known.at(op.args[2].tensor())[flat]);
    Number& element = result[flat_of(position, op.result())];
    element = combined(op.args[4], element, known.at(source)[flat], source.dtype());
  }
  return result;
}

Number reduced_segment(const Op& op, Position position, const ValueMap<Elements>& known) {
  const Value& source = op.args[0].tensor();
  int64_t& place = position[op.args[1].integer()];
  auto entry = [&](int list, int64_t at) { return static_cast<int64_t>(known.at(op.args[list].tensor())[at]); };
  Number total = number_of(prims::identity_of(prims::reduction_named(op.args[4]), source.dtype()), source.dtype());
  for (int64_t next = entry(2, place), end = entry(3, place); next < end; ++next) {
    place = op.args[6].is_tensor() ? entry(6, next) : next;
    total = combined(op.args[4], total, known.at(source)[flat_of(position, source)], source.dtype());
  }
  return total;
}

Number moved_element(const Op& op, int64_t flat, const ValueMap<Elements>& known) {
  Position position = position_of(flat, op.result());
  auto from = [&](const Value& value) { return known.at(value)[flat_of(position, value)]; };
  if (op.is(prims::kFull)) return number_of(op.args[1], op.result().dtype());
  if (op.is(prims::kIota)) return static_cast<Number>(flat);
  if (op.is(loops::kReduceSegments)) return reduced_segment(op, position, known);
  if (op.is(prims::kUpdateSlice)) {
    int64_t dim = op.args[2].integer();
    int64_t distance = position[dim] - op.args[3].integer();
    int64_t step = op.args[4].integer();
    const Value& source = op.args[1].tensor();
    if (distance < 0 || distance % step != 0 || distance / step >= source.sizes()[dim])
      return from(op.args[0].tensor());
    position[dim] = distance / step;
    return from(source);
  }
  int64_t dim = op.args[1].integer();
  if (op.is(prims::kGather)) {
    position[dim] = static_cast<int64_t>(from(op.args[2].tensor()));
    return from(op.args[0].tensor());
  }
  for (const Arg& part : op.args[0].as<Arg::List>()) {
    if (position[dim] < part.tensor().sizes()[dim]) return from(part.tensor());
    position[dim] -= part.tensor().sizes()[dim].value();
  }
  FULMEN_FAIL("no reference for ", op.info->name);
}

Elements viewed(const Op& op, const Elements& source) {
  if (op.is(prims::kReshape) || op.is(prims::kDetach)) return source;
  // The same view of a contiguous tensor says where each element comes from.
  const Value& x = op.args[0].tensor();
  Op plain = op;
  plain.args.positional[0] = Value("x", contiguous_type(x.dtype(), x.device(), x.sizes()));
  int64_t start = prims::view_offset(plain).value();
  Elements result;
  for (int64_t offset : offsets_of(op.result().sizes(), op.info->shape(plain.args)[0].strides)) {
    result.push_back(source[start + offset]);
  }
  return result;
}

}  // namespace

Number rounded(Number number, DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return number != 0 ? 1 : 0;
    case DType::kF16:
      return rounded_half(static_cast<float>(number), 11, -14, 65504);
    case DType::kBF16:
      return rounded_half(static_cast<float>(number), 8, -126, 0x1.FEp127);
    case DType::kF32:
      return static_cast<float>(number);
    case DType::kF64:
      return static_cast<double>(number);
    default:
      Number period = std::ldexp(Number{1}, 8 * item_size(dtype));
      Number low = dtype == DType::kU8 ? 0 : -period / 2;
      Number rest = std::fmod(std::trunc(number), period);
      return (rest < low ? rest + period : rest >= low + period ? rest - period : rest) + 0;
  }
}

std::vector<int64_t> offsets_of(const Shape& sizes, const Shape& strides) {
  std::vector<int64_t> offsets = {0};
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t size = sizes[dim].value();
    int64_t stride = strides[dim].value();
    std::vector<int64_t> longer;
    longer.reserve(offsets.size() * size);
    for (int64_t offset : offsets) {
      for (int64_t step = 0; step < size; ++step) longer.push_back(offset + step * stride);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

Elements evaluate(const Op& primitive, const ValueMap<Elements>& known) {
  if (primitive.is(Family::kView)) return viewed(primitive, known.at(primitive.args[0].tensor()));
  Elements result;
  if (primitive.is(Family::kElementwise)) {
    result = elementwise(primitive, known);
  } else if (primitive.is(Family::kReduction)) {
    result = reduction(primitive, known.at(primitive.args[0].tensor()));
  } else if (primitive.is(prims::kPrefixScan)) {
    result = scanned(primitive, known.at(primitive.args[0].tensor()));
  } else if (primitive.is(prims::kScatterReduce)) {
    result = scattered(primitive, known);
  } else {
    result.resize(primitive.result().numel().value());
    for (size_t flat = 0; flat < result.size(); ++flat)
      result[flat] = moved_element(primitive, static_cast<int64_t>(flat), known);
  }
  DType dtype = primitive.result().dtype();
  for (Number& number : result) number = rounded(number, dtype);
  return result;
}

}  // namespace fulmen::testing
