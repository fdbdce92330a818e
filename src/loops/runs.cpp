#include "loops/runs.h"

#include <algorithm>

#include "loops/guess.h"
#include "symbolic/polynomial.h"

namespace fulmen::loops {
namespace {

constexpr int64_t kShortRow = 8;

// Vectors of this constant length are as good as runs.
constexpr int64_t kLongVector = 32;

void collect_periods(const Expr& index, const char* variable, std::vector<Expr>& periods) {
  for (const auto& [factor, atom] : index.multiples()) {
    bool divides = atom->kind != Atom::kProduct && uses(atom->left, variable);
    if (divides && std::ranges::count(periods, atom->right) == 0) periods.push_back(atom->right);
    collect_periods(atom->left, variable, periods);
    collect_periods(atom->right, variable, periods);
  }
}

}  // namespace

void cut_into_runs(Program& program) {
  bool along_rows = has_cpu_vectors_along_rows(program);
  const char* name = along_rows ? kReducedAxis : kKeptAxis;
  const Expr& extent = along_rows ? program.reduced : program.kept;
  if (extent.is_constant()) return;
  Expr run = 0;
  Expr count;
  for (const Expr& period : periods_of(program, name)) {
    std::optional<Expr> quotient = polynomial_quotient(extent, period);
    if (!quotient || (run != 0 && std::pair(guess(period), content(period)) >= std::pair(guess(run), content(run))))
      continue;
    run = period;
    count = *quotient;
  }
  if (run.is_constant() || content(run) >= kLongVector) return;
  Expr whole = axis(name, extent);
  Expr in_runs = axis(name, count) * run + axis(along_rows ? kReducedRun : kKeptRun, run);
  for (Instruction& instruction : program.instructions)
    instruction.index = substitute(instruction.index, whole, in_runs);
  program.run = run;
}

bool has_cpu_vectors_along_rows(const Program& program) {
  if (!program.rows_are_contiguous || !program.reduced.is_constant()) return program.rows_are_contiguous;
  int64_t length = program.reduced.value();
  bool has_more_rows = !program.kept.is_constant() || program.kept.value() > length;
  // The steps of a scan follow one another, so a costly one gains more from vectors than from contiguous accesses.
  auto is_costly_scan = [](const Instruction& scan) { return scan.kind == Instruction::kScan && scan.op->is_costly; };
  if (program.kept.range().high >= kShortRow && std::ranges::any_of(program.instructions, is_costly_scan)) return false;
  return length >= kShortRow || !has_more_rows || program.folded_rows > 1;
}

std::vector<Expr> periods_of(const Program& program, const char* variable) {
  std::vector<Expr> periods;
  for (const Instruction& instruction : program.instructions) collect_periods(instruction.index, variable, periods);
  return periods;
}

}  // namespace fulmen::loops
