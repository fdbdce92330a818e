#pragma once

#include "torch/python.h"

namespace fulmen::driver {

// What ran eagerly in the calls of one callable, and why.
class FallbackLog {
 public:
  explicit FallbackLog(bool fullgraph) : fullgraph_(fullgraph) {}

  const std::vector<GuardFailure>& entries() const { return entries_; }
  void note(const std::string& cause, const SourceLine& line);

  // Notes it, and raises CaptureError or warns. A call warns once at most, and of no line twice.
  void report(const std::string& cause, const SourceLine& line, bool& has_warned);

  // The same, but it only notes what follows an earlier fallback, which has probably brought it about.
  void report_if_first(const std::string& cause, const SourceLine& line);

  [[noreturn]] static void raise(const std::string& cause, const SourceLine& line);

 private:
  bool fullgraph_;
  std::vector<GuardFailure> entries_;
};

}  // namespace fulmen::driver
