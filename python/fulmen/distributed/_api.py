"""The functions of `fulmen.distributed`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fulmen._compile import compile
from fulmen._jit import with_transforms
from fulmen._module import ThunderModule
from fulmen.core.transform_common import Transform
from fulmen.distributed import _checkpoint, _norms, _strategies
from fulmen.distributed._clipping import clip_grads_with_norm_
from fulmen.distributed._layout import Layout
from fulmen.distributed._sharding import FSDPBucketingStrategy, FSDPType
from fulmen.distributed._state import whole_state

_Device = str | torch.device | None


def _layout(model: object) -> Layout:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, compiled or not, and not a {type(model).__name__}")
    return Layout.of(model._model if isinstance(model, ThunderModule) else model)


def _apply(model: torch.nn.Module, transforms: Sequence[Transform]) -> Any:
    _layout(model)
    return with_transforms(model if isinstance(model, ThunderModule) else compile(model), transforms)


def ddp(
    model: torch.nn.Module,
    *,
    broadcast_from: int | None = 0,
    broadcast_buffers: bool = True,
    bucket_size_in_mb: float = 25.0,
    process_group: Any = None,
) -> Any:
    """Average the gradients over the ranks. Like the other strategies, it changes the model and returns it compiled.

    Args:
        broadcast_from: the rank of the group whose weights all start with. None leaves each rank its own.
        broadcast_buffers: whether all take that rank's buffers again whenever they have averaged gradients.
        bucket_size_in_mb: how much goes into one all-reduce.
        process_group: a group or one dimension of a `DeviceMesh`. By default, all ranks.
    """
    return _apply(
        model, [_strategies.DataParallel(process_group, broadcast_from, bucket_size_in_mb, broadcast_buffers)]
    )


def fsdp(
    model: torch.nn.Module,
    *,
    device: _Device = None,
    broadcast_from: int | None = None,
    sharding_strategy: FSDPType = FSDPType.ZERO2,
    bucketing_strategy: FSDPBucketingStrategy = FSDPBucketingStrategy.BLOCK,
    move_state_dict_to_cpu: bool | None = None,
    prefetch_mb: float | None = None,
    process_group: Any = None,
) -> Any:
    """Give each rank a share of the parameters, and so of their gradients and the optimizer's state.

    Args:
        device: where the shares go. A model on the meta device is initialised there, unless this is "meta" too.
        move_state_dict_to_cpu: whether `original_state_dict()` does that.
        prefetch_mb: how far all-gathers may run ahead, and reduce-scatters behind. By default, the largest bucket.
        process_group: as for `ddp`, or a mesh of two dimensions: replicas along the first, shares along the second.
    """
    settings = (device, broadcast_from, sharding_strategy, bucketing_strategy, prefetch_mb, move_state_dict_to_cpu)
    return _apply(model, _strategies.sharding(process_group, 25.0, *settings))


def column_parallel(
    thunder_module: torch.nn.Module, target_modules: Sequence[str], process_group: Any = None, *, device: _Device = None
) -> Any:
    """Divide these linear layers by their outputs, and these embeddings by their vocabulary."""
    return _apply(thunder_module, [_strategies.TensorParallel(process_group, device, target_modules, [], None)])


def row_parallel(
    thunder_module: torch.nn.Module, target_modules: Sequence[str], process_group: Any = None, *, device: _Device = None
) -> Any:
    """Divide these linear layers by their inputs, and these embeddings by their width."""
    return _apply(thunder_module, [_strategies.TensorParallel(process_group, device, [], target_modules, None)])


def tensor_parallel(
    model: torch.nn.Module, *, example_inputs: Any = None, device: _Device = None, process_group: Any = None
) -> Any:
    """Divide the attention and MLP blocks that a trace of the model shows.

    Args:
        example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments. transformers' models need none,
            nor do those that take one tensor and start with an embedding or a linear layer.
    """
    return _apply(model, [_strategies.TensorParallel(process_group, device, None, None, example_inputs)])


def pipeline(
    model: torch.nn.Module,
    *,
    split_at: Sequence[str] | None = None,
    example_inputs: Any = None,
    micro_batches: int | None = None,
    schedule: str = "1f1b",
    device: _Device = None,
    process_group: Any = None,
) -> Any:
    """Give each rank one stage of the model.

    Args:
        split_at: the submodules that start the stages after the first. By default, a trace is cut into equal work.
        micro_batches: how many `pipeline_step` cuts a batch into. By default, as many as there are stages.
        schedule: "gpipe" or "1f1b".
    """
    transform = _strategies.PipelineParallel(process_group, device, split_at, example_inputs, micro_batches, schedule)
    return _apply(model, [transform])


def pipeline_step(
    model: torch.nn.Module, /, *args: Any, loss_fn: Callable[..., Any] | None = None, target: Any = None, **kwargs: Any
) -> torch.Tensor:
    """Run forward and backward over micro-batches, and return their mean loss. Every stage gets the same arguments.

    The loss is `loss_fn(output, target)`, or else the output itself or its "loss".
    """
    link = _layout(model).channels.get("pp")
    if link is None or not isinstance(model, ThunderModule):
        raise TypeError('pipeline_step takes the result of pipeline(), or of the plugin "pp"')
    loss: torch.Tensor = link.step(model._compiled._options, args, kwargs, loss_fn, target)
    object.__setattr__(model, "_compiled_step", link.compiled_step)
    return loss


def clip_grad_norm_(model: torch.nn.Module, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, over the whole model even if it is a pipeline. Returns the norm."""
    layout = _layout(model)
    parameters = [parameter for parameter in model.parameters() if parameter.grad is not None]
    norm = _norms.total_norm([p.grad for p in parameters if p.grad is not None], norm_type, layout.device())
    if link := layout.channels.get("pp"):
        norm = _norms.across(link.group, norm, norm_type)
    clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def full_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """The state that the plain model loads, on the CPU. Every rank must call it, and gets all of it."""
    return whole_state(_layout(model), to_cpu=True)


def save_checkpoint(
    path: str | os.PathLike[str], model: torch.nn.Module, optimizer: Any = None, *, extra: object = None
) -> None:
    """Write each rank's share into a folder that all ranks see. An earlier checkpoint there stays until this is whole.

    Args:
        extra: anything else to keep, such as the step or a scheduler's `state_dict()`. Rank 0's is saved.
    """
    layout = _layout(model)
    with layout.on_own_gpu():
        _checkpoint.save(Path(path), layout, optimizer, extra)


def load_checkpoint(path: str | os.PathLike[str], model: torch.nn.Module, optimizer: Any = None) -> Any:
    """Load what `save_checkpoint` wrote, under any strategies and on any number of ranks. Returns its `extra`."""
    layout = _layout(model)
    with layout.on_own_gpu():
        return _checkpoint.load(Path(path), layout, optimizer)
