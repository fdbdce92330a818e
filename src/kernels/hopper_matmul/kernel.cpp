#include "kernels/hopper_matmul/kernel.h"

#include <algorithm>

#include "loops/schedule.h"

namespace fulmen::kernels {
namespace {

using loops::Instruction;
using Loaded = HopperMatmul::Loaded;

// What is loaded ahead has to stay in registers.
constexpr int64_t kRowsOfThread = 4;
constexpr int64_t kMostBytesAhead = 256;

// The registers for what is loaded ahead.
class Slots {
 public:
  // kNone if there is no room.
  int take(Loaded::Kind kind, DType dtype, const std::vector<Loaded>& taken) {
    for (int slot = 0; slot < std::ssize(slots_); ++slot) {
      if (slots_[slot] == std::pair(kind, dtype) && std::ranges::count(taken, slot, &Loaded::slot) == 0) return slot;
    }
    int64_t bytes = kind == Loaded::kOneForVector ? std::max(item_size(dtype), 4) : kEpilogueLanes * item_size(dtype);
    if (kind != Loaded::kOfColumns) bytes *= kRowsOfThread;
    if (bytes_ + bytes > kMostBytesAhead) return kNone;
    bytes_ += bytes;
    slots_.emplace_back(kind, dtype);
    return static_cast<int>(slots_.size()) - 1;
  }

 private:
  std::vector<std::pair<Loaded::Kind, DType>> slots_;
  int64_t bytes_ = 0;
};

std::optional<Loaded::Kind> kind_of(const Epilogue& epilogue, const loops::Schedule& schedule, int buffer, const Expr& n) {
  const Instruction* load = sole_load(epilogue.program, buffer);
  if (load == nullptr || load->mask != kNone || !load->variables.empty()) return std::nullopt;
  EpilogueIndices indices(epilogue.program, n);
  if (load->index == indices.column) return Loaded::kOfColumns;
  if (load->index == indices.element) return Loaded::kOfElements;
  if (epilogue.sums_rows()) return std::nullopt;
  const loops::Placement& placement = schedule.placements[load - epilogue.program.instructions.data()];
  if (!placement.by_lane) return Loaded::kOneForVector;
  return floor_mod(placement.base, kEpilogueLanes) == 0 ? std::optional(Loaded::kOtherVectors) : std::nullopt;
}

void add_epilogue(HopperMatmul::Member& added, const Epilogue& epilogue, Hook hook, Slots& slots) {
  hook.program = epilogue.program;
  hook.lanes = kEpilogueLanes;
  hook.buffers.resize(hook.program.buffers.size(), kNone);
  hook.handed.resize(hook.program.buffers.size());
  hook.handed[epilogue.own_buffer] = "result";
  if (epilogue.partner_buffer != kNone) hook.handed[epilogue.partner_buffer] = "partner";
  loops::Schedule schedule = loops::vectorize(hook.program, {.lanes = kEpilogueLanes});
  for (int buffer = 0; buffer < std::ssize(hook.handed); ++buffer) {
    std::optional<Loaded::Kind> kind = hook.handed[buffer].empty() ? kind_of(epilogue, schedule, buffer, added.n()) : std::nullopt;
    int slot = kind ? slots.take(*kind, hook.program.buffers[buffer].dtype, added.loaded) : kNone;
    if (!kind || slot == kNone) continue;
    hook.handed[buffer] = cat("loaded.w", slot, kind == Loaded::kOfColumns || epilogue.sums_rows() ? "" : "[v]");
    added.loaded.push_back({*kind, buffer, slot});
  }
  added.epilogue = std::move(hook);
}

Launch join(const Site& site, const Members& members) {
  std::vector<size_t> positions;
  ValueSet hidden;
  for (const Member& member : members) {
    std::ranges::copy(member.positions(), std::back_inserter(positions));
    for (const Product& product : member.products) {
      if (!is_stored(site, member, product)) hidden.insert(product.value());
    }
  }
  std::ranges::sort(positions);
  std::vector<const Launch*> launches;
  launches.reserve(positions.size());
  for (size_t position : positions) launches.push_back(&site.launches[position]);
  Launch joined = join_launches(launches, hidden);
  joined.program.kept = 0;
  for (const Member& member : members) joined.program.kept = joined.program.kept + member.products[0].value().numel();
  return joined;
}

}  // namespace

const Instruction* sole_load(const loops::Program& program, int buffer) {
  const Instruction* found = nullptr;
  for (const Instruction& load : program.instructions) {
    if (load.kind != Instruction::kLoad || load.buffer != buffer) continue;
    if (found != nullptr) return nullptr;
    found = &load;
  }
  return found;
}

Launch join_members(const Site& site, const Members& members, const std::string& tiling) {
  Launch joined = join(site, members);
  auto operand = [&](const Product::Operand& matrix) -> HopperMatmul::Operand {
    if (matrix.view == nullptr) return {};
    Window window = window_of(joined, site.graph, matrix.view->value);
    return {{window.buffer, window.dtype, window.offset + matrix.shift, matrix.sizes, matrix.strides}, matrix.pitch};
  };
  const Product& first = members[0].products[0];
  auto kernel = std::make_shared<HopperMatmul>();
  kernel->stacking = first.stacking;
  kernel->group_ends = window_of(joined, site.graph, first.is_grouped() ? first.group_ends->value : Value());
  kernel->windows = first.windows;
  kernel->problem = problem_of(site, members);
  kernel->tiling = tiling;
  Slots slots;
  for (const Member& member : members) {
    HopperMatmul::Member& added = kernel->members.emplace_back();
    added.matrices = member.products[0].matrices;
    for (const Product::Term& term : member.products[0].terms) added.a.push_back(operand(term.a));
    for (const Product& product : member.products) {
      added.weights.push_back({.bias = operand(product.bias), .result = operand(product.result)});
      for (const Product::Term& term : product.terms) added.weights.back().b.push_back(operand(term.b));
    }
    if (!member.epilogue) continue;
    Hook::Scope scope = member.epilogue->sums_rows() ? Hook::kWarp : Hook::kThread;
    add_epilogue(added, *member.epilogue, hook_of(joined, site.launches[member.epilogue_position], scope), slots);
  }
  joined.instance = std::move(kernel);
  return joined;
}

}  // namespace fulmen::kernels
