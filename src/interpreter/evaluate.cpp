// The loop that runs one frame.
#include <array>

#include "base/error.h"
#include "interpreter/interpreter.h"
#include "interpreter/ledger/iterators.h"

namespace fulmen::interpreter {

class Interpreter::Evaluator {
 public:
  Evaluator(Interpreter& in, Frame& frame) : in_(in), frame_(frame), stack_(frame.stack) {
    frame.caller = std::exchange(in.frame_, &frame);
    ++in.depth_;
    frame.digest = reinterpret_cast<uintptr_t>(frame.code_object.ptr()) +
                   (frame.caller == nullptr ? 0 : frame.caller->site(frame.caller->next - 1));
    frame.is_resumable =
        frame.link != Link::kNone && frame.code->is_complete && (frame.caller == nullptr || frame.caller->is_resumable);
  }
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;
  ~Evaluator() {
    in_.frame_ = frame_.caller;
    --in_.depth_;
  }

  // Null if the frame is still under way after `most_steps`.
  nb::object run(nb::handle thrown, std::span<Frame> callees, uint64_t most_steps = UINT64_MAX) {
    const bool is_tracing = in_.ledger.is_recording();
    while (true) {
      try {
        if (in_.depth_ > kMaxCallDepth)
          throw WhollyUnsupported(cat("calls are nested past the limit of ", kMaxCallDepth));
        if (is_tracing) check_stack();
        if (thrown) reraise(std::exchange(thrown, {}));
        if (!callees.empty()) finish_call(std::exchange(callees, {}));
        while (!result_ && most_steps > 0) {
          --most_steps;
          step();
        }
        return std::move(result_);
      } catch (const nb::python_error& error) {
        note_failure();
        if (in_.stopped_) in_.note_positions();
        in_.rethrow_if_stopped();
        in_.note_raised(error.value());
        if ((is_tracing && error.matches(PyExc_KeyboardInterrupt)) || !enter_handler(error.value())) throw;
      } catch (...) {
        note_failure();
        in_.note_positions();
        in_.stopped_ = std::current_exception();
        throw;
      }
    }
  }

 private:
  void step() {
    if (stack_.size() < Frame::kMostLoopPlaces) frame_.loops &= (uint64_t{1} << stack_.size()) - 1;
    if (in_.stop) in_.suspend_if_due();
    ++frame_.steps;
    frame_.stage = in_.ledger.stage();
    const Instruction& instruction = frame_.code->instructions[frame_.next++];
    in_.unwinding_ = false;
    in_.count_step();
    if (in_.log != nullptr) in_.log->execute(frame_.code_object, instruction.offset);
    Overseer* const overseer = in_.ledger.overseer;
    if (overseer != nullptr) overseer->before_instruction(frame_.site(frame_.next - 1));
    execute(instruction);
    if (overseer != nullptr) overseer->after_instruction();
  }

  void finish_call(std::span<Frame> callees) {
    Frame callee = std::move(callees[0]);
    push(in_.result_of(callee, in_.evaluate(callee, {}, callees.subspan(1))));
  }

  void note_failure() {
    if (!std::exchange(in_.unwinding_, true) && !failure_is_final()) in_.failed_line_ = in_.user_line();
  }
  bool failure_is_final() const { return in_.stopped_ && in_.failed_line_.file; }

  bool enter_handler(nb::handle exception) {
    const int index = frame_.next == 0 ? -1 : frame_.code->instructions[frame_.next - 1].handler;
    if (index < 0) return false;
    const Handler& handler = frame_.code->handlers[index];
    stack_.resize(handler.depth);
    if (handler.push_offset) push(nb::none());
    push(nb::borrow(exception));
    frame_.next = handler.target;
    return true;
  }

  void push(nb::object value) { stack_.push_back(std::move(value)); }

  // Whatever takes a value from the stack may look at it, unless it says that it does not.
  nb::object& peek(int depth = 1) { return in_.settled(stack_[stack_.size() - depth]); }
  nb::object pop() {
    nb::object value = std::move(peek());
    stack_.pop_back();
    return value;
  }
  std::vector<nb::object> pop(int count) {
    for (int depth = count; depth > 0; --depth) peek(depth);
    return pop_unforced(count);
  }
  std::vector<nb::object> pop_unforced(int count) {
    for (nb::object& value : std::span(stack_).last(count)) in_.ledger.read_if_unread(value);
    std::vector<nb::object> values(std::make_move_iterator(stack_.end() - count),
                                   std::make_move_iterator(stack_.end()));
    stack_.resize(stack_.size() - count);
    return values;
  }
  void jump_if(bool condition, int target) {
    if (condition) frame_.next = target;
  }

  nb::object& cell(int local) { return in_.settled(frame_.locals[local]); }

  nb::object bound(nb::object value, int local) const {
    if (value) return value;
    const std::string name = text_of(elements(frame_.code->local_names)[local]);
    const auto* code = reinterpret_cast<PyCodeObject*>(frame_.code_object.ptr());
    if (local >= std::ssize(frame_.locals) - code->co_nfreevars) {
      raise_error(PyExc_NameError, cat("cannot access free variable '", name,
                                       "' where it is not associated with a value in enclosing scope"));
    }
    raise_error(PyExc_UnboundLocalError,
                cat("cannot access local variable '", name, "' where it is not associated with a value"));
  }

  // Null if the namespace of a class body lacks the name.
  nb::object find_name(nb::handle names, nb::handle name) {
    if (PyDict_CheckExact(names.ptr())) return in_.ledger.dict_item(names, name);
    try {
      return in_.get_item(names, name);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_KeyError)) throw;
      return {};
    }
  }

  void call(Arguments arguments) {
    nb::object second = pop();
    nb::object first = pop();
    if (first && second) arguments.positional.insert(arguments.positional.begin(), second);
    const auto is_lazy = [&](nb::handle value) { return in_.fstrings.recipe(value) != nullptr; };
    if (std::ranges::any_of(arguments.positional, is_lazy) && !in_.leaves_fstrings_lazy(first ? first : second)) {
      for (const nb::object& value : arguments.positional) in_.fstrings.force(value);
    }
    push_result(first ? first : second, std::move(arguments));
  }

  void push_result(nb::handle callable, Arguments arguments) {
    arguments.link = Link::kPush;
    push(in_.call(callable, std::move(arguments)));
  }

  nb::object next_in_loop() {
    const bool is_handed_on = in_.ledger.is_unread(stack_.back());
    if (stack_.size() <= Frame::kMostLoopPlaces) frame_.loops |= uint64_t{1} << (stack_.size() - 1);
    if (is_recipe(peek())) {
      peek() = in_.call_helper("remake_iterator", arguments_of(peek()));
    } else if (is_handed_on && !is_python_class(Py_TYPE(peek().ptr()))) {
      throw QuietlyUnsupported();
    }
    return in_.next(peek());
  }

  void call_with_keywords(int count) {
    const nb::object names = pop();
    nb::dict keywords;
    const std::vector<nb::object> values = pop(static_cast<int>(elements(names).size()));
    for (size_t i = 0; i < values.size(); ++i) dict_store(keywords, elements(names)[i], values[i]);
    call({pop_unforced(count - static_cast<int>(values.size())), std::move(keywords)});
  }

  void call_unpacked() {
    const nb::object mapping = pop();
    Arguments arguments{in_.collect(pop())};
    if (mapping) in_.update_dict(arguments.keywords = nb::dict(), mapping, true);
    call(std::move(arguments));
  }

  void set_function_attribute(int flag) {
    nb::object function = pop();
    auto* fields = reinterpret_cast<PyFunctionObject*>(function.ptr());
    nb::object value = pop();
    if (flag == 1) checked_status(PyFunction_SetDefaults(function.ptr(), value.ptr()));
    if (flag == 2) checked_status(PyFunction_SetKwDefaults(function.ptr(), value.ptr()));
    if (flag == 8) checked_status(PyFunction_SetClosure(function.ptr(), value.ptr()));
    if (flag == 4) fields->func_annotations = value.release().ptr();
#if PY_VERSION_HEX >= 0x030E0000
    if (flag == 16) fields->func_annotate = value.release().ptr();
#endif
    push(std::move(function));
  }

  void add_to_set(nb::handle set, nb::handle item) {
    in_.prepare_key(set, item);
    checked_status(PySet_Add(set.ptr(), item.ptr()));
  }

  void add_to_dict(nb::handle dict, nb::handle key, nb::handle value) {
    in_.prepare_key(dict, key);
    dict_store(dict, key, value);
  }

  nb::object join_strings(std::vector<nb::object> parts) {
    static const nb::handle fill_in = find_object("builtins", "str.format");
    if (std::ranges::none_of(parts, [&](nb::handle part) { return in_.fstrings.recipe(part) != nullptr; })) {
      return checked(PyUnicode_Join(""_id.ptr(), tuple_of(parts).ptr()));
    }
    for (nb::object& part : parts) part = checked(PyUnicode_FromObject(part.ptr()));
    parts.insert(parts.begin(), checked(PySequence_Repeat("{}"_id.ptr(), std::ssize(parts))));
    return in_.fstrings.make(fill_in, parts);
  }

  nb::object format(const nb::object& value, const nb::object& specification) {
    static const nb::handle builtin = find_object("builtins", "format");
    if (nb::object text = in_.fstrings.make(builtin, {value, specification})) return text;
    in_.fstrings.force(value);
    return in_.format(value, specification);
  }

  nb::object convert(int conversion, nb::handle value) {
    static const std::array kBuiltins{find_object("builtins", "str"), find_object("builtins", "repr"),
                                      find_object("builtins", "ascii")};
    if (nb::object text = in_.fstrings.make(kBuiltins[conversion - 1], {nb::borrow(value)})) return text;
    nb::object text = in_.to_text(conversion == 1 ? "__str__"_id : "__repr__"_id, value);
    if (conversion != 3) return text;
    return text.attr("encode")("ascii", "backslashreplace").attr("decode")();
  }

  // Guards take equal numbers, strings and tuples for the same, but `is` does not. Libraries only use it as a shortcut.
  void guard_identity_of_values(nb::handle left, nb::handle right) {
    if (in_.class_of(left) != in_.class_of(right) || frame_.code->is_library) return;
    if (in_.is_symbolic(left) || in_.is_symbolic(right)) {
      if (!left.is(right) && in_.truth(in_.compare(Py_EQ, left, right)) && !is_unique(in_.tracer.pinned(left)))
        throw Unsupported("the program compares two equal numbers with `is`");
    } else if (is_value(left) && !is_unique(left) && same_value(left.ptr(), right.ptr())) {
      const auto constants = elements(reinterpret_cast<PyCodeObject*>(frame_.code_object.ptr())->co_consts);
      in_.ledger.pin_values(left, right, std::ranges::count(constants, left.ptr()) > 0);
    }
  }

  // The ledger can add to a counter whatever it holds by then, if it knows that the program stores a sum.
  nb::object binary(int operation, nb::handle left, nb::handle right) {
    constexpr int kAdd = 0;
    constexpr int kSubtract = 10;
    nb::object result = in_.binary(operation, left, right);
    const PyTypeObject* type = in_.class_of(result);
    const int plain = operation % kFirstInPlaceOperator;
    if ((plain == kAdd || plain == kSubtract) && (type == &PyLong_Type || type == &PyFloat_Type)) {
      const Opcode next = frame_.code->instructions[frame_.next].opcode;
      const bool is_local =
          next == Opcode::kStoreFast || (next == Opcode::kStoreDeref &&
                                         !in_.ledger.has_source(cell(frame_.code->instructions[frame_.next].argument)));
      in_.ledger.note_sum(left, result, operation != plain && !is_local);
    }
    return result;
  }

  // A loop in CPython 3.11 drops its iterator as it ends; later versions jump to an instruction that does so.
  void end_iteration(nb::object result, int target) {
    if (PY_MINOR_VERSION == 11) pop();
    if (result || PY_MINOR_VERSION > 11) push(std::move(result));
    frame_.next = target;
  }

  void execute(const Instruction& instruction);
  void execute_rare(const Instruction& instruction);

  Interpreter& in_;
  Frame& frame_;
  std::vector<nb::object>& stack_;
  nb::object result_;
};

// The instructions that lead to deeper frames, or that are frequent. This frame is kept small for their sake.
void Interpreter::Evaluator::execute(const Instruction& instruction) {
  using enum Opcode;
  const int argument = instruction.argument;
  switch (instruction.opcode) {
    case kPop:
      return stack_.pop_back();
    case kPushNull:
      return push({});
    case kCopy:
      return push(peek(argument));
    case kSwap:
      return std::swap(stack_.back(), stack_[stack_.size() - argument]);
    case kLoadObject:
      return push(nb::borrow(instruction.object));
    case kLoadFast:
      return push(bound(frame_.locals[argument], argument));
    case kStoreFast:
      frame_.locals[argument] = std::move(stack_.back());
      return stack_.pop_back();
    case kLoadDeref:
      return push(bound(in_.read_cell(cell(argument)), argument));
    case kLoadGlobal:
      return push(in_.load_global(frame_, instruction.object));
    case kLoadAttribute:
      return push(in_.get_attribute(pop(), instruction.object));
    case kJump:
      return jump_if(true, argument);
    case kJumpIfTrue:
      return jump_if(in_.truth(pop()), argument);
    case kJumpIfFalse:
      return jump_if(!in_.truth(pop()), argument);
    case kJumpIfNone:
      return jump_if(pop().is_none(), argument);
    case kJumpIfNotNone:
      return jump_if(!pop().is_none(), argument);
    case kForIterator: {
      nb::object item = next_in_loop();
      return item ? push(std::move(item)) : end_iteration({}, argument);
    }
    case kYield:
    case kReturn:
      // Such a generator is real, and so must its frame be when it is put back.
      if (instruction.opcode == kYield && frame_.is_resumable && in_.ledger.is_recording()) throw QuietlyUnsupported();
      frame_.has_yielded = instruction.opcode == kYield;
      result_ = frame_.is_resumable && frame_.link == Link::kPush && in_.ledger.is_unread(stack_.back()) ? stack_.back()
                                                                                                         : peek();
      return stack_.pop_back();
    case kCall:
      return call({pop_unforced(argument)});
    case kCallKeywords:
      return call_with_keywords(argument);
    case kCallUnpacked:
      return call_unpacked();
    default:
      return execute_rare(instruction);
  }
}

void Interpreter::Evaluator::execute_rare(const Instruction& instruction) {
  using enum Opcode;
  const int argument = instruction.argument;
  const nb::handle name = instruction.object;
  std::vector<nb::object> v;  // The operands, deepest first.
  const auto take = [&](int count) { v = pop(count); };
  switch (instruction.opcode) {
    case kLoadFastAndClear:
      return push(std::exchange(frame_.locals[argument], {}));
    case kDeleteFast:
      bound(std::exchange(frame_.locals[argument], {}), argument);
      return;
    case kMakeCell:
      frame_.locals[argument] = checked(PyCell_New(cell(argument).ptr()));
      return;
    case kStoreDeref:
      return in_.write_cell(cell(argument), pop());
    case kDeleteDeref:
      bound(in_.read_cell(cell(argument)), argument);
      return in_.write_cell(cell(argument), {});
    case kStoreGlobal:
      return in_.ledger.store_item(frame_.globals, name, pop());
    case kDeleteGlobal:
      if (!in_.ledger.contains(frame_.globals, name))
        raise_error(PyExc_NameError, cat("name '", text_of(name), "' is not defined"));
      return in_.ledger.store_item(frame_.globals, name, {});
    case kLoadLocals:
      return push(frame_.names ? frame_.names : frame_.globals);
    case kLoadFromDictOrGlobals: {
      nb::object value = find_name(pop(), name);
      return push(value ? std::move(value) : in_.load_global(frame_, name));
    }
    case kLoadFromDictOrDeref: {
      nb::object value = find_name(pop(), elements(frame_.code->local_names)[argument]);
      return push(value ? std::move(value) : bound(in_.read_cell(cell(argument)), argument));
    }
    case kSetupAnnotations:
      if (!find_name(frame_.names, "__annotations__"_id)) in_.set_item(frame_.names, "__annotations__"_id, nb::dict());
      return;
    case kStoreAttribute:
      take(2);
      return in_.set_attribute(v[1], name, v[0]);
    case kDeleteAttribute:
      return in_.set_attribute(pop(), name, {});
    case kLoadSuperAttribute:
      take(3);
      return push(in_.get_attribute(in_.call(v[0], argument != 0 ? arguments_of(v[1], v[2]) : Arguments()), name));
    case kLoadSpecial: {
      take(1);
      const nb::object method = in_.special(v[0], name);
      if (method) return push(in_.bind(method, v[0], as_handle(in_.class_of(v[0]))));
      raise_error(PyExc_TypeError,
                  cat("'", in_.class_of(v[0])->tp_name, "' object does not support the context manager protocol",
                      name.is("__exit__"_id) ? " (missed __exit__ method)" : ""));
    }
    case kLoadItem:
      take(2);
      return push(in_.get_item(v[0], v[1]));
    case kStoreItem:
      take(3);
      return in_.set_item(v[1], v[2], v[0]);
    case kDeleteItem:
      take(2);
      return in_.set_item(v[0], v[1], {});

    case kUnary:
      return push(in_.unary(name, pop()));
    case kNot:
      return push(boolean(!in_.truth(pop())));
    case kToBool:
      return push(boolean(in_.truth(pop())));
    case kBinary:
      take(2);
      return push(binary(argument, v[0], v[1]));
    case kCompare:
      take(2);
      return push(in_.compare(argument, v[0], v[1]));
    case kIs:
      take(2);
      guard_identity_of_values(v[0], v[1]);
      return push(boolean(in_.identical(v[0], v[1]) == (argument == 0)));
    case kContains:
      take(2);
      return push(boolean(in_.contains(v[1], v[0]) == (argument == 0)));

    case kBuildTuple:
      return push(tuple_of(pop(argument)));
    case kBuildList:
      return push(checked(PySequence_List(tuple_of(pop(argument)).ptr())));
    case kBuildSet:
      take(argument);
      push(nb::set());
      for (const nb::object& item : v) add_to_set(peek(), item);
      return;
    case kBuildMap:
      take(2 * argument);
      push(nb::dict());
      for (size_t i = 0; i < v.size(); i += 2) add_to_dict(peek(), v[i], v[i + 1]);
      return;
    case kBuildConstKeyMap:
      take(argument + 1);
      push(nb::dict());
      for (int i = 0; i < argument; ++i) dict_store(peek(), elements(v.back())[i], v[i]);
      return;
    case kBuildSlice:
      take(argument);
      return push(checked(PySlice_New(v[0].ptr(), v[1].ptr(), argument == 3 ? v[2].ptr() : nullptr)));
    case kBuildString:
      return push(join_strings(pop_unforced(argument)));
    case kListAppend:
      take(1);
      return in_.ledger.append(peek(argument), v[0]);
    case kListExtend:
      for (const nb::object& item : in_.collect(pop())) in_.ledger.append(peek(argument), item);
      return;
    case kListToTuple:
      return push(checked(PyList_AsTuple(pop().ptr())));
    case kSetAdd:
      take(1);
      return add_to_set(peek(argument), v[0]);
    case kSetUpdate:
      take(1);
      if (PyFrozenSet_CheckExact(v[0].ptr()) && !in_.ledger.has_source(v[0]) && is_value(container_keys(v[0]))) {
        peek(argument).attr("update")(v[0]);  // A literal. Adding one by one could order it differently.
        return;
      }
      for (const nb::object& item : in_.collect(v[0])) add_to_set(peek(argument), item);
      return;
    case kMapAdd:
      take(2);
      return add_to_dict(peek(argument), v[0], v[1]);
    case kDictUpdate:
    case kDictMerge:
      take(1);
      return in_.update_dict(peek(argument), v[0], instruction.opcode == kDictMerge);
    case kUnpack:
    case kUnpackStarred:
      v = instruction.opcode == kUnpack ? in_.unpack(pop(), argument, -1)
                                        : in_.unpack(pop(), argument & 255, argument >> 8);
      stack_.insert(stack_.end(), v.rbegin(), v.rend());
      return;
    case kConvert:
      return push(convert(argument, pop()));
    case kFormat:
      v.push_back(argument == 1 ? pop() : nb::borrow(""_id));
      return push(format(pop_unforced(1)[0], v[0]));

    case kJumpIfTrueOrPop:
    case kJumpIfFalseOrPop:
      if (in_.truth(peek()) == (instruction.opcode == kJumpIfTrueOrPop)) return jump_if(true, argument);
      return stack_.pop_back();
    case kGetIterator:
      return push(in_.get_iterator(pop()));
    case kSend: {
      take(1);
      nb::object returned;
      nb::object yielded = in_.send(peek(), v[0], &returned);
      return yielded ? push(std::move(yielded)) : end_iteration(std::move(returned), argument);
    }

    case kMakeFunction:
      return push(checked(PyFunction_New(pop().ptr(), frame_.globals.ptr())));
    case kSetFunctionAttribute:
      return set_function_attribute(argument);
    case kImportName:
      take(2);
      return push(in_.import_module(name, frame_.globals, v[1], nb::cast<int>(v[0])));
    case kImportFrom:
      return push(in_.import_from(peek(), name));

    case kRaise:
      take(argument);
      in_.raise(argument > 0 ? v[0] : nb::handle(), argument > 1 ? v[1] : nb::handle());
    case kReraise:
      in_.unwinding_ = true;  // The failure keeps its first line.
      reraise(pop());
    case kPushException:
      take(1);
      push(in_.handling_->exception ? in_.handling_->exception : nb::none());
      push(v[0]);
      return in_.set_handled_exception(v[0]);
    case kPopException:
      return in_.set_handled_exception(pop());
    case kMatchException:
      take(1);
      for (const nb::object& type : PyTuple_Check(v[0].ptr()) ? in_.collect(v[0]) : v) {
        if (PyExceptionClass_Check(type.ptr())) continue;
        raise_error(PyExc_TypeError, "catching classes that do not inherit from BaseException is not allowed");
      }
      in_.ledger.read_bases(peek().type());
      return push(boolean(PyErr_GivenExceptionMatches(peek().ptr(), v[0].ptr()) != 0));
    case kExitWithException:
      return push_result(nb::object(peek(argument)), arguments_of(peek().type(), peek(), in_.traceback_of(peek())));

    case kGetLength:
      return push(in_.length(peek()));
    case kMatchFlag:
      return push(boolean(PyType_HasFeature(in_.class_of(peek()), argument) != 0));
    case kMatchKeys:
      return push(in_.match_keys(peek(2), peek()));
    case kMatchClass:
      take(3);
      return push(in_.match_class(v[0], v[1], v[2], argument));
    case kUnsupported:
      throw Unsupported(cat("the Python instruction ", opcode_name(argument), " cannot be traced"));
    default:
      FULMEN_FAIL("no rule for internal opcode ", static_cast<int>(instruction.opcode));
  }
}

nb::object Interpreter::evaluate_one(Frame& frame, nb::handle thrown) {
  return Evaluator(*this, frame).run(thrown, {}, thrown ? 0 : 1);
}

nb::object Interpreter::evaluate(Frame& frame, nb::handle thrown, std::span<Frame> callees) {
  if (log == nullptr) return Evaluator(*this, frame).run(thrown, callees);
  log->enter(frame.code_object);
  try {
    nb::object result = Evaluator(*this, frame).run(thrown, callees);
    log->leave(frame.code_object, frame.has_yielded ? "yields" : "returns");
    return result;
  } catch (...) {
    log->leave(frame.code_object, suspended_layout ? "is suspended" : "raises");
    throw;
  }
}

}  // namespace fulmen::interpreter
