// Ending a piece of a call before an instruction, and beginning one there.
#include <utility>

#include "interpreter/direct.h"
#include "interpreter/ledger/iterators.h"

namespace fulmen::interpreter {
namespace {

// Outermost first.
std::vector<Frame*> frames_up_to(Frame* innermost) {
  std::vector<Frame*> frames;
  for (Frame* frame = innermost; frame != nullptr; frame = frame->caller) frames.push_back(frame);
  std::ranges::reverse(frames);
  return frames;
}

bool is_at(const Frame* frame, const Position& position) {
  for (auto steps = position.steps.rbegin(); steps != position.steps.rend(); ++steps, frame = frame->caller) {
    if (frame == nullptr || frame->steps != *steps) return false;
  }
  return frame == nullptr;
}

// Whether the frame may come to read a variable before it assigns to it.
bool may_read(const Frame& frame, int variable) {
  using enum Opcode;
  const std::vector<Instruction>& instructions = frame.code->instructions;
  std::vector<bool> is_seen(instructions.size());
  // A frame that is making a call may go on in the handler around that.
  std::vector<size_t> open{frame.next, std::max<size_t>(frame.next, 1) - 1};
  while (!open.empty()) {
    const size_t index = open.back();
    open.pop_back();
    if (index >= instructions.size() || is_seen[index]) continue;
    is_seen[index] = true;
    const auto& [opcode, argument, name, offset, handler, line, relay] = instructions[index];
    if (handler >= 0) open.push_back(frame.code->handlers[handler].target);
    if (opcode >= kLoadFast && opcode <= kMakeCell && argument == variable) {
      if (opcode != kStoreFast) return true;
      continue;
    }
    if (opcode >= kJump && opcode <= kSend && opcode != kGetIterator) open.push_back(argument);
    if (opcode != kJump && opcode != kReturn && opcode != kRaise && opcode != kReraise) open.push_back(index + 1);
  }
  return false;
}

// Pieces are cached by which variables are bound. So that a loop's first turn shares those of the others, each variable
// that nothing can find unbound gets a value.
void bind_dead_variables(Frame& frame) {
  const nb::handle names = reinterpret_cast<PyCodeObject*>(frame.code_object.ptr())->co_names;
  for (const nb::handle name : {"locals"_id, "vars"_id, "dir"_id, "eval"_id, "exec"_id}) {
    if (PySequence_Contains(names.ptr(), name.ptr()) == 1) return;
  }
  for (int variable = 0; variable < std::ssize(frame.locals); ++variable) {
    if (!frame.locals[variable] && !may_read(frame, variable)) frame.locals[variable] = nb::none();
  }
}

Site site_of(const Frame& frame) {
  using enum Opcode;
  const std::vector<Instruction>& instructions = frame.code->instructions;
  const size_t running = std::max<size_t>(frame.next, 1) - 1;
  const Opcode opcode = instructions[running].opcode;
  const std::string name = text_of(reinterpret_cast<PyCodeObject*>(frame.code_object.ptr())->co_name);
  const bool is_call = opcode == kCall || opcode == kCallKeywords || opcode == kCallUnpacked;
  Site site{.instruction = frame.site(running),
            .frame = frame.digest,
            .stage = frame.stage,
            .is_resumable = frame.is_resumable,
            .can_stop = frame.is_resumable && frame.steps > 0,
            .is_call = is_call,
            .makes_value = is_call || opcode == kGetIterator || opcode == kBinary || opcode == kListToTuple,
            .is_program = !frame.code->is_plumbing && (!frame.code->is_library || name == "forward"),
            .has_loop = std::ranges::count(instructions, kGetIterator, &Instruction::opcode) > 0,
            .is_function = !frame.code->is_plumbing && !name.ends_with("comp>") && name != "<genexpr>"};
  for (size_t i = 0; i < running; ++i) {
    if (instructions[i].opcode == kForIterator && std::cmp_less(running, instructions[i].argument))
      site.loops.push_back(frame.site(i));
  }
  return site;
}

}  // namespace

std::vector<Site> Interpreter::sites() const {
  std::vector<Site> found;
  for (const Frame* frame = frame_; frame != nullptr; frame = frame->caller) found.push_back(site_of(*frame));
  return found;
}

void Interpreter::suspend_if_due() {
  if (!frame_->is_resumable || (stop->position && !is_at(frame_, *stop->position)) || !stop->is_due()) return;
  FrameStack stack;
  stack.handled = handled_exception();
  for (Frame* frame : frames_up_to(frame_)) {
    Frame& kept = stack.frames.emplace_back(*frame);
    frame->stack.clear();
    bind_dead_variables(kept);
    for (size_t place = 0; place < std::min<size_t>(kept.stack.size(), Frame::kMostLoopPlaces); ++place) {
      if ((kept.loops >> place & 1) != 0) kept.stack[place] = as_recipe(ledger, std::move(kept.stack[place]));
    }
  }
  suspended_layout = std::make_shared<const StackLayout>(stack.layout());
  throw Suspended{stack.take_values()};
}

void Interpreter::note_positions() {
  if (std::exchange(has_noted_positions_, true)) return;
  std::vector<Frame*> frames = frames_up_to(frame_);
  for (const Frame* frame : frames) {
    if (!frame->is_resumable && !frame->code->is_library) note_refusal_inside(*frame->code);
  }
  std::erase_if(frames, [](const Frame* frame) { return !frame->is_resumable; });
  if (!frames.empty() && frames.back()->steps == 0) frames.pop_back();  // It has only just been called.
  bool is_inside_library = true;
  // A frame that was resumed in the middle of a call cannot go back to before that.
  for (; !frames.empty() && frames.back()->steps > 0; frames.pop_back()) {
    const Frame& frame = *frames.back();
    is_inside_library &= frame.code->is_plumbing && frame.caller != nullptr && frame.caller->steps > 0;
    Position& position = positions.emplace_back(Position{{}, frame.stage, user_line(&frame), is_inside_library});
    for (const Frame* each : frames) position.steps.push_back(each->steps);
    --position.steps.back();
  }
}

nb::object Interpreter::resume_stack(const StackLayout& layout, nb::handle values) {
  return run_to_end([&] {
    FrameStack stack(layout, elements(ledger.add_unread(values, layout.value_names())));
    for (Frame& frame : stack.frames) {
      ledger.read_if_unread(frame.function);
      function_field(frame.function, "__globals__"_id);
    }
    stack.bind_code();
    return result_of(stack.frames[0], evaluate(stack.frames[0], {}, std::span(stack.frames).subspan(1)));
  });
}

nb::object Interpreter::result_of(const Frame& frame, nb::object returned) {
  if (frame.link != Link::kInitializer) return returned;
  check_initializer_result(returned);
  return frame.instance;
}

bool Interpreter::is_in_unresumable_program() const {
  for (const Frame* frame = frame_; frame != nullptr && !frame->is_resumable; frame = frame->caller) {
    if (!frame->code->is_library) return true;
  }
  return false;
}

}  // namespace fulmen::interpreter
