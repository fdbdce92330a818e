#pragma once

#include "codegen/cpu/emit.h"
#include "codegen/indented_text.h"
#include "kernels/device_code.h"
#include "kernels/instance.h"

namespace fulmen::kernels {

// The frame of a template's CPU kernel, which its instance fills with lines that run the tasks from `begin` to `end`.
class CpuWriter : public codegen::IndentedText, public DeviceCode {
 public:
  static codegen::CpuSource emit(const CpuInstance& instance, std::span<const int64_t> parameters);

  std::string number(const Expr& value);
  std::string pointer(const Window& window);

  // An `fm_packed`, from `device/cpu_packed.inc`.
  std::string packed_matrix(const Packing& packing, int64_t depth, const Window& codes, const Window& scales,
                            const Window& factor);

  // Appends its buffer, its offset and `rank` strides to the array `numbers`. Strides that it lacks are 0.
  void pass(const Window& window, size_t rank);

  codegen::CpuSource& source;  // The instance sets `name`, `tasks` and `work`.

 private:
  explicit CpuWriter(codegen::CpuSource& source) : DeviceCode(source.prelude), source(source) {}

  bool has_named_numbers_ = false;
};

}  // namespace fulmen::kernels
