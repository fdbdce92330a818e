#include <cmath>

#include "ops/aten/pointwise.h"

namespace fulmen::ops {
namespace {

// The dtype and device keywords, with the given defaults.
TensorType options(const Args& args, DType dtype, Device device = {}) {
  const Arg& layout = args.keyword("layout");
  require(layout.is_none() || layout.as<Foreign>().text == "torch.strided");
  require(args.keyword("pin_memory") != Arg(true));
  if (!args.keyword("dtype").is_none()) dtype = args.keyword("dtype").as<DType>();
  if (!args.keyword("device").is_none()) device = args.keyword("device").as<Device>();
  require(is_basic(dtype));
  return {dtype, device};
}

Shape requested_sizes(const Arg& arg) {
  Shape sizes = arg.shape();
  for (const Expr& size : sizes) require(size >= 0);
  return sizes;
}

Value filled(Builder& b, const TensorType& options, const Shape& sizes, const Arg& number) {
  require(fits(number, options.dtype));
  return full(b, sizes, number, options.dtype, options.device);
}

// Factories that fill with `number`, or with their next argument if it is None.
void define_filled(Registry& r, const std::string& name, const std::string& overload, const Arg& number) {
  r.computed(overload, [number](Builder& b, const Args& args) {
    DType dtype = number.is_none() ? result_type(b, {args[1]}) : b.default_dtype;
    Value result = filled(b, options(args, dtype), requested_sizes(args[0]), args.get(1, number));
    return with_strides(b, result, strides_like(result.type(), args));
  });
  r.computed(name + "_like", [number](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    Value result = filled(b, options(args, x.dtype(), x.device()), x.sizes(), args.get(1, number));
    return with_strides(b, result, strides_like(x.type(), args));
  });
  r.computed("new_" + name, [number](Builder& b, const Args& args) {
    const Value& x = args[0].tensor();
    return filled(b, options(args, x.dtype(), x.device()), requested_sizes(args[1]), args.get(2, number));
  });
}

Value arange(Builder& b, const Args& args) {
  bool has_start = args.positional.size() > 1;
  Arg start = has_start ? args[0] : Arg(0);
  Arg end = args[has_start ? 1 : 0];
  Arg step = args.get(2, 1);
  TensorType type = options(args, result_type(b, {start, end, step}));
  require(start.is<Expr>() && end.is<Expr>() && step.is<Expr>() && type.dtype != DType::kBool);
  Expr span = end.as<Expr>() - start.as<Expr>();
  const Expr& stride = step.as<Expr>();
  int sign = stride > 0 ? 1 : -1;
  require(stride * sign > 0 && span * sign >= 0);
  Term index{b, b.emit_one(prims::kIota, {steps_within(span * sign, stride * sign), type.device})};
  Term scaled = stride == 1 ? index : index * step;
  return (start == Arg(0) ? scaled : scaled + start).to(type.dtype);
}

Value eye(Builder& b, const Args& args) {
  TensorType type = options(args, b.default_dtype);
  Shape sizes = {args[0].as<Expr>(), args.get(1, args[0]).as<Expr>()};
  require(sizes[0] >= 0 && sizes[1] >= 0);
  Term diagonal = Term{b, positions(b, sizes, 0, type.device)}.eq(positions(b, sizes, 1, type.device));
  return with_strides(b, diagonal.to(type.dtype), contiguous_strides(sizes));
}

}  // namespace

void define_factories(Registry& r) {
  define_filled(r, "zeros", "zeros", 0);
  define_filled(r, "ones", "ones", 1);
  define_filled(r, "empty", "empty.memory_format", 0);
  define_filled(r, "full", "full", {});
  r.computed("scalar_tensor",
             [](Builder& b, const Args& args) { return filled(b, options(args, b.default_dtype), {}, args[0]); });
  r.computed("arange arange.start arange.start_step", arange);
  r.computed("eye eye.m", eye);
}

}  // namespace fulmen::ops
