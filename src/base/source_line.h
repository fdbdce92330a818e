#pragma once

#include <memory>

#include "base/text.h"

namespace fulmen {

// One entry into a `record_function` block.
struct ProfiledBlock {
  std::string name;
  std::shared_ptr<const ProfiledBlock> outer;
};

// A place in the user's program.
struct SourceLine {
  std::shared_ptr<const std::string> file;  // Null when unknown.
  int line = 0;
  std::string_view operation;  // The name of the operator that the program called there. Empty when unknown.
  std::shared_ptr<const ProfiledBlock> block;  // The innermost one around it, or null.
};

inline void append(std::string& text, const SourceLine& where) {
  text += where.file ? cat(*where.file, ":", where.line) : "<unknown>";
}

}  // namespace fulmen
