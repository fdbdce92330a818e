#include "base/error.h"

namespace fulmen {

void internal_error(const char* file, int line, const std::string& message) {
  std::string_view path = file;
  if (size_t root = path.rfind("src/"); root != std::string_view::npos) path.remove_prefix(root);
  throw InternalError(cat(message, " (", path, ":", line, ")"));
}

}  // namespace fulmen
