#include "torch/runner/real_strides.h"

#include <unordered_map>

#include "base/text.h"
#include "ir/trace.h"
#include "torch/bridge.h"
#include "torch/tensor.h"

namespace fulmen::torch {
namespace {

constexpr size_t kMostRemembered = 1 << 14;

// Guarded by the GIL.
auto& remembered = *new std::unordered_map<std::string, std::vector<Shape>>;

std::string describe_call(const OpInfo& info, const Args& args, const Numbers& numbers,
                          const std::function<TensorType(const Value&)>& type_of_operand) {
  Args concrete = args.with_numbers([&](const Expr& number) { return Expr(evaluate(number, numbers)); })
                      .with_tensors([&](const Value& operand) {
                        TensorType type = type_of_operand(operand);
                        return Value(cat(type, join(type.strides)), type);
                      });
  return cat(info.target, print(Op{.info = &info, .args = concrete}), text_of(bridge().read_layout_settings()));
}

}  // namespace

std::vector<Shape> real_strides(const OpInfo& info, const Args& args, const Numbers& numbers) {
  if (remembered.empty()) return {};
  auto found = remembered.find(
      describe_call(info, args, numbers, [&](const Value& operand) { return evaluate(operand.type(), numbers); }));
  return found == remembered.end() ? std::vector<Shape>() : found->second;
}

bool note_real_strides(const Op& op, const Numbers& numbers, const Tensors& operands, const Tensors& results) {
  std::vector<Shape> strides;
  for (const nb::object& result : results)
    strides.push_back(is_tensor(result) && layout_of(result) ? type_of(result).strides : Shape());
  if (remembered.size() >= kMostRemembered) remembered.clear();
  auto operand = operands.begin();
  std::string call = describe_call(*op.info, op.args, numbers, [&](const Value&) { return type_of(*operand++); });
  return remembered.emplace(std::move(call), std::move(strides)).second;
}

}  // namespace fulmen::torch
