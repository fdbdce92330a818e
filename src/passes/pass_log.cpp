#include "passes/pass_log.h"

#include <chrono>

#include "base/error.h"
#include "base/interruption.h"
#include "base/progress.h"
#include "base/timings.h"
#include "ir/verify.h"

namespace fulmen {

const Trace& PassLog::run(std::string_view name, const std::function<Trace()>& pass) {
  Progress::report(std::string(name));
  check_for_interruption();
  Timed timed(name);
  auto start = std::chrono::steady_clock::now();
  Trace trace = pass();
  auto elapsed = std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
  trace.provenance = cat(name, " (took ", elapsed.count(), " ms)");
  if (!traces_.empty() && trace.attachment == last().attachment) trace.attachment = nullptr;
  try {
    traces_.empty() ? verify(trace) : verify_changes(trace, last());
  } catch (const InternalError& error) {
    throw InternalError(cat(name, " made an invalid trace: ", error.what()));
  }
  traces_.push_back(std::make_shared<const Trace>(std::move(trace)));
  return last();
}

}  // namespace fulmen
