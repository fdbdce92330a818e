#include "fusion/kernel.h"

#include <algorithm>
#include <typeinfo>

#include "base/error.h"
#include "kernels/cpu_writer.h"
#include "kernels/cuda_writer.h"
#include "loops/parameters.h"
#include "loops/scatters.h"

namespace fulmen::fusion {
namespace {

const OpInfo kFusion = {.module = "fusion", .name = "kernel", .family = Family::kFusion};
const OpInfo kWritingFusion = {.module = "fusion", .name = "kernel", .family = Family::kFusion, .effects = kWrites};

struct SymbolicFields final : kernels::Fields {
  void on_size(Expr& size) override { sizes.push_back(&size); }
  void on_program(loops::Program& program) override { programs.push_back(&program); }

  std::vector<Expr*> sizes;
  std::vector<loops::Program*> programs;
};

struct FieldPrinter final : kernels::Fields {
  void on_constant(std::string_view constant) override { text += cat(constant, ", "); }
  void on_size(Expr& size) override { text += cat(size, ", "); }
  void on_program(loops::Program& program) override { text += cat("{\n", loops::print(program), "}, "); }

  std::string text;
};

}  // namespace

const Fusion& fusion_of(const Op& op) {
  const auto* fusion = dynamic_cast<const Fusion*>(op.attachment.get());
  FULMEN_CHECK(fusion != nullptr, op.info->name, " is not a fusion");
  return *fusion;
}

OpRef make_fusion(kernels::Launch launch, const LiftedNumbers& lifted, int number, const kernels::Gpu& gpu) {
  // Nothing else can see the memory that a scatter updates.
  bool scatters = std::ranges::any_of(launch.body, [](const OpRef& op) { return op->is(loops::kScatterInto); });
  launch.program.has_vector_atomics = scatters && launch.program.device.is_cuda() && gpu.has_vector_atomics;
  Op op{.info = launch.destinations.empty() || scatters ? &kFusion : &kWritingFusion,
        .results = launch.results,
        .body = std::move(launch.body),
        .line = launch.line};
  op.args.positional.assign(launch.arguments.begin(), launch.arguments.end());
  op.label = cat(op.result().device().is_cuda() ? "cuda" : "cpu", "_fusion", number);
  auto fusion = std::make_shared<Fusion>();
  fusion->program = std::move(launch.program);
  fusion->instance = std::move(launch.instance);
  fusion->gpu = gpu;
  SymbolicFields fields;
  if (fusion->instance != nullptr) fusion->instance->fields(fields);
  fusion->parameter_values = loops::extract_parameters(fusion->program, fields.sizes, fields.programs);
  for (Expr& value : fusion->parameter_values) value = lifted.restore(value);
  fusion->is_final = launch.is_final;
  fusion->refusals = std::move(launch.refusals);
  for (const Value& result : launch.results) {
    auto found = launch.destinations.find(result);
    fusion->destinations.push_back(found == launch.destinations.end() ? loops::kNone : launch.buffer_of(found->second));
  }
  op.attachment = std::move(fusion);
  return std::make_shared<const Op>(std::move(op));
}

std::string print(const Fusion& fusion) {
  std::string text = loops::print(fusion.program);
  if (fusion.instance == nullptr) return text;
  kernels::Instance& instance = *fusion.instance;
  FieldPrinter printer;
  instance.fields(printer);
  return cat(text, typeid(instance).name(), "(", printer.text, ") for ", kernels::print(fusion.gpu));
}

std::optional<std::type_index> type_with_one_source(const Fusion& fusion) {
  const auto* instance = dynamic_cast<const kernels::CpuInstance*>(fusion.instance.get());
  if (instance == nullptr || !instance->has_one_source()) return std::nullopt;
  return typeid(*instance);
}

codegen::CpuSource emit_cpu(const Fusion& fusion, std::span<const int64_t> parameters) {
  if (fusion.instance == nullptr) return codegen::emit_cpu(fusion.program, parameters);
  return kernels::CpuWriter::emit(dynamic_cast<const kernels::CpuInstance&>(*fusion.instance), parameters);
}

codegen::CudaSource emit_cuda(const Fusion& fusion, std::span<const int64_t> parameters, bool has_aligned_arguments) {
  if (fusion.instance == nullptr) return codegen::emit_cuda(fusion.program, parameters, has_aligned_arguments);
  return kernels::CudaWriter::emit(fusion.program, dynamic_cast<kernels::CudaInstance&>(*fusion.instance), fusion.gpu,
                                   parameters, has_aligned_arguments);
}

}  // namespace fulmen::fusion
