#pragma once

#include <span>
#include <string>
#include <vector>

#include "interpreter/ledger/prologue.h"

namespace fulmen::interpreter {

// Repeats a trace's writes to Python objects, and builds its result.
class Epilogue {
  enum class Verb : uint8_t;

 public:
  // Writes that were made ahead of the computation, so that no other thread could come between them and the guards.
  class Claim {
   public:
    // False, with nothing done, if another thread has gone on from one of them.
    bool withdraw();

   private:
    friend class Epilogue;
    struct Write {
      Verb verb;
      nb::object target, key, old, stored;
    };
    std::vector<Write> writes_;
  };

  // Whether a write follows from a read of the same place, and whether those places still hold what was read.
  bool is_contested() const { return contested_.size() > 0; }
  bool still_holds(const Slots& slots) const { return contested_.still_holds(slots); }

  // Possible if the program makes all such writes before it computes with tensors.
  bool can_claim() const { return can_claim_; }
  Claim claim(const Slots& slots) const;

  nb::object run(Slots& slots, bool has_claimed = false) const;
  std::string print() const;

  // Whether all that it does to existing objects is to store truth values and None, which keeps and counts nothing.
  bool only_sets_flags() const { return only_sets_flags_; }

 private:
  friend class Rebuilder;

  enum class Place : uint8_t { kConstant, kSlot, kResult };
  struct Input {
    Place place = Place::kConstant;
    uint32_t index = 0;  // Of a constant, a slot or an earlier action.
  };

  enum class Verb : uint8_t {
    kTuple,
    kList,
    kDict,          // Empty.
    kInstanceDict,  // (object)
    kRefill,        // (container, contents...)
    kStore,         // (dict, key, value), and the number to which that is a sum, if it is one.
    kStoreField,    // (object, descriptor, value), and the same.
    kTake,          // (list or deque, 0 or -1)
    kDelete,        // (dict, key)
    kCall,          // (callable, arguments...)
    kCallKeywords,  // (callable, tuple, dict)
  };
  struct Action {
    Verb verb;
    std::vector<Input> inputs;
    bool can_go_first = false;  // Its inputs are no results, and only output comes before it.
  };

  static nb::object perform(Verb verb, std::span<PyObject* const> values, bool is_shared);
  std::string input_text(Input input) const;

  std::vector<nb::object> constants_;
  std::vector<Action> actions_;
  Input result_;
  Prologue contested_;
  bool can_claim_ = false;
  bool only_sets_flags_ = true;
};

}  // namespace fulmen::interpreter
