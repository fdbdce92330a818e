#include "driver/stages/segment.h"

#include <algorithm>

#include "base/error.h"
#include "driver/autograd/node.h"
#include "torch/arguments.h"
#include "torch/arrays.h"
#include "torch/bridge.h"
#include "torch/numbers/program_numbers.h"
#include "torch/numbers/scalars.h"
#include "torch/numbers/symbolic_node.h"

namespace fulmen::driver {
namespace {

constexpr size_t kMostSymbolicResults = 1024;

const nb::object& tensor_of(const Segment::Input& input, const Slots& slots) {
  return input.literal.is_valid() ? input.literal : slots[input.slot];
}

// An array, or an object that a trace cannot keep, such as a node of autograd's graph.
bool is_left_open(nb::handle leaf) {
  if (leaf.is_none() || PyLong_Check(leaf.ptr()) || PyFloat_CheckExact(leaf.ptr()) || torch::is_tensor(leaf))
    return false;
  return torch::is_array_result(leaf) || !torch::bridge().is_constant(leaf);
}

int index_in(const Tensors& tensors, nb::handle tensor) {
  auto found = std::ranges::find_if(tensors, [&](const nb::object& other) { return other.is(tensor); });
  return found == tensors.end() ? -1 : static_cast<int>(found - tensors.begin());
}

// The tensors of one run of a segment.
class Places {
 public:
  Places(const Segment& segment, const Slots& slots, const Numbers& numbers, const torch::Modes& modes, Tensors outputs)
      : segment_(segment), slots_(slots), numbers_(numbers), modes_(modes), tensors_(std::move(outputs)) {
    tensors_.resize(tensors_.size() + segment.views.size());
  }

  nb::object& output(size_t index) { return tensors_[index]; }

  const nb::object& at(size_t place) {
    if (place < segment_.inputs.size()) return tensor_of(segment_.inputs[place], slots_);
    size_t index = place - segment_.inputs.size();
    if (tensors_[index].is_valid()) return tensors_[index];
    const Segment::View& view = segment_.views[index + segment_.views.size() - tensors_.size()];
    nb::handle base = at(view.base_place);
    torch::ModeScope scope(modes_, modes_.with_grad(!view.take.op().no_grad));
    nb::object taken = view.take([&](size_t /*operand*/) { return base; }, numbers_);
    return tensors_[index] = torch::results_of(view.take.op(), taken)[0];
  }

  void give_history(Tensors saved) {
    size_t first_view = segment_.inputs.size() + segment_.compiled->output_count();
    auto place = [&](size_t port) { return port < first_view ? port : segment_.view_ports[port - first_view]; };
    CallTensors tensors{
        .at = [&](size_t port) { return at(place(port)); },
        .replace = [&](size_t port, nb::object tensor) { output(port - segment_.inputs.size()) = std::move(tensor); },
        .is_returned =
            [&](size_t port) {
              return std::ranges::count(segment_.results, place(port), &Segment::Result::place) > 0;
            }};
    torch::Modes outer = modes_;
    modes_.grad = true;
    modes_.inference = false;
    torch::ModeScope scope(outer, modes_);
    attach_nodes(std::make_shared<Tape>(segment_.compiled->derivative(), tensors.at, std::move(saved), numbers_),
                 tensors);
    modes_ = outer;
  }

 private:
  const Segment& segment_;
  const Slots& slots_;
  const Numbers& numbers_;
  torch::Modes modes_;  // Those in force.
  Tensors tensors_;     // The outputs, and then the views, which are taken on demand.
};

}  // namespace

bool Segment::accepts(const Slots& slots) const {
  if (written.empty()) return true;
  std::vector<torch::ByteRange> ranges;
  ranges.reserve(inputs.size());
  for (const Input& input : inputs) ranges.push_back(torch::byte_range(tensor_of(input, slots)));
  for (size_t target : written) {
    for (size_t other = 0; other < ranges.size(); ++other) {
      if (other != target && ranges[target].overlaps(ranges[other])) return false;
    }
  }
  return true;
}

int64_t Segment::written_bytes(const Slots& slots) const {
  int64_t bytes = 0;
  for (size_t input : written) {
    torch::ByteRange range = torch::byte_range(slots[inputs[input].slot]);
    bytes += range.end - range.begin;
  }
  return bytes;
}

Tensors Segment::arguments(const Slots& slots) const {
  Tensors tensors;
  tensors.reserve(inputs.size());
  for (const Input& input : inputs) tensors.push_back(tensor_of(input, slots));
  return tensors;
}

void Segment::run(Slots& slots, const Numbers& numbers, const torch::Modes& modes) const {
  Tensors arguments = this->arguments(slots);
  std::optional<torch::Entered> versions_kept;
  if (!unversioned.empty()) {
    nb::list tensors;
    for (size_t input : unversioned) tensors.append(arguments[input]);
    versions_kept.emplace(torch::bridge().versions_kept(tensors));
  }
  Tensors outputs = compiled->run(std::move(arguments), numbers, modes, in_inference_mode);
  versions_kept.reset();
  auto first_saved = outputs.begin() + static_cast<ptrdiff_t>(compiled->output_count());
  Tensors saved(std::make_move_iterator(first_saved), std::make_move_iterator(outputs.end()));
  outputs.erase(first_saved, outputs.end());
  Places places(*this, slots, numbers, modes, std::move(outputs));
  if (compiled->derivative()) places.give_history(std::move(saved));
  for (size_t output : spent) {
    torch::ModeScope scope(modes, modes.with_grad(true));
    places.output(output) = torch::bridge().with_freed_history(places.output(output));
  }
  for (size_t output = 0; hooks.is_valid() && output < compiled->output_count(); ++output)
    torch::bridge().keep_alive(nb::make_tuple(places.output(output)), hooks);
  for (size_t view = 0; view < views.size(); ++view) places.at(inputs.size() + compiled->output_count() + view);
  for (const Result& result : results) slots[result.slot] = places.at(result.place);
}

EagerCall::EagerCall(nb::handle function, nb::handle args, nb::handle kwargs,
                     const std::function<Slot(nb::handle)>& slot_of, const torch::Modes& modes, Effects effects)
    : function_(nb::borrow(function)), modes_(modes), effects_(effects) {
  arguments_ = torch::map_leaves(nb::make_tuple(args, kwargs), [&](nb::handle leaf) {
    if (std::optional<Arg> number = torch::symbolic_from(leaf)) numbers_.push_back(*number);
    if (!torch::is_tensor(leaf)) return nb::borrow(leaf);
    operands_.push_back(slot_of(leaf));
    return nb::borrow(torch::bridge().tensor_placeholder);
  });
}

EagerCall::Outcome EagerCall::run(const Slots& slots, const Numbers& numbers, const torch::Modes& current,
                                  Journal& journal) const {
  Tensors operands;
  auto number = numbers_.begin();
  nb::object arguments = torch::map_leaves(arguments_, [&](nb::handle leaf) {
    if (torch::is_array_stand_in(leaf)) return slots[torch::array_slot(leaf)];
    if (torch::program_number_type(leaf) != nullptr) return torch::python_number(*number++, numbers);
    return leaf.is(torch::bridge().tensor_placeholder) ? operands.emplace_back(slots[operands_[operands.size()]])
                                                       : nb::borrow(leaf);
  });
  if (effects_.mutates) journal.save_operands(function_, arguments[0], operands);
  if (effects_.writes_arrays) journal.save_arrays(arguments);
  if (effects_.is_random) journal.save_generators(torch::leaves(arguments));
  if (effects_.runs_backward) {
    auto has_history = [&](Slot slot) { return !torch::is_true(slots[slot].attr("is_leaf")); };
    if (!journal.keeps_all_tensors() || std::ranges::any_of(outside_tensors, has_history)) journal.give_up();
    Tensors gradients = torch::leaves(arguments[0][0]);
    std::erase_if(gradients, [](const nb::object& gradient) { return gradient.is_none(); });
    journal.save_tensors(gradients);
  }

  Outcome outcome;
  try {
    torch::ModeScope scope(current, modes_);
    outcome.result = checked(PyObject_Call(function_.ptr(), arguments[0].ptr(), arguments[1].ptr()));
    journal.end_draws();
  } catch (const nb::python_error& error) {
    if (torch::is_interruption(error)) throw;
    outcome.exception = nb::borrow(error.value());
    outcome.key = cat("raises ", torch::text_of(nb::repr(outcome.exception)));
    return outcome;
  }
  return outcome_of(std::move(outcome.result), operands);
}

EagerCall::Outcome EagerCall::outcome_of(nb::object result, const Tensors& operands) {
  Outcome outcome{std::move(result)};
  std::vector<nb::object> leaves = torch::leaves(outcome.result);
  nb::list kinds;
  for (const nb::object& leaf : leaves) {
    bool is_symbolic = leaves.size() <= kMostSymbolicResults && torch::can_be_symbolic(leaf);
    is_symbolic = is_symbolic || is_left_open(leaf);
    kinds.append(is_symbolic ? leaf.type() : nb::handle(leaf));
    if (!is_symbolic && (!torch::is_tensor(leaf) || index_in(outcome.parts, leaf) >= 0)) continue;
    outcome.parts.push_back(leaf);
    outcome.operands.push_back(index_in(operands, leaf));
  }
  outcome.key = torch::bridge().describe_outcome(outcome.result, kinds, torch::to_list(operands));
  return outcome;
}

std::vector<Slot> EagerCall::referred_slots() const {
  std::vector<Slot> slots;
  for (const nb::object& leaf : torch::leaves(arguments_)) {
    if (torch::is_array_stand_in(leaf)) slots.push_back(torch::array_slot(leaf));
  }
  return slots;
}

bool EagerCall::is_truth_test() const { return function_.is(torch::bridge().truth_of_tensor); }

std::string EagerCall::name() const { return torch::bridge().name_of(function_); }

}  // namespace fulmen::driver
