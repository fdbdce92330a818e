#include "driver/tracer/open_scopes.h"

#include "torch/bridge.h"

namespace fulmen::driver {

nb::object OpenScopes::answer(nb::handle question, nb::handle args, interpreter::Capture& capture) {
  std::string name = torch::text_of(question.attr("__name__"));
  if (name == "close_scope")
    return nb::bool_(std::erase_if(scopes_, [&](const auto& open) { return open.first.is(args[0]); }) > 0);
  if (name == "open_scope") {
    scopes_.emplace_back(args[0], args[1]);
  } else if (name == "autocast_increment_nesting") {
    autocasts_.push_back(nb::borrow(question));
  } else if (autocasts_.empty()) {
    capture.defer(torch::bridge().leave_autocast, nb::tuple());
  } else {
    autocasts_.pop_back();
  }
  return nb::int_(1);  // Still nested, so that the program does not clear a cache that compiled code never uses.
}

void OpenScopes::defer_entering(interpreter::Capture& capture) const {
  for (const nb::object& enter : autocasts_) capture.defer(enter, nb::tuple());
  for (const auto& [scope, enter] : scopes_) capture.defer(enter, nb::make_tuple(scope));
}

}  // namespace fulmen::driver
