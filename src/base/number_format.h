#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace fulmen {

// A small floating-point type, besides its sign bit.
struct Minifloat {
  int exponent_bits = 0;
  int mantissa_bits = 0;

  bool operator==(const Minifloat&) const = default;
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  double largest() const;
};

inline constexpr Minifloat kE4M3{4, 3};
inline constexpr Minifloat kE5M2{5, 2};
inline constexpr Minifloat kE8M0{8, 0};  // Has no sign.
inline constexpr Minifloat kE8M23{8, 23};

// A way of storing a matrix as codes, with a scale for each block of a row. `docs/guide/precision.md` defines them.
struct NumberFormat {
  // `codegen/preludes/formats.inc` numbers these in the same way.
  enum Element : uint8_t { kInteger, kOffsetInteger, kNormalFloat, kFloat };
  enum Scale : uint8_t { kFloat32, kPowerOfTwo, kTwoLevel };

  std::string_view name;
  Element element;
  int bits;
  Scale scale;
  int64_t block = 0;  // Or 0 if the format leaves it open.
  Minifloat minifloat;
};

std::span<const NumberFormat> number_formats();

// Null if there is none of that name.
const NumberFormat* find_format(std::string_view name);

// A packed row is padded to a multiple of this many elements.
inline constexpr int64_t kPackingUnit = 32;

struct Packing {
  const NumberFormat* format = nullptr;
  int64_t block = 0;

  bool operator==(const Packing&) const = default;
  explicit operator bool() const { return format != nullptr; }
};

}  // namespace fulmen
