#include "base/dtype.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace fulmen {
namespace {

struct Facts {
  std::string_view short_name, torch_name;
  int size;
};

constexpr std::array<Facts, kDTypeCount> kFacts = {{
    {"b8", "bool", 1},
    {"u8", "uint8", 1},
    {"i8", "int8", 1},
    {"i16", "int16", 2},
    {"i32", "int32", 4},
    {"i64", "int64", 8},
    {"f16", "float16", 2},
    {"bf16", "bfloat16", 2},
    {"f32", "float32", 4},
    {"f64", "float64", 8},
    {"c32", "complex32", 4},
    {"c64", "complex64", 8},
    {"c128", "complex128", 16},
    {"u16", "uint16", 2},
    {"u32", "uint32", 4},
    {"u64", "uint64", 8},
    {"f8_e4m3fn", "float8_e4m3fn", 1},
    {"f8_e5m2", "float8_e5m2", 1},
    {"f8_e4m3fnuz", "float8_e4m3fnuz", 1},
    {"f8_e5m2fnuz", "float8_e5m2fnuz", 1},
    {"f8_e8m0fnu", "float8_e8m0fnu", 1},
}};

}  // namespace

int item_size(DType t) { return kFacts[static_cast<int>(t)].size; }
std::string_view short_name(DType t) { return kFacts[static_cast<int>(t)].short_name; }
std::string_view torch_name(DType t) { return kFacts[static_cast<int>(t)].torch_name; }

DType promote(DType a, DType b) {
  auto [low, high] = std::minmax(a, b);
  if (low == DType::kU8 && high == DType::kI8) return DType::kI16;
  if (low == DType::kF16 && high == DType::kBF16) return DType::kF32;
  return high;
}

void append(std::string& text, Device device) { text += device.is_cuda() ? cat("cuda:", device.index) : "cpu"; }

}  // namespace fulmen
