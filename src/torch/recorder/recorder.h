#pragma once

#include <exception>

#include "ir/builder.h"
#include "passes/aliases.h"
#include "torch/operators.h"
#include "torch/recorder/extrapolate.h"

namespace fulmen::torch {

// Turns calls of PyTorch on proxies into ops, through a dispatch mode.
class Recorder {
 public:
  explicit Recorder(Trace& trace);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  virtual ~Recorder();

  // Calls `function` with the mode on. If the call cannot be recorded, for instance because it needs a tensor's
  // values or raises, nothing is appended and the result is null.
  // With `with_autograd`, PyTorch tracks gradients itself and the recorder does not.
  nb::object record(nb::handle function, nb::handle args, nb::handle kwargs, bool with_autograd = false);

  // The same, but if PyTorch cannot make the call with symbols, they are pinned and it is tried again.
  nb::object record_or_pin(nb::handle function, nb::handle args, nb::handle kwargs, bool with_autograd = false);

  // The mode's handler.
  nb::object dispatch(nb::handle overload, nb::handle args, nb::handle kwargs);

  nb::object make_proxy(const Value& value);
  bool is_proxy(nb::handle object) const { return proxies_.contains(object.ptr()); }
  bool is_lazy(nb::handle object) const;  // Whether it is a proxy that is lazily conjugated or negated.
  const Value& value_of(nb::handle proxy) const;
  Builder& builder() { return builder_; }

  // Makes the first op with this op's record give this op's results instead of being recorded.
  void reuse(const Op& op) { reused_ = &op; }

 protected:
  // The value that stands for a tensor literal, which must not be written to.
  virtual Value literal(nb::handle tensor);

  // `tensor.data`, which the dispatcher shows as a plain `detach`.
  nb::object record_data(nb::handle proxy);

  // Whether a root that the recorder did not compute may be written in this trace, perhaps through its `data`.
  virtual bool allow_input_write(const Value& /*input*/, bool /*through_data*/) { return false; }

  // Whether a proxy may be made to stand for another value, as by `unsqueeze_`.
  virtual bool allow_rebinding(nb::handle /*proxy*/) { return true; }

  // Whether a call that gives a view where the layout allows it may copy at these symbolic sizes. If not, it raises.
  virtual bool allow_layout_copy(const Value& /*source*/, const Value& /*copy*/) { return true; }

  // Whether a lazily conjugated or negated view may be taken or read.
  virtual bool allow_lazy_views() { return false; }

  // It may decline the op.
  virtual void before_op(const Operator& /*op*/, const Args& /*args*/) {}
  virtual void before_write(const Value& /*root*/) {}
  virtual void on_new_proxy(nb::handle /*proxy*/) {}

  void rebind(nb::handle proxy, const Value& value);  // Of the same type.
  void retype(nb::handle proxy, const Value& value);  // Of any type.
  void set_lazy_bits(nb::handle proxy, bool is_conj, bool is_neg);
  void set_requires_grad(nb::handle proxy, bool requires_grad);
  bool is_computed(const Value& value) const { return computed_.contains(value); }
  void forget(nb::handle proxy) { proxies_.erase(proxy.ptr()); }

  // Appends the ops that `build` makes, and follows their views, gradients and writes.
  void commit(const std::function<void()>& build);

  // Treats every existing value as an input from here on.
  void start_afresh();

  Aliases aliases_;
  ValueSet active_;  // The values that require a gradient.

  // Of the last `record`, whether or not it succeeded.
  bool saw_mutation_ = false;
  bool saw_randomness_ = false;
  bool saw_value_read_ = false;
  bool saw_metadata_change_ = false;
  bool saw_unknown_sizes_ = false;

 private:
  struct Proxy {
    nb::object object;
    Value value;
  };

  nb::object record_op(nb::handle overload, nb::handle args, nb::handle kwargs);
  nb::object record_users_operator(nb::handle symbol, nb::handle args, nb::handle kwargs);
  nb::object record_literal(nb::handle tensor);
  Args with_constants_moved(const OpInfo& known, const Args& args);
  std::optional<Values> try_known(const OpInfo* known, const Args& args);
  nb::object record_composite(const Operator& op, const Args& args, const std::function<nb::object()>& record_body);
  nb::object record_decomposition(const Operator& op, nb::handle function, nb::handle args, nb::handle kwargs);
  nb::object record_in_place(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs);
  nb::object record_metadata_change(const Operator& op, const Args& args, nb::handle proxy);
  Extrapolation infer_results(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs);
  nb::object record_opaque(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs);
  bool concerns_lazy_views(const Operator& op, nb::handle python_args, nb::handle kwargs) const;
  nb::object record_with_lazy_views(nb::handle overload, const Args& args, nb::handle python_args, nb::handle kwargs);
  nb::object record_lazy_view(const Operator& op, const Args& args, nb::handle python_args, nb::handle kwargs);

  void follow_layout_copy(const Operator& op, const Value& source, const Value& result);
  void follow(const OpRef& op);
  void follow_write(const Op& write);

  Builder builder_;
  nb::object mode_;
  std::unordered_map<PyObject*, Proxy> proxies_;
  ValueSet computed_;
  ValueMap<Arg> constants_;  // The CPU tensors that are known to hold one number.
  Value just_made_;          // The last root made by the call being recorded.
  Value last_copy_;
  const Op* reused_ = nullptr;
  bool tracks_gradients_ = true;
  bool is_autocast_live_ = false;
  bool has_lazy_views_ = false;
  bool gives_views_ = true;  // Every open decomposition may, so a view made here may reach the program.
  int depth_ = 0;            // Of decompositions.
  int escapes_ = 0;  // Counts what a composite's body may not do: use a literal or a lazy view, or rebind a proxy.

  bool has_raised_ = false;  // PyTorch did, and not because the recorder declined.

  // Both outlast C++ code of PyTorch that swallows exceptions.
  bool is_declined_ = false;
  std::exception_ptr failure_;
};

}  // namespace fulmen::torch
