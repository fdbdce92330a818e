#pragma once

#include <exception>
#include <unordered_set>

#include "interpreter/frames.h"
#include "interpreter/interpreter_log.h"
#include "interpreter/lazy_fstrings.h"
#include "interpreter/refusal.h"

namespace fulmen::interpreter {

inline constexpr int kMaxCallDepth = 1000;
inline constexpr uint64_t kMaxInstructions = 20'000'000;

// How deeply C code looks into an argument.
enum class Depth : uint8_t {
  kHash,      // It hashes it and compares it with other keys.
  kCompare,   // It compares, converts or formats all of it.
  kArgument,  // The tracer gets it.
};

// What C code would meet inside an argument, besides plain data.
struct Findings {
  bool tensor = false;
  bool python = false;  // An object whose methods may be Python code.
};

struct Generator;

// Runs Python code on real objects, and tells the ledger about every read and write.
// Each group of methods is defined in the file that its comment names.
class Interpreter {
 public:
  Interpreter(TensorTracer& tracer, nb::handle lookasides);  // A dict, or null.
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  virtual ~Interpreter();

  TensorTracer& tracer;
  Ledger ledger;
  LazyFStrings fstrings{tracer};
  InterpreterLog* log = nullptr;
  std::shared_ptr<const ProfiledBlock> profiled_block;

  // interpreter.cpp
  static Interpreter* active();  // On this thread, or null.
  nb::object run(nb::handle callable, nb::handle args, nb::handle kwargs);
  SourceLine user_line() const { return frame_ == nullptr ? failed_line_ : user_line(frame_); }
  SourceLine user_line(const Frame* innermost) const;
  Frame* frame() const { return frame_; }
  void count_step();
  uint64_t step_count() const { return steps_; }
  void set_handled_exception(nb::object exception);
  nb::object handled_exception() const;
  virtual nb::object traceback_of(nb::handle exception) const;  // One that the program may pass along but not look at.
  // For code that C calls: turns C++ exceptions into Python's, and keeps those the program must not catch.
  static PyObject* at_boundary(const std::function<nb::object(Interpreter&)>& body);
  void rethrow_if_stopped() const;

  // evaluate.cpp
  nb::object evaluate(Frame& frame, nb::handle thrown = {}, std::span<Frame> callees = {});  // Those go on first.
  nb::object evaluate_one(Frame& frame, nb::handle thrown);  // One instruction, or the throw. Null unless it returns.

  // The value of a variable or on the stack, before anything looks at it.
  nb::object& settled(nb::object& value) {
    ledger.read_if_unread(value);
    fstrings.force(value);
    return value;
  }

  // suspension.cpp
  std::optional<Stop> stop;
  std::shared_ptr<const StackLayout> suspended_layout;
  std::vector<Position> positions;  // Before the instruction that was refused, in each frame that can be suspended.
  nb::object resume_stack(const StackLayout& layout, nb::handle values);
  bool is_in_unresumable_program() const;
  std::vector<Site> sites() const;

  // calls.cpp
  virtual nb::object call(nb::handle callable, Arguments arguments);
  nb::object call_function(nb::handle function, Arguments arguments, nb::handle names = {});
  nb::object instantiate(nb::handle type, Arguments arguments);
  nb::object call_method(nb::handle method, nb::handle self, Arguments arguments = {});  // Found on self's class.
  nb::object call_stand_in(nb::handle stand_in, nb::handle callable, Arguments arguments);
  nb::object call_helper(const char* name, Arguments arguments);  // An intrinsic.
  // Whether a call puts its arguments nowhere but in an interpreted frame's variables, or in the epilogue's text.
  bool leaves_fstrings_lazy(nb::handle callable);
  void pin_numbers(Arguments& arguments);  // Also inside tuples.
  nb::object function_field(nb::handle function, nb::handle name);
  nb::object read_cell(nb::handle cell);  // Null if empty.
  void write_cell(nb::handle cell, nb::handle value);

  // attributes.cpp. The `find_` methods give null in place of an AttributeError that they would raise themselves.
  PyTypeObject* class_of(nb::handle object) const;
  nb::handle visible_type(nb::handle object) const;
  nb::object special(nb::handle object, nb::handle name) { return ledger.type_attribute(class_of(object), name); }
  virtual nb::object bind(nb::handle attribute, nb::handle object, nb::handle type);
  nb::object bind_natively(nb::handle get, nb::handle attribute, nb::handle object, nb::handle type);
  nb::object dereference(nb::handle weak_proxy);
  nb::object get_attribute(nb::handle object, nb::handle name);
  nb::object try_attribute(nb::handle object, nb::handle name);
  virtual nb::object find_attribute(nb::handle object, nb::handle name);
  nb::object find_with(nb::handle getattribute, nb::handle object, nb::handle name);
  void set_attribute(nb::handle object, nb::handle name, nb::handle value);  // A null value deletes.
  void set_generic_attribute(nb::handle object, nb::handle name, nb::handle value);
  void set_with_descriptor(nb::handle descriptor, nb::handle object, nb::handle value);
  [[noreturn]] void raise_no_attribute(nb::handle object, nb::handle name);

  // operators.cpp
  bool is_symbolic(nb::handle object) const { return tracer.number_type(object) != nullptr; }
  bool truth(nb::handle object);
  nb::object length(nb::handle object);
  nb::object unary(nb::handle name, nb::handle operand);
  nb::object binary(int operation, nb::handle left, nb::handle right);
  nb::object compare(int operation, nb::handle left, nb::handle right);
  bool identical(nb::handle left, nb::handle right);
  bool contains(nb::handle container, nb::handle item);
  nb::object get_item(nb::handle container, nb::handle key);
  void set_item(nb::handle container, nb::handle key, nb::handle value);  // A null value deletes.
  virtual nb::object get_iterator(nb::handle iterable);
  nb::object next(nb::handle iterator);  // Null at the end.
  std::vector<nb::object> collect(nb::handle iterable);
  nb::object to_number(nb::handle object);  // A plain one, through `__index__` or `__float__`. Also in a slice.
  nb::object to_text(nb::handle method_name, nb::handle object);
  nb::object format(nb::handle object, nb::handle specification);
  bool is_instance(nb::handle object, nb::handle classes);
  bool is_subclass(nb::handle type, nb::handle classes);

  // natives.cpp
  nb::object call_native(nb::handle callable, Arguments arguments);
  virtual Findings inspect(nb::handle object, Depth depth);
  void prepare_key(nb::handle container, nb::handle key);  // Before a lookup in a dict or set.
  nb::object run_native(nb::handle callable, const Arguments& arguments, bool watch);

  // callbacks.cpp
  nb::object wrap(nb::handle callable_or_iterator);
  nb::object run_watched(nb::handle callable, const Arguments& arguments);

  // deferred.cpp
  nb::object defer(nb::handle callable, Arguments arguments,
                   const std::vector<const Frame*>& callers = {});  // Gives None.
  std::vector<const Frame*> callers(size_t most) const;  // Those that warnings and log records count, innermost first.
  static nb::object relay_for(const Frame& frame);  // Calls its first argument from a frame that passes for this one.

  // generator.cpp
  nb::object make_generator(Frame frame, Arguments arguments);
  // Gives what the generator yields. Gives null once it is done, and stores what it returned.
  nb::object resume(nb::handle generator, nb::handle sent, nb::handle thrown, nb::object* returned);
  virtual nb::object send(nb::handle receiver, nb::handle value, nb::object* returned);
  nb::object close(nb::handle generator);
  std::unordered_set<Generator*> generators;

  // statements.cpp
  nb::object load_global(const Frame& frame, nb::handle name);
  nb::object import_module(nb::handle name, nb::handle globals, nb::handle from_list, int level);
  nb::object import_from(nb::handle module, nb::handle name);
  void update_dict(nb::handle dict, nb::handle mapping, bool for_call);
  std::vector<nb::object> unpack(nb::handle iterable, int before, int after);  // No star if `after` is negative.
  [[noreturn]] void raise(nb::handle exception, nb::handle cause);
  nb::object match_keys(nb::handle subject, nb::handle keys);
  nb::object match_class(nb::handle subject, nb::handle type, nb::handle names, int positional_count);

 protected:
  // The exception being handled, for the whole call or inside one generator.
  struct Handling {
    nb::object exception;
    const Handling* outer = nullptr;
  };

  virtual void note_raised(nb::handle /*exception*/) {}
  nb::object result_of(const Frame& frame, nb::object returned);

  Frame* frame_ = nullptr;
  Handling root_handling_;

 private:
  class Evaluator;
  struct Watch;
  struct Suspended {
    nb::object values;
  };

  nb::object run_to_end(const std::function<nb::object()>& start);
  void suspend_if_due();
  void note_positions();
  void check_initializer_result(nb::handle result);
  nb::object call_for_tracer(CallKind kind, nb::handle callable, Arguments arguments);
  void bind_arguments(Frame& frame, const Arguments& arguments);
  nb::object find_generic(nb::handle object, nb::handle name);
  nb::object find_in_class(nb::handle type, nb::handle name);
  nb::object find_in_super(nb::handle proxy, nb::handle name);
  nb::object read_field(nb::handle object, nb::handle descriptor);
  bool is_data_descriptor(nb::handle attribute);
  bool intercepts_reads(nb::handle attribute) {
    return is_data_descriptor(attribute) && special(attribute, "__get__"_id);
  }
  void inspect(nb::handle object, Depth depth, Findings& findings, std::unordered_set<PyObject*>& seen);
  void discard_generators();

  std::unordered_map<PyObject*, std::pair<nb::object, nb::object>> lookasides_;  // The callable and its stand-in.
  int depth_ = 0;
  uint64_t steps_ = 0;
  uint64_t traced_calls_ = 0;
  Handling* handling_ = &root_handling_;
  std::exception_ptr stopped_;
  bool has_noted_positions_ = false;
  SourceLine failed_line_;
  bool unwinding_ = false;  // `failed_line_` belongs to the exception in flight.
  Watch* watch_ = nullptr;  // Set while C code runs under the profile hook.
};

// Turns a bound C method into its descriptor, and puts `self` first in `arguments`.
nb::object unbind(nb::handle callable, Arguments& arguments);

PyTypeObject* generator_type();
PyTypeObject* callback_type();
nb::handle callback_target(nb::handle callback);
// The call that made a generator, with the function first. Empty once the generator has started.
Arguments generator_origin(nb::handle generator);
// For a generator that stands in for a C iterator: the call that makes the real one, and its class.
void imitate(nb::handle generator, Arguments origin, nb::handle type);
nb::handle imitated_type(nb::handle generator);  // That class, or Python's for generators.

// For a generator that has started: the call that makes one which goes on from there for real. Empty if it cannot.
Arguments detached_generator(nb::handle generator);

// Throws Unsupported if the C stack is nearly used up.
void check_stack();

[[noreturn]] void reraise(nb::handle exception);
[[noreturn]] void raise_with_value(PyObject* type, nb::handle value);

}  // namespace fulmen::interpreter
