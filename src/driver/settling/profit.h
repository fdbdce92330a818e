#pragma once

#include "driver/stages/call.h"

namespace fulmen::driver {

// Notices a callable that is divided so finely that eager would be faster. It counts rather than measures time, so
// every run of a program decides alike.
class Profit {
 public:
  void add_piece(const Call& call);       // As it ends.
  void add_instructions(uint64_t count);  // That `DirectInterpreter` has run.
  bool is_lasting_loss(size_t calls) const;

 private:
  void add(double loss);

  double loss_ = 0;  // Estimated, in microseconds.
};

}  // namespace fulmen::driver
