#include "kernels/epilogue.h"

#include <algorithm>

namespace fulmen::kernels {

bool is_ready(const Site& site, size_t position, std::span<const size_t> members) {
  for (size_t between = site.position; between < position; ++between) {
    if (std::ranges::count(members, between) == 0 && site.launches[position].needs(site.launches[between]))
      return false;
  }
  return true;
}

std::optional<size_t> find_epilogue(const Site& site, std::span<const size_t> members,
                                    const std::function<bool(const Launch&)>& accepts) {
  for (size_t later = site.position + 1; later < std::min(site.launches.size(), site.position + kReach); ++later) {
    const Launch& launch = site.launches[later];
    auto is_followed = [&](size_t member) { return launch.follows(site.launches[member].results[0]); };
    if (launch.can_be_hook() && std::ranges::all_of(members, is_followed) && is_ready(site, later, members) &&
        accepts(launch)) {
      return later;
    }
  }
  return std::nullopt;
}

std::optional<size_t> find_common_place(const Launches& launches, std::vector<size_t> members) {
  std::ranges::sort(members);
  ValueSet made_between;
  ValueSet after_members;  // What the members give, and what follows from that.
  bool are_ready = true;
  bool can_wait = true;
  for (size_t position = members.front(); position <= members.back(); ++position) {
    const Launch& launch = launches[position];
    auto reads_any = [&](const ValueSet& values) {
      return std::ranges::any_of(launch.arguments, [&](const Value& argument) { return values.contains(argument); });
    };
    bool is_member = std::ranges::binary_search(members, position);
    if (is_member) {
      are_ready &= !reads_any(made_between);
      auto is_detour = [&](const Value& value) {
        return made_between.contains(value) && after_members.contains(value);
      };
      can_wait &= std::ranges::none_of(launch.arguments, is_detour);
    } else {
      can_wait &= !launch.overwrites();
      made_between.insert(launch.results.begin(), launch.results.end());
    }
    if (is_member || reads_any(after_members)) after_members.insert(launch.results.begin(), launch.results.end());
  }
  return are_ready ? std::optional(members.front()) : can_wait ? std::optional(members.back()) : std::nullopt;
}

}  // namespace fulmen::kernels
