#include "base/number_format.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fulmen {
namespace {

using enum NumberFormat::Element;
using enum NumberFormat::Scale;

constexpr std::array<NumberFormat, 9> kFormats = {{
    {"int8", kInteger, 8, kFloat32},
    {"int4", kOffsetInteger, 4, kFloat32},
    {"nf4", kNormalFloat, 4, kFloat32},
    {"fp8", kFloat, 8, kFloat32, 0, kE4M3},
    {"mxfp8", kFloat, 8, kPowerOfTwo, 32, kE4M3},
    {"mxfp6", kFloat, 6, kPowerOfTwo, 32, {2, 3}},
    {"mxfp6-e3m2", kFloat, 6, kPowerOfTwo, 32, {3, 2}},
    {"mxfp4", kFloat, 4, kPowerOfTwo, 32, {2, 1}},
    {"nvfp4", kFloat, 4, kTwoLevel, 16, {2, 1}},
}};

}  // namespace

// The two 8-bit types give up their last codes to NaN and infinity.
double Minifloat::largest() const {
  if (*this == kE4M3) return 448;
  if (*this == kE5M2) return 57344;
  return std::ldexp(2 - std::ldexp(1.0, -mantissa_bits), bias() + 1);
}

std::span<const NumberFormat> number_formats() { return kFormats; }

const NumberFormat* find_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &NumberFormat::name);
  return found == kFormats.end() ? nullptr : found;
}

}  // namespace fulmen
