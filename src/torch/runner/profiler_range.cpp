#include "torch/runner/profiler_range.h"

#include <algorithm>

#include "torch/bridge.h"

namespace fulmen::torch {

namespace {

void add_blocks(const ProfiledBlock* block, std::vector<const ProfiledBlock*>& blocks) {
  if (block == nullptr || std::ranges::count(blocks, block) > 0) return;
  add_blocks(block->outer.get(), blocks);
  blocks.push_back(block);
}

}  // namespace

bool is_profiling() {
  static nb::handle flag = PyUnicode_InternFromString("_is_profiler_enabled");
  return PyDict_GetItem(bridge().profiler_state.ptr(), flag.ptr()) == Py_True;
}

nb::object profiler_range(const Op& launched) {
  if (launched.is(Family::kLibrary)) return bridge().profiler_range(cat("fulmen::", launched.info->name).c_str());
  std::vector<std::string> names;
  for (const OpRef& op : launched.body) {
    std::string name(op->line.operation);
    if (!name.empty() && !op->is(Family::kView) && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return bridge().profiler_range(cat("fulmen::", names.empty() ? "copy" : join(names, "+")).c_str());
}

void UsersRanges::move_to(const Op& op) {
  if (op.is(Family::kView)) return;
  std::vector<const ProfiledBlock*> wanted;
  for (const OpRef& inner : op.body) add_blocks(inner->line.block.get(), wanted);
  add_blocks(op.line.block.get(), wanted);
  size_t kept = 0;
  while (kept < open_.size() && std::erase(wanted, open_[kept].first) > 0) ++kept;
  close_from(kept);
  for (const ProfiledBlock* block : wanted)
    open_.emplace_back(block, std::make_unique<Entered>(bridge().profiler_range(block->name.c_str())));
}

void UsersRanges::close_from(size_t depth) {
  while (open_.size() > depth) open_.pop_back();
}

}  // namespace fulmen::torch
