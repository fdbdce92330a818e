#include "kernels/flash_attention/element_function.h"

#include <algorithm>

#include "codegen/scalar.h"
#include "loops/program_builder.h"
#include "ops/subtrace.h"
#include "passes/autodiff/autodiff.h"
#include "passes/simplify/flatten.h"

namespace fulmen::kernels {
namespace {

using codegen::value_type;
using loops::Instruction;
using loops::value_name;

// Scores come from half types, so what follows from them need not be right to the last bit of a float.
const OpInfo kCheapDiv = {.name = "cheap_div", .scalar = "fm_cheap_div({0}, {1})"};
const OpInfo kCheapTanh = {.name = "cheap_tanh", .scalar = "fm_cheap_tanh({0})"};

// (total, indices, term, x): x, once the term has been added to that element.
const OpInfo kAddToElement = {.module = "prims", .name = "add_to_element", .shape = [](const Args& args) {
                                return std::vector{args[3].tensor().type()};
                              }};

// Turns the ops into instructions of the loop IR, so that they compute what they would in any other kernel.
class Translator {
 public:
  Translator(ElementFunction& result, const Subtrace& function, const Launch& launch, const Graph& graph,
             const std::optional<TiledCopies>& copies) {
    const auto& [trace, parameters, source] = *function.function;
    std::vector<std::string> declarations;
    for (size_t position = 0; position < trace.inputs.size(); ++position) {
      const Value& input = trace.inputs[position];
      if (position < parameters) {
        declarations.push_back(cat(value_type(input.dtype()), " parameter", position));
        ids_[input] = given(input.dtype(), cat("parameter", position));
        if (is_floating(input.dtype())) inexact_.insert(input);
      } else if (const Arg& capture = function.captures[position - parameters]; capture.is_tensor()) {
        Captured& captured =
            tensors_[input] = {cat("tensor", result.tensors.size()), all_dims(capture.tensor().rank())};
        Value read = capture.tensor();
        for (const auto& [tiled, copy] : copies.value_or(TiledCopies())) {
          if (tiled.tensor == capture.tensor()) std::tie(read, captured.dims) = std::pair(copy, tiled.outer_dims());
        }
        result.tensors.push_back({window_of(launch, graph, read), read != capture.tensor()});
      } else {
        ids_[input] =
            given(input.dtype(), cat(capture.is_float() ? "fm_double" : "", "(captured", result.numbers.size(), ")"));
        result.numbers.push_back(capture.is_float() ? capture.as<SymbolicFloat>().bits : capture.as<Expr>());
      }
    }
    for (const OpRef& op : trace.ops) ids_[op->result()] = translate(*op);

    if (copies) declarations.emplace_back("fm_place place");
    result.parameters = join(declarations);
    for (int id = 0; id < std::ssize(program_.instructions); ++id) {
      const Instruction& step = program_.instructions[id];
      std::string text = step.kind == Instruction::kConstant  ? codegen::constant_text(step)
                         : step.kind == Instruction::kCompute ? codegen::compute_text(program_, step)
                                                              : texts_[step.number];
      result.statements.push_back(cat("const ", value_type(step.dtype), " ", value_name(id), " = ", text, ";"));
    }
    result.statements.push_back(cat("return ", value_name(ids_.at(trace.outputs[0])), ";"));
  }

 private:
  int given(DType dtype, std::string text) {
    texts_.push_back(std::move(text));
    return builder_.add({.kind = Instruction::kScalar, .dtype = dtype, .number = std::ssize(texts_) - 1});
  }

  int operand(const Arg& arg, DType dtype) {
    return arg.is_tensor() ? ids_.at(arg.tensor()) : builder_.convert(builder_.constant(arg, math_type(dtype)), dtype);
  }

  std::string element(const Op& op) {
    const Captured& captured = tensors_.at(op.args[0].tensor());
    auto index = [&](int dim) { return value_name(operand(op.args[1].children()[dim], DType::kI64)); };
    return cat(captured.name, "(", join(captured.dims, ", ", index), ")");
  }

  int translate(const Op& op) {
    DType dtype = op.result().dtype();
    bool is_inexact = std::ranges::any_of(op.args.tensors(), [&](const Value& x) { return inexact_.contains(x); });
    if (is_inexact && math_type(dtype) == DType::kF32) inexact_.insert(op.result());
    if (op.is(ops::kElement)) return given(dtype, codegen::from_memory(dtype, element(op)));
    if (op.is(kAddToElement)) {
      auto name = [&](size_t position) { return value_name(ids_.at(op.args[position].tensor())); };
      return given(dtype, cat("(place.add(&", element(op), ", ", name(2), "), ", name(3), ")"));
    }
    if (op.is(prims::kFull)) return operand(op.args[1], dtype);
    if (op.is(prims::kCopy) || op.is(prims::kConvert) || op.is(Family::kView))
      return builder_.convert(ids_.at(op.args[0].tensor()), dtype);
    DType operand_type = op.args.tensors().back().dtype();
    std::vector<int> operands;
    for (const Arg& arg : op.args.positional)
      operands.push_back(operand(arg, op.is(prims::kWhere) ? operand_type : math_type(operand_type)));
    const OpInfo* cheap = op.is(prims::kDiv) ? &kCheapDiv : op.is(prims::kTanh) ? &kCheapTanh : op.info;
    return builder_.compute(inexact_.contains(op.result()) ? *cheap : *op.info, dtype, std::move(operands));
  }

  loops::Program program_;
  loops::ProgramBuilder builder_{program_};
  std::vector<std::string> texts_;
  ValueMap<int> ids_;
  ValueSet inexact_;
  struct Captured {
    std::string name;
    Dims dims;  // Those whose indices it takes.
  };
  ValueMap<Captured> tensors_;
};

}  // namespace

void ElementFunction::write(CudaWriter& out) const {
  out.open("const auto ", name, " = [=](", parameters, ") __attribute__((always_inline))");
  for (size_t position = 0; position < numbers.size(); ++position)
    out.line("const i64 captured", position, " = ", out.number(numbers[position]), ";");
  for (size_t position = 0; position < tensors.size(); ++position) {
    const auto& [tensor, is_tiled] = tensors[position];
    size_t rank = tensor.sizes.size() - (is_tiled ? 3 : 0);
    std::vector<std::string> indices;
    std::string offset = "0";
    for (size_t dim = 0; dim < rank; ++dim) {
      indices.push_back(cat("i64 index", dim));
      if (tensor.strides[dim] != 0) offset += cat(" + index", dim, " * ", out.number(tensor.strides[dim]));
    }
    std::string element = is_tiled ? cat("place.read(", out.pointer(tensor), " + ", offset, ", ", tensor.sizes[rank],
                                         ", ", tensor.sizes[rank + 1], ")")
                                   : cat(out.pointer(tensor), "[", offset, "]");
    out.line("const auto tensor", position, " = [&](", join(indices), ") -> decltype(auto) { return ", element, "; };");
  }
  for (const std::string& statement : statements) out.line(statement);
  out.close();
  out.line(";");
}

bool can_generate(const Subtrace& function) {
  return std::ranges::all_of(function.function->trace.ops, [](const OpRef& op) {
    bool is_simple = op->is(ops::kElement) || op->is(kAddToElement) || op->is(prims::kFull) || op->is(prims::kCopy) ||
                     op->is(Family::kView);
    bool is_computed = op->is(Family::kElementwise) && !op->info->scalar.empty() && op->info->module == "prims";
    return is_basic(op->result().dtype()) && (is_simple || is_computed) && !op->is(prims::kCheckIndex);
  });
}

bool depends_on(const Subtrace& function, size_t parameter) {
  const auto& [trace, parameters, source] = *function.function;
  const Value& input = trace.inputs[parameter];
  auto uses = [&](const OpRef& op) {
    if (!op->is(ops::kElement)) return std::ranges::count(op->args.tensors(), input) != 0;
    auto captured = function.function->captured();
    const Value& tensor =
        function.captures[std::ranges::find(captured, op->args[0].tensor()) - captured.begin()].tensor();
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      if (op->args[1].children()[dim] == Arg(input) && tensor.strides()[dim] != 0) return true;
    }
    return false;
  };
  return trace.outputs[0] == input || std::ranges::any_of(trace.ops, uses);
}

Subtrace derivative_of(const Subtrace& function, const ValueMap<Value>& totals) {
  Trace trace = function.function->trace;
  std::vector<Arg> captures = function.captures;
  ValueMap<Value> total_of;  // Within the function.
  for (size_t capture = 0; capture < function.captures.size(); ++capture) {
    if (!captures[capture].is_tensor() || !totals.contains(captures[capture].tensor())) continue;
    Value total(cat("total", total_of.size()), TensorType{.dtype = DType::kF32});
    total_of[function.function->captured()[capture]] = trace.inputs.emplace_back(total);
    captures.emplace_back(totals.at(function.captures[capture].tensor()));
  }
  // The elements are taken for inputs.
  Trace forward = trace;
  forward.inputs = {trace.inputs[0]};
  std::vector<OpRef> elements;
  std::erase_if(forward.ops, [&](const OpRef& op) {
    if (!op->is(ops::kElement) || !total_of.contains(op->args[0].tensor())) return false;
    forward.inputs.push_back(elements.emplace_back(op)->result());
    return true;
  });
  ValueSet active = values_requiring_grad(forward, {forward.inputs.begin(), forward.inputs.end()});
  Value gradient("gradient", trace.outputs[0].type());
  Trace reverse = differentiate(forward, active, {gradient}, [](Backward&) { throw Declined(); });
  trace.inputs.insert(trace.inputs.begin(), gradient);
  trace.ops.insert(trace.ops.end(), reverse.ops.begin(), reverse.ops.end());
  Builder b(trace);
  Value result = reverse.outputs[0] ? reverse.outputs[0] : ops::full_like(b, gradient, 0);
  for (size_t position = 0; position < elements.size(); ++position) {
    const Args& read = elements[position]->args;
    if (const Value& term = reverse.outputs[1 + position])
      result = b.emit_one(kAddToElement,
                          {total_of.at(read[0].tensor()), read[1], ops::convert(b, term, DType::kF32), result});
  }
  trace.outputs = {result};
  return {make_scalar_function(flatten(trace), function.function->parameters + 1), std::move(captures)};
}

ElementFunction element_function(std::string name, const Subtrace& function, const Launch& launch, const Graph& graph,
                                 const std::optional<TiledCopies>& copies) {
  ElementFunction result{.name = std::move(name)};
  Translator(result, function, launch, graph, copies);  // NOLINT(bugprone-unused-raii)
  return result;
}

}  // namespace fulmen::kernels
