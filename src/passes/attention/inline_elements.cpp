#include "passes/attention/inline_elements.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace fulmen {
namespace {

constexpr size_t kMostElements = 256;

// A position along a dimension is a number of several digits, since a reshape may have merged that dimension from
// others.
struct Digit {
  Arg position;
  Expr size;
  int axis;  // The dimension of the scores that it follows from.
  bool operator==(const Digit&) const = default;
};
using Index = std::vector<Digit>;
using Indices = std::vector<Index>;

Shape without_ones(Shape sizes) {
  std::erase(sizes, 1);
  return sizes;
}

bool works_by_element(const Op& op) {
  if (op.results.size() != 1 || !is_basic(op.result().dtype())) return false;
  if (op.is(prims::kReshape))
    return keeps_matrices(op) || without_ones(op.args[0].tensor().sizes()) == without_ones(op.result().sizes());
  if (op.is(Family::kElementwise)) return !op.is(prims::kCheckIndex) && !op.is(prims::kOverwrite);
  return op.is(Family::kView) || op.is(prims::kIota) || op.is(prims::kFull);
}

// The number, or the infinity that it rounds to.
double saturated(double number, DType dtype) {
  double limit = dtype == DType::kF16 ? 0x1.ffep15 : dtype == DType::kBF16 ? 0x1.ffp127 : 0x1.ffffffp127;
  return dtype != DType::kF64 && std::abs(number) >= limit ? std::copysign(HUGE_VAL, number) : number;
}

// Along how many of the queries and the keys the tensor's elements differ.
int axes_spanned(const Indices& indices, const Value& x) {
  auto spans = [&](int axis) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (x.size(dim) != 1 && x.strides()[dim] != 0 && std::ranges::count(indices[dim], axis, &Digit::axis) > 0)
        return 1;
    }
    return 0;
  };
  return spans(ops::Attention::kPositions) + spans(ops::Attention::kFeatures);
}

}  // namespace

bool keeps_matrices(const Op& op) {
  if (op.is(prims::kCopy)) return true;
  if (op.is(prims::kPermute)) return op.args[1].dims() == all_dims(op.result().rank());
  if (!op.is(prims::kReshape) && !op.is(prims::kExpand)) return false;
  const Value& x = op.args[0].tensor();
  const Value& y = op.result();
  return x.numel() == y.numel() && std::min(x.rank(), y.rank()) >= 2 && x.size(-1) == y.size(-1) &&
         x.size(-2) == y.size(-2);
}

class ElementInliner::Function {
 public:
  // Without a dtype it has no score among its parameters.
  Function(const ElementInliner& trace, std::optional<DType> score_dtype, Scores scores = {})
      : trace_(trace), scores_(std::move(scores)) {
    if (score_dtype) score = f.parameter("score", *score_dtype);
    positions_ = ops::index_parameters(f);
  }

  Value broadcast_element(const Value& x) {
    require(x.rank() <= std::ssize(positions_));
    return element(x, axes(x.sizes()));
  }

  Value regrouped_element(const Value& x) { return element(x, regrouped(axes(scores_.sizes), x.sizes())); }

  ops::SubtraceBuilder f;
  Value score;

 private:
  Indices axes(const Shape& last_sizes) const {
    Indices indices;
    for (const Expr& size : last_sizes) {
      size_t axis = positions_.size() - last_sizes.size() + indices.size();
      indices.push_back(size == 1 ? Index() : Index{{positions_[axis], size, static_cast<int>(axis)}});
    }
    return indices;
  }

  Value element(const Value& x, Indices indices) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (x.size(dim) == 1) indices[dim].clear();
    }
    for (const auto& [other, place, value] : known_) {
      if (other == x && place == indices) return value;
    }
    require(++elements_ <= kMostElements);
    Value value = x == scores_.scores             ? biased_score(indices)
                  : is_worth_inlining(x, indices) ? compute(*trace_.maker(x), indices)
                                                  : read(x, indices);
    known_.emplace_back(x, std::move(indices), value);
    return value;
  }

  Value biased_score(const Indices& indices) {
    ops::Term sum{f.builder, score};
    if (const Value& bias = scores_.bias)
      sum.value = sum + sum.of(element(bias, {indices.end() - bias.rank(), indices.end()})).wide();
    return sum.to(scores_.scores.dtype());
  }

  bool follows_scores(const Value& x) {
    if (!scores_.scores || x == scores_.scores) return static_cast<bool>(scores_.scores);
    if (auto found = follows_.find(x); found != follows_.end()) return found->second;
    // Broadcasts and rearrangements keep the scores' elements, so nothing that has fewer follows from them.
    bool follows = trace_.inlinable_.contains(x) && x.numel() == scores_.scores.numel() &&
                   std::ranges::any_of(trace_.maker(x)->args.tensors(), [&](auto& y) { return follows_scores(y); });
    return follows_[x] = follows;
  }

  bool is_worth_inlining(const Value& x, const Indices& indices) {
    if (!trace_.inlinable_.contains(x)) return false;
    const Op& op = *trace_.maker(x);
    if (follows_scores(x)) {
      require(trace_.has_plain_gradient(x) && (op.is(Family::kElementwise) || keeps_matrices(op)));
      return true;
    }
    if (!trace_.visible_.contains(x)) {
      require(trace_.has_plain_gradient(x));
      return true;
    }
    if (!trace_.has_plain_gradient(x) || (trace_.active_.contains(x) && trace_.watched_.contains(x))) return false;
    if (op.is(prims::kExpand) || trace_.tensor_free_.contains(x)) return true;
    return axes_spanned(indices, x) == 2 && is_computed(x) && !widens_a_gradient(x);
  }

  // A view of a stored tensor is read as it is.
  bool is_computed(const Value& x) const {
    if (!trace_.inlinable_.contains(x)) return false;
    const Op& op = *trace_.maker(x);
    return !op.is(Family::kView) || is_computed(op.args[0].tensor());
  }

  // Whether an operand that needs a gradient is the same for all queries or for all keys. Their terms would queue up to
  // be added to one element.
  bool widens_a_gradient(const Value& x) const {
    return std::ranges::any_of(trace_.maker(x)->args.tensors(), [&](const Value& y) {
      if (!trace_.needs_gradient(y)) return false;
      bool is_broadcast = y.rank() < 2 || y.strides()[y.rank() - 1] == 0 || y.strides()[y.rank() - 2] == 0;
      return is_broadcast || (!trace_.visible_.contains(y) && widens_a_gradient(y));
    });
  }

  Value read(const Value& x, const Indices& indices) {
    require(is_basic(x.dtype()) && (!trace_.active_.contains(x) || axes_spanned(indices, x) > 0));
    Arg::List positions;
    for (const Index& index : indices) positions.push_back(position_of(index));
    return f.element(x, positions);
  }

  Arg as_operand(const Arg& number) { return number.is_symbolic() ? Arg(f.number(number).value) : number; }
  ops::Term as_term(const Arg& position) { return {f.builder, as_value(position, DType::kI64)}; }

  Arg position_of(const Index& index) {
    if (index.empty()) return 0;
    Arg position = index[0].position;
    for (const Digit& digit : std::span(index).subspan(1))
      position = (as_term(position) * as_operand(digit.size) + digit.position).value;
    return position;
  }

  // The same place in a tensor of other sizes.
  Indices regrouped(const Indices& indices, const Shape& sizes) {
    Index digits;
    for (const Index& index : indices) digits.insert(digits.end(), index.begin(), index.end());
    Indices result(sizes.size());
    for (size_t dim = sizes.size(); dim-- > 0;) {
      for (Expr left = sizes[dim]; left != 1;) {
        require(!digits.empty());
        Digit taken = digits.back();
        if (taken.size == left || (taken.size.is_constant() && taken.size != 0 && floor_mod(left, taken.size) == 0)) {
          digits.pop_back();
        } else {
          require(left.is_constant() && left != 0 && floor_mod(taken.size, left) == 0);
          ops::Term whole = as_term(taken.position);
          digits.back() = {(whole / left).value, floor_div(taken.size, left), taken.axis};
          taken = {whole(prims::kFmod, left).value, left, taken.axis};
        }
        left = taken.size == left ? 1 : floor_div(left, taken.size);
        result[dim].insert(result[dim].begin(), taken);
      }
    }
    return result;
  }

  Value compute(const Op& op, const Indices& indices) {
    if (op.is(prims::kIota)) return as_term(position_of(indices[0]));
    if (op.is(prims::kFull)) return as_value(op.args[1], op.result().dtype());
    if (op.is(Family::kView) || op.is(prims::kCopy)) return element(op.args[0].tensor(), operand_indices(op, indices));
    Args args = op.args;
    DType dtype = args.tensors().back().dtype();
    for (Arg& arg : args.positional) {
      if (arg.is_tensor()) {
        arg = element(arg.tensor(), indices);
      } else if (arg.is_symbolic()) {
        require(!is_half(dtype));  // A number keeps the precision of the math type.
        arg = as_value(arg, dtype);
      }
    }
    return f.builder.emit_one(*op.info, args);
  }

  Value as_value(const Arg& number, DType dtype) {
    if (number.is_tensor()) return number.tensor();
    return number.is_symbolic() ? f.number(number).to(dtype).value : ops::full(f.builder, {}, number, dtype, {});
  }

  Indices operand_indices(const Op& view, const Indices& indices) {
    const Value& operand = view.args[0].tensor();
    Indices moved = indices;
    if (view.is(prims::kPermute)) {
      Dims dims = view.args[1].dims();
      for (size_t dim = 0; dim < dims.size(); ++dim) moved[dims[dim]] = indices[dim];
    } else if (view.is(prims::kReshape)) {
      moved = regrouped(indices, operand.sizes());
    } else if (view.is(prims::kSlice)) {
      auto dim = static_cast<int>(view.args[1].integer());
      ops::Term place = as_term(position_of(indices[dim]));
      if (view.args[4] != Arg(1)) place.value = place * as_operand(view.args[4]);
      if (view.args[2] != Arg(0)) place.value = place + as_operand(view.args[2]);
      moved[dim] = {{place.value, operand.size(dim), indices[dim].empty() ? -1 : indices[dim].back().axis}};
    }
    return moved;
  }

  const ElementInliner& trace_;
  Scores scores_;
  Values positions_;
  std::vector<std::tuple<Value, Indices, Value>> known_;
  ValueMap<bool> follows_;
  size_t elements_ = 0;
};

ElementInliner::ElementInliner(const Trace& trace, const ValueSet& active, const ValueSet& watched)
    : active_(active), watched_(watched), visible_(trace.inputs.begin(), trace.inputs.end()) {
  for (const OpRef& op : trace.ops) {
    note(*op, false);
    visible_.insert(op->results.begin(), op->results.end());
  }
}

void ElementInliner::note(const Op& op, bool has_rule) {
  if (op.is(Family::kComposite) && !op.info->calls_first_argument) {
    for (const OpRef& inner : op.body) note(*inner, has_rule || op.info->derivative);
    return;
  }
  for (const Value& result : op.results) makers_[result] = &op;
  if (!op.no_grad && !op.is(prims::kDetach) &&
      std::ranges::any_of(op.args.tensors(), [&](const Value& x) { return needs_gradient(x); }))
    std::ranges::copy_if(op.results, std::inserter(reached_, reached_.end()),
                         [](auto& x) { return is_floating(x.dtype()); });
  if (!works_by_element(op)) return;
  Values operands = op.args.tensors();
  auto is_usable = [&](const Value& x) {
    return x.device() == op.result().device() && (visible_.contains(x) || inlinable_.contains(x));
  };
  if (!std::ranges::all_of(operands, is_usable)) return;
  inlinable_.insert(op.result());
  if (has_rule) under_rule_.insert(op.result());
  if (std::ranges::all_of(operands, [&](const Value& x) { return tensor_free_.contains(x); }))
    tensor_free_.insert(op.result());
}

bool ElementInliner::needs_gradient(const Value& x) const {
  return visible_.contains(x) ? active_.contains(x) : reached_.contains(x);
}

bool ElementInliner::has_plain_gradient(const Value& x) const {
  const Op& op = *maker(x);
  bool has_active_operand = std::ranges::any_of(op.args.tensors(), [&](const Value& y) { return needs_gradient(y); });
  if (!is_floating(x.dtype())) return true;
  return needs_gradient(x) == has_active_operand && !(has_active_operand && under_rule_.contains(x));
}

std::optional<Subtrace> ElementInliner::mask_function(const Value& mask) const try {
  Function function(*this, std::nullopt);
  return function.f.finish(function.broadcast_element(mask));
} catch (const Declined&) {
  return std::nullopt;
}

std::optional<Subtrace> ElementInliner::bias_function(const Value& bias) const try {
  Function function(*this, math_type(bias.dtype()));
  ops::Term score{function.f.builder, function.score};
  return function.f.finish(score + score.of(function.broadcast_element(bias)).wide());
} catch (const Declined&) {
  return std::nullopt;
}

std::optional<Subtrace> ElementInliner::score_function(const Value& result, const Scores& scores) const try {
  Function function(*this, math_type(scores.scores.dtype()), scores);
  return function.f.finish(ops::Term{function.f.builder, function.regrouped_element(result)}.wide());
} catch (const Declined&) {
  return std::nullopt;
}

Arg ElementInliner::uniform(const Arg& x) const {
  const Op* op = x.is_tensor() ? maker(x.tensor()) : nullptr;
  if (op != nullptr && op->is(prims::kFull)) return op->args[1].is_symbolic() ? x : op->args[1];
  Arg number = op != nullptr && (op->is(Family::kView) || op->is(prims::kCopy)) ? uniform(op->args[0]) : x;
  return number.is_tensor() ? x : number;
}

std::optional<ElementInliner::Filled> ElementInliner::as_filled(const Value& x) const {
  if (!inlinable_.contains(x)) return std::nullopt;
  const Op& op = *maker(x);
  if (op.is(prims::kCopy) || op.is(prims::kExpand)) return as_filled(op.args[0].tensor());
  if (op.is(prims::kConvert) && is_floating(x.dtype()) && is_floating(op.args[0].tensor().dtype())) {
    std::optional<Filled> filled = as_filled(op.args[0].tensor());
    if (!filled || filled->otherwise.is_tensor()) return std::nullopt;
    filled->number = saturated(filled->number, x.dtype());
    return filled;
  }
  Arg number = op.is(prims::kWhere) ? uniform(op.args[2]) : Arg();
  if (!number.is_number() || number.is_symbolic()) return std::nullopt;
  return Filled{op.args[0].tensor(), uniform(op.args[1]), saturated(number.number(), x.dtype())};
}

}  // namespace fulmen
