#pragma once

#include "kernels/launch.h"

namespace fulmen::fusion {

// A block of a kTranspose program takes a square tile. Its one part stores that as the window kTileWindow, with padded
// rows, and the block then writes it into the window kTransposedWindow.
inline constexpr int64_t kTileSide = 64;
inline constexpr int64_t kTilePitch = 72;
enum : uint8_t { kTileWindow, kTransposedWindow };

// Makes a kernel of each `ops::kTransposeCodes`. On a GPU it absorbs the pointwise kernel that computes the codes.
void fuse_transposes(Launches& launches, const Trace& trace, const Graph& graph,
                     const std::function<bool(Device)>& enabled);

}  // namespace fulmen::fusion
