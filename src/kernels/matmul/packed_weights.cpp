#include "kernels/matmul/packed_weights.h"

#include <algorithm>

#include "kernels/matmul/products.h"
#include "kernels/matmul/small_products.h"
#include "ops/matrix_product.h"
#include "ops/precision/unpack.h"
#include "ops/tensor.h"
#include "passes/simplify/dce.h"

namespace fulmen::fusion {
namespace {

using namespace ops;

// The kUnpack that a weight comes from, if its rows are then the columns of the product.
const Op* unpacking_of(Value weight, bool is_transposed, const ValueMap<const Op*>& made_by) {
  for (auto maker = made_by.find(weight); maker != made_by.end(); maker = made_by.find(weight)) {
    const Op& op = *maker->second;
    if (op.is(kUnpack)) return is_transposed ? nullptr : &op;
    if (op.is(prims::kPermute)) {
      is_transposed ^= op.args[1].dims()[0] == 1;
    } else if (!op.is(prims::kCopy) && !(op.is(prims::kConvert) && op.args[0].tensor().dtype() == DType::kF32 &&
                                         is_half(op.result().dtype()))) {
      break;
    }
    weight = op.args[0].tensor();
  }
  return nullptr;
}

// The CPU's kernel knows only float32. What is around it fuses with its neighbours.
void append_packed_linear(Builder& b, const Op& product, Args args, const Value& x, const Value& bias) {
  bool is_cuda = x.device().is_cuda();
  Value input = with_strides(b, is_cuda ? x : convert(b, x, DType::kF32), contiguous_strides(x.sizes()));
  bool takes_bias = bias && input.dtype() == x.dtype();
  args.positional.resize(PackedMatrix::kArguments);
  args.positional.insert(args.positional.end(), {input, takes_bias ? bias : Value()});
  Op last = b.draft(kPackedLinear, args);
  if (input.dtype() != x.dtype()) {
    Term wide{b, b.emit_one(kPackedLinear, args)};
    last = b.draft(prims::kConvert, {bias ? wide + wide.of(bias).wide() : wide, x.dtype()});
  }
  last.results = product.results;
  b.append(std::move(last));
}

bool try_packed_linear(Builder& b, const Op& op, const ValueMap<const Op*>& made_by, int architecture) {
  std::optional<MatrixProduct> product = as_plain_product(op);
  if (!product) return false;
  const Value& x = product->left;
  const Value& bias = product->bias;
  const Op* unpacking = unpacking_of(product->right, !product->is_linear, made_by);
  if (unpacking == nullptr || !is_contiguous(op.result().type())) return false;
  if (!suits_packed_kernel(x, architecture) && !suits_packed_warpgroups(x, bias, architecture)) return false;
  append_packed_linear(b.at(op), op, unpacking->args, x, bias);
  return true;
}

Launch unpacking_kernel(const Launch& launch, const Graph& graph) {
  PackedMatrix matrix(launch.op->args);
  Launch kernel = join_launches(Program::kUnpack, {&launch});
  kernel.program.packing = matrix.packing;
  add_windows(kernel, graph, {matrix.codes, matrix.scales, matrix.factor, launch.results[0]});
  return kernel;
}

}  // namespace

Trace multiply_packed_weights(const Trace& trace, const std::function<bool(Device)>& enabled, int architecture) {
  if (std::ranges::none_of(trace.ops, [](const OpRef& op) { return op->is(kUnpack); })) return trace;
  ValueMap<const Op*> made_by = producers(trace);
  Trace result = trace.without_ops();
  Builder b(result);
  for (const OpRef& op : trace.ops) {
    if (op->results.empty() || !enabled(op->result().device()) || !try_packed_linear(b, *op, made_by, architecture))
      b.append(op);
  }
  return eliminate_dead_code(result);
}

void make_decoding_kernels(Launches& launches, const Graph& graph, const Values& outputs,
                           const std::function<bool(Device)>& enabled) {
  fuse_packed_cpu_products(launches, graph, outputs);
  for (Launch& launch : launches) {
    if (launch.op != nullptr && launch.op->is(kUnpack) && enabled(launch.results[0].device()))
      launch = unpacking_kernel(launch, graph);
  }
}

}  // namespace fulmen::fusion
