#pragma once

#include <unordered_map>

#include "driver/tracer/policy.h"
#include "driver/tracer/segmenter.h"

namespace fulmen::driver {

class Tracer;

// Tensors whose `__torch_dispatch__` computes with the tensors that they hold. That method is interpreted, so the trace
// has only the ops beneath it. Autograd sits above the method and differentiates the operator, not those ops. So an
// operator that needs a history is later called for real, and answered with the result that the trace has computed.
class Wrappers {
 public:
  Wrappers(Tracer& tracer, Segmenter& segmenter) : tracer_(tracer), segmenter_(segmenter) {}

  // wrappers.cpp
  void adopt(nb::handle tensor);
  nb::object make(nb::handle args, nb::handle kwargs);  // As `Tensor._make_wrapper_subclass`.
  bool contains(nb::handle object) const { return wrappers_.contains(object.ptr()); }
  nb::object call(nb::handle function, nb::handle args, nb::handle kwargs);
  nb::object attribute(nb::handle wrapper, nb::handle name);  // Null if it is that of a real tensor.
  nb::handle real_of(nb::handle wrapper) const { return wrappers_.at(wrapper.ptr()).real; }  // Or null.

  // wrapper_histories.cpp
  nb::object untracked(nb::object result, nb::handle args);  // Of any call on plain tensors.
  bool has_waiting_histories() const { return has_waiting_histories_ && depth_ == 0; }
  void attach_histories() { realize({}); }
  // Makes the real wrappers for those among `objects`, and the calls that are waiting. Gives the last one's result.
  nb::object realize(const std::vector<nb::object>& objects, bool wants_result = false);
  nb::object after_real_call(const std::vector<nb::object>& operands, nb::handle result);
  std::optional<nb::object> answer(nb::handle question, nb::handle args);  // Those that wrappers have a say in.
  void defer_waiting_calls();
  nb::object recipe(nb::handle wrapper);

 private:
  struct Wrapper {
    nb::object tensor;     // What the program holds. If the trace made it, it has only attributes.
    nb::object outline;    // A proxy with its metadata. Null until one from outside needs it.
    nb::object real;       // Null until the trace has made it for real.
    nb::object arguments;  // That it was made with, or null for one from outside.
    nb::object base;       // The wrapper whose version counter it shares, or null.
    nb::object view;       // The call that makes it a view with no history, or null.
    bool has_views = false;
  };
  struct WaitingCall {
    const char* function;  // Of `fulmen._pytorch.wrappers`.
    nb::object args;
  };
  class Steps;

  Wrapper& at(nb::handle wrapper) { return wrappers_.at(wrapper.ptr()); }
  nb::handle outline_of(nb::handle tensor);
  nb::object outlines_of(nb::handle tree);
  void forget_unreachable();
  nb::object dispatch(nb::handle overload, nb::handle args, nb::handle kwargs);
  void check_tracked_write(nb::handle overload, nb::handle args, nb::handle kwargs, const Tensors& targets);
  nb::object track(nb::handle overload, nb::handle args, nb::handle kwargs, nb::object result, bool mutates);
  void note_views(nb::handle overload, nb::handle args, nb::handle kwargs, nb::handle result, bool is_tracked);
  void note_write(nb::handle target);

  Tracer& tracer_;
  Segmenter& segmenter_;
  std::unordered_map<PyObject*, Wrapper> wrappers_;
  std::vector<nb::handle> from_outside_;
  std::vector<nb::handle> made_;  // In order.
  std::vector<WaitingCall> waiting_;
  bool has_waiting_histories_ = false;
  int depth_ = 0;  // Of calls of `__torch_dispatch__`.
};

}  // namespace fulmen::driver
