// Gradients and optimizers: assignments to `grad` and `data`, and the questions of `fulmen._capture.backward`.
#include <algorithm>

#include "base/error.h"
#include "driver/tracer/tracer.h"
#include "torch/bridge.h"

namespace fulmen::driver {

using torch::bridge;
using Write = WatchedMemory::Write;

Tracer::Tracer(Segmenter& segmenter, bool fullgraph)
    : segmenter_(segmenter),
      checkpoints_(segmenter),
      backward_(segmenter),
      autocast_settings_(torch::bridge().read_autocast_settings()),
      fullgraph_(fullgraph) {}

// Nothing if the real tensor has the answer.
std::optional<nb::object> Tracer::gradient_of(nb::handle tensor) {
  if (nb::handle assigned = gradients_.find(tensor)) return nb::borrow(assigned);
  if (!is_proxy(tensor)) return std::nullopt;
  return nb::none();
}

void Tracer::assign_gradient(nb::handle tensor, nb::handle gradient) {
  // The real assignment checks one that cannot be traced, such as a sparse one.
  if (!gradient.is_none() && !untraceable_.contains(gradient.ptr()) && !subclasses_.wrappers.contains(gradient) &&
      !subclasses_.wrappers.contains(tensor)) {
    if (!is_tensor(gradient)) throw nb::type_error("assigned grad expected to be a Tensor or None");
    const TensorType& type = type_of(tensor);
    const TensorType& given = type_of(gradient);
    if (gradient.is(tensor) || given.device != type.device || !decide_equal(given.sizes, type.sizes)) {
      PyErr_SetString(PyExc_RuntimeError, "a gradient must be another tensor of the same size, on the same device");
      throw nb::python_error();
    }
    if (given.dtype != type.dtype) throw Unsupported("it assigns a gradient of another dtype");
  }
  gradients_.assign(tensor, gradient);
}

void Tracer::assign_data(nb::handle tensor, nb::handle data) {
  if (!is_tensor(data)) throw nb::type_error("Variable data has to be a tensor");
  bool is_alike = type_of(data).dtype == type_of(tensor).dtype && type_of(data).device == type_of(tensor).device &&
                  decide_equal(type_of(data).sizes, type_of(tensor).sizes) &&
                  decide_equal(type_of(data).strides, type_of(tensor).strides);
  if (!is_alike || segmenter_.is_lazy(proxy_for(data)) || segmenter_.is_lazy(proxy_for(tensor))) {
    call_with_policy(Policy::kEagerWriting, bridge().replace_data, nb::make_tuple(tensor, data), {});
    return;
  }
  segmenter_.watched().note_write(segmenter_.root_of(proxy_for(tensor)), Write::kAssignment);
  data_.assign(tensor, call_with_policy(Policy::kRecord, bridge().read_data, nb::make_tuple(data), {}));
}

const TensorType& Tracer::type_of(nb::handle tensor) {
  if (segmenter_.is_transforming()) throw Unsupported("it assigns to `grad` or `data` inside a function transform");
  return segmenter_.value_of(proxy_for(tensor)).type();
}

// Assignments to `data` wait until one of their tensors is used, so that a loop of them cuts the trace once at most.
void Tracer::settle_data_for(nb::handle arguments) {
  if (data_.empty()) return;
  auto is_waiting = [&](nb::handle leaf) { return data_.find(leaf).is_valid(); };
  if (std::ranges::none_of(torch::leaves(arguments), is_waiting)) return;
  auto [tensors, values] = data_.take();
  call_with_policy(Policy::kEagerWriting, bridge().assign_data, nb::make_tuple(values, tensors), {});
}

void Tracer::defer_state() {
  interpreter::Capture& capture = segmenter_.capture();
  subclasses_.wrappers.defer_waiting_calls();
  for (auto [name, field] : {std::pair("data", &data_), std::pair("grad", &gradients_)}) {
    if (field->empty()) continue;
    auto [tensors, values] = field->take();
    // Nobody will see an inner leaf's gradient. If the epilogue needs the leaf for another reason, it is made real.
    for (size_t i = tensors.size(); field == &gradients_ && i-- > 0;) {
      if (!segmenter_.is_inner_leaf(tensors[i])) continue;
      nb::del(tensors[i]);
      nb::del(values[i]);
    }
    capture.defer(bridge().assign, nb::make_tuple(name, tensors, values));
  }
  if (!checkpoints_.reruns().empty()) capture.defer(bridge().attach_reruns, nb::make_tuple(checkpoints_.reruns()));
  if (segmenter_.settings().differ_from_callers())
    capture.defer(bridge().write_settings, nb::make_tuple(bridge().read_settings()));
  if (nb::object now = torch::bridge().read_autocast_settings(); !now.equal(autocast_settings_))
    capture.defer(torch::bridge().write_autocast_settings, now);
  open_scopes_.defer_entering(capture);
}

nb::object Tracer::answer(nb::handle question, nb::handle args) {
  std::string name = torch::text_of(question.attr("__name__"));
  if (name == "is_tracing") return nb::bool_(true);

  auto strongest_write = [&] { return segmenter_.watched().strongest_write(segmenter_.root_of(args[0])); };
  if (name == "was_written") return nb::bool_(strongest_write() != Write::kNone);
  if (name == "was_written_in_a_trace") return nb::bool_(strongest_write() == Write::kInPlace);
  if (name == "watch") {
    segmenter_.watched().watch(segmenter_.root_of(args[0]), torch::is_true(args[1]));
    return nb::borrow(args[0]);
  }
  if (std::optional<nb::object> answered = checkpoints_.answer(name, args)) return *answered;
  if (segmenter_.is_transforming()) throw Unsupported("it uses autograd or an optimizer inside a function transform");
  if (name == "hook_handles") return hook_handles_;
  if (name == "existed_before") return nb::bool_(segmenter_.proxies().real_behind(args[0]).is_valid());
  if (name == "number_in") return segmenter_.number_in(args[0]);
  if (name == "tensors_requiring_grad") return backward_.tensors_requiring_grad();
  auto is_lazy = [&](nb::handle leaf) { return segmenter_.is_lazy(leaf); };
  if (name == "find_history" && std::ranges::any_of(torch::leaves(args), is_lazy)) return nb::none();
  if (name == "make_leaf") return nb::bool_(!is_lazy(args[0]) && segmenter_.make_leaf(args[0]));
  if (name == "record_graph") return backward_.record_graph(args[0], args[1], args[2], torch::is_true(args[3]));
  if (name == "find_history") return backward_.find_history(args[0], args[1], args[2]);
  FULMEN_CHECK(name == "record_gradients", "the tracer was asked ", name);
  return backward_.record_gradients(args);
}

}  // namespace fulmen::driver
