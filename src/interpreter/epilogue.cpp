#include "interpreter/epilogue.h"

#include "interpreter/objects.h"
#include "interpreter/prologue.h"

namespace fulmen::interpreter {

nb::object Epilogue::run(Slots& slots) const {
  std::vector<nb::object> results(actions_.size());
  const auto fetch = [&](Input input) -> const nb::object& {
    if (input.place == Place::kSlot) return slots[input.index];
    return input.place == Place::kResult ? results[input.index] : constants_[input.index];
  };
  std::vector<PyObject*> values;
  for (size_t i = 0; i < actions_.size(); ++i) {
    const Action& action = actions_[i];
    values.clear();
    for (const Input input : action.inputs) values.push_back(fetch(input).ptr());
    switch (action.verb) {
      case Verb::kTuple:
      case Verb::kList: {
        results[i] = checked((action.verb == Verb::kTuple ? PyTuple_New : PyList_New)(std::ssize(values)));
        std::ranges::transform(values, PySequence_Fast_ITEMS(results[i].ptr()),
                               [](PyObject* v) { return Py_NewRef(v); });
        break;
      }
      case Verb::kDict:
        results[i] = checked(PyDict_New());
        break;
      case Verb::kInstanceDict:
        results[i] = checked(PyObject_GenericGetDict(values[0], nullptr));
        break;
      case Verb::kRefill:
        refill(values[0], std::span(values).subspan(1));
        break;
      case Verb::kStore:
        dict_store(values[0], values[1], values[2]);
        break;
      case Verb::kDelete:
        dict_store(values[0], values[1], {});
        break;
      case Verb::kCall:
        results[i] = checked(PyObject_Vectorcall(values[0], values.data() + 1, values.size() - 1, nullptr));
        break;
      case Verb::kCallKeywords:
        results[i] = checked(PyObject_Call(values[0], values[1], values[2]));
        break;
    }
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
