#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/source_line.h"
#include "interpreter/tensor_tracer.h"

namespace fulmen::interpreter {

inline constexpr Slot kNoSlot = ~Slot{0};

// Where a step finds its object, given the one in slot `from`.
enum class Load : uint8_t {
  kSlot,           // That object itself.
  kConstant,       // `key`.
  kWeakConstant,   // What the weak reference `key` refers to.
  kDictItem,       // At `key`, or at the key in slot `index` if `key` is null.
  kContains,       // Whether a dict or set has that key.
  kInstanceDict,   // Its `__dict__`.
  kTypeAttribute,  // What a class or its bases define under the name `key`.
  kTypeDict,       // A class's own namespace.
  kItem,           // Element `index` of a tuple or list.
  kElement,        // Of a list or deque, at `index` as a signed number.
  kField,          // What the C descriptor `key` gives.
  kLength,
  kKeys,   // A container's keys or elements, as a tuple.
  kQuery,  // The result of query number `index`.
};

// What must be true of that object.
enum class Check : uint8_t {
  kPresent,
  kAbsent,
  kValue,     // It is the same value as `expected`.
  kIdentity,  // It is `expected`.
  kType,      // Its class is `expected`.
  kSame,      // It is the object in slot `other`.
  kTensor,    // It passes tensor guard number `other`.
};

struct Step {
  Load load = Load::kSlot;
  Check check = Check::kPresent;
  bool weak = false;           // `expected` is a weak reference to the object meant.
  bool must_be_empty = false;  // With kType: it is also a dict with no items.
  Slot from = kNoSlot;
  Slot to = kNoSlot;
  uint32_t index = 0;
  uint32_t other = 0;
  nb::object key;
  nb::object expected;

  // The last lookup in a dict, which holds for as long as the dict has that version.
  mutable uint64_t cached_version = 0;
  mutable PyObject* cached_item = nullptr;
  mutable uint32_t last_change = 0;  // The run in which that version was new.
};

// A step of a prologue in short. One with a version looks in a dict, and finds `item` as long as the dict has that.
struct Shortcut {
  uint64_t version = 0;
  PyObject* item = nullptr;
  PyObject* weak_type = nullptr;  // Refers to the class that the item must still have.
  Slot from = kNoSlot;
  Slot to = kNoSlot;
  uint32_t step = 0;
  bool must_be_empty = false;
};

// A constant, or the object in a slot if `constant` is null.
struct Operand {
  nb::object constant;
  Slot slot = kNoSlot;
};

struct Query {
  std::vector<Operand> operands;  // The callable, then its arguments.
  nb::object keyword_names;       // A tuple that names the last arguments, or null.
};

// Loads the state that a trace read into slots, and checks that the trace still applies to it.
class Prologue {
 public:
  bool run(Slots& slots, GuardFailure* failure = nullptr) const;

  // After a run: whether each step would still pass, and load what is in its slot.
  bool still_holds(const Slots& slots) const;

  // The same, leaving out what `Ledger::recall` covers, and tensors.
  bool containers_still_hold(const Slots& slots) const;

  // What the first step that fails has found changed.
  struct Change {
    enum Kind : uint8_t { kValue, kFlag, kTensor, kOther };  // A flag is None or a truth value.
    Kind kind;
    std::string path;
    size_t position;  // Of the step.
  };
  std::optional<Change> first_change(Slots& slots) const;

  std::string print(const std::string& further_checks = {}) const;
  size_t size() const { return steps_.size(); }

 private:
  friend class Ledger;

  static bool finds_by_name(const Step& step) { return step.load == Load::kDictItem || step.load == Load::kField; }
  static nb::handle found_by(const Step& step, const Slots& slots);  // In a run that passed. Null for nothing.
  bool still_holds(const Step& step, const Slots& slots) const;

  bool run_step(const Step& step, Slots& slots, GuardFailure* failure) const;
  std::optional<size_t> take_shortcuts(Slots& slots) const;
  void renew_shortcuts(const Slots& slots) const;
  std::optional<Shortcut> shortcut_for(const Step& step, const Slots& slots) const;
  nb::object load(const Step& step, const Slots& slots) const;
  bool passes(const Step& step, PyObject* object, const Slots& slots) const;
  bool are_distinct(const Slots& slots, GuardFailure* failure) const;

  // With `as_path`, slots are spelled as the program would reach them, not as variables.
  std::string slot_text(Slot slot, bool as_path) const;
  std::string load_text(const Step& step, bool as_path) const;
  std::string failure_text(const Step& step, nb::handle found) const;

  std::vector<Step> steps_;
  std::vector<SourceLine> lines_;  // One for each step.
  std::vector<Query> queries_;
  std::vector<TensorGuard> tensors_;
  std::vector<Slot> distinct_;    // No two of these may hold one object,
  std::vector<Slot> bystanders_;  // and none of these may hold one of those.
  std::shared_ptr<const std::vector<std::string>> paths_;

  // Most steps only repeat what a dict's version already tells. Once the dicts have settled, those are left out.
  mutable std::shared_ptr<const std::vector<Shortcut>> shortcuts_;
  mutable uint32_t runs_ = 0;
  mutable uint32_t last_renewal_ = 0;  // The run in which they were made or dropped.
  mutable uint32_t patience_ = 2;      // How many runs a dict must have been the same for.
};

// The variable that stands for a slot in printed code.
std::string slot_variable(Slot slot);

// The object behind a weak reference, or None.
inline PyObject* referent(nb::handle reference) {
  return reinterpret_cast<PyWeakReference*>(reference.ptr())->wr_object;
}

}  // namespace fulmen::interpreter
