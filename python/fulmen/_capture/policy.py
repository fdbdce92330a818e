"""How the tracer treats each of PyTorch's callables and tensor attributes."""

import _random
import functools
import numbers
import random
import types
import typing
from typing import Any

import torch

from fulmen._autograd import engine
from fulmen._C import ClosedTrace, Policy
from fulmen._capture import (
    backward,
    checkpoints,
    control_flow,
    copies,
    flex_attention,
    function_transforms,
    legacy,
    lookasides,
    optimizers,
    pydantic_models,
    scopes,
    subclasses,
    subgraphs,
    triton_kernels,
    user_autograd,
)
from fulmen._ops import collectives, vmap
from fulmen._ops.users_code import TraceableCallable
from fulmen._pytorch import arrays, private, settings, watched, wrappers
from fulmen._pytorch.private import C, TensorBase

METADATA_ATTRIBUTES = frozenset(
    {"shape", "dtype", "device", "layout", "ndim", "itemsize", "names", "requires_grad"}
    | {name for name in vars(TensorBase) if name.startswith("is_") and name != "is_leaf"}
)
RECORDED_ATTRIBUTES = frozenset({"T", "H", "mT", "mH", "real", "imag", "nbytes"})

_CONSTANT_TYPES = (
    numbers.Number | str | bytes | range | types.NoneType | types.EllipsisType | types.NotImplementedType,
    torch.autograd.function.FunctionMeta | legacy.TensorType | private.OpOverload | ClosedTrace,
    torch.dtype | torch.device | torch.layout | torch.memory_format | torch.Generator | random.Random,
)

_NAMES = {
    Policy.PURE: {
        type(typing.ClassVar): "__getitem__",  # As in `cast(Union[...], x)`, all over PyTorch.
        torch: "device finfo iinfo promote_types can_cast get_default_dtype is_grad_enabled is_autocast_enabled "
        "set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled is_autocast_cpu_enabled "
        "get_autocast_dtype get_autocast_cpu_dtype get_autocast_gpu_dtype is_autocast_cache_enabled",
        private.FunctionBase: "__new__",
        subclasses: "written_arguments",
        torch.cuda.amp.common: "amp_definitely_not_available",
        C: "_infer_size _set_grad_enabled _set_default_dtype "
        "_is_any_autocast_enabled _is_autocast_available _get_tracing_state "
        "_is_tracing _are_functorch_transforms_active _len_torch_dispatch_stack _is_torch_function_mode_enabled "
        "_get_privateuse1_backend_name _log_api_usage_once _autocast_supported_devices "
        "_dispatch_tls_is_dispatch_key_included _dispatch_tls_is_dispatch_key_excluded _get_dispatch_mode "
        "_len_torch_function_stack",
    },
    Policy.PURE_ON_SIZES: {torch: "Size", torch.Size: "__getitem__ __add__ __radd__ __mul__ __rmul__ __repr__"},
    Policy.QUERY: {
        torch: "get_num_threads get_default_device is_anomaly_enabled are_deterministic_algorithms_enabled "
        "get_float32_matmul_precision",
        torch.cuda: "is_available is_bf16_supported is_initialized current_device device_count get_device_capability "
        "get_device_name is_current_stream_capturing",
        torch.amp.autocast_mode: "is_autocast_available",
        torch.distributed: "is_available is_initialized get_rank get_world_size",
        torch.backends.cudnn: "version is_available",
        torch.backends.cpu: "get_cpu_capability",
        torch.backends.cuda: "is_built",
        torch.backends.mkl: "is_available",
        torch.backends.mkldnn: "is_available",
        torch.backends.mps: "is_available is_built",
        torch.mtia: "is_available",
        torch.xpu: "is_available",
        getattr(torch, "accelerator", None): "current_accelerator is_available device_count current_device_index",
        collectives: "refresh",
        pydantic_models: "is_declarative",
        engine: "has_real_hooks has_settings_of_its_own is_watched_by_autograd",
    },
    Policy.EAGER: {
        TensorBase: "storage_offset data_ptr is_inference is_pinned tolist",
        torch.Tensor: "__repr__ __format__",
        torch: "is_inference initial_seed Generator",
        torch.cuda: "synchronize",
        engine: "latest_first hook_site",
        copies: "copy_storage",
        pydantic_models: "validate",
        subgraphs: "run",
    },
    Policy.EAGER_SEEDING: {
        torch.random: "manual_seed get_rng_state set_rng_state",
        torch.cuda: "manual_seed manual_seed_all get_rng_state set_rng_state",
        torch.Generator: "manual_seed get_state set_state",
        # Python's generator. `_randbelow` loops as often as chance has it.
        random.Random: "random getrandbits _randbelow",
        _random.Random: "seed",
        subgraphs: "run_drawing",
    },
    Policy.ARRAY: {TensorBase: "numpy", torch: "from_numpy"},
    Policy.RECORD: {torch: "Tensor"},
    Policy.ANSWER: {
        backward: "find_history record_gradients record_graph make_leaf tensors_requiring_grad existed_before",
        optimizers: "number_in",
        user_autograd: "hook_handles",
        checkpoints: "open_region close_region region_operations save_operations pending_reruns update_once",
        watched: "is_tracing watch was_written was_written_in_a_trace",
    },
    Policy.DEFER: {scopes: "leave_range"},
    Policy.SCOPE: {scopes: "open_scope close_scope", torch: "autocast_increment_nesting autocast_decrement_nesting"},
    Policy.OVERRIDE_CHECK: {
        C: "_has_torch_function _has_torch_function_unary _has_torch_function_variadic _is_torch_function_enabled",
        TensorBase: "_make_wrapper_subclass",
        subclasses: "give_class swap_overrides_off",
    },
    Policy.EAGER_BACKWARD: {engine: "run"},
    Policy.REFUSE: {
        torch.Tensor: "register_post_accumulate_grad_hook storage share_memory_ is_shared",
        TensorBase: "untyped_storage apply_ map_ map2_",
        torch: "frombuffer from_file",
    },
}


@functools.cache
def _table() -> dict[int, tuple[Any, Policy]]:
    """By identity, with each callable kept alive."""
    policies: list[tuple[Any, Policy]] = []
    for namespace in private.operator_namespaces:
        members = (getattr(namespace, name) for name in dir(namespace) if not name.startswith("__"))
        policies += [(member, Policy.RECORD) for member in members if callable(member)]
    # `torch.add` is not the same object as `torch._VF.add`.
    names = dir(private.operator_namespaces[0])
    builtins = (getattr(torch, name, None) for name in names if not name.startswith("__"))
    policies += [(member, Policy.RECORD) for member in builtins if isinstance(member, types.BuiltinFunctionType)]
    policies += [(member, Policy.RECORD) for member in vars(TensorBase).values() if callable(member)]
    policies += [(member, Policy.RECORD) for member in (*private.tensor_types, private.OpOverload.decompose)]
    policies += [(getter, Policy.PURE) for getter in private.schema_getters]
    getters = (name for name in dir(C) if name.startswith("_get_") and name.endswith(("_enabled", "_tf32")))
    policies += [(getattr(C, name), Policy.QUERY) for name in getters]
    policies += [(getter, Policy.READ_SETTING) for getter in (*settings.GETTERS, settings.read_settings)]
    policies += [
        (request, Policy.FUNCTION_TRANSFORM) for request in (*function_transforms.REQUESTS, *control_flow.REQUESTS)
    ]
    policies += [(function, Policy.PURE_ON_SIZES) for function in vmap.NATIVE]
    policies += [(lookup, Policy.PURE) for lookup in private.operator_lookups]
    policies += [(vmap.enter_function_mode, Policy.REFUSE)]
    policies += [(setter, Policy.WRITE_SETTING) for setter in settings.SETTERS]
    for policy, owners in _NAMES.items():
        for owner, listed in owners.items():
            policies += [(getattr(owner, name), policy) for name in listed.split() if hasattr(owner, name)]
    policies += [
        (torch.is_inference_mode_enabled, Policy.INFERENCE_FLAG),
        (scopes.swap_inference_mode, Policy.INFERENCE_FLAG),
        (lookasides.change_requires_grad, Policy.EAGER),
        (user_autograd.attach_backward, Policy.EAGER),
        (triton_kernels.launch, Policy.EAGER_WRITING),
        (user_autograd.HookHandle.attach, Policy.DEFER),
    ]
    return {id(member): (member, policy) for member, policy in policies}


def classify(callable_: Any) -> Policy:
    if entry := _table().get(id(callable_)):
        return entry[1]
    kind = type(callable_)
    if kind is types.FunctionType and private.is_dynamo_wrapper(callable_):
        if flex_attention.is_compiled_flex_attention(callable_):
            return Policy.REFUSE
        return Policy.DISABLED if private.is_disabled_by_user(callable_) else Policy.WRAPPER
    if kind is types.FunctionType and private.is_dynamo_bookkeeping(callable_):
        return Policy.PURE
    if arrays.is_numpy_function(callable_):
        return Policy.ARRAY
    is_operator = issubclass(kind, private.OpOverload | private.OpOverloadPacket | TraceableCallable)
    return Policy.RECORD if is_operator else Policy.UNKNOWN


def is_constant(leaf: object) -> bool:
    """Whether an argument or a result that is no tensor can be kept in a trace."""
    is_number_type = any(leaf is kind for kind in (bool, int, float, complex))
    if is_number_type or isinstance(leaf, _CONSTANT_TYPES):
        return True
    return arrays.is_numpy_constant(leaf) or triton_kernels.is_triton_constant(leaf)


# What the program has asked for, where the call is Fulmen's own.
_CONSTRUCTS = {
    id(user_autograd.attach_backward): "the `ctx` of an autograd.Function",
    id(pydantic_models.validate): "a model of pydantic",
    id(triton_kernels.launch): "a Triton kernel",
    id(wrappers.run_steps): "a tensor subclass",
}


def name_of(function: Any) -> str:
    return _CONSTRUCTS.get(id(getattr(function, "__wrapped__", function))) or (
        str(getattr(function, "__qualname__", function))
        .replace("TensorBase", "Tensor")
        .replace("_VariableFunctionsClass", "torch")
    )
