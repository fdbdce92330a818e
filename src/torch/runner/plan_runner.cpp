#include "torch/runner/plan_runner.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "fusion/kernel.h"
#include "runtime/graph_analysis.h"
#include "runtime/library_product.h"
#include "torch/arguments.h"
#include "torch/bridge.h"
#include "torch/operators.h"
#include "torch/runner/profiler_range.h"
#include "torch/runner/real_strides.h"
#include "torch/users_fault.h"

namespace fulmen::torch {
namespace {

using Step = Plan::Step;

constexpr int64_t kLongKernelElements = 1 << 15;

// Its elements. Loops may read little of an argument, but a product reads all of its weight.
Expr largest_tensor(const Op& kernel) {
  Values tensors = fusion::fusion_of(kernel).instance == nullptr ? Values() : kernel.args.tensors();
  for (const OpRef& op : kernel.body) tensors.push_back(op->result());
  Expr largest = 0;
  for (const Value& tensor : tensors) {
    if (tensor.numel().estimate() >= largest.estimate()) largest = tensor.numel();
  }
  return largest;
}

// Symbolic contiguous strides are products of sizes, but eager's count a size of 0 as 1.
TensorType type_in_call(const TensorType& symbolic, const Numbers& numbers) {
  TensorType type = evaluate(symbolic, numbers);
  if (std::ranges::count(type.sizes, 0) == 0) return type;
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (type.strides[dim] != product({type.sizes.begin() + dim + 1, type.sizes.end()})) return type;
  }
  type.strides = contiguous_strides(type.sizes);
  return type;
}

thread_local size_t corrections = 0;

void note_line(nb::python_error& error, const Op& op) {
  if (op.line.file) error.value().attr("add_note")(cat("Raised by the compiled code for ", op.line).c_str());
}

}  // namespace

size_t layout_corrections() { return corrections; }

void announce_writes(const Tensors& inputs, const std::vector<int>& written) {
  if (written.empty()) return;
  nb::list tensors;
  for (int input : written) tensors.append(inputs[input]);
  bridge().announce_writes(tensors);
}

// The registers of one run.
class PlanRunner::Frame {
 public:
  Frame(const PlanRunner& runner, Tensors inputs, const Numbers& numbers)
      : runner_(runner),
        numbers_(numbers),
        tensors_(std::move(inputs)),
        data_(runner.specs_.size()),
        symbolic_specs_(runner.symbolic_types_.size()) {
    tensors_.resize(runner.specs_.size());
  }

  void execute(size_t position) {
    const Step& step = runner_.plan_.steps[position];
    if (is_profiled_ && !runner_.is_backward_) users_ranges_.move_to(*step.op);
    try {
      execute(step, runner_.prepared_[position]);
    } catch (nb::python_error& error) {
      note_line(error, *step.op);
      throw;
    }
  }

  // Once the first input has been overwritten, nothing may fail for want of memory.
  void allocate_ahead(size_t first) {
    for (const Step& step : std::span(runner_.plan_.steps).subspan(first)) {
      for (size_t i = 0; i < step.destinations.size(); ++i) {
        Device device = step.op->results[i].device();
        if (step.destinations[i] < 0 && (!device.is_cuda() || device == runner_.gpu_))
          tensors_[step.results[i]] = spec(step.results[i]).allocate();
      }
    }
  }

  void execute(size_t position, const Watcher& watcher) {
    if (!watcher) return execute(position);
    watcher(runner_.plan_.steps[position], tensors_, [&] { execute(position); });
  }

  void release(size_t position) {
    for (int index : runner_.plan_.steps[position].released) tensors_[index].reset();
  }

  // Nothing is released until the lanes have joined, since the allocator takes each stream to be on its own.
  void execute(const Batch& batch, nb::handle lanes, const Watcher& watcher) {
    for (size_t i = 0; i < batch.steps.size(); ++i) {
      size_t lane = i - batch.first_parallel;
      bool is_parallel = batch.parallel_count > 1 && i >= batch.first_parallel && lane < batch.parallel_count;
      if (is_parallel) lanes.attr(lane == 0 ? "fork" : "switch")(lane == 0 ? batch.parallel_count : lane);
      execute(batch.steps[i], watcher);
      if (is_parallel && lane + 1 == batch.parallel_count) lanes.attr("join")();
    }
    for (size_t position : batch.steps) release(position);
  }

  // Auxiliary results of library ops may differ from their predicted types, and only go back to the library.
  nb::object output(int index) {
    if (data_[index] == nullptr && tensors_[index].is_valid()) conform(index);
    return tensors_[index];
  }

  Tensors take_registers() { return std::move(tensors_); }

 private:
  friend Resumable;

  void execute(const Step& step, const Prepared& prepared) {
    if (step.kind == Step::kLaunch) {
      launch(step, prepared);
    } else if (step.kind == Step::kView) {
      data(step.args[0]);
      nb::object offset = prepared.offset.is_valid() ? prepared.offset : nb::int_(evaluate(step.offset, numbers_));
      tensors_[step.results[0]] = spec(step.results[0]).view(tensors_[step.args[0]], offset);
    } else if (prepared.call && !(step.product && multiply(step))) {
      Tensors results =
          results_of(prepared.call->op(), (*prepared.call)([&](size_t i) { return tensors_[step.args[i]]; }, numbers_));
      for (size_t i = 0; i < results.size(); ++i) tensors_[step.results[i]] = std::move(results[i]);
      if (prepared.is_predicted && !runner_.has_run_) check_strides(step);
      if (step.op->info->calls_first_argument) check_users_results(step);
      if (!prepared.checked.empty()) check_extrapolation(*step.op, prepared.checked);
    }
  }

  const TensorSpec& spec(int index) {
    int symbolic = runner_.symbolic_type_indices_[index];
    if (symbolic < 0) return runner_.specs_[index];
    std::optional<TensorSpec>& found = symbolic_specs_[symbolic];
    return found ? *found : found.emplace(type_in_call(runner_.symbolic_types_[symbolic], numbers_));
  }

  // A result may be as predicted only because an operand was not, so that is noted too.
  void check_strides(const Step& step) {
    using enum TensorSpec::Fit;
    auto fit = [&](int index) { return spec(index).fit(tensors_[index]); };
    auto is_exact = [&](int index) { return fit(index) == kExact; };
    auto is_usable = [&](int index) { return fit(index) != kOtherType; };
    auto is_wrong = [&](int index) { return is_usable(index) && !is_exact(index); };
    if (!std::ranges::all_of(step.args, is_usable)) return;
    if (std::ranges::all_of(step.args, is_exact) && std::ranges::none_of(step.results, is_wrong)) return;
    auto tensors = [&](const std::vector<int>& registers) {
      Tensors found;
      for (int index : registers) found.push_back(tensors_[index]);
      return found;
    };
    // An auxiliary result that only goes back to the library is not worth another tracing.
    auto matters = [&](int index) {
      auto reads = [&](const Step& other) { return std::ranges::count(other.args, index) > 0; };
      bool is_copied = fit(index) == kOtherLayout && std::ranges::count(runner_.plan_.outputs, index) > 0;
      return is_wrong(index) &&
             (index == step.results[0] || is_copied || std::ranges::any_of(runner_.plan_.steps, reads));
    };
    if (note_real_strides(*step.op, numbers_, tensors(step.args), tensors(step.results)) &&
        std::ranges::any_of(step.results, matters)) {
      ++corrections;
    }
  }

  // As with a library's, the type of an auxiliary result does not matter while only the user's operators read it.
  void check_users_results(const Step& step) {
    for (int index : step.results) {
      auto relies_on_it = [&](const Step& other) {
        return !other.op->info->calls_first_argument && std::ranges::count(other.args, index) > 0;
      };
      if (is_tensor(tensors_[index]) &&
          (spec(index).fit(tensors_[index]) != TensorSpec::Fit::kOtherType ||
           (index != step.results[0] && std::ranges::none_of(runner_.plan_.steps, relies_on_it))))
        continue;
      as_users_code([&] {
        reject(cat(step.op->label, " returned ", bridge().describe_tensor(tensors_[index]),
                   " where its meta function gave ", runner_.plan_.registers[index].type()));
      });
    }
  }

  void check_extrapolation(const Op& op, std::vector<int>& registers) {
    auto is_wrong = [&](int index) { return spec(index).fit(tensors_[index]) == TensorSpec::Fit::kOtherType; };
    if (!runner_.has_run_) std::erase_if(registers, is_wrong);
    if (std::ranges::any_of(registers, is_wrong)) bridge().report_misprediction(op.info->target.c_str());
  }

  // Open while a step runs without PyTorch.
  struct Surroundings {
    Surroundings(const Frame& frame, const Op& op) {
      Device device = op.result().device();
      if (frame.is_profiled_) range.emplace(profiler_range(op));
      if (device.is_cuda() && device != frame.runner_.gpu_) on_device.emplace(bridge().using_device(device.index));
    }
    std::optional<Entered> range, on_device;
  };

  // The first run tries no other algorithms, since loading them would lengthen the first call.
  bool multiply(const Step& step) {
    std::optional<kernels::MatmulProblem> problem = step.product->problem(numbers_);
    if (!problem) return false;
    Surroundings surroundings(*this, *step.op);
    Device device = step.op->result().device();
    buffers_.clear();
    for (int index : step.args) buffers_.push_back(data(index));
    for (int index : step.results) {
      tensors_[index] = step.in_place ? tensors_[step.args[0]] : spec(index).allocate();
      buffers_.push_back(data(index));
    }
    nb::object workspace;
    auto allocate_workspace = [&](size_t bytes) {
      nb::gil_scoped_acquire locked;
      TensorSpec wanted(contiguous_type(DType::kU8, device, {static_cast<int64_t>(bytes)}));
      void* address = nullptr;
      wanted.fit(workspace = wanted.allocate(), &address);
      return address;
    };
    std::span buffers(buffers_);
    LibraryProduct::Call call{buffers.first(step.args.size()), buffers.last(step.results.size()),
                              current_stream(device), runner_.has_run_, allocate_workspace};
    {
      nb::gil_scoped_release unlocked;  // A launch waits if the stream is full.
      if (step.product->launch(*problem, call)) return true;
    }
    for (int index : step.results) {
      tensors_[index].reset();
      data_[index] = nullptr;
    }
    return false;
  }

  void launch(const Step& step, const Prepared& prepared) {
    Surroundings surroundings(*this, *step.op);
    Device device = step.op->result().device();
    buffers_.clear();
    for (int index : step.args) buffers_.push_back(data(index));
    for (size_t i = 0; i < step.results.size(); ++i) {
      int index = step.results[i];
      if (step.destinations[i] >= 0) tensors_[index] = tensors_[step.destinations[i]];
      if (!tensors_[index].is_valid()) tensors_[index] = spec(index).allocate();
      buffers_.push_back(data(index));
    }
    LaunchContext context{.numbers = numbers_};
    bool is_long = evaluate(prepared.elements, numbers_) >= kLongKernelElements;  // Worth letting other threads run.
    if (device.is_cuda()) {
      if (device != stream_device_) stream_ = current_stream(stream_device_ = device);
      context.stream = stream_;
    } else if (is_long) {
      context.threads = bridge().get_num_threads();
    }
    try {
      std::optional<nb::gil_scoped_release> unlocked;
      if (is_long) unlocked.emplace();
      step.kernel->launch(buffers_.data(), context);
    } catch (const KernelFault& fault) {
      PyErr_SetString(fault.exception == "IndexError" ? PyExc_IndexError : PyExc_RuntimeError, fault.what());
      throw nb::python_error();
    }
  }

  // Generated code trusts the types in the trace, but PyTorch does not always give the strides that it predicts.
  bool conform(int index) {
    TensorSpec::Fit fit = spec(index).fit(tensors_[index], &data_[index]);
    if (fit != TensorSpec::Fit::kOtherLayout) return fit != TensorSpec::Fit::kOtherType;
    const Value& value = runner_.plan_.registers[index];
    tensors_[index] = bridge().restride(tensors_[index], to_python(value.strides(), {}, &numbers_));
    return spec(index).fit(tensors_[index], &data_[index]) <= TensorSpec::Fit::kSameLayout;
  }

  void* data(int index) {
    if (data_[index] == nullptr && !conform(index)) {
      const Value& value = runner_.plan_.registers[index];
      FULMEN_FAIL(value.name(), " should be ", value.type(), " but is ", bridge().describe_tensor(tensors_[index]));
    }
    return data_[index];
  }

  const PlanRunner& runner_;
  const Numbers& numbers_;
  Tensors tensors_;
  std::vector<void*> data_;  // Null until a tensor's layout has been checked.
  std::vector<std::optional<TensorSpec>> symbolic_specs_;
  std::vector<void*> buffers_;
  Device stream_device_;
  void* stream_ = nullptr;
  bool is_profiled_ = is_profiling();
  UsersRanges users_ranges_;
};

PlanRunner::PlanRunner(const Trace& trace) : plan_(make_plan(trace)), is_backward_(trace.name == "backward") {
  for (const Value& value : plan_.registers) {
    specs_.emplace_back(value.type());
    auto found = is_symbolic(value.type()) ? std::ranges::find(symbolic_types_, value.type()) : symbolic_types_.end();
    symbolic_type_indices_.push_back(is_symbolic(value.type()) ? static_cast<int>(found - symbolic_types_.begin())
                                                               : -1);
    if (symbolic_type_indices_.back() == std::ssize(symbolic_types_)) symbolic_types_.push_back(value.type());
  }
  for (const Step& step : plan_.steps) {
    Prepared& prepared = prepared_.emplace_back();
    if (step.kind == Step::kCall) {
      prepared.call.emplace(step.in_place ? step.in_place : step.op);
      calls_pytorch_ = true;
      if (step.product) gpu_ = gpu_.value_or(step.op->result().device());
      const auto* prediction = dynamic_cast<const Prediction*>(step.op->attachment.get());
      prepared.is_predicted = prediction != nullptr;
      if (prediction != nullptr && prediction->is_extrapolated) prepared.checked = step.results;
    } else if (step.kind == Step::kView) {
      if (step.offset.is_constant()) prepared.offset = nb::int_(step.offset.value());
    } else if (step.op->result().device().is_cuda()) {
      gpu_ = gpu_.value_or(step.op->result().device());
    } else {
      prepared.elements = largest_tensor(*step.op);
    }
  }
}

void PlanRunner::enter_device(std::optional<Entered>& on_device) const {
  if (gpu_ && bridge().current_cuda_device() != gpu_->index) on_device.emplace(bridge().using_device(gpu_->index));
}

Tensors PlanRunner::run(Tensors inputs, const Numbers& numbers, nb::handle lanes, const Watcher& watcher) const {
  std::optional<Entered> on_device;
  enter_device(on_device);
  // A library's write counts by itself, but perhaps on a view that has a version of its own.
  announce_writes(inputs, plan_.written_inputs);
  Frame frame(*this, std::move(inputs), numbers);
  if (lanes.is_valid()) {
    for (const Batch& batch : batch_steps(plan_)) frame.execute(batch, lanes, watcher);
  } else {
    for (size_t position = 0; position < prepared_.size(); ++position) {
      if (position == plan_.first_final_kernel) frame.allocate_ahead(position);
      frame.execute(position, watcher);
      frame.release(position);
    }
  }
  has_run_ = true;
  Tensors outputs;
  outputs.reserve(plan_.outputs.size());
  for (int index : plan_.outputs) outputs.push_back(frame.output(index));
  return outputs;
}

Tensors PlanRunner::run_steps(std::span<const size_t> positions, Tensors registers, const Numbers& numbers) const {
  Frame frame(*this, std::move(registers), numbers);
  for (size_t position : positions) frame.execute(position);
  return frame.take_registers();
}

Tensors PlanRunner::call(size_t position, const Tensors& args, const Numbers& numbers) const {
  const PreparedCall& call = prepared_[position].call.value();
  return results_of(call.op(), call([&](size_t i) { return args[i]; }, numbers));
}

PlanRunner::Resumable::Resumable(const PlanRunner& runner, Tensors inputs, Numbers numbers)
    : runner_(runner),
      numbers_(std::move(numbers)),
      frame_(std::make_unique<Frame>(runner, std::move(inputs), numbers_)) {}

PlanRunner::Resumable::~Resumable() = default;

void PlanRunner::Resumable::advance(size_t end) {
  std::optional<Entered> on_device;
  runner_.enter_device(on_device);
  std::ranges::fill(frame_->data_, nullptr);  // The code in between may have moved a tensor.
  for (; position_ < end; ++position_) {
    const Step& step = runner_.plan_.steps[position_];
    bool shows_diverted = step.kind == Step::kView && !frame_->tensors_[step.args[0]].is_valid();
    if (auto total = totals_.extract(position_)) {
      bridge().add_product(total.mapped(), frame_->tensors_[step.args[0]], frame_->tensors_[step.args[1]]);
    } else if (!shows_diverted) {
      frame_->execute(position_);
    }
    frame_->release(position_);
  }
  runner_.has_run_ |= position_ == runner_.prepared_.size();
}

nb::object PlanRunner::Resumable::take(int index) {
  frame_->output(index);
  return std::exchange(frame_->tensors_[index], {});
}

void PlanRunner::Resumable::divert(size_t step, nb::object total) { totals_[step] = std::move(total); }

bool PlanRunner::Resumable::fits(int index, nb::handle tensor) {
  return frame_->spec(index).fit(tensor) <= TensorSpec::Fit::kSameLayout;
}

}  // namespace fulmen::torch
