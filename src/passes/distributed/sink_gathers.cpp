#include "passes/distributed/sink_gathers.h"

#include <algorithm>
#include <optional>

#include "ops/collectives.h"
#include "ops/known.h"
#include "ops/matmul.h"
#include "ops/tensor.h"

namespace fulmen {
namespace {

using namespace collectives;

// Along `dim`, the ranks take turns to hold `run` elements. A batch of heads has one turn for each example.
struct Division {
  Arg group;
  int dim = 0;
  int64_t run = 0;
  bool operator==(const Division&) const = default;

  int64_t ranks() const { return group_of({{}, group}).size; }
  Division along(int other) const { return {group, other, run}; }
  bool fits(const Expr& size) const { return floor_div(size, run * ranks()) * (run * ranks()) == size; }
  Shape local(Shape sizes) const {
    sizes[dim] = floor_div(sizes[dim], ranks());
    return sizes;
  }
};

struct Part {
  Value value;
  Division division;
  Arg name;  // Of the weight that it follows from.
  OpRef maker;
};

std::optional<Division> after_reshape(const Division& from, const Shape& before, const Shape& after) {
  Expr stretch = product({before.begin() + from.dim + 1, before.end()}) * from.run;
  Expr inner = 1;
  for (int dim = static_cast<int>(after.size()) - 1; dim >= 0 && inner.estimate() > 0; inner = inner * after[dim--]) {
    Division to{from.group, dim, stretch.estimate() / inner.estimate()};
    if (to.run > 0 && inner * to.run == stretch && to.fits(after[dim])) return to;
  }
  return std::nullopt;
}

class Sinker {
 public:
  Sinker(const Trace& trace, const ValueSet& kept_whole) : rewriter_(trace), kept_whole_(kept_whole) {}

  void visit(const OpRef& op) {
    if (op->is(prims::kExpand) || op->is(prims::kFull)) uniform_[op->result()] = op;
    Values operands = op->args.tensors();
    auto first = std::ranges::find_if(operands, [&](const Value& x) { return parts_.contains(x); });
    if (op->is(kAllGather)) {
      const Value& local = op->args[kTensor].tensor();
      auto dim = static_cast<int>(op->args[kDim].integer());
      parts_[op->result()] = {whole(local), {op->args[kGroup], dim, local.size(dim).value()}, op->args[kName], op};
    } else if (first != operands.end() && op->is(Family::kComposite) && !op->info->derivative) {
      for (const OpRef& inner : op->body) visit(inner);
    } else if (first == operands.end() || op->is_effectful() || !divide(op, parts_[*first])) {
      for (const Value& operand : operands) whole(operand);
      rewriter_.keep(op);
    }
    for (const Value& result : op->results) {
      if (!kept_whole_.contains(result)) continue;
      whole(result);
      parts_.erase(result);
    }
  }

  Trace finish(const Values& outputs) {
    for (const Value& output : outputs) whole(output);
    return rewriter_.finish();
  }

 private:
  // Emits a collective in the mode in which its result serves any later use.
  Value collective(const OpInfo& info, const Value& x, const Part& like, int dim = 0, int64_t size = 0) {
    Builder& b = rewriter_.at(*like.maker);
    b.no_grad = false;
    Arg bucket = size == 0 ? like.name : Arg("");  // Small gathers travel together, and a sum starts at once.
    return b.emit_one(info, {x, like.division.group, dim, size, like.name, bucket, false});
  }

  // Gathers, or takes a part, with the turns as a dimension of their own.
  Value by_turns(const OpInfo& info, const Value& x, const Part& like, const Shape& sizes) {
    const Division& division = like.division;
    int64_t round = division.run * division.ranks();
    int64_t held = &info == &kAllGather ? division.run : round;
    if (x.size(division.dim) == held) return collective(info, x, like, division.dim, round);
    Shape turns = x.sizes();
    turns[division.dim] = held;
    turns.insert(turns.begin() + division.dim, floor_div(x.size(division.dim), held));
    Builder& b = rewriter_.at(*like.maker);
    b.no_grad = false;
    return ops::reshape(b, collective(info, ops::reshape(b, x, turns), like, division.dim + 1, round), sizes);
  }

  Value whole(const Value& x) {
    auto found = parts_.find(x);
    if (found == parts_.end() || !gathered_.insert(x).second) return rewriter_.lookup(x);
    const Part& part = found->second;
    if (part.maker->is(Family::kView)) {
      whole(part.maker->args[0].tensor());
      rewriter_.keep(part.maker);
      return x;
    }
    Value joined = by_turns(kAllGather, part.value, part, x.sizes());
    return replace(x, joined, *part.maker);
  }

  Value replace(const Value& x, const Value& same, const Op& maker) {
    Builder& b = rewriter_.at(maker);
    b.no_grad = false;
    rewriter_.replace(x, ops::with_strides(b, same, x.strides()));
    return rewriter_.lookup(x);
  }

  // For a value that every rank uses whole with its own part of something else.
  Value shared(const Value& x, const Part& like) {
    auto& [group, value] = shared_[x];
    if (!value || group != like.division.group) value = collective(kReplicated, whole(x), like);
    group = like.division.group;
    return value;
  }

  Value part_of(const Value& x, Part like, const Division& division) {
    like.division = division;
    if (auto found = parts_.find(x); found != parts_.end() && found->second.division == division)
      return found->second.value;
    if (auto found = uniform_.find(x); found != uniform_.end()) {
      const Op& op = *found->second;
      Shape sizes = division.local(x.sizes());
      if (op.is(prims::kFull)) return ops::full(rewriter_.at(op), sizes, op.args[1], x.dtype(), x.device());
      if (const Value& source = op.args[0].tensor(); source.size(division.dim) == 1) {
        Value same = shared(source, like);
        return ops::broadcast(rewriter_.at(op), same, sizes);
      }
    }
    return by_turns(kOwnPart, whole(x), like, division.local(x.sizes()));
  }

  // The same op on other operands, with smaller results. A result with no division keeps its type.
  void shrink(const OpRef& op, Args args, const Part& like, const std::function<bool(const Value&)>& is_divided) {
    Builder& b = rewriter_.at(*op);
    Op local = *op;
    local.args = std::move(args);
    local.attachment = nullptr;
    for (Value& result : local.results) {
      if (!is_divided(result)) continue;
      Shape sizes = like.division.local(result.sizes());
      Value smaller =
          b.new_value({result.dtype(), result.device(), sizes, dense_strides(sizes, memory_order(result.type()))});
      parts_[result] = {smaller, like.division, like.name, op};
      std::ranges::replace(local.constant_results, result, smaller);
      result = smaller;
    }
    if (op->is(prims::kCopy)) local.args.positional[1] = local.result().strides();
    b.append(std::move(local));
  }

  // Gives false, having emitted nothing that matters, if the op needs its operands whole.
  bool divide(const OpRef& op, Part like) {
    like.maker = op;
    const std::string& name = op->info->target;
    if (op->is(Family::kView)) return divide_view(op, like);
    if (std::optional<ops::Matmul> matmul = ops::as_matmul(*op))
      return matmul->is_ordinary &&
             (matmul->is_batched() ? divide_batch(op, *matmul, like) : divide_weight(op, *matmul));
    if (op->is(ops::aten("embedding")) && parts_.contains(op->args[0].tensor())) return divide_lookup(op, like);
    if (name.starts_with("aten::_scaled_dot_product_") && op->is(Family::kLibrary)) return divide_attention(op, like);
    if (op->is(Family::kComposite)) return !op->info->calls_first_argument && divide_beneath_rule(op);

    const Division division = like.division;
    if (op->is(Family::kReduction)) {
      Dims dims = op->args[1].dims();
      if (std::ranges::count(dims, division.dim) > 0) return false;
      like.division.dim -= static_cast<int>(std::ranges::count_if(dims, [&](int dim) { return dim < division.dim; }));
    } else if (op->is(prims::kCat) || op->is(prims::kUpdateSlice)) {
      // What joins a whole tensor, as a new key joins a cache, is the smaller one to gather.
      auto is_part = [&](const Value& x) { return parts_.contains(x); };
      if (op->args[op->is(prims::kCat) ? 1 : 2].integer() == division.dim) return false;
      if (!std::ranges::all_of(op->args.tensors(), is_part)) return false;
    } else if (!op->is(Family::kElementwise)) {
      return false;
    }
    Args args = op->args.with_tensors([&](const Value& x) { return part_of(x, like, division); });
    shrink(op, std::move(args), like, [](const Value&) { return true; });
    return true;
  }

  bool divide_view(const OpRef& op, Part part) {
    Builder& b = rewriter_.at(*op);
    Args args = op->args;
    args.positional[0] = part.value;
    int& dim = part.division.dim;
    if (op->is(prims::kReshape)) {
      std::optional<Division> division =
          after_reshape(part.division, op->args[0].tensor().sizes(), op->result().sizes());
      if (!division) return false;
      part.division = *division;
    } else if (op->is(prims::kPermute)) {
      dim = ops::inverse_permutation(args[1].dims())[dim];
    } else if (op->is(prims::kSlice) && args[1].integer() == dim) {
      return false;
    } else if (op->is(prims::kExpand)) {
      if (op->result().size(dim) != op->args[0].tensor().size(dim)) return false;
      args.positional[1] = part.division.local(op->result().sizes());
    }
    part.value = op->is(prims::kReshape) ? ops::reshape(b, part.value, part.division.local(op->result().sizes()))
                                         : b.emit_one(*op->info, args);
    parts_[op->result()] = part;
    return true;
  }

  bool divide_batch(const OpRef& op, const ops::Matmul& matmul, Part like) {
    if (like.division.dim != 0) return false;
    Value a = part_of(matmul.a, like, like.division);
    Value b = part_of(matmul.b, like, like.division);
    like.value = ops::matmul(rewriter_.at(*op), a, b);
    parts_[op->result()] = like;
    return true;
  }

  bool divide_weight(const OpRef& op, const ops::Matmul& matmul) {
    auto found = parts_.find(matmul.b);
    const Value& x = matmul.a;
    Value offset = matmul.bias;
    if (found == parts_.end() || (offset && offset.sizes() != Shape{op->result().size(-1)})) return false;
    Part like = found->second;
    like.maker = op;
    const Division division = like.division;
    if (division.dim == (matmul.is_transposed ? 0 : 1)) {  // Along N.
      Value input = shared(x, like);
      if (offset) offset = part_of(offset, like, division.along(0));
      like.value = ops::matmul(rewriter_.at(*op), input, like.value, offset, matmul.is_transposed);
      like.division.dim = op->result().rank() - 1;
      parts_[op->result()] = like;
      return true;
    }
    Value local = part_of(x, like, division.along(x.rank() - 1));
    Value term = ops::matmul(rewriter_.at(*op), local, like.value, {}, matmul.is_transposed);
    Value sum = collective(kAllReduce, term, like);
    if (offset) {
      offset = whole(offset);
      sum = ops::apply(rewriter_.at(*op), prims::kAdd, {sum, offset});
    }
    replace(op->result(), sum, *op);
    return true;
  }

  // embedding(table, indices, padding_idx, scale_grad_by_freq)
  bool divide_lookup(const OpRef& op, Part table) {
    Args args = op->args;
    args.positional.resize(std::max<size_t>(args.positional.size(), 3));
    args.positional[0] = table.value;
    args.positional[1] = whole(op->args[1].tensor());
    args.positional[2] = op->args.get(2, -1);
    Builder& b = rewriter_.at(*op);
    if (table.division.dim == 1) {
      table.division.dim = op->result().rank() - 1;
      table.value = b.emit_one(*op->info, args);
      parts_[op->result()] = table;
      return true;
    }
    int64_t rows = table.division.run;
    if (table.value.size(0) != rows || op->args[3] == Arg(true)) return false;
    int64_t start = rows * group_of({{}, table.division.group}).rank;
    Value indices = ops::convert(b, args[1].tensor(), DType::kI64);
    ops::Term index{b, b.emit_one(prims::kCheckIndex, {indices, op->args[0].tensor().size(0), "IndexError"})};
    ops::Term is_own = (index >= start) & (index < start + rows);
    int64_t padding = args[2].integer() - start;
    args.positional[1] = where(is_own, index - start, 0).value;
    args.positional[2] = padding >= 0 && padding < rows ? padding : -1;
    Value found = b.emit_one(*op->info, args);
    Value term = where(is_own.of(ops::unsqueeze(b, is_own, {indices.rank()})), found, 0);
    replace(op->result(), collective(kAllReduce, term, table), *op);
    return true;
  }

  // By heads. A mask, or a single head of keys, serves them all.
  bool divide_attention(const OpRef& op, const Part& like) {
    constexpr int kHeads = 1;
    const Expr& heads = op->args[0].tensor().size(kHeads);
    int64_t ranks = like.division.ranks();
    auto is_common = [](const Value& x) { return x.rank() < 3 || (x.rank() == 4 && x.size(kHeads) == 1); };
    auto by_heads = [&](const Expr& count) { return Division{like.division.group, kHeads, count.value() / ranks}; };
    auto is_divisible = [&](const Value& x) {
      return is_common(x) || (x.rank() == 4 && x.size(kHeads).is_constant() && x.size(kHeads).value() % ranks == 0);
    };
    if (heads == 1 || !std::ranges::all_of(op->args.tensors(), is_divisible) || like.division.dim != kHeads)
      return false;
    Args args = op->args.with_tensors(
        [&](const Value& x) { return is_common(x) ? shared(x, like) : part_of(x, like, by_heads(x.size(kHeads))); });
    shrink(op, std::move(args), {{}, by_heads(heads), like.name},
           [&](const Value& x) { return x.rank() >= 3 && x.size(kHeads) == heads; });
    return true;
  }

  // The rule knows nothing of collectives in the body, so the body must need none.
  bool divide_beneath_rule(const OpRef& op) {
    Sinker inner(rewriter_.at(*op).scratch_trace(), {});
    for (const Value& x : op->args.tensors()) {
      if (!parts_.contains(x)) return false;
      (inner.parts_[x] = parts_[x]).maker = op;
    }
    for (const OpRef& child : op->body) inner.visit(child);
    Op local = *op;
    local.body = inner.finish({}).ops;
    auto is_part = [&](const Value& result) { return inner.parts_.contains(result); };
    auto is_obstacle = [](const OpRef& child) { return is_collective(*child) && !child->is(kReplicated); };
    if (!std::ranges::all_of(op->results, is_part) || std::ranges::any_of(local.body, is_obstacle)) return false;
    local.args = op->args.with_tensors([&](const Value& x) { return parts_[x].value; });
    for (Value& result : local.results) {
      Part& part = parts_[result] = inner.parts_[result];
      part.maker = op;
      std::ranges::replace(local.constant_results, result, part.value);
      result = part.value;
    }
    rewriter_.at(*op).append(std::move(local));
    return true;
  }

  Rewriter rewriter_;
  ValueSet kept_whole_;
  ValueMap<Part> parts_;
  ValueSet gathered_;
  ValueMap<OpRef> uniform_;  // The ops whose results may be the same all along a dimension.
  ValueMap<std::pair<Arg, Value>> shared_;
};

}  // namespace

Trace sink_gathers(const Trace& trace, const ValueSet& kept_whole) {
  if (std::ranges::none_of(trace.ops, [](const OpRef& op) { return op->is(kAllGather); })) return trace;
  Sinker sinker(trace, kept_whole);
  for (const OpRef& op : trace.ops) sinker.visit(op);
  return sinker.finish(trace.outputs);
}

}  // namespace fulmen
