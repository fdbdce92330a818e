#pragma once

#include "base/text.h"

namespace fulmen::codegen {

// The lines of a function's body.
class IndentedText {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * depth_, ' ');
    text_ += cat(parts..., '\n');
  }

  // A line that ends in a brace, which `close` matches.
  template <class... Parts>
  void open(const Parts&... parts) {
    line(parts..., sizeof...(parts) == 0 ? "{" : " {");
    ++depth_;
  }

  void close() {
    --depth_;
    line("}");
  }

 protected:
  std::string text_;
  size_t depth_ = 1;
};

}  // namespace fulmen::codegen
