#include "passes/distributed/schedule_collectives.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "base/text.h"
#include "ops/collectives.h"
#include "passes/autodiff/inline_backward.h"

namespace fulmen {
namespace {

using namespace collectives;

bool sends(const Op& op) { return is_collective(op) && op.is(Family::kLibrary); }

const Value& operand_of(const Op& op) { return op.args[kTensor].tensor(); }

// As it travels: whole, with every rank's part padded to the same length.
Expr elements_of(const Op& op) {
  Shape sizes = op.result().sizes();
  int64_t ranks = group_of(op.args).size;
  if (!op.is(kAllReduce)) sizes[op.args[kDim].integer()] = (op.args[kSize].integer() + ranks - 1) / ranks * ranks;
  return product(sizes);
}

const OpInfo& start_of(const Op& op) {
  if (op.is(kAllReduce)) return kStartAllReduce;
  return op.is(kReduceScatter) ? kStartReduceScatter : kStartAllGather;
}

// Each collective just after the op that gives its operand, unless that would take it out of a backward pass.
std::vector<OpRef> hoisted(const Trace& trace) {
  ValueMap<std::vector<OpRef>> followers;
  ValueSet made;
  std::vector<OpRef> others;
  for (const OpRef& op : trace.ops) {
    if (is_barrier(*op)) made.clear();
    (sends(*op) && made.contains(operand_of(*op)) ? followers[operand_of(*op)] : others).push_back(op);
    made.insert(op->results.begin(), op->results.end());
  }
  std::vector<OpRef> ops;
  std::function<void(const OpRef&)> place = [&](const OpRef& op) {
    ops.push_back(op);
    for (const Value& result : op->results) {
      if (auto found = followers.find(result); found != followers.end()) std::ranges::for_each(found->second, place);
    }
  };
  std::ranges::for_each(others, place);
  return ops;
}

// What a group's ranks compare before they start.
struct Agreement {
  size_t position = 0;  // Of the first start.
  std::vector<std::string> starts;
  size_t hash = 0;
  Expr elements;

  std::string summary() const {
    std::string last = starts.size() > 1 ? cat(", up to ", starts.back()) : "";
    return cat(starts.size(), " from ", starts.front(), last, " (", hash, ")");
  }
};

struct Bucket {
  std::vector<OpRef> members;  // Those that have their operands.
  size_t missing = 0;          // How many are still to come.
  int64_t bytes = 0;
  bool is_prefetched = false;
  Value buffer;  // Once it has started.
};

class Scheduler {
 public:
  explicit Scheduler(const Trace& trace) : result_(trace.without_ops()), b_(result_), ops_(hoisted(trace)) {}

  Trace run() && {
    plan_buckets();
    for (const OpRef& op : ops_) visit(op);
    start_open_buckets();
    while (!pending_.empty()) {
      started_.empty() ? start_open_buckets() : finish(*started_.front());
    }
    insert_agreements();
    return std::move(result_);
  }

 private:
  void plan_buckets() {
    ValueSet inputs(result_.inputs.begin(), result_.inputs.end());
    std::map<std::string, std::pair<Bucket*, Arg>> latest;
    for (const OpRef& op : ops_) {
      if (is_barrier(*op)) latest.clear();
      if (!sends(*op)) continue;
      const Value& x = operand_of(*op);
      bool is_prefetched = op->is(kUnshard) && inputs.contains(x);
      int64_t bytes = elements_of(*op).estimate() * item_size(x.dtype());
      auto& [bucket, name] = latest[cat(op->info->name, print(op->args[kGroup]), torch_name(x.dtype()), x.device(),
                                        is_prefetched ? "+" : "")];
      if (bucket == nullptr || name != op->args[kBucket] || bucket->bytes + bytes > group_of(op->args).bucket_bytes) {
        bucket = &buckets_.emplace_back(Bucket{.is_prefetched = is_prefetched});
        name = op->args[kBucket];
        if (is_prefetched) weights_.push_back(bucket);
      }
      bucket->bytes += bytes;
      bucket_of_[op.get()] = bucket;
      is_prefetched ? join(op) : void(++bucket->missing);
    }
  }

  void join(const OpRef& op) {
    Bucket* bucket = bucket_of_.at(op.get());
    bucket->members.push_back(op);
    pending_[op->result()] = bucket;
  }

  // A view or a collective of a result that is on its way is no reason to wait for it.
  void visit(const OpRef& op) {
    if (sends(*op) && bucket_of_.at(op.get())->is_prefetched) return;
    if (sends(*op) || op->is(Family::kView)) {
      if (const Value& x = op->args[0].tensor(); pending_.contains(x) || parked_on_.contains(x)) {
        parked_on_[op->result()] = x;
        parked_[x].push_back(op);
        return;
      }
    }
    if (sends(*op)) {
      join(op);
      if (Bucket& bucket = *bucket_of_.at(op.get()); --bucket.missing == 0) start(bucket);
      return;
    }
    if (op->has(kWrites)) start_open_buckets();
    for (const Value& operand : op->args.tensors()) demand(operand);
    b_.append(op);
    for (const Value& result : op->results) unpark(result);
  }

  void unpark(const Value& value) {
    auto waiting = parked_.extract(value);
    if (!waiting) return;
    for (const OpRef& op : waiting.mapped()) {
      parked_on_.erase(op->result());
      visit(op);
    }
  }

  void demand(const Value& value) {
    if (auto source = parked_on_.find(value); source != parked_on_.end()) demand(Value(source->second));
    auto found = pending_.find(value);
    if (found == pending_.end()) return;
    Bucket* bucket = found->second;
    if (bucket->is_prefetched) {
      prefetch_past(*bucket);
    } else if (!bucket->buffer) {
      start(*(bucket = &split_off(*bucket)));
    }
    finish(*bucket);
  }

  // The members that an incomplete bucket has so far.
  Bucket& split_off(Bucket& bucket) {
    Bucket& part = buckets_.emplace_back(Bucket{.members = std::exchange(bucket.members, {}), .bytes = bucket.bytes});
    for (const OpRef& op : part.members) pending_[op->result()] = &part;
    return part;
  }

  void start_open_buckets() {
    for (size_t i = 0, count = buckets_.size(); i < count; ++i) {
      Bucket& bucket = buckets_[i];
      if (!bucket.buffer && !bucket.members.empty()) start(bucket.is_prefetched ? bucket : split_off(bucket));
    }
  }

  void prefetch_past(const Bucket& needed) {
    for (; next_weights_ < weights_.size(); ++next_weights_) {
      Bucket& next = *weights_[next_weights_];
      int64_t ahead = bytes_under_way(kUnshard) - needed.bytes + next.bytes;
      if (needed.buffer && ahead > group_of(next.members[0]->args).window_bytes) return;
      start(next);
    }
  }

  int64_t bytes_under_way(const OpInfo& kind) const {
    int64_t total = 0;
    for (const Bucket* bucket : started_) total += bucket->members[0]->is(kind) ? bucket->bytes : 0;
    return total;
  }

  // Until it has been scattered, a gradient is held whole.
  void make_room_for(const Bucket& bucket) {
    auto scatters = [](const Bucket* other) { return other->members[0]->is(kReduceScatter); };
    while (bytes_under_way(kReduceScatter) + bucket.bytes > group_of(bucket.members[0]->args).window_bytes) {
      auto oldest = std::ranges::find_if(started_, scatters);
      if (oldest == started_.end()) return;
      finish(**oldest);
    }
  }

  void start(Bucket& bucket) {
    const Op& first = *bucket.members[0];
    if (first.is(kReduceScatter)) make_room_for(bucket);
    Agreement& agreement = agreements_[first.args[kGroup].as<std::string>()];
    if (agreement.starts.empty()) agreement.position = result_.ops.size();
    Values operands;
    Arg::List dims;
    Arg::List sizes;
    Expr elements = 0;
    std::string description = cat(start_of(first).name, torch_name(first.result().dtype()));
    for (const OpRef& op : bucket.members) {
      operands.push_back(operand_of(*op));
      dims.push_back(op->args[kDim]);
      sizes.push_back(op->args[kSize]);
      elements = elements + elements_of(*op);
      description += print(op->args[kName]);
    }
    agreement.starts.push_back(cat(start_of(first).name, " of ", first.args[kName].as<std::string>()));
    agreement.hash = std::hash<std::string>()(cat(agreement.hash, description));
    agreement.elements = agreement.elements + elements * std::ssize(agreement.starts);

    Args args{operands, first.args[kGroup]};
    if (!first.is(kAllReduce)) args.positional.insert(args.positional.end(), {dims, sizes});
    Op op = b_.at(first).draft(start_of(first), args);
    op.results = {bucket.buffer =
                      b_.new_value(contiguous_type(first.result().dtype(), first.result().device(), {elements}))};
    b_.append(std::move(op));
    started_.push_back(&bucket);
  }

  void finish(Bucket& bucket) {
    std::erase(started_, &bucket);
    const Op& first = *bucket.members[0];
    Op wait = b_.at(first).draft(&start_of(first) == &kStartAllGather ? kWaitForGather : kWaitForSum, {bucket.buffer});
    for (const OpRef& op : bucket.members) {
      wait.results.push_back(op->result());
      pending_.erase(op->result());
    }
    b_.append(std::move(wait));
    for (const OpRef& op : bucket.members) unpark(op->result());
  }

  void insert_agreements() {
    std::map<size_t, Op, std::greater<>> placed;
    for (const auto& [group, agreement] : agreements_) {
      b_.at(*result_.ops[agreement.position]);
      placed[agreement.position] = b_.draft(kAgree, {group, agreement.summary(), agreement.elements});
    }
    for (auto& [position, op] : placed) {
      result_.ops.insert(result_.ops.begin() + static_cast<ptrdiff_t>(position), std::make_shared<const Op>(op));
    }
  }

  Trace result_;
  Builder b_;
  std::vector<OpRef> ops_;
  std::deque<Bucket> buckets_;
  std::unordered_map<const Op*, Bucket*> bucket_of_;
  std::vector<Bucket*> weights_;  // The buckets that are prefetched, in order.
  size_t next_weights_ = 0;
  std::deque<Bucket*> started_;  // And not yet waited for.
  ValueMap<Bucket*> pending_;
  ValueMap<std::vector<OpRef>> parked_;  // By the operand that they lack.
  ValueMap<Value> parked_on_;            // From such an op's result to that operand.
  std::map<std::string, Agreement> agreements_;
};

}  // namespace

Trace schedule_collectives(const Trace& trace) { return Scheduler(trace).run(); }

}  // namespace fulmen
