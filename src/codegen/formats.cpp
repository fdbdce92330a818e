#include "codegen/formats.h"

#include <algorithm>

#include "codegen/source.h"
#include "ops/precision/quantize.h"

namespace fulmen::codegen {

bool uses_formats(const loops::Program& program) {
  auto converts = [](const loops::Instruction& x) { return x.op == &ops::kEncodeFloat || x.op == &ops::kDecodeFloat; };
  return std::ranges::any_of(program.instructions, converts);
}

std::string_view formats_prelude(const loops::Program& program) {
  return uses_formats(program) ? prelude("formats") : "";
}

}  // namespace fulmen::codegen
