#pragma once

#include <set>
#include <string>

#include "base/number_format.h"

namespace fulmen::kernels {

// The hand-written code that comes before a kernel. The build embeds every .inc file under src/.
class DeviceCode {
 public:
  // Appends a file, named by its path from src/, with those that it includes. Each is taken once.
  void include(std::string_view path);

 protected:
  explicit DeviceCode(std::string& prelude) : prelude_(prelude) {}

 private:
  std::string& prelude_;
  std::set<std::string, std::less<>> included_;
};

// The device library's type for a packing, with rows of this many elements.
std::string packing_type(const Packing& packing, int64_t depth);

}  // namespace fulmen::kernels
