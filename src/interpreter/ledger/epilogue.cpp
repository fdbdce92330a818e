#include "interpreter/ledger/epilogue.h"

#include "interpreter/objects.h"
#include "interpreter/threads.h"

namespace fulmen::interpreter {
namespace {

nb::handle sequence_method(nb::handle list_or_deque, nb::handle name) {
  return _PyType_Lookup(PyList_Check(list_or_deque.ptr()) ? &PyList_Type : deque_type(), name.ptr());
}

nb::object read_place(bool is_field, nb::handle target, nb::handle key) {
  return is_field ? find_field(target, key) : nb::borrow(dict_find(target, key));
}

void write_place(bool is_field, nb::handle target, nb::handle key, nb::handle value) {
  is_field ? set_field(target, key, value) : dict_store(target, key, value);
}

// What the program added to `summand` is added to whatever other threads have made of that number since.
nb::object merged(nb::handle sum, nb::handle summand, nb::handle current) {
  const bool is_number = current && (PyLong_CheckExact(current.ptr()) || PyFloat_CheckExact(current.ptr()));
  return is_number && !is_interchangeable(current, summand) ? current + (sum - summand) : nb::borrow(sum);
}

}  // namespace

// With other threads, a write gives what it replaces: freeing that could let them run before the next write.
nb::object Epilogue::perform(Verb verb, std::span<PyObject* const> values, bool is_shared) {
  const bool is_field = verb == Verb::kStoreField;
  nb::object result;
  switch (verb) {
    case Verb::kTuple:
    case Verb::kList:
      result = checked((verb == Verb::kTuple ? PyTuple_New : PyList_New)(std::ssize(values)));
      std::ranges::transform(values, PySequence_Fast_ITEMS(result.ptr()), [](PyObject* v) { return Py_NewRef(v); });
      break;
    case Verb::kDict:
      return checked(PyDict_New());
    case Verb::kInstanceDict:
      return checked(PyObject_GenericGetDict(values[0], nullptr));
    case Verb::kRefill:
      refill(values[0], values.subspan(1));
      break;
    case Verb::kStore:
    case Verb::kStoreField:
    case Verb::kDelete:
      if (is_shared) result = read_place(is_field, values[0], values[1]);
      if (is_shared && values.size() == 4) {
        write_place(is_field, values[0], values[1], merged(values[2], values[3], result));
      } else {
        write_place(is_field, values[0], values[1], verb == Verb::kDelete ? nullptr : values[2]);
      }
      break;
    case Verb::kTake:
      result = element_at(values[0], PyLong_AsSsize_t(values[1]));
      sequence_method(values[0], "__delitem__"_id)(nb::handle(values[0]), nb::handle(values[1]));
      break;
    case Verb::kCall:
      return checked(PyObject_Vectorcall(values[0], values.data() + 1, values.size() - 1, nullptr));
    case Verb::kCallKeywords:
      return checked(PyObject_Call(values[0], values[1], values[2]));
  }
  return result;
}

Epilogue::Claim Epilogue::claim(const Slots& slots) const {
  Claim claim;
  for (const Action& action : actions_) {
    if (!action.can_go_first) continue;
    std::vector<PyObject*> values;
    for (const Input input : action.inputs)
      values.push_back((input.place == Place::kSlot ? slots : constants_)[input.index].ptr());
    Claim::Write& write = claim.writes_.emplace_back(
        Claim::Write{action.verb, nb::borrow(values[0]), nb::borrow(values[1]), perform(action.verb, values, true)});
    if (action.verb != Verb::kTake) write.stored = read_place(action.verb == Verb::kStoreField, values[0], values[1]);
  }
  return claim;
}

bool Epilogue::Claim::withdraw() {
  const auto is_in_place = [](const Write& write) {
    return write.verb == Verb::kTake ||
           read_place(write.verb == Verb::kStoreField, write.target, write.key).is(write.stored);
  };
  if (!std::ranges::all_of(writes_, is_in_place)) return false;
  for (; !writes_.empty(); writes_.pop_back()) {
    const auto& [verb, target, key, old, stored] = writes_.back();
    if (verb != Verb::kTake) {
      write_place(verb == Verb::kStoreField, target, key, old);
    } else {
      const Py_ssize_t position = PyLong_AsSsize_t(key.ptr()) == 0 ? 0 : container_size(target);
      sequence_method(target, "insert"_id)(target, position, old);
    }
  }
  return true;
}

nb::object Epilogue::run(Slots& slots, bool has_claimed) const {
  const bool is_shared = has_claimed || has_other_threads();
  // Output lets other threads run, so the contested writes come before it.
  const Claim first = is_shared && !has_claimed ? claim(slots) : Claim();
  std::vector<nb::object> results(actions_.size());
  const auto fetch = [&](Input input) -> const nb::object& {
    if (input.place == Place::kSlot) return slots[input.index];
    return input.place == Place::kResult ? results[input.index] : constants_[input.index];
  };
  std::vector<PyObject*> values;
  for (size_t i = 0; i < actions_.size(); ++i) {
    const Action& action = actions_[i];
    if (is_shared && action.can_go_first) continue;
    values.clear();
    for (const Input input : action.inputs) values.push_back(fetch(input).ptr());
    results[i] = perform(action.verb, values, is_shared);
  }
  return constants_.empty() && result_.place == Place::kConstant ? nb::none() : fetch(result_);
}

std::string Epilogue::input_text(Input input) const {
  if (input.place == Place::kSlot) return slot_variable(input.index);
  if (input.place == Place::kResult) return cat("r", input.index);
  return constants_.empty() ? "None" : describe(constants_[input.index]);
}

std::string Epilogue::print() const {
  std::vector<Slot> parameters;
  const auto spell = [&](Input input) {
    if (input.place == Place::kSlot && std::ranges::count(parameters, input.index) == 0)
      parameters.push_back(input.index);
    return input_text(input);
  };
  std::string body;
  for (size_t i = 0; i < actions_.size(); ++i) {
    std::vector<std::string> in;
    for (const Input input : actions_[i].inputs) in.push_back(spell(input));
    const std::string target = cat("  r", i, " = ");
    switch (actions_[i].verb) {
      case Verb::kTuple:
        body += cat(target, "(", join(in), in.size() == 1 ? ",)" : ")");
        break;
      case Verb::kList:
        body += cat(target, "[", join(in), "]");
        break;
      case Verb::kDict:
        body += cat(target, "{}");
        break;
      case Verb::kInstanceDict:
        body += cat(target, in[0], ".__dict__");
        break;
      case Verb::kRefill:
        body += cat("  refill(", join(in), ")");
        break;
      case Verb::kStore:
        body += cat("  ", in[0], "[", in[1], "] = ", in[2]);
        break;
      case Verb::kStoreField:
        body += cat("  ", in[1], ".__set__(", in[0], ", ", in[2], ")");
        break;
      case Verb::kTake:
      case Verb::kDelete:
        body += cat("  del ", in[0], "[", in[1], "]");
        break;
      case Verb::kCall:
        body += cat(target, in[0], "(", join(std::span(in).subspan(1)), ")");
        break;
      case Verb::kCallKeywords:
        body += cat(target, in[0], "(*", in[1], ", **", in[2], ")");
        break;
    }
    body += "\n";
  }
  body += cat("  return ", spell(result_), "\n");
  return cat("def epilogue(", join(parameters, ", ", slot_variable), "):\n", body);
}

}  // namespace fulmen::interpreter
