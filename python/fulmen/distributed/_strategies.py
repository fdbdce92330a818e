"""The four strategies as transforms, with their arguments checked."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fulmen.core.transform_common import Transform
from fulmen.distributed import _sharding, _tensor_parallel
from fulmen.distributed._backends import default_device
from fulmen.distributed._buffers import SharedBuffers
from fulmen.distributed._data_parallel import AverageGradients, Replicas
from fulmen.distributed._initialization import check_initializable, leave_meta_device
from fulmen.distributed._layout import Layout, check_apart
from fulmen.distributed._pipelines.schedules import SCHEDULES, Pipeline
from fulmen.distributed._pipelines.stage_plan import balanced_stages, stages_at_modules
from fulmen.distributed._pipelines.stages import KeepOwnStage
from fulmen.distributed._rehearsal import rehearse
from fulmen.distributed._sharding import FSDPBucketingStrategy, FSDPType
from fulmen.distributed._tensor_plan import plan_tensor_parallelism


def _group(given: object) -> Any:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("there is no process group; launch with torchrun, and call init_process_group() first")
    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise ValueError(f'process_group takes one dimension of a mesh, such as mesh["dp"], not {given.ndim}')
        return given.get_group()
    if not isinstance(given, dist.ProcessGroup | None):
        raise TypeError(f"process_group must be a ProcessGroup of this rank, or a DeviceMesh, not {given!r}")
    return dist.group.WORLD if given is None else given


def groups_of(given: object) -> list[Any]:
    return given.get_all_groups() if isinstance(given, DeviceMesh) and given.ndim == 2 else [_group(given)]


def _bytes(name: str, megabytes: object) -> int:
    if isinstance(megabytes, bool) or not isinstance(megabytes, int | float) or not 0 <= megabytes < math.inf:
        raise ValueError(f"{name} must be a number from 0, not {megabytes!r}")
    return min(int(megabytes * 2**20), 1 << 60)


def _source(rank: object, group: Any) -> int | None:
    if rank is not None and (type(rank) is not int or not 0 <= rank < group.size()):
        raise ValueError(f"broadcast_from must be None or a rank of the group, below {group.size()}, not {rank!r}")
    return rank


def _member(name: str, value: object, default: Any) -> Any:
    kind: Any = type(default)
    if not isinstance(value, kind | None):
        raise TypeError(f"{name} must be one of {', '.join(map(str, kind))}, not {value!r}")
    return value or default


def _names(name: str, value: object) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Sequence) or not all(isinstance(x, str) for x in value):
        raise TypeError(f"{name} must be a list of names of submodules, not {value!r}")
    return list(value)


def _device(device: Any) -> torch.device | None:
    chosen = None if device is None else torch.device(device)
    is_vague = chosen is not None and chosen.type == "cuda" and chosen.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_vague else chosen


def _plain(model: Any) -> torch.nn.Module:
    if not isinstance(plain := getattr(model, "_model", None), torch.nn.Module):
        raise TypeError("only a torch.nn.Module can be distributed")
    return plain


class DataParallel(AverageGradients):
    def __init__(
        self, process_group: object, broadcast_from: object, bucket_size_in_mb: object, broadcast_buffers: object
    ) -> None:
        if not isinstance(broadcast_buffers, bool):
            raise TypeError(f"broadcast_buffers must be True or False, not {broadcast_buffers!r}")
        self._shares_buffers = broadcast_buffers
        self._group = _group(process_group)
        self._source = _source(broadcast_from, self._group)
        self._bucket_bytes = _bytes("bucket_size_in_mb", bucket_size_in_mb)

    def transform_module(self, model: Any) -> None:
        layout = Layout.of(_plain(model))
        layout.check("ddp", self._group, (self._source, self._bucket_bytes, self._shares_buffers))
        shares_buffers = self._shares_buffers and self._source is not None
        buffers = SharedBuffers(layout.model, self._source or 0) if shares_buffers else None
        self._replicas = Replicas(layout, self._group, self._bucket_bytes, buffers)
        layout.add("ddp", self._replicas)
        if self._source is not None:
            layout.broadcast(self._replicas, self._source)
        self._replicas.watch()


class Sharding(Transform):
    def __init__(
        self,
        process_group: object,
        device: object,
        broadcast_from: object,
        sharding_strategy: object,
        bucketing_strategy: object,
        prefetch_mb: object,
        move_state_dict_to_cpu: object,
    ) -> None:
        self._group = _group(process_group)
        self._device = _device(device)
        self._settings = (
            _source(broadcast_from, self._group),
            _member("sharding_strategy", sharding_strategy, FSDPType.ZERO2),
            _member("bucketing_strategy", bucketing_strategy, FSDPBucketingStrategy.BLOCK),
            None if prefetch_mb is None else _bytes("prefetch_mb", prefetch_mb),
        )
        self._moves_state_to_cpu = bool(move_state_dict_to_cpu)

    def transform_module(self, model: Any) -> None:
        layout = Layout.of(_plain(model))
        layout.check("fsdp", self._group, self._settings)
        if self._device != torch.device("meta"):
            check_initializable(layout.model)
        device = self._device
        if device is None and (gpu := default_device(self._group)):
            device = own if (own := layout.device()).type == "cuda" else gpu
        _sharding.shard(layout, self._group, device, *self._settings)
        layout.moves_state_to_cpu = self._moves_state_to_cpu


def sharding(process_group: object, bucket_size_in_mb: object, *settings: Any) -> list[Transform]:
    *replicas, shares = groups_of(process_group)
    return [Sharding(shares, *settings), *(DataParallel(group, 0, bucket_size_in_mb, False) for group in replicas)]


def check_groups(named: Sequence[tuple[str, object]]) -> None:
    """For strategies that are to be applied together."""
    check_apart([(name, group) for name, given in named for group in groups_of(given)])


class TensorParallel(Transform):
    """With no names, it plans by itself."""

    def __init__(self, process_group: object, device: object, columns: object, rows: object, examples: object) -> None:
        self._group = _group(process_group)
        self._device = _device(device)
        self._plans = columns is None and rows is None
        self._columns, self._rows = (_names("target_modules", [] if x is None else x) for x in (columns, rows))
        self._examples = examples

    def transform_module(self, model: Any) -> None:
        layout = Layout.of(_plain(model))
        layout.check("tp", self._group, (self._columns, self._rows))
        cuts = plan_tensor_parallelism(rehearse(layout, self._examples), self._group.size()) if self._plans else {}
        if self._plans and not cuts:
            _tensor_parallel.refuse_packed(layout.model)
            raise ValueError("the trace has no pair of layers to divide; name them to column_parallel and row_parallel")
        for names, by_columns in ((self._columns, True), (self._rows, False)):
            for name in names:
                if name in self._columns and name in self._rows:
                    raise ValueError(f"{name} cannot be divided both by columns and by rows")
                cuts |= _tensor_parallel.layer_cuts(layout.model, name, by_columns)
        _tensor_parallel.check_cuts(layout, cuts, self._group.size())
        if self._device is not None:
            check_initializable(layout.model)
        _tensor_parallel.divide(layout, self._group, cuts, self._device)
        if self._device is not None:
            leave_meta_device(layout, self._device)


class PipelineParallel(KeepOwnStage):
    def __init__(
        self,
        process_group: object,
        device: object,
        split_at: object,
        examples: object,
        micro_batches: object,
        schedule: object,
    ) -> None:
        self._group = _group(process_group)
        self._device = _device(device)
        self._split_at = None if split_at is None else _names("split_at", split_at)
        self._examples, self._shares_results = examples, True
        count = self._group.size() if micro_batches is None else micro_batches
        if type(count) is not int or count < 1:
            raise ValueError(f"micro_batches must be a positive integer, not {micro_batches!r}")
        if not isinstance(schedule, str) or schedule.lower() not in SCHEDULES:
            raise ValueError(f"schedule must be 'gpipe' or '1f1b', not {schedule!r}")
        self._settings = count, schedule.lower()

    def transform_module(self, model: Any) -> None:
        layout = self._layout = Layout.of(_plain(model))
        layout.check("pp", self._group, (self._split_at, self._settings))
        count = self._group.size()
        if self._split_at is None:
            names = [name for name, _ in layout.model.named_parameters()]
            stages = balanced_stages(rehearse(layout, self._examples), names, count)
        else:
            stages = stages_at_modules(layout.model, self._split_at, count)
        if empty := set(range(count)) - set(stages.values()):
            raise ValueError(f"stage {min(empty)} would have no parameters")
        if self._device is not None:
            check_initializable(layout.model)
        pipeline = Pipeline(layout, self._group, *self._settings)
        pipeline.agreement.require(
            f"stages of {list(stages.values())}", "their plans; give all the same example_inputs"
        )
        layout.add("pp", pipeline, self._device)
        pipeline.keep_own_stage(stages, self._device)
        if self._device is not None:
            leave_meta_device(layout, self._device)
