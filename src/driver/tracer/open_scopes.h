#pragma once

#include "interpreter/capture.h"

namespace fulmen::driver {

// The simulated scopes that the program has entered in this piece and not left: see `fulmen._capture.scopes`.
class OpenScopes {
 public:
  // For `open_scope`, `close_scope`, and PyTorch's two functions that count autocast's nesting.
  nb::object answer(nb::handle question, nb::handle args, interpreter::Capture& capture);

  void defer_entering(interpreter::Capture& capture) const;

 private:
  std::vector<std::pair<nb::object, nb::object>> scopes_;  // Each with the function that enters it for real.
  std::vector<nb::object> autocasts_;                      // That function, for each.
};

}  // namespace fulmen::driver
