#include "runtime/kernels/bound_kernel.h"

#include "loops/guess.h"

namespace fulmen::kernels {
namespace {

class BoundKernel final : public Kernel {
 public:
  BoundKernel(const Op& op, std::shared_ptr<Backend> backend)
      : backend_(std::move(backend)),
        kept_(fusion::fusion_of(op).program.kept),
        values_(fusion::fusion_of(op).parameter_values),
        likely_(likely_parameters(fusion::fusion_of(op))),
        buffer_count_(fusion::fusion_of(op).program.buffers.size()) {
    if (op.result().device().is_cuda()) return;
    Values arguments = op.args.tensors();
    for (size_t position = 0; position < arguments.size(); ++position) {
      Expr numel = arguments[position].numel();
      if (numel.range().low <= 0) maybe_empty_.emplace_back(position, numel);
    }
  }

  void launch(void* const* buffers, const LaunchContext& context) const override {
    thread_local Numbers parameters;
    parameters.clear();
    for (const Expr& value : values_) parameters.push_back(evaluate(value, context.numbers));
    if (evaluate(kept_, parameters) <= 0) return;
    std::vector<void*> readable;
    for (const auto& [position, numel] : maybe_empty_) {
      if (evaluate(numel, context.numbers) > 0) continue;
      if (readable.empty()) readable.assign(buffers, buffers + buffer_count_);
      readable[position] = cpu_zeros();
    }
    backend_->launch(readable.empty() ? buffers : readable.data(), parameters, context);
  }

  const std::string& source() const override {
    static const std::string kNothing;
    return evaluate(kept_, likely_) <= 0 ? kNothing : backend_->prepare(likely_);
  }

 private:
  std::shared_ptr<Backend> backend_;
  Expr kept_;
  std::vector<Expr> values_;
  Numbers likely_;
  size_t buffer_count_;
  // Outside its mask, a load on the CPU takes the first element of its tensor.
  std::vector<std::pair<size_t, Expr>> maybe_empty_;
};

}  // namespace

std::shared_ptr<const Kernel> bind(const Op& fusion, std::shared_ptr<Backend> backend) {
  return std::make_shared<BoundKernel>(fusion, std::move(backend));
}

Numbers likely_parameters(const fusion::Fusion& fusion) {
  Numbers parameters;
  for (const Expr& value : fusion.parameter_values) parameters.push_back(value.estimate());
  if (evaluate(fusion.program.kept, parameters) > 0) return parameters;
  for (size_t position = 0; position < parameters.size(); ++position) {
    if (parameters[position] == 0) parameters[position] = loops::guess(fusion.parameter_values[position]);
  }
  return parameters;
}

}  // namespace fulmen::kernels
