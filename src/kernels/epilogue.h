#pragma once

#include <span>

#include "kernels/template.h"

namespace fulmen::kernels {

// Whether a later launch could run in the place of the site's own, in one kernel with the launches at `members`.
bool is_ready(const Site& site, size_t position, std::span<const size_t> members = {});

// The position of a pointwise kernel that reads the results of all `members` element for element, and is ready.
std::optional<size_t> find_epilogue(const Site& site, std::span<const size_t> members,
                                    const std::function<bool(const Launch&)>& accepts);

// That of any loops that read the site's result and are accepted. Unless they are ready, nothing before them needs the
// result, so that the site's op can wait for them.
std::optional<size_t> find_late_epilogue(const Site& site, const std::function<bool(const Launch&)>& accepts);

}  // namespace fulmen::kernels
