#include "driver/stages/written_parts.h"

#include <algorithm>

#include "fusion/fuse.h"
#include "fusion/kernel.h"
#include "loops/graph.h"
#include "ops/prims.h"
#include "passes/mutation/restore_mutation.h"
#include "passes/simplify/dce.h"
#include "passes/simplify/flatten.h"
#include "runtime/graph_analysis.h"
#include "torch/arguments.h"
#include "torch/modes.h"

namespace fulmen::driver {
namespace {

// On a GPU each part takes a launch to save. A decoder's cache has two for each layer.
constexpr size_t kMostPartsOnGpu = 8;

// The ops that give a value from the inputs with no call of a library, and so can be run a second time.
Trace cheap_ops(const Trace& flat, ValueSet& cheap) {
  Trace trace = flat.without_ops();
  cheap.insert(flat.inputs.begin(), flat.inputs.end());
  auto is_cheap = [&](const Value& value) { return cheap.contains(value); };
  for (const OpRef& op : flat.ops) {
    if (!loops::is_fusible(*op) || op->is(Family::kReduction) || !std::ranges::all_of(op->args.tensors(), is_cheap))
      continue;
    cheap.insert(op->result());
    trace.ops.push_back(op);
  }
  trace.outputs.clear();
  return trace;
}

}  // namespace

WrittenParts::WrittenParts(const Trace& functional, const Trace& final) {
  auto is_write = [](const OpRef& op) { return op->is(prims::kWrite); };
  if (std::ranges::none_of(functional.ops, is_write)) return;
  Trace flat = flatten(functional);
  Aliases aliases(flat);
  ValueSet cheap;
  indices_ = cheap_ops(flat, cheap);
  ValueMap<const Op*> made_by = producers(flat);
  auto maker = [&](const Value& value) { return made_by.contains(value) ? made_by.at(value) : nullptr; };
  auto behind_copies = [&](const Value& value) {
    const Op* op = maker(value);
    while (op != nullptr && (op->is(prims::kDetach) || op->is(prims::kCopy))) op = maker(op->args[0].tensor());
    return op;
  };
  ValueSet wholes;
  for (const OpRef& write : flat.ops) {
    if (!is_write(write)) continue;
    const Value& input = write->args[0].tensor();
    auto position = static_cast<size_t>(std::ranges::find(flat.inputs, input) - flat.inputs.begin());
    is_on_gpu_ |= input.device().is_cuda();
    std::vector<const Op*> chain;
    const Op* update = behind_copies(write->args[1].tensor());
    for (; update != nullptr && update->is(prims::kUpdateView); update = maker(update->args[0].tensor()))
      chain.push_back(update);
    if (chain.empty() || chain.back()->args[0] != Arg(input)) {
      wholes_.push_back(position);
      wholes.insert(input);
      continue;
    }
    for (const Op* link : chain) {
      const Op* source = behind_copies(link->args[1].tensor());
      add_part(*link, source != nullptr && updates_own_part(*source, *link, aliases) ? source : nullptr, position,
               cheap);
    }
  }
  indices_ = eliminate_dead_code(indices_);

  for (const OpRef& op : final.ops) {
    may_raise_ |= may_raise(*op);
    if (!fusion::writes_early(*op)) continue;
    writes_early_ = true;
    if (!op->is(Family::kFusion)) continue;
    for (int destination : fusion::fusion_of(*op).destinations)
      writes_whole_early_ |= destination >= 0 && wholes.contains(op->args[destination].tensor());
  }
}

void WrittenParts::add_part(const Op& update, const Op* maker, size_t input, const ValueSet& cheap) {
  Part& part = parts_.emplace_back(Part{input, part_written(update)});
  size_t count = maker != nullptr ? selector_count(maker->info->target) : 0;
  if (count == 0) return;
  part.selecting_op = maker->info->target;
  Arg::List selector(maker->args.positional.begin() + 1,
                     maker->args.positional.begin() + 1 + static_cast<ptrdiff_t>(count));
  Values tensors = Args{selector}.tensors();
  if (!std::ranges::all_of(tensors, [&](const Value& value) { return cheap.contains(value); })) return;
  part.selector = std::move(selector);
  for (const Value& tensor : tensors) {
    if (std::ranges::count(indices_.outputs, tensor) == 0) indices_.outputs.push_back(tensor);
  }
}

void WrittenParts::save(const torch::Tensors& inputs, const Numbers& numbers, Journal& journal) const {
  save_wholes(inputs, journal);
  save_parts(inputs, numbers, journal);
}

void WrittenParts::save_for_failure(const torch::Tensors& inputs, const Numbers& numbers, Journal& journal) const {
  bool is_cheap = !is_on_gpu_ || (parts_.size() <= kMostPartsOnGpu && !writes_whole_early_);
  if (!journal.keeps_all_tensors() && !(may_raise_ && is_cheap)) return journal.give_up();
  if (writes_whole_early_) save_wholes(inputs, journal);
  save_parts(inputs, numbers, journal);
}

void WrittenParts::save_wholes(const torch::Tensors& inputs, Journal& journal) const {
  torch::Tensors wholes;
  for (size_t input : wholes_) wholes.push_back(inputs[input]);
  journal.save_tensors(wholes);
}

void WrittenParts::save_parts(const torch::Tensors& inputs, const Numbers& numbers, Journal& journal) const {
  if (parts_.empty() || !journal.can_undo()) return;

  torch::Tensors indices;
  if (!indices_.outputs.empty()) {
    if (!index_runner_) index_runner_ = std::make_shared<const torch::PlanRunner>(indices_);
    torch::Modes current = torch::Modes::current();
    torch::ModeScope scope(current, current.without_autocast().with_grad(false));
    indices = index_runner_->run(inputs, numbers);
  }
  auto index = [&](const Value& value) {
    return indices[std::ranges::find(indices_.outputs, value) - indices_.outputs.begin()];
  };
  nb::list parts;
  for (const Part& part : parts_) {
    Arg::List fields{part.place.sizes, part.place.strides, part.place.offset, part.selecting_op, part.selector};
    parts.append(nb::make_tuple(inputs[part.input], torch::to_python(fields, index, &numbers)));
  }
  journal.save_parts(parts);
}

}  // namespace fulmen::driver
