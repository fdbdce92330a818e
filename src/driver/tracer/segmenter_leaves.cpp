// Leaves that the program makes from tensors which it has computed. While nothing but the trace sees such a leaf, it is
// only an op. Otherwise the tracing starts again, and `requires_grad_` is a real call.
#include <algorithm>

#include "driver/tracer/segmenter.h"
#include "passes/autodiff/history.h"
#include "torch/arguments.h"
#include "torch/bridge.h"

namespace fulmen::driver {

using namespace nb::literals;

bool Segmenter::make_leaf(nb::handle proxy) {
  if (is_transforming() || builder().checkpoint != 0 || in_inference_mode) return false;
  take_inputs(nb::make_tuple(proxy));
  Value value = value_of(proxy);
  Value root = aliases_.root(value);
  if (proxies_.at(proxy).is_realized() || requires_grad(value) || !is_floating(value.dtype())) return false;
  // In eager, its views would come to require a gradient too.
  auto is_its_view = [&](const ProxyTable::Entry& entry) {
    auto starts_here = [&](const OpRef& view) { return view->args[0] == Arg(value); };
    return std::ranges::any_of(aliases_.path(value_of(entry.proxy)), starts_here);
  };
  if (std::ranges::count(stage_.written(), root) > 0 || std::ranges::any_of(proxies_, is_its_view) ||
      has_observed(&Observations::makes_real_leaves))
    return false;

  Value& anchor = anchors_[cat(value.device())];
  if (!anchor) {
    nb::object device = torch::to_python(value.device());
    anchor = literal(torch::bridge().torch.attr("zeros")(nb::tuple(), "dtype"_a = torch::to_python(DType::kF32),
                                                         "device"_a = device, "requires_grad"_a = true));
    active_.insert(anchor);
  }
  use(nb::make_tuple(proxy));
  append([&] { value = builder().emit_one(kLeaf, {value, anchor}); });
  rebind(proxy, value);
  leaf_roots_.insert(root);
  return true;
}

bool Segmenter::is_inner_leaf(nb::handle tensor) const {
  if (leaf_roots_.empty() || !is_proxy(tensor)) return false;
  const OpRef& view = aliases_.view_op(value_of(tensor));
  return view && view->is(kLeaf);
}

void Segmenter::require_real_leaves() {
  require_observation(&Observations::makes_real_leaves, "a leaf that it makes is needed as a real tensor");
}

// A view leads to its leaf through `_base`.
void Segmenter::note_escape(const Value& value) {
  if (!leaf_roots_.contains(aliases_.root(value)) || !requires_grad(value)) return;
  if (std::ranges::any_of(aliases_.path(value), [](const OpRef& view) { return view->is(kLeaf); }))
    require_real_leaves();
}

}  // namespace fulmen::driver
