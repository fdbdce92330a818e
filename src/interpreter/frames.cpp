#include "interpreter/frames.h"

#include "base/text.h"
#include "interpreter/objects.h"

namespace fulmen::interpreter {
namespace {

constexpr size_t kValuesBeforeVariables = 2;

template <class AnyFrame, class Visit>
void for_each_value(AnyFrame& frame, const Visit& visit) {
  visit(frame.function);
  visit(frame.instance);
  for (auto& value : frame.locals) visit(value);
  for (auto& value : frame.stack) visit(value);
}

std::span<PyObject* const> variable_names(nb::handle code) {
  return elements(reinterpret_cast<PyCodeObject*>(code.ptr())->co_localsplusnames);
}

}  // namespace

int Frame::line() const {
  const Instruction& instruction = code->instructions[std::max<size_t>(next, 1) - 1];
  if (instruction.line == 0) {
    auto* object = reinterpret_cast<PyCodeObject*>(code_object.ptr());
    const int found = PyCode_Addr2Line(object, instruction.offset * 2);
    instruction.line = found > 0 ? found : object->co_firstlineno;
  }
  return instruction.line;
}

// Those of outer frames end in their distance from the innermost.
std::vector<std::string> StackLayout::value_names() const {
  std::vector<std::string> names{"handled"};
  for (const Entry& frame : frames) {
    std::vector<std::string> own{"function", "instance"};
    for (PyObject* name : variable_names(frame.code_object)) own.push_back(identifier(text_of(name)));
    for (int depth = 0; own.size() < frame.is_present.size(); ++depth) own.push_back(cat("operand", depth));
    const ptrdiff_t distance = &frames.back() - &frame;
    for (size_t i = 0; i < own.size(); ++i) {
      if (frame.is_present[i]) names.push_back(distance == 0 ? own[i] : cat(own[i], "_", distance));
    }
  }
  return names;
}

FrameStack::FrameStack(const StackLayout& layout, std::span<PyObject* const> values) : handled(nb::borrow(values[0])) {
  auto value = values.begin() + 1;
  frames.reserve(layout.frames.size());
  for (const StackLayout::Entry& entry : layout.frames) {
    Frame& frame = frames.emplace_back(Frame{.code_object = entry.code_object, .next = entry.next, .link = entry.link});
    frame.locals.resize(variable_names(entry.code_object).size());
    frame.stack.resize(entry.is_present.size() - kValuesBeforeVariables - frame.locals.size());
    auto is_present = entry.is_present.begin();
    for_each_value(frame, [&](nb::object& place) { place = nb::borrow(*is_present++ ? *value++ : nullptr); });
  }
}

void FrameStack::bind_code() {
  for (Frame& frame : frames) {
    frame.globals = nb::borrow(PyFunction_GET_GLOBALS(frame.function.ptr()));
    frame.code = &decode(frame.code_object, frame.globals);
    frame.caller = &frame == &frames.front() ? nullptr : &frame - 1;
  }
}

StackLayout FrameStack::layout() const {
  StackLayout layout;
  for (const Frame& frame : frames) {
    auto& entry = layout.frames.emplace_back(StackLayout::Entry{frame.code_object, frame.next, frame.link});
    for_each_value(frame, [&](const nb::object& value) { entry.is_present.push_back(value.is_valid()); });
  }
  return layout;
}

std::string FrameStack::key() const {
  std::string key;
  for (const Frame& frame : frames) {
    for (const size_t word : {reinterpret_cast<size_t>(frame.code_object.ptr()), frame.next, frame.stack.size()})
      key.append(reinterpret_cast<const char*>(&word), sizeof word);
    for_each_value(frame, [&](const nb::object& value) { key.push_back(value ? '1' : '0'); });
  }
  return key;
}

nb::object FrameStack::take_values() {
  std::vector<nb::object> values{std::move(handled)};
  for (Frame& frame : frames) {
    for_each_value(frame, [&](nb::object& value) {
      if (value) values.push_back(std::move(value));
    });
  }
  frames.clear();
  return tuple_of(values);
}

}  // namespace fulmen::interpreter
