#pragma once

#include "kernels/template.h"

namespace fulmen::fusion {

struct Pass {
  std::string_view name;
  Trace (*rewrite)(const Trace&, const kernels::Options&);

  // Calls that, and keeps it from assuming anything of the sizes.
  Trace apply(const Trace& trace, const kernels::Options& options) const;
};

// The rewrites of a flat trace that come before `fuse`, in order.
std::span<const Pass> preparations();

}  // namespace fulmen::fusion
