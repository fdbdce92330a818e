#pragma once

#include "driver/settling/settling.h"

namespace fulmen::driver {

struct Stage;

// Why a call could not use the cache.
struct Miss {
  enum Kind : uint8_t {
    kValue,       // A Python object has another value, length or identity.
    kFlag,        // It was None or a truth value.
    kTensor,      // A tensor has another type or layout.
    kEquation,    // It pins a symbol.
    kComparison,  // Any other condition on symbols, or a tensor's truth value.
    kOutcome,     // Any other of a real call.
    kOther,
  };
  GuardFailure failure;
  Kind kind = kOther;
  std::string path;             // To the Python object.
  const Stage* root = nullptr;  // Of the tree in which it happened. Null if no first stage has accepted the call.

  std::string as_cause() const { return cat("it keeps recompiling, because ", failure.reason); }
};

// Counts the misses of one cache by the guard that failed, and names the guards that are to be done without.
class Misses {
 public:
  Misses(const Options& options, Settling& settling, bool is_of_later_piece);

  // `calls` is how many the callable has had. Gives true if the guard has failed too often to go on compiling.
  bool note(const Miss& miss, size_t calls);
  void forget();
  void extend_patience() { patience_ = options_.compilation_limit; }

  // An instruction that reads such a value runs for real.
  void expect_changes(const std::string& path) { changing_.try_emplace(path); }
  const std::string* cause_of_changes(const std::string& path) const;  // Null if there are none. It may be empty.
  bool has_changes() const { return !changing_.empty(); }

  bool suspects(const std::string& line) const { return suspects_.contains(line); }
  Settling& settling() const { return settling_; }

 private:
  struct Tally {
    size_t count = 0;
    size_t latest_call = 0;
    std::unordered_set<std::string> paths;
  };

  Tally& add_to(const std::string& key, size_t calls);
  void note_state(const Miss& miss, size_t calls);
  void note_decision(const Miss& miss, size_t calls);

  const Options& options_;
  Settling& settling_;
  bool is_of_later_piece_;
  size_t patience_;
  std::unordered_map<std::string, Tally> tallies_;
  std::unordered_map<std::string, std::string> changing_;
  std::unordered_set<std::string> suspects_;
};

}  // namespace fulmen::driver
