#include "loops/cost.h"

#include <algorithm>

#include "loops/graph.h"
#include "loops/guess.h"

namespace fulmen::loops {
namespace {

struct Prices {
  double launch;
  double operation;
  double busy_elements;  // Rows that fold one after another must leave this many elements to work on at once.
};
constexpr Prices kCpuPrices{.launch = 2e4, .operation = 0.25, .busy_elements = 0};
constexpr Prices kCudaPrices{.launch = 6e6, .operation = 0.1, .busy_elements = 2e5};

// How much more an access costs when neighbouring elements are far apart.
constexpr double kStridePenalty = 4;

}  // namespace

double cost_of(const Program& program) {
  const Prices& prices = program.device.is_cuda() ? kCudaPrices : kCpuPrices;
  const char* fast_axis = program.rows_are_contiguous ? kReducedAxis : kKeptAxis;
  auto rows = static_cast<double>(guess(program.kept));
  double elements = rows * static_cast<double>(guess(program.reduced));
  std::vector<bool> in_loop = runs_in_loop(program);
  std::vector<double> accesses(program.buffers.size());
  std::vector<bool> is_strided(program.buffers.size());
  double cost = 0;
  for (size_t position = 0; position < in_loop.size(); ++position) {
    const Instruction& instruction = program.instructions[position];
    if (instruction.kind == Instruction::kRange) elements = rows * static_cast<double>(instruction.number);
    double count = in_loop[position] || instruction.kind == Instruction::kReduce ? elements : rows;
    if (instruction.op != nullptr) cost += count * work_of(*instruction.op) * prices.operation;
    if (instruction.buffer == kNone || instruction.kind == Instruction::kCheck) continue;
    accesses[instruction.buffer] += count;
    if (std::abs(guess_step(instruction.index, fast_axis)) > 1) {
      is_strided[instruction.buffer] = true;
    }
  }
  // Reading an element again is taken to hit the cache.
  for (size_t position = 0; position < accesses.size(); ++position) {
    const Buffer& buffer = program.buffers[position];
    cost += std::min(accesses[position], static_cast<double>(guess(buffer.span))) * item_size(buffer.dtype) *
            (is_strided[position] ? kStridePenalty : 1);
  }
  if (program.folded_rows > 1) {
    auto folded_rows = static_cast<double>(program.folded_rows);
    bool is_serial = !program.device.is_cuda() && rows <= folded_rows && cost > 50 * prices.launch;
    cost *= is_serial ? 2 : std::clamp(prices.busy_elements * folded_rows / elements, 1.0, 1e3);
  }
  return cost + prices.launch;
}

}  // namespace fulmen::loops
