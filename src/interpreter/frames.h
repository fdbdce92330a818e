#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "interpreter/bytecode.h"

// Interpreted frames, and the form in which they wait between two pieces of a call.
namespace fulmen::interpreter {

// What becomes of a frame's result. A frame can be suspended only if its caller needs no C++ to go on.
enum class Link : uint8_t {
  kNone,         // Something else.
  kPush,         // It goes on the caller's stack.
  kInitializer,  // It must be None, and the instance goes there.
};

struct Frame {
  static constexpr size_t kMostLoopPlaces = 63;

  nb::object function;
  nb::object code_object;
  const Code* code = nullptr;
  nb::object globals;
  nb::object names;  // The namespace of a class body.
  std::vector<nb::object> locals;
  std::vector<nb::object> stack;
  size_t next = 0;  // The instruction after the one that is running.
  Frame* caller = nullptr;
  bool has_yielded = false;

  Link link = Link::kNone;
  nb::object instance;        // That it initializes.
  bool is_resumable = false;  // And so are all its callers.
  uint64_t steps = 0;         // How many instructions it has begun in this piece,
  size_t stage = 0;           // and in which stage it began the last.
  uint64_t loops = 0;         // A bit for each place on the stack that holds a loop's iterator.

  uint64_t digest = 0;  // Of its code and of the calls that lead to it.

  int line() const;
  uint64_t site(size_t instruction) const { return (digest ^ digest >> 29 ^ instruction) * 0x9E3779B97F4A7C15ULL; }
};

// A moment before an instruction, which another tracing of the same piece finds again.
struct Position {
  std::vector<uint64_t> steps;  // Of each frame, outermost first.
  size_t stage = 0;
  SourceLine line;
  bool is_inside_library = false;  // It is better to run the whole call of the library for real.
};

// Where a tracing suspends its frames: at `position` if there is one, and otherwise as soon as it can once that is due.
struct Stop {
  std::optional<Position> position;
  std::function<bool()> is_due;
};

// Where suspended frames stand, apart from the values in them.
struct StackLayout {
  struct Entry {
    nb::object code_object;
    size_t next;
    Link link;
    std::vector<bool> is_present;  // For the function, the instance, each variable and each place on the stack.
  };
  std::vector<Entry> frames;

  std::vector<std::string> value_names() const;
};

// What suspended frames do next, for real. While they handle an exception, they go on in any case.
enum class Resumption : uint8_t { kNothing, kOneInstruction, kAllTheRest };

// Frames that are not running, outermost first.
class FrameStack {
 public:
  FrameStack() = default;
  FrameStack(const StackLayout& layout, std::span<PyObject* const> values);

  StackLayout layout() const;
  std::string key() const;   // Equal for equal layouts.
  nb::object take_values();  // A tuple: `handled`, and then all that is present.

  // Finds each frame's code and globals, once `function` is what it seems.
  void bind_code();

  std::vector<Frame> frames;
  nb::object handled = nb::none();  // The exception that they are handling.
};

}  // namespace fulmen::interpreter
