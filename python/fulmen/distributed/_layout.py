"""How a model is spread over ranks, and how its forward pass still sees whole weights."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fulmen._module import LAYOUT
from fulmen._ops.collectives import refresh
from fulmen._pretrained import wrap_savers
from fulmen._pytorch import private, watched
from fulmen.distributed import _hooks, _messages
from fulmen.distributed._agreement import Agreement, fingerprint
from fulmen.distributed._backends import default_device
from fulmen.distributed._channel import Channel
from fulmen.distributed._parameter import as_divided_parameter
from fulmen.distributed._state import named_weights, own_state, whole_state
from fulmen.distributed._weight import Weight, local


class _Parameters(dict[str, Any]):
    """A module's `_parameters`. Inside forward, it gives the whole of each weight, and elsewhere the rank's part."""

    def __init__(self, parameters: dict[str, Any], layout: "Layout") -> None:
        super().__init__(parameters)
        self.layout = layout
        self.weights: dict[str, Weight] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.weights and (in_use := self.layout.in_use.get()) is not None:
            return in_use.whole(self.weights[name])
        return dict.__getitem__(self, name)

    def items(self) -> Any:
        return dict.items(self) if self.layout.in_use.get() is None else ((name, self[name]) for name in self)


class _InUse:
    """The whole weights that the modules now running have read. What they write to one goes to its parts at the end."""

    def __init__(self, layout: "Layout") -> None:
        self._layout = layout
        self.wholes: dict[str, tuple[Weight, Tensor, bool]] = {}

    def whole(self, weight: Weight) -> Tensor:
        if weight.name in self.wholes:
            _, whole, has_history = self.wholes[weight.name]
            if has_history or not torch.is_grad_enabled():
                return whole
            self._store(weight, whole)
        whole = watched.watch(weight.whole(), False)
        self.wholes[weight.name] = weight, whole, torch.is_grad_enabled()
        return whole

    def keep_first(self, count: int) -> None:
        while len(self.wholes) > count:
            weight, whole, _ = self.wholes.popitem()[1]
            self._store(weight, whole)

    def _store(self, weight: Weight, whole: Tensor) -> None:
        if not watched.was_written(whole):
            return
        with torch.no_grad():
            if weight.stage is not None:
                part = _messages.unstaged(whole, weight.leaf, weight.stage, weight.name)
            else:
                part = weight.changed_part(whole, weight.leaf, self._layout.sharing_groups())
            # Backward may repeat an in-place op on the old part, which autograd must then keep.
            is_repeated = weight.steps and watched.was_written_in_a_trace(whole)
            (weight.leaf.detach() if is_repeated else weight.leaf.data).copy_(part)


def _with_whole_weights(layout: "Layout", forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if (in_use := layout.in_use.get()) is not None:
            count = len(in_use.wholes)
            result = forward(*args, **kwargs)
            in_use.keep_first(count)
            return result
        refresh(layout)
        token = layout.in_use.set(_InUse(layout))
        try:
            return run(*args, **kwargs)
        finally:
            layout.in_use.reset(token)

    return run


def _convert(module: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """`Module._apply`. It swaps the contents of DTensors, their class and autograd's copy of their hooks included."""
    for weight in module._parameters.weights.values():
        if not weight.is_held:
            weight.leaf = fn(weight.leaf.detach()).requires_grad_(weight.leaf.requires_grad)
    weights = [weight for weight in module._parameters.weights.values() if weight.mesh is not None]
    for weight in weights:
        weight.unlink()
    try:
        return type(module)._apply(module, fn, *args, **kwargs)
    finally:
        for weight in weights:
            _hooks.carry_over(weight.parameter, as_divided_parameter(weight.parameter))


class Layout:
    """A model's weights, and in `channels` its strategies: "tp", "fsdp", "pp" and "ddp"."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.channels: dict[str, Any] = {}
        self.weights: list[Weight] = []
        self.in_use = contextvars.ContextVar[_InUse | None]("in_use", default=None)
        self.moves_state_to_cpu = False
        self._is_new = True
        self._backward_pass = -1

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

    def add(self, strategy: str, channel: Channel, device: torch.device | None = None) -> None:
        """`device` is where the model is about to go."""
        self.channels[strategy], self._is_new = channel, True
        if channel.gpu is not None and (own := device or self.device()).type == "cuda":
            channel.gpu = own
        vars(self.model)[LAYOUT] = self

    def manage_weights(self) -> list[Weight]:
        """Takes on any parameter that is new. Gives those that this rank holds."""
        wrap_savers()
        known = {id(weight.parameter): weight for weight in self.weights}
        for prefix, module in self.model.named_modules():
            if not isinstance(module._parameters, _Parameters):
                if next(module.parameters(), None) is not None:
                    vars(module)["forward"] = _with_whole_weights(self, module.forward)
                    vars(module)["_apply"] = functools.partial(_convert, module)
                vars(module)["_parameters"] = _Parameters(module._parameters, self)
            table: Any = module._parameters
            for key, parameter in table.items():
                if parameter is None or key in table.weights:
                    continue
                if id(parameter) not in known:
                    known[id(parameter)] = Weight(self, f"{prefix}.{key}" if prefix else key, parameter)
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

    def sharing_groups(self) -> tuple[str, ...]:
        """Those over which a write to a weight is shared. Replicas alone do not communicate in forward."""
        kinds = ("fsdp", "ddp") if "fsdp" in self.channels else ()
        return tuple(self.channels[kind].name for kind in kinds if kind in self.channels)

    def is_from_a_collective(self, gradient: Tensor) -> bool:
        return "fsdp" in self.channels or ("ddp" in self.channels and self.channels["ddp"].is_averaged(gradient))

    def find_hooks(self) -> None:
        """Once in each backward pass. All ranks gather a gradient, even if only one has a hook that logs it."""
        if (task := private.current_graph_task()) == self._backward_pass:
            return
        self._backward_pass = task
        weights = [weight for weight in self.weights if weight.mesh is not None]
        flags = [int(_hooks.has_users_hooks(private.gradient_hooks(weight.parameter)[0])) for weight in weights]
        for channel, _ in weights[0].cuts:
            flags = channel.agreement.greatest(flags)
        for weight, flag in zip(weights, flags, strict=True):
            weight.set_hooked(bool(flag))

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

    def on_own_gpu(self) -> Any:
        """A context for PyTorch's collectives of objects, which go through the current GPU."""
        return torch.cuda.device(device) if (device := self.device()).type == "cuda" else contextlib.nullcontext()

    def leaves(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each parameter, its name, itself, and the tensor that traces take."""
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

    def whole_state(self, to_cpu: bool = False) -> dict[str, Any]:
        return whole_state(self, to_cpu or self.moves_state_to_cpu)

    def is_whole(self, state: Mapping[str, Any]) -> bool:
        return all(name in state and not isinstance(state[name], DTensor) for name, _ in named_weights(self))

    def own_state(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        return own_state(self, whole)

    def no_sync(self) -> Any:
        return self.channels["ddp"].no_sync() if "ddp" in self.channels else contextlib.nullcontext()

    def refresh(self) -> None:
        if sum(weight.refresh() for weight in self.weights):
            self.note_new_leaves()
        if "pp" in self.channels:
            self.channels["pp"].share_frozen_weights()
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


def _mesh(axes: list[Channel], device_type: str) -> DeviceMesh:
    """Tensor parallelism comes first, since FSDP divides what that leaves."""
    groups = [axis.group for axis in axes]
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type)
    rows, columns = (torch.tensor(dist.get_process_group_ranks(group), device="cpu") for group in groups)
    grid = rows[:, None] + columns - dist.get_rank()
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=("tp", "fsdp"))
