#include "torch/recorder/scratch_recorder.h"

#include "ops/prims.h"
#include "torch/tensor.h"

namespace fulmen::torch {

ScratchRecorder::ScratchRecorder(Builder& outer, Trace& scratch) : Recorder(scratch), outer_(outer), scratch_(scratch) {
  builder().line = outer.line;
  builder().checkpoint = outer.checkpoint;
}

nb::object ScratchRecorder::proxy(const Value& value, bool requires_grad) {
  nb::object& proxy = inputs_[value];
  if (!proxy.is_valid()) proxy = make_proxy(value);
  if (requires_grad) set_requires_grad(proxy, true);
  return proxy;
}

void ScratchRecorder::ignore_detaching() {
  for (OpRef& op : scratch_.ops) {
    if (op->info->target != "aten::detach") continue;
    Op view = builder().at(*op).draft(prims::kPermute, {op->args[0], all_dims(op->result().rank())});
    view.results = op->results;
    op = std::make_shared<const Op>(std::move(view));
  }
}

Values ScratchRecorder::splice(const std::vector<nb::object>& results, Views views) {
  for (const nb::object& result : results) scratch_.outputs.push_back(is_tensor(result) ? value_of(result) : Value());
  Trace functional = functionalize(scratch_, views, Parts::kMerged);
  for (const OpRef& op : functional.ops) outer_.append(op);
  return functional.outputs;
}

}  // namespace fulmen::torch
