#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace fulmen {

inline void append(std::string& text, std::string_view part) { text += part; }
inline void append(std::string& text, char part) { text += part; }
template <std::integral T>
void append(std::string& text, T part) {
  text += std::to_string(part);
}

// Concatenates strings, integers and any type that has an `append` overload.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, Show show) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    first = false;
    append(text, show(item));
  }
  return text;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return cat(item); });
}

// A Python string literal for arbitrary text.
std::string python_string(std::string_view text);

// A Python expression for exactly this value.
std::string python_float(double value);

// An ASCII identifier that resembles `text` and is no Python keyword.
std::string identifier(std::string_view text);

// `text` with control characters replaced, so that it cannot end a comment.
std::string single_line(std::string_view text);

}  // namespace fulmen
