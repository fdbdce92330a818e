#pragma once

#include <string>
#include <vector>

#include "torch/python.h"

namespace fulmen::interpreter {

// Repeats a trace's writes to Python objects, and builds its result.
class Epilogue {
 public:
  nb::object run(Slots& slots) const;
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
    kStore,         // (dict, key, value)
    kDelete,        // (dict, key)
    kCall,          // (callable, arguments...)
    kCallKeywords,  // (callable, tuple, dict)
  };
  struct Action {
    Verb verb;
    std::vector<Input> inputs;
  };

  std::string input_text(Input input) const;

  std::vector<nb::object> constants_;
  std::vector<Action> actions_;
  Input result_;
  bool only_sets_flags_ = true;
};

}  // namespace fulmen::interpreter
