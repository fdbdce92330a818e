#include "kernels/hopper_matmul/kernel.h"

#include <algorithm>

namespace fulmen::kernels {
namespace {

Hook as_hook(Hook hook, const Epilogue& epilogue, const std::vector<Loaded>& loads) {
  hook.program = epilogue.program;
  hook.lanes = kEpilogueLanes;
  hook.buffers.resize(hook.program.buffers.size(), kNone);
  hook.handed.resize(hook.program.buffers.size());
  hook.handed[epilogue.own_buffer] = "result";
  if (epilogue.partner_buffer != kNone) hook.handed[epilogue.partner_buffer] = "partner";
  for (const Loaded& loaded : loads)
    hook.handed[loaded.buffer] =
        cat("loaded.w", loaded.slot, loaded.kind == Loaded::kOfColumns || epilogue.sums_rows() ? "" : "[v]");
  return hook;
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
  LoadPlan loads = plan_loads(members);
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
    added.loaded = loads.of_members[kernel->members.size() - 1];
    added.epilogue =
        as_hook(hook_of(joined, site.launches[member.epilogue_position], scope), *member.epilogue, added.loaded);
  }
  joined.instance = std::move(kernel);
  return joined;
}

}  // namespace fulmen::kernels
