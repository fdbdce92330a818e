#include "driver/stages/premises.h"

#include <algorithm>

#include "base/text.h"
#include "torch/api.h"

namespace fulmen::driver {

void Premises::add(nb::handle question, std::optional<Slot> slot, const SourceLine& line) {
  auto is_same = [&](const Premise& premise) { return premise.question.is(question) && premise.slot == slot; };
  if (std::ranges::none_of(premises_, is_same)) premises_.push_back({nb::borrow(question), slot, line});
}

void Premises::settle(const Slots& slots) {
  for (Premise& premise : premises_) premise.expected = premise.ask(slots);
}

bool Premises::hold(const Slots& slots, GuardFailure* failure) const {
  for (const Premise& premise : premises_) {
    nb::object answer = premise.ask(slots);
    if (answer.is(premise.expected) || answer.equal(premise.expected)) continue;
    if (failure != nullptr) {
      *failure = {cat(torch::text_of(premise.question.attr("__name__")), "() was ", torch::text_of(premise.expected),
                      " and is now ", torch::text_of(answer)),
                  premise.line};
    }
    return false;
  }
  return true;
}

}  // namespace fulmen::driver
