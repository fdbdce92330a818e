#pragma once

#include <string_view>

namespace fulmen {

// The text of an .inc file, named by its path from src/. The build embeds them all.
std::string_view embedded_file(std::string_view path);

}  // namespace fulmen
