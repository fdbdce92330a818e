#pragma once

#include <cstdint>

namespace fulmen::driver {

// How the tracer treats one of PyTorch's callables. `fulmen._capture.policy` says which has which.
enum class Policy : uint8_t {
  kUnknown,       // Left to the interpreter.
  kRecord,        // Called on proxies. If that fails, as for kEager.
  kPure,          // Called as it is. The thread's modes count as arguments, since each call is guarded on them.
  kQuery,         // Called again, and guarded, by the prologue.
  kDefer,         // Called by the epilogue.
  kWrapper,       // Its `__wrapped__` is called in its place.
  kEager,         // Called on real tensors between two segments, with a guard on the result.
  kEagerSeeding,  // The same, and it changes a generator.
  kReadSetting,   // kQuery, until the trace has written a setting.
  kWriteSetting,
  kInferenceFlag,  // Gives the tracer's flag, and sets it if given an argument.
  kRefuse,
  kPureOnSizes,        // kPure, and it leaves symbolic numbers symbolic.
  kArray,              // NumPy's. As kEager, and it may change its arguments and generators.
  kFunctionTransform,  // A request to `function_transforms.cpp`.
  kAnswer,             // A question that the tracer answers itself.
  kEagerWriting,       // As kEager, and it changes its arguments.
  kEagerBackward,      // As kEager, and it runs autograd's engine.
  kDisabled,           // Runs for real with no warning. Under `fullgraph`, as kWrapper.
  kOverrideCheck,      // Asks about the overrides of tensor subclasses, or makes such a tensor: see `Subclasses`.
  kScope,              // Enters or leaves a scope that is only simulated: see `OpenScopes`.
};

}  // namespace fulmen::driver
