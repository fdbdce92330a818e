#include "fusion/tile.h"

#include <optional>

#include "fusion/guess.h"
#include "symbolic/polynomial.h"

namespace fulmen::fusion {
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

}  // namespace

void tile_transposed_loads(Program& program) {
  if (program.reduced != 1 || guess(program.kept) < kMinElements) return;
  Expr kept = axis(kKeptAxis, program.kept);
  for (const Instruction& load : program.instructions) {
    if (load.kind != Instruction::kLoad) continue;
    Expr columns = transposed_period(load.index, kept).value_or(0);
    std::optional<Expr> rows = polynomial_quotient(program.kept, columns);
    if (!rows) continue;
    const Tile& wanted = program.device.is_cuda() ? kCudaTile : kCpuTile;
    int64_t width = side_near(content(columns), wanted.width);
    int64_t height = side_near(content(*rows), wanted.height);
    if (width < 4 || height < 4) continue;
    Expr tile = floor_div(kept, width * height);
    Expr row = floor_div(tile, floor_div(columns, width)) * height + floor_mod(floor_div(kept, width), height);
    Expr column = floor_mod(tile, floor_div(columns, width)) * width + floor_mod(kept, width);
    for (Instruction& instruction : program.instructions) {
      instruction.index = substitute(instruction.index, kept, row * columns + column);
    }
    return;
  }
}

}  // namespace fulmen::fusion
