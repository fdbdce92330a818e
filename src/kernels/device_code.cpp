#include "kernels/device_code.h"

#include "base/embedded.h"
#include "base/text.h"

namespace fulmen::kernels {

void DeviceCode::include(std::string_view path) {
  static constexpr std::string_view kInclude = "#include \"";
  if (!included_.emplace(path).second) return;
  std::string_view text = embedded_file(path);
  for (size_t start = text.find(kInclude); start != std::string_view::npos; start = text.find(kInclude)) {
    prelude_ += text.substr(0, start);
    text.remove_prefix(start + kInclude.size());
    std::string_view other = text.substr(0, text.find('"'));
    include(other);
    text.remove_prefix(other.size() + 1);
  }
  prelude_ += text;
}

std::string packing_type(const Packing& packing, int64_t depth) {
  const NumberFormat& format = *packing.format;
  return cat("fm_packing<", int{format.element}, ", ", format.bits, ", ", format.minifloat.mantissa_bits, ", ",
             int{format.scale}, ", ", packing.block, ", ", depth, ">");
}

}  // namespace fulmen::kernels
