#include "driver/fallback_log.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "torch/bridge.h"

namespace fulmen::driver {
namespace {

constexpr size_t kMostEntries = 256;

const char* file_of(const SourceLine& line) { return line.file ? line.file->c_str() : ""; }

}  // namespace

void FallbackLog::note(const std::string& cause, const SourceLine& line) {
  auto is_same = [&](const GuardFailure& earlier) { return earlier.reason == cause && cat(earlier.line) == cat(line); };
  if (std::ranges::any_of(entries_, is_same)) return;
  if (entries_.size() == kMostEntries) entries_.erase(entries_.begin());
  entries_.push_back({cause, line});
}

void FallbackLog::report(const std::string& cause, const SourceLine& line, bool& has_warned) {
  bool is_known = std::ranges::any_of(entries_, [&](const GuardFailure& earlier) {
    return cat(earlier.line) == cat(line) && (line.file || earlier.reason == cause);
  });
  if (fullgraph_ || !is_known) note(cause, line);
  if (fullgraph_) raise(cause, line);
  if (!is_known && !std::exchange(has_warned, true))
    torch::bridge().warn_of_fallback(cause.c_str(), file_of(line), line.line);
}

void FallbackLog::report_if_first(const std::string& cause, const SourceLine& line) {
  bool has_warned = !entries_.empty();
  report(cause, line, has_warned);
}

void FallbackLog::raise(const std::string& cause, const SourceLine& line) {
  torch::bridge().raise_capture_error(cause.c_str(), file_of(line), line.line);
  FULMEN_FAIL("raise_capture_error has returned");
}

}  // namespace fulmen::driver
