"""The "ddp", "fsdp", "tp" and "pp" plugins. Their arguments are those of the functions in `fulmen.distributed`."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from fulmen.core.recipe import Plugin, PluginPolicy


def _strategies() -> Any:
    """Importing it takes a while."""
    return importlib.import_module("fulmen.distributed._strategies")


class _Parallel(Plugin):
    """They come after other plugins, and among themselves in the order of `_place`, however they were listed."""

    policy = PluginPolicy.POST
    process_group: Any
    _place: int
    _brought: Sequence["_Parallel"] | None = None

    def validate(self, model: Any, plugins: Sequence[Plugin]) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{type(self).__name__} distributes a torch.nn.Module, not a {type(model).__name__}")
        others = [plugin for plugin in plugins if isinstance(plugin, _Parallel)]
        if any(other._place == self._place for other in others):
            raise ValueError(f"the plugin {type(self).__name__} is listed twice")
        every = sorted([self, *others], key=lambda plugin: plugin._place)
        _strategies().check_groups([(type(plugin).__name__, plugin.process_group) for plugin in every])
        self._brought = every if every[0] is self else []

    def setup_transforms(self) -> list[Any]:
        brought, self._brought = [self] if self._brought is None else self._brought, None
        return [transform for plugin in brought for transform in plugin._transforms()]

    def _transforms(self) -> list[Any]:
        raise NotImplementedError


class TensorParallel(_Parallel):
    """`columns` and `rows` name the layers to divide. With neither, a trace of the model decides."""

    _place = 0

    def __init__(
        self,
        *,
        columns: Sequence[str] | None = None,
        rows: Sequence[str] | None = None,
        example_inputs: Any = None,
        device: Any = None,
        process_group: Any = None,
    ) -> None:
        self.process_group, self._arguments = process_group, (device, columns, rows, example_inputs)

    def _transforms(self) -> list[Any]:
        return [_strategies().TensorParallel(self.process_group, *self._arguments)]


class PipelineParallel(_Parallel):
    _place = 1

    def __init__(
        self,
        *,
        split_at: Sequence[str] | None = None,
        example_inputs: Any = None,
        micro_batches: int | None = None,
        schedule: str = "1f1b",
        device: Any = None,
        process_group: Any = None,
    ) -> None:
        self.process_group, self._arguments = process_group, (device, split_at, example_inputs, micro_batches, schedule)

    def _transforms(self) -> list[Any]:
        return [_strategies().PipelineParallel(self.process_group, *self._arguments)]


class FSDP(_Parallel):
    _place = 2

    def __init__(
        self,
        device: Any = None,
        broadcast_from: int | None = None,
        sharding_strategy: Any = None,
        bucketing_strategy: Any = None,
        move_state_dict_to_cpu: bool = False,
        ddp_bucket_size_in_mb: float = 25.0,
        process_group: Any = None,
        *,
        prefetch_mb: float | None = None,
    ) -> None:
        self.process_group = process_group
        settings = (sharding_strategy, bucketing_strategy, prefetch_mb, move_state_dict_to_cpu)
        self._arguments = (ddp_bucket_size_in_mb, device, broadcast_from, *settings)

    def _transforms(self) -> list[Any]:
        return list(_strategies().sharding(self.process_group, *self._arguments))


class DDP(_Parallel):
    """Unlike Thunder's, it starts all ranks from the first one's weights unless `broadcast_from` is None."""

    _place = 3

    def __init__(
        self,
        bucket_size_in_mb: float = 25.0,
        broadcast_from: int | None = 0,
        process_group: Any = None,
        *,
        broadcast_buffers: bool = True,
    ) -> None:
        self.process_group, self._arguments = process_group, (broadcast_from, bucket_size_in_mb, broadcast_buffers)

    def _transforms(self) -> list[Any]:
        return [_strategies().DataParallel(self.process_group, *self._arguments)]
