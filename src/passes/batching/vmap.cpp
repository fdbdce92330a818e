#include "passes/batching/vmap.h"

#include <algorithm>

#include "base/error.h"
#include "ops/tensor.h"
#include "passes/batching/batching_rules.h"
#include "symbolic/assumptions.h"

namespace fulmen {
namespace {

bool is_random(const Op& op) {
  return op.has(kRandom) || std::ranges::any_of(op.body, [](const OpRef& inner) { return is_random(*inner); });
}

class Batcher {
 public:
  Batcher(Builder& b, const Batch& batch, ValueMap<Value>& batched, const PytorchBatching& pytorch)
      : b_(b), batch_(batch), batched_(batched), pytorch_(pytorch) {}

  void visit(const std::vector<OpRef>& ops) {
    for (const OpRef& op : ops) {
      bool draws = is_random(*op);
      if (draws && batch_.randomness == Randomness::kError) throw Unsupported("it draws random numbers inside vmap");
      bool varies = (draws && batch_.randomness == Randomness::kDifferent) ||
                    std::ranges::any_of(op->args.tensors(), [&](const Value& x) { return batched_.contains(x); });
      if (!varies) {
        b_.append(op);
      } else if (op->is(Family::kComposite) && !op->info->derivative) {
        visit(op->body);
      } else if (op->is(prims::kWrite)) {
        write(*op);
      } else {
        map(*op);
      }
    }
  }

 private:
  Value as_batch(const Value& x) {
    auto found = batched_.find(x);
    return found != batched_.end() ? found->second : ops::broadcast(b_, x, batched_sizes(batch_.size, x));
  }

  void write(const Op& op) {
    const Value& destination = op.args[0].tensor();
    if (!batched_.contains(destination)) throw Unsupported("inside vmap, it writes to a tensor that is not mapped");
    b_.at(op).emit(prims::kWrite, {batched_.at(destination), as_batch(op.args[1].tensor())});
  }

  void map(const Op& op) {
    b_.at(op);
    MappedOp mapped{op, batch_};
    int index = 0;
    mapped.args = op.args.with_tensors([&](const Value& x) {
      // An op that updates a copy of its first argument needs a copy for each example.
      bool is_updated = index == 0 && op.info->in_place != nullptr;
      bool is_mapped = batched_.contains(x) || is_updated;
      if (is_mapped) mapped.mapped.push_back(index);
      ++index;
      return is_mapped ? as_batch(x) : x;
    });
    std::optional<Values> results = apply_batching_rule(b_, mapped);
    if (!results) results = op.is(Family::kComposite) ? keep_whole(mapped) : by_pytorch(mapped);
    for (size_t i = 0; i < results->size(); ++i) batched_[op.results[i]] = (*results)[i];
  }

  Values keep_whole(const MappedOp& mapped) {
    const Op& op = mapped.op;
    Op whole = pytorch_.draft_composite(b_, mapped);
    whole.body = b_.collect([&] {
      visit(op.body);
      b_.at(op);
      for (const Value& example : op.results) {
        Value result = as_batch(example);
        whole.results.push_back(ops::copy(b_, result, preserved_strides(result.type())));
      }
    });
    for (size_t i = 0; i < op.results.size(); ++i) {
      bool is_extra = i > 0 && op.info->has_constant_extras;
      if (is_extra || std::ranges::count(op.constant_results, op.results[i]) > 0)
        whole.constant_results.push_back(whole.results[i]);
    }
    Values results = whole.results;
    b_.append(std::move(whole));
    return results;
  }

  Values by_pytorch(const MappedOp& mapped) {
    Values results = pytorch_.apply_rule(b_, mapped);
    for (size_t i = 0; i < results.size(); ++i) {
      const Value& example = mapped.op.results[i];
      if (!results[i] || !decide_equal(results[i].sizes(), batched_sizes(batch_.size, example)))
        throw Unsupported(cat("under vmap, a result of ", mapped.op.info->name, " changes its shape"));
      results[i] = ops::convert(b_, results[i], example.dtype());
    }
    return results;
  }

  Builder& b_;
  const Batch& batch_;
  ValueMap<Value>& batched_;
  const PytorchBatching& pytorch_;
};

}  // namespace

void vmap(Builder& b, const std::vector<OpRef>& ops, const Batch& batch, ValueMap<Value>& batched,
          const PytorchBatching& pytorch) {
  Batcher(b, batch, batched, pytorch).visit(ops);
}

Shape batched_sizes(const Expr& count, const Value& example) {
  Shape sizes = example.sizes();
  sizes.insert(sizes.begin(), count);
  return sizes;
}

}  // namespace fulmen
