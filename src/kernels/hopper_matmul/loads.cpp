#include "kernels/hopper_matmul/loads.h"

#include <algorithm>

#include "loops/schedule.h"

namespace fulmen::kernels {
namespace {

using loops::Instruction;

constexpr int64_t kRowsOfThread = 4;
constexpr int64_t kMostRegisters = 64;

int64_t registers_of(Loaded::Kind kind, DType dtype) {
  int64_t bytes = kind == Loaded::kOneForVector ? std::max(item_size(dtype), 4) : kEpilogueLanes * item_size(dtype);
  return bytes / 4 * (kind == Loaded::kOfColumns ? 1 : kRowsOfThread);
}

std::optional<Loaded::Kind> kind_of(const Epilogue& epilogue, const Instruction& load,
                                    const loops::Placement& placement, int64_t n) {
  if (load.mask != kNone || !load.variables.empty()) return std::nullopt;
  EpilogueIndices indices(epilogue.program, n);
  if (load.index == indices.column) return Loaded::kOfColumns;
  if (load.index == indices.element) return Loaded::kOfElements;
  if (epilogue.sums_rows()) return std::nullopt;
  if (!placement.by_lane) return Loaded::kOneForVector;
  return floor_mod(placement.base, kEpilogueLanes) == 0 ? std::optional(Loaded::kOtherVectors) : std::nullopt;
}

bool repeats_along_rows(const loops::Program& program, const Instruction& load, int64_t n) {
  if (n % kPanelSide != 0 || program.reduced != 1) return false;
  Expr element = loops::axis("row", floor_div(program.kept, n)) * n +
                 loops::axis("panel", n / kPanelSide) * kPanelSide + loops::axis("column", kPanelSide);
  return !uses(substitute(load.index, loops::axis(loops::kKeptAxis, program.kept), element), "panel");
}

}  // namespace

const Instruction* sole_load(const loops::Program& program, int buffer) {
  auto reads = [&](const Instruction& load) { return load.kind == Instruction::kLoad && load.buffer == buffer; };
  return std::ranges::count_if(program.instructions, reads) == 1 ? &*std::ranges::find_if(program.instructions, reads)
                                                                 : nullptr;
}

LoadPlan plan_loads(const Members& members) {
  LoadPlan plan;
  std::vector<std::pair<Loaded::Kind, DType>> slots;
  for (const Member& member : members) {
    std::vector<Loaded>& own = plan.of_members.emplace_back();
    if (!member.epilogue) continue;
    const loops::Program& program = member.epilogue->program;
    int64_t n = member.products[0].n().value();
    loops::Schedule schedule = loops::vectorize(program, {.lanes = kEpilogueLanes});
    for (int buffer = 0; buffer < std::ssize(program.buffers); ++buffer) {
      const Instruction* load = sole_load(program, buffer);
      if (load == nullptr || buffer == member.epilogue->own_buffer || buffer == member.epilogue->partner_buffer)
        continue;
      std::optional<Loaded::Kind> kind =
          kind_of(*member.epilogue, *load, schedule.placements[load - program.instructions.data()], n);
      if (!kind) continue;
      std::pair wanted(*kind, load->dtype);
      int slot = 0;
      while (slot < std::ssize(slots) && (slots[slot] != wanted || std::ranges::count(own, slot, &Loaded::slot) > 0))
        ++slot;
      if (slot == std::ssize(slots)) {
        if (plan.registers + registers_of(*kind, load->dtype) > kMostRegisters) continue;
        plan.registers += registers_of(*kind, load->dtype);
        slots.push_back(wanted);
      }
      own.push_back({*kind, buffer, slot, *kind > Loaded::kOfColumns && repeats_along_rows(program, *load, n)});
    }
  }
  return plan;
}

}  // namespace fulmen::kernels
