#include "passes/mutation/functionalize.h"

#include <algorithm>

#include "base/error.h"
#include "ops/partial_write.h"
#include "ops/tensor.h"
#include "passes/aliases.h"

namespace fulmen {
namespace {

bool writes(const Op& op) {
  return op.has(kWrites) || std::ranges::any_of(op.body, [](const OpRef& inner) { return writes(*inner); });
}

class Functionalizer {
 public:
  Functionalizer(const Trace& trace, Views views, Parts parts, ValueSet left_mutable = {})
      : source_(trace), views_(views), aliases_(trace), left_mutable_(std::move(left_mutable)), rewriter_(trace) {
    if (parts == Parts::kSeparate) written_in_parts_.insert(trace.inputs.begin(), trace.inputs.end());
    note_writes(trace.ops);
  }

  Trace run() {
    for (const OpRef& op : source_.ops) visit(op);
    for (const Value& output : source_.outputs) refresh(output);
    for (const Value& input : source_.inputs) {
      auto found = last_write_.find(input);
      if (found != last_write_.end()) rewriter_.at(*found->second).emit(prims::kWrite, {input, refresh(input)});
    }
    return rewriter_.finish();
  }

 private:
  void note_writes(const std::vector<OpRef>& ops) {
    for (const OpRef& op : ops) {
      note_writes(op->body);
      if (op->info->in_place != nullptr || op->info->target == "aten::copy") sources_[op->result()] = op.get();
      if (!is_removed(*op)) continue;
      Value root = aliases_.root(op->args[0].tensor());
      written_.insert(root);
      assignments_[op->args[1].tensor()] = op.get();
      if (!is_partial(*op)) written_in_parts_.erase(root);
    }
  }

  bool is_removed(const Op& op) const {
    return op.is(prims::kWrite) && !left_mutable_.contains(aliases_.root(op.args[0].tensor()));
  }

  bool is_written_in_parts(const Value& root) const {
    return written_in_parts_.contains(root) && written_.contains(root);
  }

  const Op* source_of(const Op& write) const {
    auto found = sources_.find(write.args[1].tensor());
    return found == sources_.end() ? nullptr : found->second;
  }

  // Only PyTorch knows which elements one of its own in-place ops changes.
  bool is_partial(const Op& write) const {
    auto is_slice = [](const OpRef& view) { return view->is(prims::kSlice); };
    const Op* source = source_of(write);
    return std::ranges::any_of(aliases_.path(write.args[0].tensor()), is_slice) ||
           (source != nullptr && source->info->in_place != nullptr);
  }

  std::optional<TensorPart> part_of(const Value& view) const { return part_shown(aliases_.path(view), view); }

  // Python ends `x[i] += y` by assigning the part to itself.
  bool changes_nothing(const Op& write) {
    Value root = aliases_.root(write.args[0].tensor());
    const Op* copy = source_of(write);
    if (!is_written_in_parts(root) || version_[root] == 0 || copy == nullptr || copy->info->in_place != nullptr)
      return false;
    const Value& copied = copy->args[1].tensor();
    return aliases_.root(copied) == root && copy->args[0] == write.args[0] &&
           part_of(copied) == part_of(write.args[0].tensor());
  }

  void write_part(const Op& op, const Value& root) {
    std::optional<TensorPart> part = part_of(op.args[0].tensor());
    FULMEN_CHECK(part.has_value(), "cannot write through a view in ", print(op));
    if (changes_nothing(op)) return;
    Value contents = refresh(op.args[1].tensor());
    Builder& b = rewriter_.at(op);
    b.no_grad = false;
    contents = b.emit_one(prims::kDetach, {contents});
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    set_contents(root, b.emit_one(prims::kUpdateView, {rewriter_.lookup(root), contents, part->strides, part->offset}),
                 op);
  }

  void set_contents(const Value& root, const Value& contents, const Op& write) {
    rewriter_.replace(root, contents);
    ++version_[root];
    last_write_[root] = &write;
  }

  void visit(const OpRef& op) {
    auto is_alias = [&](const Value& result) {
      return aliases_.view_op(result) && (views_ == Views::kOpened || written_.contains(aliases_.root(result)));
    };
    if (is_removed(*op)) return write(*op);
    if (op->is(Family::kComposite) && (writes(*op) || std::ranges::any_of(op->results, is_alias))) {
      for (const OpRef& inner : op->body) visit(inner);
      return;
    }
    if (op->results.size() == 1 && assignments_.contains(op->result()) &&
        changes_nothing(*assignments_.at(op->result())))
      return;
    // Only if it is read, so that backward finds the very view that forward used.
    if (is_view(*op) && is_written_in_parts(aliases_.root(op->result()))) {
      seen_version_[op->result()] = -1;
      return;
    }
    for (const Value& operand : op->args.tensors()) refresh(operand);
    rewriter_.keep(op);
    if (is_view(*op)) seen_version_[op->result()] = version_[aliases_.root(op->result())];
  }

  // The value as it is now: a view whose root has changed is taken again.
  Value refresh(const Value& value) {
    const OpRef& view = aliases_.view_op(value);
    if (view && seen_version_[value] != version_[aliases_.root(value)]) {
      refresh(view->args[0].tensor());
      Op again = *rewriter_.rebound(view);
      Builder& b = rewriter_.at(again);
      again.results = {b.new_value(value.type())};
      if (!again.constant_results.empty()) again.constant_results = again.results;
      rewriter_.replace(value, again.result());
      b.append(std::move(again));
      seen_version_[value] = version_[aliases_.root(value)];
    }
    return rewriter_.lookup(value);
  }

  // Carries the new contents up through each view to the root.
  void write(const Op& op) {
    const Value& destination = op.args[0].tensor();
    Value root = aliases_.root(destination);
    if (written_in_parts_.contains(root)) return write_part(op, root);
    Value contents = refresh(op.args[1].tensor());
    refresh(destination);
    Builder& b = rewriter_.at(op);
    b.no_grad = false;
    bool is_hidden_from_autograd = op.no_grad;
    std::vector<OpRef> path = aliases_.path(destination);
    for (auto view = path.rbegin(); view != path.rend(); ++view) {
      is_hidden_from_autograd |= (*view)->no_grad || (*view)->is(prims::kDetach);
      contents = invert(b, **view, contents);
    }
    if (is_hidden_from_autograd) {
      contents = b.emit_one(prims::kOverwrite, {rewriter_.lookup(root), b.emit_one(prims::kDetach, {contents})});
    }
    set_contents(root, ops::copy(b, contents, root.strides()), op);
  }

  Value invert(Builder& b, const Op& view, const Value& contents) {
    const Value& base = view.args[0].tensor();
    if (view.is(prims::kDetach)) return contents;
    if (view.is(prims::kReshape)) return ops::reshape(b, contents, base.sizes());
    if (view.is(prims::kPermute)) return ops::permute(b, contents, ops::inverse_permutation(view.args[1].dims()));
    FULMEN_CHECK(view.is(prims::kSlice), "cannot write through ", print(view));
    return b.emit_one(prims::kUpdateSlice,
                      {rewriter_.lookup(base), contents, view.args[1], view.args[2], view.args[4]});
  }

  const Trace& source_;
  Views views_;
  Aliases aliases_;
  ValueSet left_mutable_;
  ValueSet written_;
  ValueSet written_in_parts_;
  ValueMap<const Op*> assignments_;  // The write that each source goes to.
  ValueMap<const Op*> sources_;      // The assignments, and the ops that have an in-place form.
  Rewriter rewriter_;
  ValueMap<int> version_;       // Of each root.
  ValueMap<int> seen_version_;  // Of its root, when each view was taken.
  ValueMap<const Op*> last_write_;
};

}  // namespace

Trace functionalize(const Trace& trace, Views views, Parts parts) { return Functionalizer(trace, views, parts).run(); }

Trace functionalize_temporaries(const Trace& trace) {
  return Functionalizer(trace, Views::kWhole, Parts::kMerged, {trace.inputs.begin(), trace.inputs.end()}).run();
}

}  // namespace fulmen
