#include "driver/settling/settling.h"

#include "driver/compile/users_passes.h"

namespace fulmen::driver {

// What runs for real would escape a transform that must see every op.
Settling::Settling(const Options& options)
    : may_split(!options.only_rehearses && !(options.fullgraph && UsersPasses::is_needed(options.backends))) {}

}  // namespace fulmen::driver
