#include "torch/runner/captured_plan.h"

#include <algorithm>

#include "runtime/graph_analysis.h"
#include "torch/bridge.h"

namespace fulmen::torch {

GraphPool::OnDevice::OnDevice(int device) : memory(bridge().graph_pool(device)), turns(device) {}

CapturedPlan::CapturedPlan(const PlanRunner& runner, const Tensors& inputs, const Numbers& numbers,
                           const std::vector<Access>& access, const DrawnTypes& drawn, size_t saved_count,
                           Device device, GraphPool& pool)
    : device_(device), written_(runner.plan().written_inputs) {
  bool is_random = std::ranges::any_of(runner.plan().steps, is_draw);
  has_generator_ = is_random && drawn.empty();
  GraphPool::OnDevice& shared = pool.on(device);
  Tensors given = inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Loan::Token* token = token_of(inputs[i]);
    if (token == nullptr) continue;
    given[i] = token->loan->lender->owners.at(token->place);
    borrowed_from_ = token->loan->lender;
  }
  if (std::shared_ptr<Lender> last = shared.last_lender.lock()) last->owners.clear();
  capture_ = shared.memory.attr("capture")(has_generator_, output_bytes(runner.plan(), numbers, saved_count));
  const Plan& plan = runner.plan();
  std::vector<bool> is_after = steps_after_graph(plan, numbers, saved_count);
  Tensors read_after(plan.registers.size());  // Held, so that no later step takes their memory.
  auto leave_out_some = [&](const Plan::Step& step, Tensors& registers, const std::function<void()>& execute) {
    if (auto position = static_cast<size_t>(&step - plan.steps.data()); is_after[position]) {
      steps_after_.push_back(position);
      for (int index : step.args) read_after[index] = registers[index];
      return;
    }
    if (has_generator_ || !is_draw(step)) return execute();
    draws_.emplace_back(runner, step, registers, drawn);
    capture_.attr("cut")();
  };
  Tensors seen(inputs.size());  // Without the borrowed ones, whose memory is used again.
  Tensors outputs;
  {
    Entered capturing(capture_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (access[i] == Access::kCopied) given[i] = TensorSpec(type_of(inputs[i])).allocate();
      if (access[i] != Access::kBorrowed) seen[i] = given[i];
      if (access[i] == Access::kNone) {
        unread_.push_back(i);
      } else if (ByteRange memory = byte_range(given[i]); size_of(memory) > 0) {
        auto& group = access[i] == Access::kInPlace ? fixed_ : access[i] == Access::kCopied ? copied_ : borrowed_;
        group.push_back({i, memory});
      }
    }
    outputs = runner.run(std::move(given), numbers, capture_, leave_out_some);
  }
  launches_ = leaves(capture_.attr("finish")());
  kernels::prepare_copies(std::max(outputs.size(), copied_.size() + borrowed_.size()), device.index);
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs_.push_back(outputs[i].is_valid() ? describe_output(outputs, i, seen, is_random)
                                             : Output{Output::kMadeAfter, static_cast<size_t>(plan.outputs[i])});
  }
  for (const nb::object& tensor : steps_after_.empty() ? Tensors() : read_after)
    registers_after_.push_back(tensor.is_valid() ? bridge().borrowed(tensor) : tensor);
  lend(outputs, outputs.size() - saved_count, shared);
  ++pool.captures;
}

void CapturedPlan::lend(Tensors& outputs, size_t first, GraphPool::OnDevice& shared) {
  for (size_t i = first; i < outputs.size(); ++i) {
    Output& output = outputs_[i];
    if (output.kind != Output::kCopy || !output.spec || size_of(output.memory) == 0) continue;
    if (!lender_) shared.last_lender = lender_ = std::make_shared<Lender>(Lender{device_, capture_});
    lender_->places.push_back({bridge().borrowed(outputs[i]), *output.spec, output.memory});
    output = {Output::kLent, lender_->owners.size()};
    lender_->owners.push_back(std::move(outputs[i]));
  }
}

CapturedPlan::Output CapturedPlan::describe_output(const Tensors& outputs, size_t index, const Tensors& inputs,
                                                   bool is_random) const {
  const nb::object& output = outputs[index];
  auto position_in = [&](const Tensors& tensors) {
    return static_cast<size_t>(std::ranges::find(tensors, output.ptr(), &nb::object::ptr) - tensors.begin());
  };
  if (size_t input = position_in(inputs); input < inputs.size()) return {Output::kInput, input};
  if (!is_on_gpu(output)) {
    require(output.is_none() || !is_random);  // Attention gives a seed even when it draws nothing.
    return {Output::kConstant, 0, output};
  }
  if (size_t earlier = position_in(outputs); earlier < index) return {Output::kEarlierOutput, earlier};
  TensorType type = type_of(output);
  ByteRange memory = byte_range(output);
  for (const std::vector<Input>* group : {&fixed_, &copied_}) {
    for (const Input& input : *group) {
      if (!memory.overlaps(input.memory) || memory.begin < input.memory.begin || memory.end > input.memory.end)
        continue;
      require(type_of(inputs[input.index]).dtype == type.dtype);
      nb::int_ offset((memory.begin - input.memory.begin) / item_size(type.dtype));
      return {Output::kViewOfInput, input.index, offset, TensorSpec(type)};
    }
  }
  return {Output::kCopy, 0, {}, TensorSpec(type), memory};
}

bool CapturedPlan::accepts(const std::vector<void*>& addresses) const {
  if (has_generator_ && !bridge().is_only_thread()) return false;
  return std::ranges::all_of(fixed_, [&](const Input& input) { return addresses[input.index] == input.memory.begin; });
}

std::vector<kernels::Transfer> CapturedPlan::prepare_inputs(Tensors& inputs,
                                                            const std::vector<void*>& addresses) const {
  for (size_t index : unread_) {
    if (token_of(inputs[index]) != nullptr) inputs[index].reset();
  }
  std::vector<Input> moved = copied_;
  for (const Input& input : borrowed_) {
    const Loan::Token* token = token_of(inputs[input.index]);
    if (token != nullptr && token->loan->is_resident() && token->home().memory.begin == input.memory.begin) {
      inputs[input.index].reset();
    } else {
      moved.push_back(input);
    }
  }
  std::vector<kernels::Transfer> copies;
  for (const auto& [index, memory] : moved) {
    const void* source =
        token_of(inputs[index]) != nullptr ? byte_range(redeem(inputs[index])).begin : addresses[index];
    copies.push_back({source, const_cast<char*>(memory.begin), size_of(memory)});
  }
  redeem_all(inputs);
  return copies;
}

Tensors CapturedPlan::replay(const PlanRunner& runner, Tensors& inputs, const Numbers& numbers,
                             const std::vector<void*>& addresses, GraphPool& pool) const {
  void* stream = current_stream(device_);
  GraphPool::OnDevice& shared = pool.on(device_);
  kernels::Turns& turns = shared.turns;

  // All that may fail for want of memory comes first, since a graph may write to its inputs.
  std::vector<kernels::Transfer> copies_in = prepare_inputs(inputs, addresses);
  if (std::shared_ptr<Loan> earlier = shared.loan.lock()) earlier->evict();
  std::shared_ptr<Loan> loan = lender_ ? std::make_shared<Loan>(lender_, shared.memory, turns) : nullptr;
  shared.loan = loan;
  Tensors results;
  std::vector<kernels::Transfer> copies_out;
  for (const Output& output : outputs_) {
    if (output.kind == Output::kCopy) {
      void* target = nullptr;
      output.spec->fit(results.emplace_back(output.spec->allocate()),
                       &target);  // NOLINT(bugprone-unchecked-optional-access)
      if (size_of(output.memory) > 0) copies_out.push_back({output.memory.begin, target, size_of(output.memory)});
    } else if (output.kind == Output::kMadeAfter) {
      results.emplace_back();
    } else if (output.kind == Output::kLent) {
      results.push_back(loan->issue(output.index));
    } else if (output.kind == Output::kViewOfInput) {
      results.push_back(
          output.spec->view(inputs[output.index], output.object));  // NOLINT(bugprone-unchecked-optional-access)
    } else {
      nb::object same = output.kind == Output::kConstant
                            ? output.object
                            : (output.kind == Output::kInput ? inputs : results)[output.index];
      results.push_back(std::move(same));
    }
  }
  announce_writes(inputs, written_);
  turns.begin(stream);
  kernels::copy_all(copies_in, device_.index, stream);
  launches_[0]();
  try {
    for (size_t i = 0; i < draws_.size(); ++i) {
      draws_[i].run(runner, numbers, device_, stream);
      launches_[i + 1]();
    }
    Tensors registers = steps_after_.empty() ? Tensors() : runner.run_steps(steps_after_, registers_after_, numbers);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (outputs_[i].kind == Output::kMadeAfter) results[i] = registers[outputs_[i].index];
    }
  } catch (...) {
    turns.end(stream);
    throw;
  }
  kernels::copy_all(copies_out, device_.index, stream);
  turns.end(stream);
  ++pool.replays;
  return results;
}

}  // namespace fulmen::torch
