#pragma once

#include "ir/trace.h"

namespace fulmen::driver {

// The ops of the segments that a call has been through since it last changed a real tensor.
class EarlierSegments {
 public:
  void add(const Trace& segment);
  void forget() { *this = {}; }

  // How they computed these values, as an opened trace without mutation. Nothing if they did not, or if it took a
  // library call or a random number.
  std::optional<Trace> cheap_history(const Values& values) const;

 private:
  Trace trace_;
  ValueSet defined_;
};

}  // namespace fulmen::driver
