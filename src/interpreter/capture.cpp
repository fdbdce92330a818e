#include "interpreter/capture.h"

#include "interpreter/interpreter.h"
#include "interpreter/ledger/rebuild.h"

namespace fulmen::interpreter {

struct Capture::State : Interpreter {
  using Interpreter::Interpreter;
};

Capture::Capture(TensorTracer& tracer, nb::dict lookasides, InterpreterLog* log)
    : state_(std::make_unique<State>(tracer, lookasides)) {
  state_->log = log;
}

Capture::~Capture() = default;

nb::object Capture::run(nb::handle callable, nb::handle args, nb::handle kwargs) {
  return state_->run(callable, args, kwargs);
}

nb::object Capture::resume(const StackLayout& layout, nb::handle values) {
  return state_->resume_stack(layout, values);
}

void Capture::set_overseer(Overseer& overseer) { state_->ledger.overseer = &overseer; }

std::vector<Site> Capture::sites() const { return state_->sites(); }

const Frame* Capture::frame() const { return state_->frame(); }

uint64_t Capture::instruction_count() const { return state_->step_count(); }

void Capture::set_stop(Stop stop) { state_->stop = std::move(stop); }

const std::shared_ptr<const StackLayout>& Capture::suspended_layout() const { return state_->suspended_layout; }

const std::vector<Position>& Capture::positions() const { return state_->positions; }

bool Capture::is_in_unresumable_program() const { return state_->is_in_unresumable_program(); }

void Capture::recall(const Prologue& prologue, const Slots& slots) { state_->ledger.recall(prologue, slots); }

void Capture::add_outcome(nb::handle object, Slot slot) { state_->ledger.add_outcome(object, slot); }

Prologue Capture::take_prologue() { return state_->ledger.take_prologue(Interpreter::active() == state_.get()); }

Epilogue Capture::make_epilogue(nb::handle result) {
  return build_epilogue(state_->ledger, state_->tracer, state_->fstrings, result, state_->suspended_layout != nullptr);
}

void Capture::defer(nb::handle callable, nb::handle args) {
  Arguments arguments;
  for (nb::handle argument : args) arguments.positional.push_back(nb::borrow(argument));
  if (!is_constant(callable)) state_->ledger.anchor(callable);
  state_->ledger.defer(callable, std::move(arguments));
}

void Capture::fill(Slots& slots) const { state_->ledger.fill(slots); }

void Capture::roll_back() { state_->ledger.roll_back(); }

size_t Capture::effect_count() const { return state_->ledger.effects().size(); }

bool Capture::has_effects(size_t begin, size_t end) const {
  std::span effects = std::span(state_->ledger.effects()).subspan(begin, end - begin);
  return std::ranges::any_of(effects, [](const Effect& effect) { return effect.kind != Effect::Kind::kCancelled; });
}

bool Capture::is_in_user_code() const { return state_->frame() != nullptr && !state_->frame()->code->is_library; }

std::optional<Ticket> Capture::first_ticket() { return state_->ledger.first_ticket(); }

size_t Capture::operation_count() const { return state_->ledger.operation_count(); }

Slot Capture::new_slot() { return state_->ledger.new_slot(); }

Slot Capture::slot_count() const { return state_->ledger.slot_count(); }

SourceLine Capture::user_line() const { return state_->user_line(); }

}  // namespace fulmen::interpreter
