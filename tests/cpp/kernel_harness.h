#pragma once

#include <gtest/gtest.h>

#include <random>

#include "kernel_reference.h"
#include "kernels/template.h"
#include "ops/tensor.h"

namespace fulmen::testing {

// A library op that copies its argument, and so keeps kernels apart.
extern const OpInfo kOpaque;

// A trace under construction, with values for its inputs.
class Sketch {
 public:
  explicit Sketch(Device device = {}) : device(device) {}

  // A symbol, whose example is its value in a run until `numbers` is changed.
  Expr symbol(int64_t example, Range range = {2, kUnbounded});

  // With no elements given, random ones are drawn if it runs.
  ops::Term input(DType dtype, const Shape& sizes, Elements elements = {});
  ops::Term input(const TensorType& type, Elements elements = {});
  ops::Term term(const Value& value) { return {b, value}; }
  void output(const Value& value) { trace.outputs.push_back(value); }

  // Checked by the verifier.
  Trace fused() const;
  int count_kernels() const;

  // The outputs, from kernels. Inputs start `misalignment` elements after an aligned address.
  std::vector<Elements> run(int misalignment = 0);
  std::vector<Elements> run_reference();

  // Whether the two agree to within `tolerance` times the largest element, or exactly if that is 0.
  ::testing::AssertionResult matches_reference(double tolerance = 0, int misalignment = 0);

  Device device;
  Trace trace;
  Builder b{trace};
  Numbers numbers;
  kernels::Options options;

 private:
  ValueMap<Elements> draw_inputs() const;

  ValueMap<Elements> inputs_;
};

// Runs on the CPU and on a GPU, and skips where the device or its compiler is missing.
class OnEachDevice : public ::testing::TestWithParam<Device::Kind> {
 protected:
  void SetUp() override;
  static Device device() { return {GetParam(), 0}; }
};

#define FULMEN_ON_EACH_DEVICE(suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::Values(Device::kCpu, Device::kCuda), \
                           [](const auto& test) { return test.param == Device::kCpu ? "Cpu" : "Cuda"; })

}  // namespace fulmen::testing
