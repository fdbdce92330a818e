#pragma once

#include <span>

#include "kernels/template.h"

namespace fulmen::kernels {

// Whether a later launch could run in the place of the site's own, in one kernel with the launches at `members`.
bool is_ready(const Site& site, size_t position, std::span<const size_t> members = {});

// The position of a pointwise kernel that reads the results of all `members` element for element, and is ready.
std::optional<size_t> find_epilogue(const Site& site, std::span<const size_t> members,
                                    const std::function<bool(const Launch&)>& accepts);

// Where one kernel can do the work of these launches: in the place of the first, or else of the last. In that case the
// launches between them that need a member's result have to move after it.
std::optional<size_t> find_common_place(const Launches& launches, std::vector<size_t> members);

}  // namespace fulmen::kernels
