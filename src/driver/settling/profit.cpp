#include "driver/settling/profit.h"

#include <algorithm>

namespace fulmen::driver {
namespace {

// In microseconds, and in doubt against compiled code. What fusing saves:
constexpr double kOp = 2;
constexpr double kOpWithGradient = 5;
constexpr double kLaunch = 4;  // Of an op's kernel on a GPU.
constexpr double kElement = 0.0001;
constexpr double kInstruction = 0.005;

// What dividing costs:
constexpr double kPiece = 6;
constexpr double kSegment = 6;
constexpr double kSegmentWithGradient = 130;
constexpr double kRealCall = 14;
constexpr double kDirectInstruction = 0.1;

// A short run is over before a small loss matters.
constexpr double kSmallLoss = 50'000;
constexpr double kLargeLoss = 1'500'000;
constexpr size_t kCallsOfLongRun = 512;

}  // namespace

void Profit::add_piece(const Call& call) {
  double loss = kPiece - kInstruction * static_cast<double>(call.path.back().stage->instruction_count);
  for (const Visit& visit : call.path) {
    const Stage& stage = *visit.stage;
    bool has_gradient = stage.segment.compiled->derivative() != nullptr;
    auto elements = static_cast<double>(try_evaluate(stage.largest_result, call.numbers).value_or(0));
    const Values& inputs = stage.segment.compiled->pipeline().functional().inputs;
    bool is_on_gpu = !inputs.empty() && inputs.back().device().is_cuda();
    double each_op = (has_gradient ? kOpWithGradient : kOp) + (is_on_gpu ? kLaunch : 0) + elements * kElement;
    loss -= static_cast<double>(stage.op_count) * each_op;
    if (stage.op_count > 0) loss += has_gradient ? kSegmentWithGradient : kSegment;
    if (stage.call) loss += kRealCall;
  }
  add(loss);
}

void Profit::add_instructions(uint64_t count) { add(kDirectInstruction * static_cast<double>(count)); }

// A past gain makes up for only so much.
void Profit::add(double loss) { loss_ = std::max(loss_ + loss, -kLargeLoss); }

bool Profit::is_lasting_loss(size_t calls) const { return loss_ > (calls < kCallsOfLongRun ? kLargeLoss : kSmallLoss); }

}  // namespace fulmen::driver
