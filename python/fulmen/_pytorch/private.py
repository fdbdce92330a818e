"""The private parts of PyTorch that Fulmen calls. The tracer's tables reach those that it intercepts through `C`."""

import contextlib
import functools
import importlib
import inspect
import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

C: Any = torch._C
_guards = C._dynamo.guards

TensorBase = C.TensorBase
OpOverload: Any = torch._ops.OpOverload
OpOverloadPacket: Any = torch._ops.OpOverloadPacket
HigherOrderOperator: Any = torch._ops.HigherOrderOperator
operator_lookups = (type(torch.ops).__getattr__, torch._ops._OpNamespace.__getattr__, OpOverloadPacket.__getattr__)
DispatchKey = C.DispatchKey

# Tensors.
dlpack_exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
empty_strided_cpu = _guards._empty_strided_cpu
empty_strided_cuda = _guards._empty_strided_cuda
reinterpret_tensor = _guards._reinterpret_tensor
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
fake_tensors = importlib.import_module("torch._subclasses.fake_tensor")
make_subclass = torch.Tensor._make_subclass
return_and_correct_aliasing = importlib.import_module("torch.utils._python_dispatch").return_and_correct_aliasing
set_conj, set_neg = C._set_conj, C._set_neg
disabled_torch_function = C._disabled_torch_function_impl
is_functorch_wrapper = C._functorch.is_functorch_wrapped_tensor
is_legacy_batched = C._functorch.is_legacy_batchedtensor
forbid_mutable_data_access = C._set_throw_on_mutable_data_ptr
is_view = TensorBase._is_view
is_zero_tensor = torch._is_zerotensor
assert_async = torch._assert_async
scaled_mm = torch._scaled_mm
addmm_activation = torch._addmm_activation
reshape_in_own_right = torch.ops.aten._unsafe_view.default._op

# CUDA. A build without it has none of these.
current_cuda_device: Any = getattr(C, "_cuda_getDevice", None)
current_raw_stream = getattr(C, "_cuda_getCurrentRawStream", None)
clear_cublas_workspaces: Any = getattr(C, "_cuda_clearCublasWorkspaces", None)
begin_allocating_to_pool: Any = getattr(C, "_cuda_beginAllocateCurrentStreamToPool", None)
end_allocating_to_pool: Any = getattr(
    C, "_cuda_endAllocateToPool", getattr(C, "_cuda_endAllocateCurrentStreamToPool", None)
)
release_pool: Any = getattr(C, "_cuda_releasePool", None)
storage_at: Any = getattr(C, "_construct_storage_from_data_pointer", None)
forbid_data_access = getattr(C, "_set_storage_data_ptr_access_error_msg", None)

# The functions of `C` that wait for a whole GPU, each with the code that calls it.
DEVICE_WIDE_CALLS = {
    name: operator.attrgetter(caller)(torch).__code__
    for name, caller in [
        ("_cuda_synchronize", "cuda.synchronize"),
        ("_cuda_emptyCache", "cuda.empty_cache"),
        ("_accelerator_synchronizeDevice", "accelerator.synchronize"),
        ("_accelerator_emptyCache", "accelerator.empty_cache"),
    ]
    if hasattr(C, name)
}

# Modes.
set_grad_enabled = C._set_grad_enabled
is_any_autocast_enabled = C._is_any_autocast_enabled
is_in_bad_fork = torch.cuda._is_in_bad_fork
function_mode_count = C._len_torch_function_stack
function_mode_at = C._get_function_stack_at
push_function_mode = C._push_on_torch_function_stack
pop_function_mode = C._pop_torch_function_stack
dispatch_mode_count = C._len_torch_dispatch_stack
dispatch_mode_at = C._get_dispatch_stack_at
push_dispatch_mode = C._push_on_torch_dispatch_stack
pop_dispatch_mode = functools.partial(C._pop_torch_dispatch_stack, None)
are_functorch_transforms_active = C._are_functorch_transforms_active
is_jit_tracing = C._is_tracing
are_overrides_enabled = C._is_torch_function_enabled
DisableTorchDispatch = C._DisableTorchDispatch
DisableTorchFunction = C.DisableTorchFunction
DisableTorchFunctionSubclass = C.DisableTorchFunctionSubclass
EnableTorchFunction = C._EnableTorchFunction
ExcludeKeys = C._ExcludeDispatchKeyGuard
InferenceMode = C._InferenceMode
ForceKeys = C._ForceDispatchKeyGuard
SetKeyExcluded = C._SetExcludeDispatchKeyGuard
has_kernel = C._dispatch_has_kernel_for_dispatch_key
has_any_kernel = C._dispatch_has_kernel

# Autograd.
run_backward = torch.autograd.Variable._execution_engine.run_backward
keeps_graph = C._autograd._get_current_graph_task_keep_graph
runs_every_node = torch.autograd._is_checkpoint_valid  # False under `autograd.grad` and `backward(inputs=...)`.
will_run_node = C._will_engine_execute_node
AccumulateGrad = C._functions.AccumulateGrad
_top_saved_tensor_hooks = getattr(C._autograd, "_top_saved_tensors_default_hooks", None)
_PRESERVES_SEVERAL_VERSIONS = "tensors" in torch.autograd._unsafe_preserve_version_counter.__init__.__annotations__
# In earlier versions, freeing what a saved-tensor hook gave back for a leaf removes that leaf's own hooks.
UNPACKING_HARMS_LEAVES = torch.__version__ < "2.11"
are_saved_tensor_hooks_allowed = C._autograd._saved_tensors_hooks_is_enabled
push_saved_tensor_hooks = C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = C._autograd._pop_saved_tensors_default_hooks
FunctionBase = C._FunctionBase
node_class = operator.attrgetter("_backward_cls")
engine_entry = torch.autograd.graph._engine_run_backward
version_descriptor = vars(TensorBase)["_version"]
use_count = TensorBase._use_count
input_metadata = operator.attrgetter("_input_metadata")
node_number = operator.methodcaller("_sequence_nr")
current_graph_task = C._current_graph_task_id
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback

# Optimizers.
foreach_operators = {
    name.removeprefix("_foreach_"): getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")
}
fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
group_by_device_and_dtype = C._group_tensors_by_device_and_dtype
optimizer_number = importlib.import_module("torch.optim.optimizer")._get_value
capture_check = getattr(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", None)
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_

# The profiler.
profiler_state = vars(torch.autograd.profiler)
ProfilerRange = C._profiler._RecordFunctionFast

# torch.func.
transforms_module: Any = importlib.import_module("torch._functorch.eager_transforms")
pytree: Any = importlib.import_module("torch.utils._pytree")
vmap_module: Any = importlib.import_module("torch._functorch.vmap")
INDEXING_MODE = ("torch._dynamo._trace_wrapped_higher_order_op", "TransformGetItemToIndex")

initialize_lazy_module = torch.nn.modules.lazy.LazyModuleMixin._infer_parameters
tensor_types = tuple(torch._tensor_classes)  # Such as `torch.cuda.FloatTensor`.

# What a module's backward hooks do in its forward pass.
backward_hook_setups = (
    torch.utils.hooks.BackwardHook.setup_input_hook,
    torch.utils.hooks.BackwardHook.setup_output_hook,
)


# The namespaces of functions that do nothing but call operators.
operator_namespaces = (C._VariableFunctions, C._nn, C._linalg, C._fft, C._special, C._sparse)

_DYNAMO_WRAPPERS = {
    "_disable_dynamo.<locals>.inner",
    "DisableContext.__call__.<locals>._fn",
    "get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper",
    "_TorchDynamoContext.__call__.<locals>._fn",
    "_TorchDynamoContext.__call__.<locals>.compile_wrapper",
}


def key_set(*keys: Any) -> Any:
    return functools.reduce(operator.or_, map(C.DispatchKeySet, keys))


def schema_of(overload: Any) -> Any:
    return overload._schema


# What reads a part of a schema, which never changes.
schema_getters = [
    member.fget
    for kind in (C.FunctionSchema, C.Argument, C._AliasInfo)
    for member in vars(kind).values()
    if isinstance(member, property)
]


def unwrapped(overload: Any) -> Any:
    """The C function behind an overload, which is quicker to call."""
    return overload._op


def composite_kernel(overload: Any) -> Any:
    return functools.partial(overload._op_dk, DispatchKey.CompositeImplicitAutograd)


def storage_handle(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_kept(tensors: list[torch.Tensor]) -> Any:
    """A context that puts their version counters back."""
    preserving, counted = torch.autograd._unsafe_preserve_version_counter, [x for x in tensors if not x.is_inference()]
    if _PRESERVES_SEVERAL_VERSIONS:
        return preserving(tuple(counted))
    stack = contextlib.ExitStack()
    for tensor in counted:
        stack.enter_context(preserving(tensor))
    return stack


def checkpoint_module() -> Any:
    """In torch 2.5 it takes half a second to import."""
    return importlib.import_module("torch.utils.checkpoint")


def stop_recomputation_error() -> Any:
    return checkpoint_module()._StopRecomputationError


def has_saved_tensor_hooks() -> bool:
    if _top_saved_tensor_hooks is not None:
        return _top_saved_tensor_hooks(False) is not None
    # Before torch 2.8, the only sign of them is that they cannot be forbidden.
    if C._autograd._saved_tensors_hooks_get_disabled_error_message() is not None:
        return False
    try:
        C._autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        C._autograd._saved_tensors_hooks_enable()
    return False


# None where there are none. It runs on every call.
saved_tensor_hooks: Any = (
    functools.partial(_top_saved_tensor_hooks, False)
    if _top_saved_tensor_hooks
    else lambda: has_saved_tensor_hooks() or None
)


def gradient_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The dict of those that see its gradient, and that of those that run after accumulation. Either may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: torch.Tensor, before: Any, after: Any) -> None:
    """Hands autograd those dicts, where they are not None."""
    if before is not None:
        tensor._backward_hooks = before
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def install_hook_dict(tensor: Any, hooks: dict[int, Any]) -> None:
    """Makes it the dict to which `tensor.register_hook` adds."""
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(tensor)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return any(gradient_hooks(tensor))


def sequence_number(node: Any) -> int:
    """A node that was made later has a greater one."""
    return int(node._sequence_nr())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def unsaved_buffers(module: torch.nn.Module) -> list[Any]:
    return [module._buffers.get(name) for name in module._non_persistent_buffers_set]


def local_tensor(distributed: Any) -> Any:
    """A DTensor's own part, outside autograd."""
    return distributed._local_tensor


def distributed_like(model: Any, part: torch.Tensor) -> Any:
    """A DTensor that is divided as `model` is, without the cost of `from_local`."""
    return type(model)(part, model._spec, requires_grad=False)


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def timeout_of(group: Any) -> Any:
    return group._get_backend(group._device_types[0]).options._timeout


def default_device_of(mode: object) -> torch.device | None:
    """The device that a function mode sets, if that is all it does."""
    from torch.utils._device import DeviceContext

    return mode.device if type(mode) is DeviceContext else None


def new_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    class Mode(FakeTensorMode):
        avoid_device_init = False  # Or it makes the whole process believe in a GPU, for which autograd starts a thread.

    mode = Mode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # That cache belongs to the process, and never forgets a size.
    return mode


def is_selective_checkpoint(mode: object) -> bool:
    """Whether it is the dispatch mode by which a checkpoint saves the results of some ops, or hands them back."""
    kind = type(mode)
    return kind.__module__ == "torch.utils.checkpoint" and kind.__name__.startswith("_Cach")


def is_dynamo_wrapper(function: Any) -> bool:
    """Whether all that a function does is to turn torch.compile on or off around its `__wrapped__`."""
    code = function.__code__
    return code.co_qualname in _DYNAMO_WRAPPERS and "__wrapped__" in vars(function)


def is_disabled_by_user(wrapper: Any) -> bool:
    """Whether such a wrapper comes from `torch.compiler.disable`. PyTorch's own only work around Dynamo."""
    is_own = str(wrapper.__module__).partition(".")[0] == "torch" and inspect.isfunction(wrapper.__wrapped__)
    return wrapper.__code__.co_qualname.startswith(("DisableContext", "get_nonrecursive")) and not is_own


def is_dynamo_bookkeeping(function: Any) -> bool:
    """Once it has been used, Dynamo notes each new module, which is no effect of the program."""
    is_tag = function.__qualname__.removeprefix("_") == "GenerationTracker.tag"
    return bool(is_tag and function.__module__.startswith("torch._dynamo"))


def source_function(script_function: Any) -> Any:
    """The Python function that `torch.jit.script` was given."""
    return script_function._torchdynamo_inline


def allocations(profile: Any) -> list[int]:
    """The bytes of each allocation that a profile saw, and the negative of each release, in order."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


_control_flow: Any = importlib.import_module("torch._higher_order_ops")
while_loop = _control_flow.while_loop
generic_associative_scan = importlib.import_module("torch._higher_order_ops.associative_scan").generic_associative_scan
# In these versions no gradient passes through a carry of `scan` whose first value requires none.
SCAN_DETACHES_CARRIES = torch.__version__ >= "2.10" and torch.__version__ < "2.13"
# `scan` and its kin hand their operators to this, where it exists.
dynamo_entries_of_operators = list(filter(None, [getattr(_control_flow.utils, "_maybe_compile_and_run_fn", None)]))


def higher_order_calls(names: Iterable[str]) -> dict[str, Any]:
    """The `__call__` of each such operator that has one of its own."""
    classes = {name: type(torch._ops._higher_order_ops.get(name)) for name in names}
    return {name: vars(kind)["__call__"] for name, kind in classes.items() if "__call__" in vars(kind)}


COMPILED_CALL = "_compiled_call_impl"  # If a module has one, calling the module calls that.

is_exporting: Any = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


# Every call reads these variables, so the extension looks them up itself.
# Each has the names of a module, of a variable in it, and perhaps of its attribute.
STANCE = "torch._dynamo.eval_frame", "_stance", "stance"
FORWARD_AD_LEVEL = "torch.autograd.forward_ad", "_current_level"
IS_CUDA_INITIALIZED = "torch.cuda", "_initialized"


@functools.cache
def inductor_options() -> frozenset[str]:
    return frozenset(importlib.import_module("torch._inductor").list_options())


def library_folders() -> list[str]:
    """Where torch's wheels put NVIDIA's libraries."""
    package = Path(torch.__file__).parent
    return [str(package / "lib"), *map(str, sorted(package.parent.glob("nvidia/*/lib")))]
