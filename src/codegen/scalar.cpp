#include "codegen/scalar.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "loops/program_builder.h"
#include "ops/accumulation.h"

namespace fulmen::codegen {
namespace {

using loops::Instruction;

// Replaces `{0}`, `{1}`, ... in a record's scalar expression.
std::string fill(std::string_view pattern, const std::vector<std::string>& operands) {
  std::string text;
  for (size_t position = 0; position < pattern.size(); ++position) {
    if (pattern[position] != '{') {
      text += pattern[position];
      continue;
    }
    text += operands.at(pattern[position + 1] - '0');
    position += 2;
  }
  return text;
}

template <class Float>
std::string shortest_text(Float number) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

bool is_any(const OpInfo* op, std::initializer_list<const OpInfo*> ops) { return std::ranges::count(ops, op) != 0; }

// Signed overflow is undefined in C++, where eager wraps.
bool can_overflow(const Instruction& instruction) {
  return !is_floating(instruction.dtype) && instruction.dtype != DType::kBool &&
         is_any(instruction.op, {&prims::kAdd, &prims::kSub, &prims::kMul, &prims::kNeg});
}

}  // namespace

std::string_view value_type(DType dtype) {
  static constexpr std::array kNames = {"bool", "u8", "i8", "i16", "i32", "i64", "float", "float", "float", "double"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string_view memory_type(DType dtype) {
  return is_half(dtype) ? "u16" : dtype == DType::kBool ? "u8" : value_type(dtype);
}

std::string from_memory(DType dtype, const std::string& element) {
  if (is_half(dtype)) return cat("fm_unpack_", short_name(dtype), "(", element, ")");
  return dtype == DType::kBool ? element + " != 0" : element;
}

std::string to_memory(DType dtype, const std::string& value) {
  return is_half(dtype) ? cat("fm_pack_", short_name(dtype), "(", value, ")") : value;
}

std::string constant_text(const Instruction& constant) {
  if (!is_floating(constant.dtype)) {
    return constant.number == std::numeric_limits<int64_t>::min() ? cat(constant.number + 1, " - 1")
                                                                  : cat(constant.number);
  }
  auto number = std::bit_cast<double>(constant.number);
  if (std::isfinite(number)) {
    return constant.dtype == DType::kF64 ? shortest_text(number) : shortest_text(static_cast<float>(number)) + "f";
  }
  const char* bits = std::isnan(number) ? "0x7FC00000" : number > 0 ? "0x7F800000" : "0xFF800000";
  return cat("fm_float(", bits, ")");
}

std::string unrounded_text(const Instruction& instruction) {
  const char* cast = !can_overflow(instruction) ? "" : instruction.dtype == DType::kI64 ? "(u64)" : "(u32)";
  std::vector<std::string> operands;
  operands.reserve(instruction.operands.size());
  for (int operand : instruction.operands) operands.push_back(cast + loops::value_name(operand));
  return fill(instruction.op->scalar, operands);
}

std::string compute_text(const loops::Program& program, const Instruction& instruction) {
  DType dtype = instruction.dtype;
  DType operand_type = program.instructions[instruction.operands.back()].dtype;
  std::string text = unrounded_text(instruction);
  if (is_half(dtype)) {
    bool is_exact = is_any(instruction.op, {&prims::kWhere, &prims::kNeg, &prims::kAbs});
    return is_exact ? text : cat("fm_round_", short_name(dtype), "(", text, ")");
  }
  // Eager narrows a float by way of a wider integer, so that values out of range wrap.
  if (is_floating(operand_type) && dtype != DType::kBool && item_size(dtype) < 4) {
    return cat(dtype == DType::kU8 ? "(i64)" : "(i32)", text);
  }
  return text;
}

std::string scattered_text(const Instruction& store, const std::string& old, const std::string& element) {
  auto read = [&](const std::string& stored) { return cat("(", from_memory(store.dtype, stored), ")"); };
  std::string text = combine_text(store, read(old), read(element));
  return to_memory(store.dtype,
                   is_half(store.dtype) ? cat("fm_round_", short_name(store.dtype), "(", text, ")") : text);
}

std::string identity_text(const Instruction& reduction) {
  Instruction identity = loops::make_constant(prims::identity_of(*reduction.op, reduction.dtype), reduction.dtype);
  return cat("(", value_type(reduction.dtype), ")(", constant_text(identity), ")");
}

std::string combine_text(const Instruction& reduction, const std::string& total, const std::string& element) {
  return fill(reduction.op->scalar, {total, element});
}

std::string combiner_text(const Instruction& reduction) {
  return cat("[](auto x, auto y) { return ", combine_text(reduction, "x", "y"), "; }");
}

}  // namespace fulmen::codegen
