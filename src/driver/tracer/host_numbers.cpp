#include "driver/tracer/host_numbers.h"

#include "torch/bridge.h"

#include "ops/prims.h"
#include "passes/aliases.h"
#include "torch/api.h"
#include "torch/numbers/scalars.h"

namespace fulmen::driver {
namespace {

bool is_host_float(const Value& value) {
  return value.rank() == 0 && !value.device().is_cuda() &&
         (value.dtype() == DType::kF32 || value.dtype() == DType::kF64);
}

// Rounding a sum or a product of floats that was taken in double precision gives what float arithmetic does.
Arg rounded(const Arg& number, DType dtype) {
  return torch::compute(dtype == DType::kF32 ? torch::bridge().round_to_float32 : torch::bridge().to_float, {number});
}

}  // namespace

std::optional<Arg> HostNumbers::number_in(const Value& value, const Trace& trace, const ReadInput& read) {
  for (; followed_ < trace.ops.size(); ++followed_) follow(*trace.ops[followed_], read);
  // Only for an input that an op uses does a call check that no write reaches it under another name.
  auto found = numbers_.find(value);
  return found == numbers_.end() ? std::nullopt : found->second;
}

void HostNumbers::follow(const Op& op, const ReadInput& read) {
  for (const OpRef& inner : op.body) follow(*inner, read);
  if (!op.body.empty()) return;
  if (op.is(prims::kWrite)) {
    const Value& target = op.args[0].tensor();
    if (auto root = roots_.find(target); root != roots_.end()) {
      numbers_[root->second].reset();
    } else if (is_host_float(target)) {
      std::optional<Arg> number = lookup(op.args[1], read);
      numbers_[target] = number;
    }
  } else if (is_view(op)) {
    const Value& base = op.args[0].tensor();
    Value root = roots_.contains(base) ? roots_[base] : base;
    roots_[op.result()] = root;
  } else if (op.results.size() == 1 && is_host_float(op.result())) {
    std::optional<Arg> number = result_of(op, read);
    numbers_[op.result()] = number;
  }
}

std::optional<Arg> HostNumbers::result_of(const Op& op, const ReadInput& read) {
  DType dtype = op.result().dtype();
  if (op.is(prims::kFull)) return rounded(op.args[1], dtype);
  if (op.is(prims::kCopy)) return lookup(op.args[0], read);
  if (!op.is(prims::kAdd) && !op.is(prims::kSub) && !op.is(prims::kMul)) return std::nullopt;
  std::vector<Arg> operands;
  for (const Arg& operand : op.args.positional) {
    std::optional<Arg> number = operand.is_tensor() ? lookup(operand, read) : rounded(operand, dtype);
    if (!number) return std::nullopt;
    operands.push_back(*number);
  }
  return rounded(torch::operate(op.info->name.c_str(), operands), dtype);
}

std::optional<Arg> HostNumbers::lookup(const Arg& operand, const ReadInput& read) {
  const Value& value = operand.tensor();
  auto found = numbers_.find(value);
  return found != numbers_.end() ? found->second : numbers_[value] = is_host_float(value) ? read(value) : std::nullopt;
}

}  // namespace fulmen::driver
