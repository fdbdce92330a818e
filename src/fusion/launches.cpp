#include "fusion/launches.h"

#include <algorithm>

#include "fusion/group.h"
#include "loops/in_place.h"

namespace fulmen::fusion {
namespace {

using namespace kernels;
using namespace loops;

void absorb_commit(Launch& launch, const OpRef& commit) {
  const Value& destination = commit->args[0].tensor();
  const Value& placed = commit->args[1].tensor();
  if (!launch.reads(destination)) add_unread_argument(launch, destination);
  // It reads the old elements through its result, so that its buffers never overlap.
  for (Instruction& load : launch.program.instructions) {
    if (load.kind == Instruction::kLoad && load.buffer == launch.buffer_of(destination))
      load.buffer = launch.buffer_of(placed);
  }
  std::ranges::replace(launch.results, placed, commit->result());
  launch.destinations[commit->result()] = destination;
  const auto* replaced = dynamic_cast<const Replaced*>(commit->attachment.get());
  if (replaced != nullptr) std::erase_if(launch.body, [&](const OpRef& op) { return op->result() == placed; });
  launch.body.push_back(replaced != nullptr ? replaced->op : commit);
}

}  // namespace

void add_unread_argument(Launch& launch, const Value& destination) {
  auto position = static_cast<int>(launch.arguments.size());
  for (Instruction& instruction : launch.program.instructions) {
    if (instruction.kind != Instruction::kCheck && instruction.buffer >= position) ++instruction.buffer;
  }
  launch.program.buffers.insert(launch.program.buffers.begin() + position,
                                {.dtype = destination.dtype(), .is_result = false, .is_small = true});
  launch.arguments.push_back(destination);
}

Launches list_launches(const Trace& trace, const Graph& graph) {
  Launches launches;
  ValueMap<size_t> made_by;
  for (Step& step : group(trace, graph)) {
    if (step.op == nullptr) {
      launches.push_back(loops_launch(graph, step.members, std::move(step.lowered)));
      launches.back().refusals = std::move(step.refusals);
      for (const Value& result : launches.back().results) made_by[result] = launches.size() - 1;
    } else if (step.op->is(kCommit)) {
      absorb_commit(launches[made_by.at(step.op->args[1].tensor())], step.op);
    } else {
      launches.push_back(op_launch(graph, step.op));
    }
  }
  return launches;
}

}  // namespace fulmen::fusion
