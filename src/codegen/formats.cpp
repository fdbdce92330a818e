#include "codegen/formats.h"

#include <algorithm>

#include "base/text.h"
#include "codegen/preludes.h"
#include "ops/precision/quantize.h"

namespace fulmen::codegen {
namespace {

bool uses_formats(const fusion::Program& program) {
  auto converts = [](const fusion::Instruction& x) { return x.op == &ops::kEncodeFloat || x.op == &ops::kDecodeFloat; };
  return program.packing || std::ranges::any_of(program.instructions, converts) ||
         std::ranges::any_of(program.parts, uses_formats, &fusion::Part::program);
}

}  // namespace

std::string_view formats_prelude(const fusion::Program& program) {
  return uses_formats(program) ? preludes::formats() : "";
}

std::string packing_type(const Packing& packing, int64_t depth) {
  const NumberFormat& format = *packing.format;
  return cat("fm_packing<", int{format.element}, ", ", format.bits, ", ", format.minifloat.mantissa_bits, ", ",
             int{format.scale}, ", ", packing.block, ", ", depth, ">");
}

}  // namespace fulmen::codegen
