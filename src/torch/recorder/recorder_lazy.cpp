// Lazily conjugated and negated views. Their proxies have PyTorch's own bits, and only PyTorch reads their values: it
// takes further views, and it makes the copy that any other op is given, as eager does.
#include <algorithm>

#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/recorder/recorder.h"
#include "torch/tensor.h"

namespace fulmen::torch {

bool Recorder::is_lazy(nb::handle object) const {
  return has_lazy_views_ && is_tensor(object) && (bridge().is_conj(object) || bridge().is_neg(object));
}

void Recorder::set_lazy_bits(nb::handle proxy, bool is_conj, bool is_neg) {
  if (!is_conj && !is_neg) return;
  has_lazy_views_ = true;
  bridge().set_lazy_bits(proxy, is_conj, is_neg);
}

bool Recorder::concerns_lazy_views(const Operator& op, nb::handle python_args, nb::handle kwargs) const {
  if (op.target == "aten::_conj" || op.target == "aten::_neg_view") return true;
  return has_lazy_views_ && std::ranges::any_of(leaves(nb::make_tuple(python_args, kwargs)),
                                                [&](nb::handle leaf) { return is_lazy(leaf); });
}

nb::object Recorder::record_lazy_view(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs) {
  nb::handle source = python_args[0];
  bool conjugates = op.target == "aten::_conj";
  bool negates = op.target == "aten::_neg_view";
  bool was_conj = bridge().is_conj(source);
  bool was_neg = bridge().is_neg(source);
  const Value& base = args[0].tensor();
  require(!conjugates || is_complex(base.dtype()));
  // A copy of an input, such as a CUDA graph makes, has its values and not its bits.
  if ((conjugates && was_conj) || (negates && was_neg)) {
    auto sets_bit = [&](const OpRef& view) { return view->info->target == op.target; };
    require(std::ranges::any_of(aliases_.path(base), sets_bit));
  }
  nb::object view = record_opaque(op, args, python_args, kwargs);
  require(value_of(view).dtype() == base.dtype() || (op.target == "aten::view_as_real" && !was_conj));
  set_lazy_bits(view, was_conj != conjugates, was_neg != negates);
  return view;
}

nb::object Recorder::record_with_lazy_views(nb::handle overload, const Args& args, nb::handle python_args,
                                            nb::handle kwargs) {
  const Operator& op = Operator::of(overload);
  require(allow_lazy_views() && !op.changes_metadata);
  ++escapes_;  // No pass may take a composite's operand for a plain tensor.
  if (op.may_alias && !op.decomposition.is_none())
    return record_decomposition(op, op.decomposition, python_args, kwargs);
  if (op.may_alias) return record_lazy_view(op, args, python_args, kwargs);
  if (op.target == "aten::clone") return record_opaque(op, args, python_args, kwargs);
  for (const nb::object& target : leaves(op.facts.attr("mutated")(python_args, kwargs))) require(!is_lazy(target));
  nb::object clone = bridge().overload_of("aten::clone");
  nb::object plain = map_leaves(nb::make_tuple(python_args, kwargs), [&](nb::handle leaf) {
    return is_lazy(leaf) ? record_op(clone, nb::make_tuple(leaf), nb::dict()) : nb::borrow(leaf);
  });
  return record_op(overload, plain[0], plain[1]);
}

}  // namespace fulmen::torch
