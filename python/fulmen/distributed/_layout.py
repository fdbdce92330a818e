"""How a model is spread over ranks, and how its forward pass still sees whole weights."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fulmen._module import LAYOUT
from fulmen._pytorch.collectives import refresh
from fulmen.distributed._agreement import Agreement, fingerprint
from fulmen.distributed._channel import Channel
from fulmen.distributed._state import own_state, whole_state
from fulmen.distributed._weight import Weight, local


class _Parameters(dict[str, Any]):
    """A module's `_parameters`. Inside forward, it gives the whole of each weight, and elsewhere the rank's part."""

    def __init__(self, parameters: dict[str, Any], layout: "Layout") -> None:
        super().__init__(parameters)
        self.layout = layout
        self.weights: dict[str, Weight] = {}

    def __getitem__(self, name: str) -> Any:
        if self.layout.is_in_forward and name in self.weights:
            return self.weights[name].whole()
        return dict.__getitem__(self, name)

    def items(self) -> Any:
        return ((name, self[name]) for name in self) if self.layout.is_in_forward else dict.items(self)


def _with_whole_weights(layout: "Layout", forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if layout.is_in_forward:
            return forward(*args, **kwargs)
        refresh(layout)
        layout.is_in_forward = True
        try:
            return forward(*args, **kwargs)
        finally:
            layout.is_in_forward = False

    return run


class Layout:
    """A model's weights, and in `channels` its strategies: "tp", "fsdp", "pp" and "ddp"."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.channels: dict[str, Any] = {}
        self.weights: list[Weight] = []
        self.is_in_forward = False
        self.moves_state_to_cpu = False
        self._is_new = True

    @staticmethod
    def of(model: torch.nn.Module) -> "Layout":
        return vars(model).get(LAYOUT) or Layout(model)

    def __reduce__(self) -> Any:
        raise TypeError("a distributed model cannot be copied or pickled; use fulmen.distributed.save_checkpoint")

    def check(self, strategy: str, group: Any, settings: object) -> None:
        """Raises on all ranks, before anything is changed, if this strategy cannot be added."""
        if any(LAYOUT in vars(module) for module in self.model.modules() if vars(module) is not vars(self.model)):
            raise ValueError("a submodule is distributed already; apply each strategy once, to the whole model")
        if strategy in self.channels and (strategy != "tp" or self.channels["tp"].group is not group):
            raise ValueError(f"the model already uses {strategy}")
        if strategy == "tp" and self.channels.keys() & {"fsdp", "pp"}:
            raise ValueError("tensor parallelism must be applied before fsdp and pipeline")
        check_apart(
            list(({name: channel.group for name, channel in self.channels.items()} | {strategy: group}).items())
        )
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        if any(torch.nn.parameter.is_lazy(tensor) for _, tensor in tensors):
            raise ValueError("the model has lazy parameters; call it once first")
        types = [f"{name} {x.dtype} {list(x.shape)} {x.requires_grad} {x.is_meta}" for name, x in tensors]
        description = f"{strategy} with {settings}, on {len(tensors)} tensors ({fingerprint(types)})"
        Agreement(group).require(description, "their models or their settings")

    def add(self, strategy: str, channel: Channel) -> None:
        self.channels[strategy], self._is_new = channel, True
        vars(self.model)[LAYOUT] = self

    def manage_weights(self) -> list[Weight]:
        """Takes on any parameter that is new. Gives those that this rank holds."""
        known = {id(weight.parameter): weight for weight in self.weights}
        for prefix, module in self.model.named_modules():
            if not isinstance(module._parameters, _Parameters):
                if next(module.parameters(), None) is not None:
                    vars(module)["forward"] = _with_whole_weights(self, module.forward)
                vars(module)["_parameters"] = _Parameters(module._parameters, self)
            table: Any = module._parameters
            for key, parameter in table.items():
                if parameter is None or key in table.weights:
                    continue
                if id(parameter) not in known:
                    known[id(parameter)] = Weight(f"{prefix}.{key}" if prefix else key, parameter)
                    self.weights.append(known[id(parameter)])
                table.weights[key] = known[id(parameter)]
                table.weights[key].places.append((module, key))
        return [weight for weight in self.weights if weight.is_held]

    def weight_at(self, module: torch.nn.Module, key: str) -> Weight | None:
        found: Weight | None = getattr(module._parameters, "weights", {}).get(key)
        return found

    def divide(self, channel: Channel, dims: dict[Weight, int], device: torch.device | None) -> None:
        """Cuts these weights along those dimensions. The others become DTensors too, since PyTorch mixes none."""
        held = self.manage_weights()
        axes = [self.channels[strategy] for strategy in ("tp", "fsdp") if strategy in self.channels]
        mesh = _mesh(axes, (device or self.device()).type)
        for weight in held:
            cuts = dict.fromkeys(axes) | dict(weight.cuts)
            part = local(weight.parameter).detach()
            if weight in dims:
                cuts[channel] = dims[weight]
                weight.cuts = [(channel, dims[weight])]
                part = weight.own_part(part).clone(memory_format=torch.contiguous_format)
            weight.cuts, weight.mesh = list(cuts.items()), mesh
            weight.hold(part.contiguous() if part.is_meta or device is None else part.to(device).contiguous())
        if device is not None:
            self.move_buffers(device)
        self.note_new_leaves()

    def move_buffers(self, device: torch.device) -> None:
        moved: dict[int, Tensor] = {}
        for module in self.model.modules():
            for key, buffer in module._buffers.items():
                if buffer is not None and not buffer.is_meta:
                    module._buffers[key] = moved.setdefault(id(buffer), buffer.to(device))

    def note_new_leaves(self) -> None:
        if "ddp" in self.channels:
            self.channels["ddp"].watch()

    def device(self) -> torch.device:
        """Where the weights are, or will be once they leave the meta device."""
        for parameter in self.model.parameters():
            if not parameter.is_meta:
                return parameter.device
        return default_device(dist.group.WORLD) or torch.device("cpu")

    def leaves(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each parameter, its name, itself, and the tensor that autograd sees."""
        leaves = {id(weight.parameter): weight.leaf for weight in self.weights}
        seen = set()
        for prefix, module in self.model.named_modules():
            for key, parameter in dict.items(module._parameters):
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield f"{prefix}.{key}" if prefix else key, parameter, leaves.get(id(parameter), parameter)

    def broadcast(self, channel: Channel, source: int) -> None:
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            channel.broadcast(local(tensor), source)

    def whole_state(self) -> dict[str, Any]:
        return whole_state(self, self.moves_state_to_cpu)

    def own_state(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        return own_state(self, whole)

    def no_sync(self) -> Any:
        return self.channels["ddp"].no_sync() if "ddp" in self.channels else contextlib.nullcontext()

    def refresh(self) -> None:
        for weight in self.weights:
            weight.refresh()
        if self._is_new:
            self._is_new = False
            for weight in self.weights:
                weight.retire_former()
        if any(weight.is_held and weight.parameter.is_meta for weight in self.weights):
            raise RuntimeError("the model is still on the meta device; pass `device`, or call to_empty() and load it")


def check_apart(groups: list[tuple[str, Any]]) -> None:
    for (name, group), (other_name, other) in itertools.combinations(groups, 2):
        if len(set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(other))) > 1:
            raise ValueError(f"{name} and {other_name} need different dimensions of a DeviceMesh, not the same ranks")


def default_device(group: Any) -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend(group) == "nccl" else None


def _mesh(axes: list[Channel], device_type: str) -> DeviceMesh:
    """Tensor parallelism comes first, since FSDP divides what that leaves."""
    groups = [axis.group for axis in axes]
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type)
    rows, columns = (torch.tensor(dist.get_process_group_ranks(group), device="cpu") for group in groups)
    grid = rows[:, None] + columns - dist.get_rank()
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=("tp", "fsdp"))
