"""All that the extension asks of Python. `src/torch/bridge.h` has the same names, with their types."""

# ruff: noqa: F401
import operator
import sys
from builtins import float, getattr, max, min, pow, setattr  # noqa: UP029
from copy import copy
from math import ceil, floor

import torch
from torch import (
    SymFloat,
    SymInt,
    Tensor,
    device,
    dtype,
    get_default_dtype,
    get_num_threads,
    is_grad_enabled,
    is_inference_mode_enabled,
)
from torch.nn import Parameter

from fulmen import _C
from fulmen._autograd.accumulation import unobserved_total
from fulmen._autograd.autograd_node import (
    add_gradients,
    apply_node,
    edges_asked_for,
    edges_not_taken,
    history_alone,
    history_of_output,
    pack_saved,
    unpack_saved,
    version_alone,
    with_history,
)
from fulmen._autograd.checkpoint_frames import innermost_checkpoint
from fulmen._autograd.checkpointed_calls import call_under_checkpoint
from fulmen._autograd.engine import assign, assign_data, second_backward_error, with_freed_history
from fulmen._autograd.formulas import clamp_has_gradient_at_bounds, vjp, vjp_with_graph
from fulmen._autograd.replay import drop_again, first_gradients, skip_op, through_real_results
from fulmen._autograd.result_hooks import Watch
from fulmen._C import InternalError
from fulmen._capture import printing
from fulmen._capture.checkpoints import attach_reruns
from fulmen._capture.optimizers import round_to_float32
from fulmen._capture.outcomes import TENSOR_PLACEHOLDER, describe_outcome
from fulmen._capture.policy import METADATA_ATTRIBUTES, RECORDED_ATTRIBUTES, classify, is_constant, name_of
from fulmen._capture.scopes import leave_autocast
from fulmen._errors import TransformError, raise_capture_error, warn_of_fallback
from fulmen._ops.inference import (
    MispredictionError,
    Operand,
    infer,
    report_misprediction,
    was_mispredicted,
)
from fulmen._ops.old_versions import LEFT_TO_PYTORCH
from fulmen._ops.operators import describe_operator, overload_of, primitive, resolve, scalar_function
from fulmen._ops.philox import drawing_order
from fulmen._ops.users_code import TraceableCallable, call_operator, keep_alive, reject_call
from fulmen._ops.vmap import vmap_by_rule
from fulmen._pytorch import arrays, subclasses, wrappers
from fulmen._pytorch.arrays import ArrayStandIn, is_array_result, snapshot_arrays
from fulmen._pytorch.backend_registry import register_backend
from fulmen._pytorch.cuda_graphs import GraphPool, allocator_suits_graphs, borrowed, warn_of_failed_capture
from fulmen._pytorch.modes import (
    autocast_dtype,
    describe_devices,
    describe_dispatch_modes,
    leave_dispatch_modes,
    modes_kept_while_tracing,
    read_autocast_settings,
    set_modes,
    using_device,
    using_modes,
    without_selective_checkpoint,
    write_autocast_settings,
)
from fulmen._pytorch.other_threads import is_only_thread
from fulmen._pytorch.private import (
    FORWARD_AD_LEVEL,
    IS_CUDA_INITIALIZED,
    STANCE,
    ProfilerRange,
    TensorBase,
    are_functorch_transforms_active,
    at_end_of_backward,
    current_cuda_device,
    current_graph_task,
    current_raw_stream,
    dispatch_mode_count,
    dlpack_exchange,
    empty_strided_cpu,
    empty_strided_cuda,
    function_mode_count,
    has_saved_tensor_hooks,
    is_any_autocast_enabled,
    is_in_bad_fork,
    is_jit_tracing,
    keeps_graph,
    library_folders,
    profiler_state,
    reinterpret_tensor,
    runs_every_node,
    saved_tensor_hooks,
    set_grad_enabled,
    stop_recomputation_error,
    version_descriptor,
    versions_kept,
)
from fulmen._pytorch.proxies import (
    RecordingMode,
    make_proxy,
    restride_proxy,
    retype_proxy,
    set_lazy_bits,
    set_proxy_requires_grad,
)
from fulmen._pytorch.settings import (
    allows_fused_attention,
    is_deterministic,
    read_layout_settings,
    read_library_settings,
    read_settings,
    same_for_kernels,
    using_settings,
    write_settings,
)
from fulmen._pytorch.snapshots import (
    generator_restorers,
    same_states,
    snapshot_operands,
    snapshot_parts,
    snapshot_tensors,
)
from fulmen._pytorch.symbols import SYMBOLIC_FORMS, SYMBOLIC_TYPES, size_marks
from fulmen._pytorch.tensors import (
    address_of,
    announce_writes,
    describe_tensor,
    is_aligned,
    is_plain_tensor,
    is_scratch,
    name_untraceable_tensor,
    replace_data,
    restride,
    spell,
    tensor_obstacle,
)
from fulmen._pytorch.watched import Watched

is_rocm = torch.version.hip is not None
read_data = operator.attrgetter("data")
add_product = TensorBase.addmm_
truth_of_tensor = TensorBase.__bool__
read_strides = TensorBase.stride
is_contiguous = TensorBase.is_contiguous
is_neg = TensorBase.is_neg
is_conj = TensorBase.is_conj
requires_grad_descriptor = vars(TensorBase)["requires_grad"]

_C.connect_bridge(sys.modules[__name__])
_C.set_library_folders(library_folders())
_C.set_clamp_gradient_at_bounds(clamp_has_gradient_at_bounds())
for _target in LEFT_TO_PYTORCH:
    _C.leave_to_pytorch(_target)
register_backend()
