#include "driver/settling/profit.h"

#include <algorithm>

namespace fulmen::driver {
namespace {

// In microseconds.
constexpr double kEagerOp = 2;
constexpr double kEagerOpWithGradient = 8;
constexpr double kEagerElement = 0.0002;
constexpr double kEagerInstruction = 0.015;
constexpr double kPiece = 3;
constexpr double kStage = 4;
constexpr double kStageWithGradient = 40;
constexpr double kDirectInstruction = 0.1;

constexpr double kLastingLoss = 200'000;

}  // namespace

void Profit::add_piece(const Call& call) {
  double eager = kEagerInstruction * static_cast<double>(call.path.back().stage->instruction_count);
  double compiled = kPiece;
  for (const Visit& visit : call.path) {
    const Stage& stage = *visit.stage;
    bool has_gradient = stage.segment.compiled->derivative() != nullptr;
    auto elements = static_cast<double>(try_evaluate(stage.largest_result, call.numbers).value_or(0));
    eager += static_cast<double>(stage.op_count) * (has_gradient ? kEagerOpWithGradient : kEagerOp);
    eager += static_cast<double>(stage.op_count) * elements * kEagerElement;
    compiled += has_gradient ? kStageWithGradient : stage.op_count > 0 || stage.call ? kStage : 0;
  }
  add(eager, compiled);
}

void Profit::add_instructions(uint64_t count) {
  add(kEagerInstruction * static_cast<double>(count), kDirectInstruction * static_cast<double>(count));
}

// A past gain makes up for only so much.
void Profit::add(double eager, double compiled) { loss_ = std::max(loss_ + compiled - eager, -kLastingLoss); }

bool Profit::is_lasting_loss() const { return loss_ > kLastingLoss; }

}  // namespace fulmen::driver
