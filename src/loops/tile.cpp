#include "loops/tile.h"

#include <optional>

#include "loops/guess.h"
#include "symbolic/polynomial.h"

namespace fulmen::loops {
namespace {

// Anything smaller stays in the cache whatever the order.
constexpr int64_t kMinElements = 1 << 16;

// Elements this far apart are in different cache lines.
constexpr int64_t kFarStride = 16;

struct Tile {
  int64_t width, height;
};
constexpr Tile kCpuTile{32, 64};
constexpr Tile kCudaTile{16, 128};

// If `index` leaps as `i` advances, but moves by one element every so many steps: that number of steps.
std::optional<Expr> transposed_period(const Expr& index, const Expr& kept) {
  bool leaps = false;
  std::optional<Expr> period;
  for (const auto& [factor, atoms] : collect_indices(index)) {
    const Atom* atom = as_atom(atoms);
    if (atom == nullptr) continue;
    if (atom->kind == Atom::kRemainder && atom->left == kept) leaps = guess(factor) >= kFarStride;
    const Atom* quotient = atom->kind == Atom::kRemainder ? as_atom(atom->left) : atom;
    if (factor == 1 && quotient != nullptr && quotient->kind == Atom::kQuotient && quotient->left == kept) {
      period = quotient->right;
    }
  }
  return leaps ? period : std::nullopt;
}

// The largest divisor up to `wanted`, preferring one that vectors divide.
int64_t side_near(int64_t extent, int64_t wanted) {
  for (int64_t side = wanted; side >= 8; side -= 8) {
    if (extent % side == 0) return side;
  }
  while (extent % wanted != 0) --wanted;
  return wanted;
}

// A symbolic extent that no side is known to divide gets `fallback`.
Expr side_for(const Expr& extent, int64_t wanted, const Expr& fallback) {
  int64_t side = side_near(content(extent), wanted);
  return extent.is_constant() || side * 2 >= wanted ? side : fallback;
}

// A tile that overhangs the end goes on at the start, where it stores the same values again.
struct Cover {
  Cover(const Expr& extent, const Expr& side) : extent(extent), side(side) {
    std::optional<Expr> exact = polynomial_quotient(extent, side);
    overhangs = !exact;
    tiles = exact ? *exact : floor_div(extent + side - 1, side);
  }

  Expr position(const Expr& tile, const Expr& within) const {
    return overhangs ? floor_mod(tile * side + within, extent) : tile * side + within;
  }

  Expr extent, side, tiles;
  bool overhangs;
};

}  // namespace

void tile_transposed_loads(Program& program) {
  if (program.reduced != 1 || guess(program.kept) < kMinElements) return;
  Expr kept = axis(kKeptAxis, program.kept);
  for (const Instruction& load : program.instructions) {
    if (load.kind != Instruction::kLoad) continue;
    Expr columns = transposed_period(load.index, kept).value_or(0);
    std::optional<Expr> rows = polynomial_quotient(program.kept, columns);
    if (!rows) continue;
    bool is_cuda = program.device.is_cuda();
    const Tile& wanted = is_cuda ? kCudaTile : kCpuTile;
    // On the CPU nothing overhangs: a tile takes all the rows, and symbolic columns are left to `cut_into_runs`.
    Expr width = side_for(columns, wanted.width, is_cuda ? wanted.width : 0);
    Expr height = side_for(*rows, wanted.height, is_cuda ? wanted.height / 2 : *rows);
    if (width.range().high < 4 || height.range().high < 4) continue;
    Cover across(columns, width);
    Cover down(*rows, height);
    program.kept = across.tiles * width * down.tiles * height;
    Expr tiled = axis(kKeptAxis, program.kept);
    Expr tile = floor_div(tiled, width * height);
    Expr row =
        down.position(down.tiles == 1 ? 0 : floor_div(tile, across.tiles), floor_mod(floor_div(tiled, width), height));
    Expr column = across.position(floor_mod(tile, across.tiles), floor_mod(tiled, width));
    for (Instruction& instruction : program.instructions) {
      instruction.index = substitute(instruction.index, kept, row * columns + column);
    }
    return;
  }
}

}  // namespace fulmen::loops
