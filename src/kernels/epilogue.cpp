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

std::optional<size_t> find_late_epilogue(const Site& site, const std::function<bool(const Launch&)>& accepts) {
  bool can_wait = true;
  for (size_t later = site.position + 1; later < std::min(site.launches.size(), site.position + kReach); ++later) {
    const Launch& launch = site.launches[later];
    bool is_reader = launch.needs(site.launch());
    if (is_reader && launch.can_be_hook() && (can_wait || is_ready(site, later, {&site.position, 1})) &&
        accepts(launch))
      return later;
    can_wait &= !is_reader && !launch.overwrites();
  }
  return std::nullopt;
}

}  // namespace fulmen::kernels
