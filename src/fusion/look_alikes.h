#pragma once

#include "kernels/launch.h"

// An unrolled loop gives kernels that differ only in a few numbers, such as the offset of a row. Where there are many
// such look-alikes, those numbers become parameters, so that one compiled kernel serves them all.
namespace fulmen::fusion {

// The numbers that were taken out of one kernel. Until its parameters are extracted, symbols stand in their places.
class LiftedNumbers {
 public:
  Expr lift(const Expr& value, Range range);

  // The value of a parameter, in the trace's own symbols.
  Expr restore(const Expr& parameter) const;

 private:
  std::vector<Expr> values_;
};

// Whether the kernels of a process's earlier traces count as look-alikes too. They do so only for numbers that cannot
// change the order of a reduction, so that no result depends on what was compiled before.
enum class EarlierTraces : uint8_t { kIgnored, kCounted };

// Gives the numbers of each launch.
std::vector<LiftedNumbers> generalize_look_alikes(kernels::Launches& launches, EarlierTraces earlier);

}  // namespace fulmen::fusion
