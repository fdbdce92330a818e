#include "transforms/functionalize.h"

#include <algorithm>

#include "base/error.h"
#include "ops/tensor.h"
#include "transforms/aliases.h"

namespace fulmen {
namespace {

bool writes(const Op& op) {
  return op.has(kWrites) || std::ranges::any_of(op.body, [](const OpRef& inner) { return writes(*inner); });
}

class Functionalizer {
 public:
  Functionalizer(const Trace& trace, Views views) : source_(trace), views_(views), aliases_(trace), rewriter_(trace) {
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
      if (op->is(prims::kWrite)) written_.insert(aliases_.root(op->args[0].tensor()));
      note_writes(op->body);
    }
  }

  void visit(const OpRef& op) {
    auto is_alias = [&](const Value& result) {
      return aliases_.view_op(result) && (views_ == Views::kOpened || written_.contains(aliases_.root(result)));
    };
    if (op->is(prims::kWrite)) return write(*op);
    if (op->is(Family::kComposite) && (writes(*op) || std::ranges::any_of(op->results, is_alias))) {
      for (const OpRef& inner : op->body) visit(inner);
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
    rewriter_.replace(root, ops::copy(b, contents, root.strides()));
    ++version_[root];
    last_write_[root] = &op;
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
  ValueSet written_;
  Rewriter rewriter_;
  ValueMap<int> version_;       // Of each root.
  ValueMap<int> seen_version_;  // Of its root, when each view was taken.
  ValueMap<const Op*> last_write_;
};

}  // namespace

Trace functionalize(const Trace& trace, Views views) { return Functionalizer(trace, views).run(); }

}  // namespace fulmen
