#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace fulmen {

// Generated kernels handle the types up to kF64. PyTorch runs everything on the later ones.
enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kI16,
  kI32,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC32,
  kC64,
  kC128,
  kU16,
  kU32,
  kU64,
  kF8E4M3,
  kF8E5M2,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kF8E8M0,
};
inline constexpr int kDTypeCount = static_cast<int>(DType::kF8E8M0) + 1;

inline bool is_basic(DType t) { return t <= DType::kF64; }
inline bool is_complex(DType t) { return t >= DType::kC32 && t <= DType::kC128; }
inline bool is_floating(DType t) { return (t >= DType::kF16 && t <= DType::kF64) || t >= DType::kF8E4M3; }
inline bool is_half(DType t) { return t == DType::kF16 || t == DType::kBF16; }
inline bool is_differentiable(DType t) { return is_floating(t) || is_complex(t); }

// The type in which arithmetic on `t` is carried out before the result is rounded.
inline DType math_type(DType t) { return is_half(t) ? DType::kF32 : t; }

int item_size(DType t);
std::string_view short_name(DType t);  // f32
std::string_view torch_name(DType t);  // float32

// torch.promote_types, for basic types.
DType promote(DType a, DType b);

struct Device {
  enum Kind : uint8_t { kCpu, kCuda };
  Kind kind = kCpu;
  int index = 0;

  bool is_cuda() const { return kind == kCuda; }
  bool operator==(const Device&) const = default;
};

void append(std::string& text, Device device);

}  // namespace fulmen
