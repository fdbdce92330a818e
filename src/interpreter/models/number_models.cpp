// Built-in functions that would pin a symbolic number, or guard on it more than the program needs.
#include <array>

#include "interpreter/models/natives.h"

namespace fulmen::interpreter {
namespace {

constexpr Py_ssize_t kMostTrips = 1 << 16;

bool has_symbolic(const Interpreter& in, const std::vector<nb::object>& values) {
  return std::ranges::any_of(values, [&](nb::handle value) { return in.is_symbolic(value); });
}

bool are_all(const Interpreter& in, const std::vector<nb::object>& values, const PyTypeObject& type) {
  return std::ranges::all_of(values, [&](nb::handle value) { return in.class_of(value) == &type; });
}

nb::object extreme(Interpreter& in, nb::handle callable, Arguments& a) {
  if (a.has_keywords()) return call_general(in, callable, a);
  const bool is_sequence =
      a.size() == 1 && (PyTuple_Check(a[0].ptr()) || PyList_Check(a[0].ptr())) && !is_python_class(Py_TYPE(a[0].ptr()));
  const std::vector<nb::object> numbers = is_sequence ? in.collect(a[0]) : a.positional;
  // The winner's class would need a guard too.
  const bool are_alike = are_all(in, numbers, PyLong_Type) || are_all(in, numbers, PyFloat_Type);
  if (numbers.size() < 2 || !are_alike || !has_symbolic(in, numbers) || in.ledger.overseer == nullptr)
    return call_with_signature(in, callable, a, "d");
  nb::object best = numbers[0];
  for (const nb::object& number : std::span(numbers).subspan(1)) {
    const nb::object pair = nb::make_tuple(best, number);
    const nb::object now = in.tracer.example(pair);
    const bool first_wins = callable(now).is(elements(now)[0]);
    best = in.ledger.overseer->computes_extreme(pair, first_wins) ? in.tracer.compute(callable, pair) : callable(pair);
  }
  return best;
}

// Whether the result of the call that is running goes straight into a loop, or to a function that loops over it.
bool is_only_iterated(const Frame* frame) {
  static const std::array kConsumers{find_object("builtins", "enumerate"), find_object("builtins", "reversed"),
                                     find_object("builtins", "zip"), find_object("builtins", "list"),
                                     find_object("builtins", "tuple")};
  if (frame == nullptr) return false;
  const Instruction& next = frame->code->instructions[frame->next];
  if (next.opcode == Opcode::kGetIterator) return true;
  if (next.opcode != Opcode::kCall || next.argument == 0 || std::ssize(frame->stack) <= next.argument) return false;
  const auto callable = frame->stack.end() - next.argument - 1;
  if (callable[0] && callable[1]) return false;
  return std::ranges::any_of(kConsumers, [&](nb::handle each) { return each.is(callable[callable[0] ? 0 : 1]); });
}

// A loop is unrolled, so it needs a guard on the number of its trips, but not on its bounds.
nb::object range(Interpreter& in, nb::handle callable, Arguments& a) {
  if (a.has_keywords() || a.link != Link::kPush || !has_symbolic(in, a.positional) ||
      !are_all(in, a.positional, PyLong_Type) || !is_only_iterated(in.frame()))
    return call_with_signature(in, callable, a, "n");
  const nb::object start = a.size() > 1 ? a[0] : nb::int_(0);
  const nb::object& stop = a[a.size() > 1 ? 1 : 0];
  const nb::object step = a.size() > 2 ? a[2] : nb::int_(1);
  if (!in.truth(step)) return call_with_signature(in, callable, a, "n");
  const nb::object now = callable(*in.tracer.example(tuple_of(a.positional)));
  const nb::object excess = now[nb::slice(nb::int_(kMostTrips), nb::none(), nb::none())];
  if (in.truth(excess)) return call_with_signature(in, callable, a, "n");

  const auto item = [&](size_t index) { return start + step * nb::int_(index); };
  const int is_before = step > nb::int_(0) ? Py_LT : Py_GT;
  const size_t trips = nb::len(now);
  in.compare(is_before, item(trips), stop);
  if (trips > 0) in.compare(is_before, item(trips - 1), stop);
  if (!has_symbolic(in, {start, step})) return callable(start, item(trips), step);
  std::vector<nb::object> items;
  for (size_t index = 0; index < trips; ++index) items.push_back(item(index));
  return tuple_of(items);
}

}  // namespace

void declare_number_models() {
  declare("builtins", "", "min max", {{}, extreme, 0, kAnyCount});
  declare("builtins", "", "range", {{}, range, 1, 3});
}

}  // namespace fulmen::interpreter
