#include "loops/in_place.h"

#include <algorithm>

#include "loops/guess.h"
#include "loops/scatters.h"
#include "ops/tensor.h"
#include "passes/uses.h"

namespace fulmen::loops {
namespace {

std::vector<TensorType> placed_type(const Args& args) {
  TensorType type = args[0].tensor().type();
  type.strides = args[1].shape();
  type.strides = dense_strides(type.sizes, guess_order(type));
  return {type};
}

std::vector<TensorType> committed_type(const Args& args) { return {args[0].tensor().type()}; }

// (base, source, strides, offset)
Args place_view(Builder& /*b*/, const Args& args) { return {args[1], args[2], args[3]}; }

Args place_at(Builder& b, const Value& base, int dim, const Value& index, Value source, bool wraps) {
  require(index.sizes() == Shape{1} && index.device() == base.device());
  require(index.dtype() == DType::kI64 || index.dtype() == DType::kI32);
  require(source.dtype() == base.dtype() && source.device() == base.device() && source.rank() <= base.rank());
  require(std::ranges::all_of(base.sizes(), [](const Expr& size) { return size.range().low > 0; }));
  Shape sizes = base.sizes();
  sizes[dim] = 1;
  for (int back = -source.rank(); back < 0; ++back) {
    require(source.size(back) == 1 || source.size(back) == sizes[base.rank() + back]);
  }
  source = ops::broadcast(b, source, sizes);
  ops::Term position = ops::Term{b, index}.to(DType::kI64);
  const Expr& size = base.size(dim);
  Value checked = b.emit_one(prims::kCheckIndex,
                             {wraps ? where(position < 0, position + size, position) : position, size, "IndexError"});
  return {source, base.strides(), checked, size, base.strides()[dim]};
}

// (base, dim, index, source)
Args place_index_copy(Builder& b, const Args& args) {
  const Value& base = args[0].tensor();
  require(base.rank() > 0 && !args[1].is_symbolic() && args[3].tensor().rank() == base.rank());
  auto dim = static_cast<int>((args[1].integer() + base.rank()) % base.rank());
  Shape sizes = base.sizes();
  sizes[dim] = 1;
  require(args[3].tensor().sizes() == sizes && args[2].tensor().dtype() == DType::kI64);
  return place_at(b, base, dim, args[2].tensor(), args[3].tensor(), false);
}

// (base, indices, values, accumulate)
Args place_index_put(Builder& b, const Args& args) {
  Values indices = args[1].tensors();
  auto is_given = [](const Value& index) { return static_cast<bool>(index); };
  require(args.get(3, false) == Arg(false) && std::ranges::count_if(indices, is_given) == 1);
  auto index = std::ranges::find_if(indices, is_given);
  return place_at(b, args[0].tensor(), static_cast<int>(index - indices.begin()), *index, args[2].tensor(), true);
}

auto* rule_for(const Op& op) {
  if (op.is(prims::kWriteView)) return place_view;
  if (op.info->target == "aten::index_copy_") return place_index_copy;
  return op.info->target == "aten::index_put_" ? place_index_put : nullptr;
}

void place_update(Builder& b, const OpRef& op, const SoleUses& uses) {
  const Value& base = op->args[0].tensor();
  require(is_basic(base.dtype()) && same_layout(base.type(), op->result().type()));
  // After `prims.after` the source is in memory, and PyTorch's copy is as good as a kernel.
  const Op* earlier = uses.producer(base);
  require(earlier == nullptr || (earlier->has(kWrites) && !earlier->is(prims::kAfter)));
  Args args;
  for (const OpRef& part : b.at(*op).collect([&] { args = rule_for(*op)(b, op->args); })) b.append(part);
  if (earlier != nullptr || uses.count(base) > 1) args.keywords.emplace_back("into", base);
  Value placed = b.emit_one(kPlaced, std::move(args));
  Op commit = b.draft(kCommit, {base, placed});
  commit.results = op->results;
  auto replaced = std::make_shared<Replaced>();
  replaced->op = op;
  commit.attachment = std::move(replaced);
  b.append(std::move(commit));
}

}  // namespace

const OpInfo kPlaced = {.module = "prims", .name = "placed", .family = Family::kMovement, .shape = placed_type};
const OpInfo kCommit = {.module = "prims", .name = "commit", .effects = kWrites, .shape = committed_type};

bool needs_own_kernel(const Op& op) {
  return op.is(kScatterInto) || (op.is(kPlaced) && op.args.keyword("into").is_tensor());
}

Trace place_updates(const Trace& trace, const std::function<bool(Device)>& enabled) {
  Trace result = trace.without_ops();
  Builder b(result);
  SoleUses uses(trace);
  for (const OpRef& op : trace.ops) {
    if (!op->has(kWrites) || rule_for(*op) == nullptr || !enabled(op->result().device())) {
      b.append(op);
      continue;
    }
    try {
      place_update(b, op, uses);
    } catch (const Declined&) {
      b.append(op);
    }
  }
  return result;
}

Trace place_write(const Op& write, Trace empty) {
  empty.inputs = write.args.tensors();
  Builder b(empty);
  b.at(write).emit(kCommit, {write.args[0], b.emit_one(kPlaced, {write.args[1], write.args[0].tensor().strides(), 0})});
  return empty;
}

}  // namespace fulmen::loops
