#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "interpreter/frames.h"
#include "interpreter/ledger/prologue.h"
#include "interpreter/objects.h"
#include "interpreter/overseer.h"
#include "interpreter/threads.h"

namespace fulmen::interpreter {

struct Arguments {
  std::vector<nb::object> positional;
  nb::object keywords;      // A dict that nothing else refers to, or null.
  Link link = Link::kNone;  // It stays with the arguments for as long as the call is only handed on.

  size_t size() const { return positional.size(); }
  nb::object& operator[](size_t i) { return positional[i]; }
  bool has_keywords() const { return keywords && PyDict_GET_SIZE(keywords.ptr()) > 0; }
};

// A write that the epilogue repeats.
struct Effect {
  enum class Kind : uint8_t {
    kCancelled,
    kStore,       // dict: (key, value)
    kDelete,      // dict: (key)
    kStoreField,  // object: (descriptor, value)
    kTake,        // list or deque: (0 for its first element or -1 for its last)
    kRefill,      // container: (contents...)
    kCall,        // callable: (arguments...)
    kOutput,      // The same, for a call such as `print` that is shown no existing object.
  };
  Kind kind;
  nb::object target;
  Arguments arguments;
  nb::object result;  // Of a call, if the program may keep it.

  nb::object owner;       // The object that it changes,
  nb::object place;       // and the key, descriptor or index there. Null for a change that follows from what it held.
  nb::object summand;     // The number that was there, if the stored one is a sum with that.
  size_t operations = 0;  // On tensors, before it.
};

// The record of what a trace read from, and wrote to, the objects that existed before it.
//
// Such an object has a source: the slot that the prologue loads it into. Every other object that the interpreter
// holds is a constant or was made by the trace, and needs no guards. So whatever takes one object out of another
// must come through here. Guards describe the state before the call, even after writes.
//
// Tracing leaves those objects alone, since other threads may be using them. The program's writes to a container go to
// a *draft*, a private copy that is also what C code is given to read.
class Ledger {
 public:
  Ledger(TensorTracer& tracer, std::function<SourceLine()> current_line);

  // For running code for real. No object then has a source, so each is read and written directly.
  void record_nothing() { is_recording_ = false; }
  bool is_recording() const { return is_recording_; }

  // Sources.
  // Gives the arguments as the program is to see them.
  Arguments add_inputs(nb::handle callable, nb::handle args, nb::handle kwargs,
                       std::vector<std::string> argument_names);
  bool has_source(nb::handle object) const { return sources_.contains(original(object).ptr()); }
  Slot anchor(nb::handle object);  // Its slot. An object with no source becomes a constant of the prologue.
  Slot new_slot();
  Slot slot_count() const { return paths_->size(); }
  void fill(Slots& slots) const;
  Prologue take_prologue(bool more_follow);
  size_t stage() const { return stage_; }  // How many have been taken.
  void forget_imported_absences();
  bool note_cached_attribute(nb::handle object, nb::handle name, nb::handle value);  // If its `__getattr__` kept it.

  // Pieces. Suspended frames get a placeholder for each of their values, which is guarded only once it is read.
  nb::object add_unread(nb::handle values, std::vector<std::string> names);
  bool is_unread(nb::handle value) const { return !unread_.empty() && unread_.contains(value.ptr()); }
  void read_if_unread(nb::object& value) {
    if (is_unread(value)) read_unread(value);
  }
  Slot pass_on(nb::handle placeholder);
  void add_outcome(nb::handle object, Slot slot);
  void recall(const Prologue& prologue, const Slots& slots);
  Overseer* overseer = nullptr;
  void before_measuring(nb::handle sequence) const {
    if (overseer != nullptr) overseer->before_measuring(sequence);
  }
  std::function<bool()> may_draw_tickets;  // Whether the code that is running could be sharing what it writes.
  std::string path_to(nb::handle object);  // Empty if it has no source.

  // Drafts.
  nb::handle view(nb::handle object) const;            // Its draft if it has one, and otherwise itself.
  nb::handle original(nb::handle object) const;        // The other way round.
  nb::object as_seen(nb::handle object) const;         // With the drafts that are written, at any depth of containers.
  void refresh_drafts();                               // After Python code has run natively, as an import does.
  size_t draft_reads() const { return draft_reads_; }  // Of what the program has written.
  bool is_written(nb::handle object) const;

  // Identity.
  void pin(nb::handle object);            // The source must give this very object.
  void keep_distinct(nb::handle object);  // It must stay different from every other object so marked.
  // Two equal values must stay one object, or two. One that a single read gave stays itself, unless it is also a
  // literal.
  void pin_values(nb::handle left, nb::handle right, bool is_literal);
  void note_address(nb::handle object, nb::handle number);
  bool is_address(nb::handle number) const;
  // Makes an `id()` in the value hold for later calls, by pinning its object. False if the trace made that object.
  bool fix_addresses(nb::handle value);
  void note_new_class(nb::handle type) { new_classes_.emplace(type.ptr(), nb::borrow(type)); }
  bool is_new_class(nb::handle type) const { return new_classes_.contains(type.ptr()); }

  // A stand-in words its errors differently from the C code that it replaces, so the program may not read them.
  void note_reworded(nb::handle exception) { reworded_.emplace(exception.ptr(), nb::borrow(exception)); }
  void refuse_if_reworded(nb::handle exception) const;

  // Reads. A null result means that there is no such thing. A number that varies is given as a symbolic number.
  nb::object dict_item(nb::handle dict, nb::handle key);
  bool contains(nb::handle dict_or_set, nb::handle key);
  nb::object instance_dict(nb::handle object);
  nb::object class_namespace(nb::handle type);
  nb::object type_attribute(PyTypeObject* type, nb::handle name);
  nb::object field(nb::handle object, nb::handle descriptor);  // Throws what the descriptor raises.
  void read_bases(nb::handle type);
  void read_length(nb::handle container);
  void read_keys(nb::handle container);
  void read_contents(nb::handle container);
  void read_element(nb::handle list, Py_ssize_t index);
  bool can_query(const Arguments& arguments) const;
  nb::object query(nb::handle callable, const Arguments& arguments);

  // Writes. A null value deletes.
  void store_item(nb::handle dict, nb::handle key, nb::handle value);
  void store_field(nb::handle object, nb::handle descriptor, nb::handle value);
  void store_class_attribute(nb::handle type, nb::handle name, nb::handle value);
  void store_member(nb::handle set, nb::handle key, bool is_member);
  bool store_element(nb::handle list, Py_ssize_t index, nb::handle value);  // False if it is out of range.
  void append(nb::handle list_or_deque, nb::handle value, bool at_front = false);
  nb::object take(nb::handle list_or_deque, bool from_front);  // Null if that would need all of it guarded.
  void begin_rewrite(nb::handle container);                    // Brackets any other change to a container's draft.
  void end_rewrite(nb::handle container);
  void defer(nb::handle callable, Arguments arguments, bool is_output = false);
  nb::object get_context_variable(nb::handle variable, Arguments arguments);
  nb::object set_context_variable(nb::handle variable, nb::handle value);
  void reset_context_variable(nb::handle variable, nb::handle token);
  void roll_back();  // Context variables, which belong to the thread, are really set.

  // Other threads. A write is *contested* if it follows from a read of the same place, which they may change meanwhile.
  void note_sum(nb::handle summand, nb::handle sum, bool is_only_stored);
  void note_tensor_operation() { ++operations_; }
  size_t operation_count() const { return operations_; }
  std::optional<Ticket> first_ticket();
  bool is_contested(const Effect& effect);
  Prologue contested_guards();

  const std::vector<Effect>& effects() const { return effects_; }
  size_t write_count() const { return write_count_; }
  bool has_stored(nb::handle dict, nb::handle key);
  nb::handle proxy_attributes(nb::handle proxy) const;  // A dict, or null.

 private:
  // A key of a dict or set, or a field of an object.
  struct Place {
    nb::object value;  // What the program last found or put there. Null for nothing, and True for a member of a set.
    bool is_seen = false;
    bool is_stored = false;
    bool was_read = false;  // Before it was stored to.
    int uses = 0;           // Reads, other than those of an augmented assignment.
    size_t read_at = 0;     // After how many tensor operations it was last read.
    size_t last_store = 0;  // One past the index of that effect.
  };

  struct Source {
    nb::object object;
    Slot slot = kNoSlot;
    std::string name;          // For the tensors found in it.
    nb::object known_items;    // The set of keys whose values were guarded or written.
    nb::object known_members;  // The set of keys whose presence was guarded.
    nb::object draft;
    nb::object original_keys;        // Its keys or elements when the draft was made.
    nb::object places;               // For each key or descriptor, an index into `places_`.
    nb::object stand_ins;            // For each key or field whose value varies, what the program sees in its place.
    size_t last_rewrite = 0;         // One past the index of the effect that refilled it last.
    std::array<int, 2> taken{};      // Elements, from its back and its front,
    std::array<bool, 2> extended{};  // and whether any were added there.
    size_t size_read_at = 0;         // As for a place.
    bool length_read = false;
    bool keys_read = false;
    bool contents_read = false;
    bool is_argument = false;  // Or inside one.
    bool pinned = false;
    bool distinct = false;
    bool written = false;
    bool rewritten = false;          // Other than by a key or at an end.
    bool size_is_contested = false;  // The program has read it, and then changed it.
  };

  struct Unread {
    nb::object placeholder;
    nb::handle value;
    uint32_t index = 0;
    nb::object seen;  // By the program, once it has read it.
  };

  void read_unread(nb::object& value);
  std::optional<nb::object> recalled(nb::handle owner, nb::handle key) const;
  void note_ticket(const Effect& effect, size_t effects_to_come = 0);
  Source* find(nb::handle object);
  Source& add_source(nb::handle object, Slot slot, std::string name);
  void emit(Step step);
  void forget_absence(size_t position, Source& dict);
  void track(Step step, nb::handle object, const Source* parent);
  void track_parts(Source& source);
  std::string path_of(const Step& step) const;
  nb::object track_varying(const Step& step, nb::handle object, const Source* parent);
  nb::object track_item(const Step& step, nb::handle key, nb::handle object, Source& parent);
  static nb::handle stand_in(const Source* source, nb::handle key);
  static void drop_stand_in(Source& source, nb::handle key);
  std::string name_for(const Step& step, nb::handle object, const Source* parent) const;
  bool first_read(nb::handle object, nb::handle what) {
    return is_recording_ && reads_.emplace(object.ptr(), what.ptr()).second;
  }
  bool set_key(Step& step, const Source& source, nb::handle key);
  void guard_length(const Source& source, Py_ssize_t size);
  void note_write(Source& source);
  Source& draft(Source& source);
  Place& place(Source& source, nb::handle key);
  Place* find_place(const Source& source, nb::handle key);
  nb::object look_up(Source& source, nb::handle key, bool wants_value);
  void note_sighting(Place& place, nb::handle value);
  void store_at(Source& source, Effect effect, nb::handle value);
  bool is_contested(Source& source, const Step& step);
  Effect& add_effect(Effect effect);
  Effect& add_call(nb::handle callable, Arguments arguments, nb::handle result = {});

  TensorTracer& tracer_;
  std::function<SourceLine()> current_line_;
  std::unordered_map<PyObject*, Source> sources_;
  std::vector<Source*> source_order_;
  std::unordered_map<PyObject*, nb::handle> originals_;  // Of drafts.
  std::deque<Place> places_;
  std::vector<std::pair<Slot, nb::object>> loaded_;  // What the prologue loads besides sources.
  std::vector<Step> taken_steps_;
  std::shared_ptr<std::vector<std::string>> paths_;
  std::vector<std::string> argument_names_;
  Prologue prologue_;
  bool identities_changed_ = false;
  bool is_recording_ = true;
  bool is_resumed_ = false;
  size_t stage_ = 0;
  std::unordered_map<PyObject*, Unread> unread_;
  std::unordered_map<PyObject*, nb::object> recalled_;  // For each owner, a dict of tuples of one value or none.

  std::set<std::pair<PyObject*, PyObject*>> reads_;
  std::vector<nb::object> kept_;  // So that no address in `reads_` is used again.
  std::unordered_map<PyObject*, std::vector<std::pair<nb::object, nb::object>>> queries_;
  std::unordered_map<PyObject*, nb::object> new_classes_;
  std::unordered_map<PyObject*, nb::object> reworded_;
  std::unordered_map<PyObject*, nb::object> proxy_attributes_;
  std::map<uintptr_t, nb::object> addresses_;
  nb::set written_class_attributes_;

  std::vector<Effect> effects_;
  size_t write_count_ = 0;
  size_t draft_reads_ = 0;
  size_t operations_ = 0;
  std::vector<std::pair<Effect, Ticket>> tickets_;  // If those effects turn out contested.
  struct {
    nb::object summand, sum;
    bool is_only_stored = false;
  } last_sum_;
  std::vector<std::function<void()>> undo_;
  std::unordered_map<PyObject*, std::vector<size_t>> context_writes_;  // Indices of effects, for each variable.
  size_t last_deferred_ = 0;                                           // One past the index of that effect.
};

// Gives a step a check against `object`, held weakly if it could keep the user's objects alive.
void expect(Step& step, Check check, nb::handle object);

// Calls C or Python with no interpretation.
nb::object call_natively(nb::handle callable, const Arguments& arguments);

template <class... Objects>
Arguments arguments_of(const Objects&... objects) {
  return {{nb::borrow(nb::handle(objects))...}, {}};
}

}  // namespace fulmen::interpreter
