#include "passes/attention/softmax_pattern.h"

#include <algorithm>
#include <cmath>

#include "ops/matmul.h"

namespace fulmen {
namespace {

bool is_last(const Arg& dim, const Value& x) { return dim == Arg(-1) || dim == Arg(x.rank() - 1); }

bool swaps_last_two(const Op& op) {
  Dims dims = all_dims(op.result().rank());
  if (!op.is(prims::kPermute) || dims.size() < 2) return false;
  std::swap(dims.end()[-1], dims.end()[-2]);
  return op.args[1].dims() == dims;
}

bool is_cast(const Op& op) {
  return op.is(prims::kConvert) && is_floating(op.result().dtype()) && is_floating(op.args[0].tensor().dtype());
}

// Its `alpha`, its `beta` and its bias are for the caller to look at.
bool is_batched_product(const Op& op) {
  std::optional<ops::Matmul> matmul = ops::as_matmul(op);
  return matmul && matmul->is_batched() && !matmul->is_scaled && !matmul->is_grouped &&
         matmul->a.dtype() == op.result().dtype();
}

double fixed_number(const Arg& option) {
  require(!option.is_symbolic());
  return option.is_none() ? 1 : option.number();
}

}  // namespace

bool is_softmax(const Op& op) {
  return (op.info->target == "aten::_softmax" || op.info->target == "aten::_safe_softmax") && op.result().rank() >= 3 &&
         is_last(op.args[1], op.result());
}

SoftmaxMatcher::SoftmaxMatcher(const Trace& trace, const SoleUses& uses, const ElementInliner& inliner)
    : uses_(uses), inliner_(inliner) {
  for (const OpRef& op : trace.ops) note_softmaxes(*op);
}

void SoftmaxMatcher::note_softmaxes(const Op& op) {
  if (is_softmax(op)) {
    softmaxes_[op.result()] = &op;
  } else if (op.is(Family::kComposite) && !op.info->derivative && !op.info->calls_first_argument) {
    for (const OpRef& inner : op.body) note_softmaxes(*inner);
  }
}

// Null unless the pattern may stand in for it, gradient included.
const Op* SoftmaxMatcher::plain_maker(const Value& x) const {
  const Op* op = inliner_.maker(x);
  return op != nullptr && !softmaxes_.contains(x) && inliner_.has_plain_gradient(x) ? op : nullptr;
}

Value SoftmaxMatcher::before_casts(Value x) const {
  for (const Op* op = plain_maker(x); op != nullptr && (keeps_matrices(*op) || is_cast(*op)); op = plain_maker(x))
    x = op->args[0].tensor();
  return x;
}

std::optional<SoftmaxMatcher::Scaling> SoftmaxMatcher::as_scaling(const Value& x) const {
  const Op* op = plain_maker(x);
  if (op == nullptr || (!op->is(prims::kMul) && !op->is(prims::kDiv))) return std::nullopt;
  for (size_t side = 0; side < (op->is(prims::kMul) ? 2 : 1); ++side) {
    const Arg& number = op->args[1 - side];
    if (!op->args[side].is_tensor() || !number.is_number() || number.is_symbolic()) continue;
    double factor = op->is(prims::kMul) ? number.number() : 1 / number.number();
    if (std::isnormal(factor) && factor > 0) return Scaling{op->args[side].tensor(), factor};
  }
  return std::nullopt;
}

// A boolean tensor, times a number.
std::optional<SoftmaxMatcher::Scaling> SoftmaxMatcher::as_dropout_factors(Value x) const {
  double factor = 1;
  for (const Op* op = inliner_.maker(x); x.dtype() != DType::kBool; op = inliner_.maker(x)) {
    if (op == nullptr) return std::nullopt;
    std::optional<Scaling> scaling = as_scaling(x);
    if (!scaling && !op->is(prims::kCopy) && !op->is(prims::kConvert)) return std::nullopt;
    factor *= scaling ? scaling->factor : 1;
    x = scaling ? scaling->operand : op->args[0].tensor();
  }
  return inliner_.is_visible(x) ? std::optional(Scaling{x, factor}) : std::nullopt;
}

// Softmax does that anyway.
Value SoftmaxMatcher::before_subtracted_maximum(const Value& x) const {
  const Op* difference = plain_maker(x);
  if (difference == nullptr || !difference->is(prims::kSub) || difference->args.tensors().size() != 2) return x;
  const Op* op = inliner_.maker(difference->args[1].tensor());
  bool is_broadcast = op != nullptr && op->is(prims::kExpand) && op->args[0].tensor().size(-1) == 1;
  if (!is_broadcast) return x;
  do {
    op = inliner_.maker(op->args[0].tensor());
  } while (op != nullptr &&
           (is_cast(*op) || op->is(prims::kCopy) || op->is(prims::kReshape) || op->is(prims::kDetach)));
  Value whole = before_casts(difference->args[0].tensor());
  if (op == nullptr || !op->is(prims::kAmax) || op->args[1].dims() != Dims{x.rank() - 1}) return x;
  Value reduced = op->args[0].tensor();
  if (const Op* cast = inliner_.maker(reduced); cast != nullptr && is_cast(*cast)) reduced = cast->args[0].tensor();
  bool is_own = reduced.sizes() == x.sizes() && before_casts(reduced) == whole &&
                difference->args[1].tensor().strides().back() == 0 && op->result().numel() * x.size(-1) == x.numel();
  return is_own ? difference->args[0].tensor() : x;
}

void SoftmaxMatcher::match_weights(Value x, SoftmaxPattern& found) const {
  const Expr keys = x.size(-1);
  bool is_sliced = false;
  for (x = before_casts(x); !softmaxes_.contains(x); x = before_casts(x)) {
    const Op* op = plain_maker(x);
    require(op != nullptr && !is_sliced);
    if (std::optional<Scaling> scaling = as_scaling(x)) {
      found.kept_scale *= scaling->factor;
      x = scaling->operand;
      continue;
    }
    is_sliced = op->is(prims::kSlice);
    if (is_sliced) {
      require(is_last(op->args[1], x) && op->args[2] == Arg(0) && op->args[4] == Arg(1));
    } else {
      require(op->is(prims::kMul) && op->args[0].is_tensor() && op->args[1].is_tensor() && !found.kept);
      std::optional<Scaling> factors = as_dropout_factors(op->args[1].tensor());
      if (!factors) throw Declined();
      found.kept = factors->operand;
      found.kept_scale *= factors->factor;
    }
    x = op->args[0].tensor();
  }
  require(found.kept || found.kept_scale == 1);
  found.softmax = softmaxes_.at(x);
  found.scores = found.softmax->args[0].tensor();
  if (Value cast = before_casts(found.scores); before_subtracted_maximum(cast) != cast)
    found.scores = before_subtracted_maximum(cast);
  if (!is_sliced) return;
  const Op* joined = plain_maker(before_casts(found.scores));
  require(joined != nullptr && joined->is(prims::kCat) && is_last(joined->args[1], joined->result()));
  Values parts = joined->args[0].tensors();
  require(parts.size() == 2 && parts[0].size(-1) == keys && parts[1].size(-1) == 1);
  found.scores = parts[0];
  // `cat` widens a part of a narrower type.
  found.sinks = inliner_.is_visible(parts[1]) ? parts[1] : before_casts(parts[1]);
  require(inliner_.is_visible(found.sinks));
}

// From a product of those sizes to `x`, which follows from it element by element. Empty if there is none.
Values SoftmaxMatcher::path_from_product(const Value& x, const Shape& sizes, ValueSet& seen) const {
  const Op* op = inliner_.maker(x);
  if (op == nullptr || x.numel() != product(sizes) || !seen.insert(x).second) return {};
  if (is_batched_product(*op)) return x.size(-1) == sizes[3] && x.size(-2) == sizes[2] ? Values{x} : Values();
  if (!op->is(Family::kElementwise) && !keeps_matrices(*op)) return {};
  for (const Value& operand : op->args.tensors()) {
    Values path = path_from_product(operand, sizes, seen);
    if (path.empty()) continue;
    path.push_back(x);
    return path;
  }
  return {};
}

void SoftmaxMatcher::match_scores(SoftmaxPattern& found) const {
  ValueSet seen;
  Values path = path_from_product(found.scores, found.sizes, seen);
  require(!path.empty());
  found.product = found.scaled = path[0];
  const Op& first = *inliner_.maker(found.product);
  require(inliner_.has_plain_gradient(found.product));
  found.scale = fixed_number(first.args.keyword("alpha"));
  double beta = fixed_number(first.args.keyword("beta"));
  if (beta != 0) found.bias = first.args[2].tensor_or_none();
  require(!found.bias || beta == 1);
  double scale = found.scale;
  for (auto step = path.begin() + 1; step != path.end() && !found.bias && uses_.count(found.scaled) == 1; ++step) {
    std::optional<Scaling> scaling = as_scaling(*step);
    const Op* op = plain_maker(*step);
    if (!scaling && (op == nullptr || (!keeps_matrices(*op) && !is_cast(*op)))) break;
    scale *= scaling ? scaling->factor : 1;
    if (!inliner_.is_visible(*step) && *step != found.scores) continue;
    found.scaled = *step;
    found.scale = scale;
  }
}

// The earliest tensor of the dtype that has the operand's elements, up to a factor if there is a `scale` to take that.
SoftmaxPattern::Operand SoftmaxMatcher::match_operand(Value x, bool is_transposed, DType dtype, const Shape& sizes,
                                                      double* scale) const {
  SoftmaxPattern::Operand found;
  double factor = 1;
  double factor_of_found = 1;
  // One with more dimensions may be heads that the program repeats, which are found later.
  while (x.rank() <= std::ssize(sizes)) {
    bool has_heads = view_strides(x.type(), {sizes[0], sizes[1], x.size(-2), x.size(-1)}).has_value();
    if (x.dtype() == dtype && has_heads && inliner_.is_visible(x)) {
      found = {x, is_transposed};
      factor_of_found = factor;
    }
    const Op* op = plain_maker(x);
    std::optional<Scaling> scaling = scale != nullptr ? as_scaling(x) : std::nullopt;
    bool widens = op != nullptr && is_cast(*op) && x.dtype() != dtype;
    if (op == nullptr || (!scaling && !widens && !keeps_matrices(*op) && !swaps_last_two(*op))) break;
    is_transposed ^= swaps_last_two(*op);
    factor *= scaling ? scaling->factor : 1;
    x = scaling ? scaling->operand : op->args[0].tensor();
  }
  require(static_cast<bool>(found.value));
  if (scale != nullptr) *scale *= factor_of_found;
  return found;
}

SoftmaxPattern SoftmaxMatcher::match(const Op& second, const Value& output) const {
  require(is_batched_product(second) && second.args.keywords.empty() && second.args[2].is_none());
  require(inliner_.has_plain_gradient(second.result()));
  const Value& weights = second.args[0].tensor();
  SoftmaxPattern found;
  match_weights(weights, found);
  const Value& heads = output.rank() == 4 ? output : found.scores;
  found.sizes = {heads.size(0), product({heads.sizes().begin() + 1, heads.sizes().end() - 2}), weights.size(1),
                 weights.size(2)};
  match_scores(found);
  const Op& first = *inliner_.maker(found.product);
  found.queries = match_operand(first.args[0].tensor(), false, output.dtype(), found.sizes, &found.scale);
  found.keys = match_operand(first.args[1].tensor(), true, output.dtype(), found.sizes, &found.scale);
  found.values = match_operand(second.args[1].tensor(), false, output.dtype(), found.sizes, nullptr);
  return found;
}

}  // namespace fulmen
