// The enums and tables that C++ defines and Python shares.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/number_format.h"
#include "bindings/bindings.h"
#include "driver/tracer/policy.h"

namespace fulmen {
namespace {

void bind_policy(nb::module_& module) {
  using enum driver::Policy;
  nb::enum_<driver::Policy>(module, "Policy")
      .value("UNKNOWN", kUnknown)
      .value("RECORD", kRecord)
      .value("PURE", kPure)
      .value("QUERY", kQuery)
      .value("DEFER", kDefer)
      .value("WRAPPER", kWrapper)
      .value("EAGER", kEager)
      .value("EAGER_SEEDING", kEagerSeeding)
      .value("READ_SETTING", kReadSetting)
      .value("WRITE_SETTING", kWriteSetting)
      .value("INFERENCE_FLAG", kInferenceFlag)
      .value("REFUSE", kRefuse)
      .value("PURE_ON_SIZES", kPureOnSizes)
      .value("ARRAY", kArray)
      .value("FUNCTION_TRANSFORM", kFunctionTransform)
      .value("ANSWER", kAnswer)
      .value("EAGER_WRITING", kEagerWriting)
      .value("EAGER_BACKWARD", kEagerBackward)
      .value("DISABLED", kDisabled)
      .value("OVERRIDE_CHECK", kOverrideCheck)
      .value("SCOPE", kScope);
}

void bind_number_formats(nb::module_& module) {
  nb::enum_<NumberFormat::Element>(module, "ElementKind")
      .value("INTEGER", NumberFormat::kInteger)
      .value("OFFSET_INTEGER", NumberFormat::kOffsetInteger)
      .value("NORMAL_FLOAT", NumberFormat::kNormalFloat)
      .value("FLOAT", NumberFormat::kFloat);
  nb::enum_<NumberFormat::Scale>(module, "ScaleKind")
      .value("FLOAT32", NumberFormat::kFloat32)
      .value("POWER_OF_TWO", NumberFormat::kPowerOfTwo)
      .value("TWO_LEVEL", NumberFormat::kTwoLevel);
  nb::class_<NumberFormat>(module, "NumberFormat")
      .def_ro("name", &NumberFormat::name)
      .def_ro("element", &NumberFormat::element)
      .def_ro("bits", &NumberFormat::bits)
      .def_ro("scale", &NumberFormat::scale)
      .def_ro("block", &NumberFormat::block)
      .def_prop_ro("exponent_bits", [](const NumberFormat& format) { return format.minifloat.exponent_bits; })
      .def_prop_ro("mantissa_bits", [](const NumberFormat& format) { return format.minifloat.mantissa_bits; });
  module.def("number_formats", [] { return std::vector(number_formats().begin(), number_formats().end()); });
  module.attr("PACKING_UNIT") = kPackingUnit;
}

}  // namespace

void bind_constants(nb::module_& module) {
  bind_policy(module);
  bind_number_formats(module);
}

}  // namespace fulmen
