#include "passes/mutation/restore_mutation.h"

#include <algorithm>

#include "ops/partial_write.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen {
namespace {

// One link of the chain that leads from an input to its final contents.
struct Update {
  const Op* op;        // The kUpdateView.
  const Op* in_place;  // The op that gives its source, if that can work on the part itself.

  const Value& old() const { return op->args[0].tensor(); }
  const Value& source() const { return op->args[1].tensor(); }
};

bool is_written_part(const Value& view, const Op& update, const Aliases& aliases) {
  return Arg(aliases.root(view)) == update.args[0] && part_shown(aliases.path(view), view) == part_written(update);
}

class Restorer {
 public:
  explicit Restorer(const Trace& trace) : trace_(trace), aliases_(trace), rewriter_(trace) {
    for (size_t position = 0; position < trace.ops.size(); ++position) {
      for (const Value& operand : trace.ops[position]->args.tensors()) users_[operand].push_back(position);
      for (const Value& result : trace.ops[position]->results) made_at_[result] = position;
    }
    for (const Value& output : trace.outputs) users_[output].push_back(trace.ops.size());
    for (const OpRef& op : trace.ops) {
      if (op->is(prims::kWrite)) find_chain(*op);
    }
  }

  Trace run() {
    if (updates_.empty()) return trace_;
    for (size_t position = 0; position < trace_.ops.size(); ++position) {
      const OpRef& op = trace_.ops[position];
      if (auto update = updates_.find(position); update != updates_.end()) {
        emit(update->second, position);
      } else if (!emitted_.contains(op.get())) {
        rewriter_.at(*op).append(is_view(*op) ? op : with_kept_contents(op));
      }
    }
    Values outputs;
    for (const Value& output : trace_.outputs) outputs.push_back(detached_from_input(output));
    Trace result = rewriter_.finish();
    result.outputs = std::move(outputs);
    return eliminate_dead_code(result);
  }

 private:
  const Op* producer(const Value& value) const {
    auto found = made_at_.find(value);
    return found == made_at_.end() ? nullptr : trace_.ops[found->second].get();
  }

  void find_chain(const Op& write) {
    std::vector<Update> chain;
    Value contents = write.args[1].tensor();
    for (const Op* op = nullptr; (op = producer(contents)) != nullptr && op->is(prims::kUpdateView);) {
      Update& update = chain.emplace_back(Update{op, nullptr});
      const Op* maker = producer(update.source());
      if (maker != nullptr && users_[update.source()].size() == 1 && updates_own_part(*maker, *op, aliases_))
        update.in_place = maker;
      contents = update.old();
    }
    if (chain.empty() || contents != write.args[0].tensor()) return;
    emitted_.insert(&write);
    final_contents_.insert(write.args[1].tensor());
    for (const Update& update : chain) {
      updates_.emplace(made_at_.at(update.in_place != nullptr ? update.source() : update.op->result()), update);
      emitted_.insert(update.op);
    }
  }

  // What must be in memory before an update, and the views of the old contents that are read too late.
  struct Readers {
    Values earlier;
    Values late;
    bool are_pointwise = true;  // Each element of the source follows from the one that it replaces, and that is all.
  };

  bool is_replaced_operand(const Update& update, const Value& value, const Op& user) const {
    bool is_writer = &user == update.op || &user == update.in_place;
    return (user.is(prims::kWrite) || is_writer) && user.args[0] == Arg(value) &&
           std::ranges::count(user.args.tensors(), value) == 1;
  }

  // Fusion may compute a value as late as its last use, so this goes on until it meets one that has to be stored.
  Readers find_readers(const Update& update, size_t position) {
    Readers readers;
    ValueSet seen;
    for (Values pending = {update.old()}; !pending.empty();) {
      Value value = pending.back();
      pending.pop_back();
      bool is_old = aliases_.root(value) == update.old();
      bool is_late = false;
      for (size_t use : users_[value]) {
        const Op* user = use < trace_.ops.size() ? trace_.ops[use].get() : nullptr;
        if (is_old && user != nullptr && is_replaced_operand(update, value, *user)) continue;
        bool is_old_view = is_old && user != nullptr && is_view(*user) && user->args[0] == Arg(value);
        if (use >= position && !is_old_view) {
          is_late = true;
          readers.are_pointwise &= !is_old && user == update.op;
          continue;
        }
        readers.are_pointwise &= is_old_view || (user->is(Family::kElementwise) &&
                                                 (!is_old || is_written_part(value, *update.op, aliases_)));
        if (user->results.empty() || !seen.insert(user->result()).second) continue;
        bool is_stored = !is_old_view && (user->is(Family::kLibrary) || user->is(Family::kComposite));
        const Op& maker = updates_.contains(use) ? *updates_.at(use).op : *user;
        (is_stored ? readers.earlier : pending).push_back(maker.result());
      }
      if (is_late) (is_old ? readers.late : readers.earlier).push_back(value);
    }
    return readers;
  }

  // A view may stand later in the trace than where its old contents are copied.
  Value take_view(const Value& value) {
    for (const OpRef& view : aliases_.path(value)) {
      bool is_ahead = made_at_.at(view->result()) > position_;
      if (is_ahead && emitted_.insert(view.get()).second) rewriter_.keep(view);
    }
    return value;
  }

  Value copy_of(Builder& b, const Value& value) {
    const OpRef& view = aliases_.view_op(value);
    if (view && view->is(prims::kExpand)) return ops::broadcast(b, copy_of(b, view->args[0].tensor()), value.sizes());
    return ops::copy(b, take_view(value), preserved_strides(value.type()));
  }

  Args with_kept_contents(const Args& args) const {
    return args.with_tensors([&](const Value& value) { return kept_.contains(value) ? kept_.at(value) : value; });
  }

  OpRef with_kept_contents(const OpRef& op) const {
    auto is_kept = [&](const Value& value) { return kept_.contains(value); };
    if (std::ranges::none_of(op->args.tensors(), is_kept)) return op;
    Op changed = *op;
    changed.args = with_kept_contents(op->args);
    if (op->is(prims::kWrite)) changed.args.positional[0] = op->args[0];
    for (OpRef& inner : changed.body) inner = with_kept_contents(inner);
    return std::make_shared<const Op>(std::move(changed));
  }

  void emit(const Update& update, size_t position) {
    position_ = position;
    Builder& b = rewriter_.at(*update.op);
    Readers readers = find_readers(update, position);
    if (readers.are_pointwise) readers.earlier.clear();
    for (const Value& value : readers.late) readers.earlier.push_back(kept_[value] = copy_of(b, value));
    Value memory = update.old();
    if (!readers.earlier.empty()) memory = b.emit_one(prims::kAfter, {memory, readers.earlier});

    const Op& original = update.in_place != nullptr ? *update.in_place : *update.op;
    Op write = original;
    write.info = update.in_place != nullptr ? original.info->in_place : &prims::kWriteView;
    write.args = with_kept_contents(original.args);
    write.result_positions.clear();
    Value target = memory;
    for (const OpRef& view : aliases_.path(original.args[0].tensor())) {
      Op again = *view;
      again.args.positional[0] = target;
      again.results = {target = b.new_value(view->result().type())};
      b.append(std::move(again));
    }
    write.args.positional[0] = target;
    write.results = {target == memory ? update.op->result() : b.new_value(target.type())};
    write.constant_results.clear();
    Op join = b.draft(prims::kAfter, {memory, write.results});
    join.results = update.op->results;
    b.append(std::move(write));
    if (target != memory) b.append(std::move(join));
  }

  // What is saved for backward must not change with the input.
  Value detached_from_input(const Value& output) {
    if (kept_.contains(output)) return kept_.at(output);
    if (!final_contents_.contains(aliases_.root(output))) return output;
    position_ = trace_.ops.size();
    return copy_of(rewriter_.at(*producer(output)), output);
  }

  const Trace& trace_;
  Aliases aliases_;
  Rewriter rewriter_;
  ValueMap<std::vector<size_t>> users_;  // Positions. An output has one past the last op.
  ValueMap<size_t> made_at_;
  std::unordered_map<size_t, Update> updates_;  // By the position at which each happens.
  std::unordered_set<const Op*> emitted_;       // Or dropped.
  ValueSet final_contents_;
  ValueMap<Value> kept_;  // Copies of old contents.
  size_t position_ = 0;
};

}  // namespace

Trace restore_mutation(const Trace& trace) { return Restorer(trace).run(); }

bool updates_own_part(const Op& op, const Op& update, const Aliases& aliases) {
  return op.info->in_place != nullptr && op.results.size() == 1 &&
         is_written_part(op.args[0].tensor(), update, aliases);
}

}  // namespace fulmen
