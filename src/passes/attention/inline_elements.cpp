#include "passes/attention/inline_elements.h"

#include <algorithm>
#include <cmath>

namespace fulmen {
namespace {

constexpr size_t kMostElements = 256;

// The position along one dimension, and the dimension of the scores that it follows from.
struct Index {
  Arg position = 0;
  int axis = -1;
  bool operator==(const Index&) const = default;
};
using Indices = std::vector<Index>;

Shape without_ones(Shape sizes) {
  std::erase(sizes, 1);
  return sizes;
}

bool works_by_element(const Op& op) {
  if (op.results.size() != 1 || !is_basic(op.result().dtype())) return false;
  if (op.is(prims::kReshape)) return without_ones(op.args[0].tensor().sizes()) == without_ones(op.result().sizes());
  if (op.is(Family::kElementwise)) return !op.is(prims::kCheckIndex) && !op.is(prims::kOverwrite);
  return op.is(Family::kView) || op.is(prims::kIota) || op.is(prims::kFull);
}

// The number, or the infinity that it rounds to.
double saturated(double number, DType dtype) {
  double limit = dtype == DType::kF16 ? 0x1.ffep15 : dtype == DType::kBF16 ? 0x1.ffp127 : 0x1.ffffffp127;
  return dtype != DType::kF64 && std::abs(number) >= limit ? std::copysign(HUGE_VAL, number) : number;
}

bool spans_queries_and_keys(const Indices& indices) {
  return std::ranges::count(indices, 2, &Index::axis) > 0 && std::ranges::count(indices, 3, &Index::axis) > 0;
}

}  // namespace

class ElementInliner::Function {
 public:
  // Without a dtype it has no score among its parameters.
  Function(const ElementInliner& trace, std::optional<DType> score_dtype, Value scores = {})
      : trace_(trace), scores_(std::move(scores)) {
    if (score_dtype) score = f.parameter("score", *score_dtype);
    for (const Value& position : ops::index_parameters(f)) axes_.push_back({position, static_cast<int>(axes_.size())});
  }

  Value broadcast_element(const Value& x) {
    require(x.rank() <= std::ssize(axes_));
    return element(x, {axes_.end() - x.rank(), axes_.end()});
  }

  ops::SubtraceBuilder f;
  Value score;

 private:
  Value element(const Value& x, Indices indices) {
    indices = with_zeros_for_ones(x, std::move(indices));
    if (x == scores_) {
      require(indices == with_zeros_for_ones(x, axes_));
      return score;
    }
    for (const auto& [other, place, value] : known_) {
      if (other == x && place == indices) return value;
    }
    require(++elements_ <= kMostElements);
    Value value = is_worth_inlining(x, indices) ? compute(*trace_.maker(x), indices) : read(x, indices);
    known_.emplace_back(x, std::move(indices), value);
    return value;
  }

  static Indices with_zeros_for_ones(const Value& x, Indices indices) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (x.size(dim) == 1) indices[dim] = {};
    }
    return indices;
  }

  bool follows_scores(const Value& x) {
    if (!scores_ || x == scores_) return static_cast<bool>(scores_);
    if (auto found = follows_.find(x); found != follows_.end()) return found->second;
    // Broadcasts and rearrangements keep the scores' elements, so nothing that has fewer follows from them.
    bool follows = trace_.inlinable_.contains(x) && x.numel() == scores_.numel() &&
                   std::ranges::any_of(trace_.maker(x)->args.tensors(), [&](auto& y) { return follows_scores(y); });
    return follows_[x] = follows;
  }

  bool is_worth_inlining(const Value& x, const Indices& indices) {
    if (!trace_.inlinable_.contains(x)) return false;
    const Op& op = *trace_.maker(x);
    if (follows_scores(x)) {
      require(!trace_.active_.contains(scores_) ||
              !(op.no_grad || op.is(prims::kDetach) || trace_.under_rule_.contains(x)));
      return true;
    }
    if (!trace_.visible_.contains(x)) return true;
    if (std::ranges::any_of(op.args.tensors(), [&](auto& y) { return trace_.active_.contains(y); })) return false;
    return op.is(prims::kExpand) || trace_.tensor_free_.contains(x) ||
           (spans_queries_and_keys(indices) && is_computed(x));
  }

  // A view of a stored tensor is read as it is.
  bool is_computed(const Value& x) const {
    if (!trace_.inlinable_.contains(x)) return false;
    const Op& op = *trace_.maker(x);
    return !op.is(Family::kView) || is_computed(op.args[0].tensor());
  }

  Value read(const Value& x, const Indices& indices) {
    require(!trace_.active_.contains(x) && is_basic(x.dtype()));
    Arg::List positions;
    for (const Index& index : indices) positions.push_back(index.position);
    return f.element(x, positions);
  }

  Value compute(const Op& op, const Indices& indices) {
    if (op.is(prims::kIota)) return as_value(indices[0].position, DType::kI64);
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
      moved.assign(operand.rank(), {});
      for (int dim = 0, source = 0; dim < view.result().rank(); ++dim) {
        if (view.result().size(dim) == 1) continue;
        while (operand.size(source) == 1) ++source;
        moved[source++] = indices[dim];
      }
    } else if (view.is(prims::kSlice)) {
      Arg& position = moved[view.args[1].integer()].position;
      auto number = [&](const Arg& arg) { return arg.is_symbolic() ? Arg(f.number(arg).value) : arg; };
      ops::Term place{f.builder, as_value(position, DType::kI64)};
      if (view.args[4] != Arg(1)) place.value = place * number(view.args[4]);
      position = view.args[2] == Arg(0) ? place.value : (place + number(view.args[2])).value;
    }
    return moved;
  }

  const ElementInliner& trace_;
  Value scores_;
  Indices axes_;
  std::vector<std::tuple<Value, Indices, Value>> known_;
  ValueMap<bool> follows_;
  size_t elements_ = 0;
};

ElementInliner::ElementInliner(const Trace& trace, const ValueSet& active)
    : active_(active), visible_(trace.inputs.begin(), trace.inputs.end()) {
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

std::optional<Subtrace> ElementInliner::score_function(const Value& result, const Value& scores) const try {
  Function function(*this, scores.dtype(), scores);
  return function.f.finish(function.broadcast_element(result));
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
