#pragma once

#include <string>

#include "torch/api.h"

// Everything that C++ asks of Python, and through it of PyTorch. `fulmen._bridge` has the same names. They are all
// looked up when it is imported, so that a missing one fails there and not in the middle of a compilation.
namespace fulmen::torch {

// An attribute of `fulmen._bridge`, which is never released.
class Import : public nb::handle {
 public:
  explicit Import(const char* name);
};

template <class Signature>
class Callback;

template <class Result, class... Parameters>
class Callback<Result(Parameters...)> : public Import {
 public:
  using Import::Import;

  Result operator()(Parameters... arguments) const {
    nb::object result = nb::handle::operator()(arguments...);
    if constexpr (std::is_same_v<Result, bool>) {
      return is_true(result);
    } else if constexpr (std::is_same_v<Result, std::string>) {
      return text_of(result);
    } else if constexpr (std::is_integral_v<Result>) {
      return nb::cast<Result>(result);
    } else if constexpr (!std::is_void_v<Result>) {
      return result;
    }
  }
};

struct Bridge {
  // What the Python objects among the parameters and results are.
  using Any = nb::handle;
  using Tensor = nb::handle;
  using Tensors = nb::handle;
  using Sizes = nb::handle;
  using Text = const char*;
  using Object = nb::object;
  using Context = nb::object;  // A context manager, for `Entered`.

  Bridge();

  // Modules, classes and constants.
  Import torch{"torch"};
  Import operators{"operator"};
  Import printing{"printing"};
  Import arrays{"arrays"};
  Import subclasses{"subclasses"};
  Import wrappers{"wrappers"};
  Import tensor_base{"TensorBase"};
  Import tensor_class{"Tensor"};
  Import parameter_class{"Parameter"};
  Import watched_class{"Watched"};
  Import dtype_class{"dtype"};
  Import device_class{"device"};
  Import sym_int{"SymInt"};
  Import sym_float{"SymFloat"};
  Import symbolic_types{"SYMBOLIC_TYPES"};
  Import symbolic_forms{"SYMBOLIC_FORMS"};
  Import array_stand_in{"ArrayStandIn"};
  Import traceable_callable{"TraceableCallable"};
  Import tensor_placeholder{"TENSOR_PLACEHOLDER"};
  Import metadata_attributes{"METADATA_ATTRIBUTES"};
  Import recorded_attributes{"RECORDED_ATTRIBUTES"};
  Import is_rocm{"is_rocm"};

  // Functions that are traced, deferred or passed on, and so are wanted as objects.
  Import getattr{"getattr"};
  Import setattr{"setattr"};
  Import copy{"copy"};
  Import pow{"pow"};
  Import max{"max"};
  Import min{"min"};
  Import floor{"floor"};
  Import ceil{"ceil"};
  Import to_float{"float"};
  Import round_to_float32{"round_to_float32"};
  Import read_data{"read_data"};
  Import read_strides{"read_strides"};
  Import is_contiguous{"is_contiguous"};
  Import truth_of_tensor{"truth_of_tensor"};
  Import assign{"assign"};
  Import assign_data{"assign_data"};
  Import replace_data{"replace_data"};
  Import attach_reruns{"attach_reruns"};
  Import leave_autocast{"leave_autocast"};
  Import write_autocast_settings{"write_autocast_settings"};
  Import call_operator{"call_operator"};
  Import vjp{"vjp"};
  Import vjp_with_graph{"vjp_with_graph"};
  Import vmap_by_rule{"vmap_by_rule"};

  // Errors and warnings.
  Import internal_error{"InternalError"};
  Import transform_error{"TransformError"};
  Import misprediction_error{"MispredictionError"};
  Callback<Object()> second_backward_error{"second_backward_error"};
  Callback<Object()> stop_recomputation_error{"stop_recomputation_error"};
  Callback<void(Text cause, Text file, int line)> raise_capture_error{"raise_capture_error"};
  Callback<void(Text cause, Text file, int line)> warn_of_fallback{"warn_of_fallback"};
  Callback<void(Text reason)> warn_of_failed_capture{"warn_of_failed_capture"};
  Callback<void(Text target)> report_misprediction{"report_misprediction"};
  Callback<void(Any editor, Text name, Any function, Any args, Any kwargs)> reject_call{"reject_call"};
  Callback<std::string(Any function)> name_of{"name_of"};
  Callback<std::string(Any constant)> spell{"spell"};
  Callback<std::string(Any)> describe_tensor{"describe_tensor"};
  Callback<std::string(Text path, Text obstacle)> name_untraceable_tensor{"name_untraceable_tensor"};

  // Real tensors.
  Import dlpack_exchange{"dlpack_exchange"};
  Import requires_grad_descriptor{"requires_grad_descriptor"};
  Import version_descriptor{"version_descriptor"};
  Callback<Object(Tensor)> address_of{"address_of"};
  Callback<Object(Tensor)> tensor_obstacle{"tensor_obstacle"};
  Callback<Object(Tensor)> size_marks{"size_marks"};
  Callback<bool(Tensor)> is_plain_tensor{"is_plain_tensor"};
  Callback<bool(Tensor)> is_aligned{"is_aligned"};
  Callback<bool(Tensor)> is_scratch{"is_scratch"};
  Callback<bool(Tensor)> is_neg{"is_neg"};
  Callback<bool(Tensor)> is_conj{"is_conj"};
  Callback<Object(Sizes, Sizes strides, Any dtype)> empty_strided_cpu{"empty_strided_cpu"};
  Callback<Object(Sizes, Sizes strides, Any dtype)> empty_strided_cuda{"empty_strided_cuda"};
  Callback<Object(Tensor base, Sizes, Sizes strides, Any offset)> reinterpret_tensor{"reinterpret_tensor"};
  Callback<Object(Tensor, Sizes strides)> restride{"restride"};
  Callback<Object(Tensor total, Tensor left, Tensor right)> add_product{"add_product"};
  Callback<void(Tensors)> announce_writes{"announce_writes"};
  Callback<void(Tensors, Any owner)> keep_alive{"keep_alive"};
  Callback<Context(Tensors)> versions_kept{"versions_kept"};

  // Copies that can be put back.
  Import snapshot_tensors{"snapshot_tensors"};
  Import snapshot_operands{"snapshot_operands"};
  Import snapshot_arrays{"snapshot_arrays"};
  Import snapshot_parts{"snapshot_parts"};
  Callback<Object(Any arguments)> generator_restorers{"generator_restorers"};
  Callback<bool(Any restorers, Any others)> same_states{"same_states"};

  // The thread's modes, and the back ends' settings.
  Callback<bool()> is_grad_enabled{"is_grad_enabled"};
  Callback<void(bool)> set_grad_enabled{"set_grad_enabled"};
  Callback<bool()> is_inference_mode_enabled{"is_inference_mode_enabled"};
  Callback<bool()> is_any_autocast_enabled{"is_any_autocast_enabled"};
  Callback<bool()> is_deterministic{"is_deterministic"};
  Callback<bool()> allows_fused_attention{"allows_fused_attention"};
  Callback<int()> get_num_threads{"get_num_threads"};
  Callback<Object()> get_default_dtype{"get_default_dtype"};
  Callback<Object(Text device)> autocast_dtype{"autocast_dtype"};
  Import stance{"STANCE"};
  Import forward_ad_level{"FORWARD_AD_LEVEL"};
  Import is_cuda_initialized{"IS_CUDA_INITIALIZED"};
  Callback<bool()> is_in_bad_fork{"is_in_bad_fork"};
  Callback<bool()> are_functorch_transforms_active{"are_functorch_transforms_active"};
  Callback<bool()> is_jit_tracing{"is_jit_tracing"};
  Callback<int()> function_mode_count{"function_mode_count"};
  Callback<Object()> describe_dispatch_modes{"describe_dispatch_modes"};
  Callback<Object(int gpu)> describe_devices{"describe_devices"};
  Callback<Object()> without_selective_checkpoint{"without_selective_checkpoint"};
  Callback<void(Any default_dtype, Any cpu_autocast, Any cuda_autocast)> set_modes{"set_modes"};
  Callback<Context(bool inference, Any default_dtype, Any cpu_autocast, Any cuda_autocast)> using_modes{"using_modes"};
  Callback<Context()> modes_kept_while_tracing{"modes_kept_while_tracing"};
  Callback<Object()> read_autocast_settings{"read_autocast_settings"};
  Callback<Object()> read_settings{"read_settings"};
  Callback<Object()> read_layout_settings{"read_layout_settings"};
  Callback<Object()> read_library_settings{"read_library_settings"};
  Callback<void(Any settings)> write_settings{"write_settings"};
  Callback<Context(Any settings)> using_settings{"using_settings"};
  Callback<bool(Any settings, Any others)> same_for_kernels{"same_for_kernels"};

  // Recording.
  Callback<Object(Any callable)> classify{"classify"};
  Callback<bool(Any)> is_constant{"is_constant"};
  Callback<bool(Any)> is_array_result{"is_array_result"};
  Callback<Object(Any handler)> recording_mode{"RecordingMode"};
  Callback<int()> dispatch_mode_count{"dispatch_mode_count"};
  Callback<void(int kept)> leave_dispatch_modes{"leave_dispatch_modes"};
  Callback<Object(Sizes, Sizes strides, Any dtype, Any device, bool requires_grad)> make_proxy{"make_proxy"};
  Callback<void(Tensor, Sizes, Sizes strides)> restride_proxy{"restride_proxy"};
  Callback<void(Tensor, Tensor other)> retype_proxy{"retype_proxy"};
  Callback<void(Tensor, bool is_conj, bool is_neg)> set_lazy_bits{"set_lazy_bits"};
  Callback<void(Tensor, bool)> set_proxy_requires_grad{"set_proxy_requires_grad"};
  Callback<std::string(Any result, Any kinds, Tensors operands)> describe_outcome{"describe_outcome"};

  // Operators.
  Callback<Object(Text target)> overload_of{"overload_of"};
  Callback<Object(Text target)> resolve{"resolve"};
  Callback<Object(Text name)> primitive{"primitive"};
  Callback<Object(Text source)> scalar_function{"scalar_function"};
  Callback<Object(Any overload)> describe_operator{"describe_operator"};
  Callback<Object(Sizes, Sizes strides, Any dtype, Any device, bool requires_grad)> operand{"Operand"};
  Callback<Object(Any facts, Any args, Any kwargs, bool with_grad)> infer{"infer"};
  Callback<bool(Text target)> was_mispredicted{"was_mispredicted"};
  Callback<Object(Any device, Any dtype)> drawing_order{"drawing_order"};

  // Autograd.
  Import apply_node{"apply_node"};
  Callback<Object(Tensor, Any base, bool is_returned)> watch{"Watch"};
  Callback<int64_t()> current_graph_task{"current_graph_task"};
  Callback<void(Any function)> at_end_of_backward{"at_end_of_backward"};
  Callback<bool()> keeps_graph{"keeps_graph"};
  Callback<bool()> runs_every_node{"runs_every_node"};
  Callback<Object(Any ctx, Any edges)> edges_not_taken{"edges_not_taken"};
  Callback<Object(Any node)> unobserved_total{"unobserved_total"};
  Callback<Object(Tensor total, Tensor addend)> add_gradients{"add_gradients"};
  Callback<Object()> edges_asked_for{"edges_asked_for"};
  Callback<Object(Any ctx, size_t position)> history_of_output{"history_of_output"};
  Callback<Object(Tensor)> version_alone{"version_alone"};
  Callback<Object(Tensors outputs, Tensors cotangents, Tensors inputs, bool with_graph)> first_gradients{
      "first_gradients"};
  Callback<Object(Any apply, Tensors operands, Tensors histories)> through_real_results{"through_real_results"};
  Callback<Object(Tensor mask, Tensor x, Any rate, Any train)> drop_again{"drop_again"};
  Import skip_op{"skip_op"};
  Callback<Object(Tensor)> history_alone{"history_alone"};
  Callback<Object(Tensor history, Tensor values)> with_history{"with_history"};
  Callback<Object(Tensor)> with_freed_history{"with_freed_history"};
  Callback<bool()> has_saved_tensor_hooks{"has_saved_tensor_hooks"};
  Callback<Object()> saved_tensor_hooks{"saved_tensor_hooks"};
  Callback<Object(Tensor)> pack_saved{"pack_saved"};
  Callback<Object(Any packed)> unpack_saved{"unpack_saved"};
  Callback<Object()> innermost_checkpoint{"innermost_checkpoint"};
  Callback<Object(Any checkpoint, Any attempt, Any function, Any args, Any kwargs)> call_under_checkpoint{
      "call_under_checkpoint"};

  // Devices, CUDA graphs and the profiler.
  Callback<int()> current_cuda_device{"current_cuda_device"};
  Callback<Object(int device)> current_raw_stream{"current_raw_stream"};
  Callback<Context(int device)> using_device{"using_device"};
  Callback<Object(int device)> graph_pool{"GraphPool"};
  Callback<bool(int device)> allocator_suits_graphs{"allocator_suits_graphs"};
  Callback<Object(Tensor)> borrowed{"borrowed"};
  Callback<bool()> is_only_thread{"is_only_thread"};
  Import profiler_state{"profiler_state"};
  Import profiler_range{"ProfilerRange"};
};

// Called once, by `fulmen._bridge`.
void connect_bridge(nb::handle module);

const Bridge& bridge();

}  // namespace fulmen::torch
