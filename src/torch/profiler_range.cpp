#include "torch/profiler_range.h"

#include <algorithm>

namespace fulmen::torch {

bool is_profiling() {
  static nb::handle state = api("profiler_state");
  static nb::handle flag = PyUnicode_InternFromString("_is_profiler_enabled");
  return PyDict_GetItem(state.ptr(), flag.ptr()) == Py_True;
}

nb::object profiler_range(const Op& launched) {
  static nb::handle make_range = api("ProfilerRange");
  if (launched.is(Family::kLibrary)) return make_range(cat("fulmen::", launched.info->name).c_str());
  std::vector<std::string> names;
  for (const OpRef& op : launched.body) {
    std::string name(op->line.operation);
    if (!name.empty() && !op->is(Family::kView) && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return make_range(cat("fulmen::", names.empty() ? "copy" : join(names, "+")).c_str());
}

}  // namespace fulmen::torch
