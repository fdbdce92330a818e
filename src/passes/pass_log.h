#pragma once

#include "ir/trace.h"

namespace fulmen {

// Runs passes one after another, and times, verifies and keeps the result of each.
class PassLog {
 public:
  using Entry = std::shared_ptr<const Trace>;

  const Trace& run(std::string_view name, const std::function<Trace()>& pass);
  const Trace& apply(std::string_view name, const std::function<Trace(const Trace&)>& pass) {
    return run(name, [&] { return pass(last()); });
  }

  const Trace& last() const { return *traces_.back(); }
  const std::vector<Entry>& traces() const { return traces_; }

 private:
  std::vector<Entry> traces_;
};

}  // namespace fulmen
