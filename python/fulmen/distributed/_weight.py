"""One parameter of a model that is divided among ranks."""

import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

from fulmen._autograd.engine import RealHook
from fulmen._ops.collectives import wait
from fulmen._pytorch import private
from fulmen.distributed import _hooks, _operators
from fulmen.distributed._channel import Channel, own_span
from fulmen.distributed._parameter import as_divided_parameter


class Owner(Protocol):
    """What a weight asks of the layout that it is in."""

    def find_hooks(self) -> None: ...

    def is_from_a_collective(self, gradient: Tensor) -> bool: ...


def local(tensor: Tensor) -> Tensor:
    return private.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


class Step(NamedTuple):
    """An operator that brings a rank's part nearer to the whole."""

    operator: Any
    arguments: tuple[Any, ...]


class _Replaced(torch.nn.Parameter):
    """An optimizer that still has it would silently train nothing."""

    @property
    def grad(self) -> Any:  # type: ignore[override]
        raise RuntimeError("this parameter was replaced when its model was distributed; make the optimizer after that")


class _Local(torch.autograd.Function):
    """As `to_local`, but one node serves every call, since its result is no view that an optimizer would spoil."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, layout: "weakref.ref[Owner]") -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.like, ctx.layout = Tensor.detach(parameter), layout
        return local(parameter).data

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (gradient,), layout = gradients, ctx.layout()
        if layout is not None:
            layout.find_hooks()
        if gradient is None:
            return None, None
        # Autograd sees that nothing else holds the DTensor, but cannot know that of its part.
        is_own = layout is not None and layout.is_from_a_collective(gradient)
        part = gradient.contiguous() if is_own else gradient.clone(memory_format=torch.contiguous_format)
        return divided_like(ctx.like, part), None


def divided_like(model: Any, part: Tensor) -> Tensor:
    if not isinstance(model, DTensor):
        return part
    if part.requires_grad:
        return DTensor.from_local(part, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
    return private.distributed_like(model, part)


def _run_hooks(reference: "weakref.ref[Weight]", gradient: Tensor | None) -> Tensor | None:
    weight = reference()
    return None if weight is None or gradient is None or not weight.is_hooked else weight.run_hooks(gradient)


class Weight:
    """Users see `parameter`, a DTensor. Forward reads `leaf`, a plain tensor in its memory that autograd leads from.

    Attributes:
        places: each module that holds it, with its name there.
        cuts: for each dimension of the mesh, the channel and the dimension that it divides, or None.
        stage: the stage of the pipeline that holds it.
        is_hooked: whether any rank has a hook on its gradient.
    """

    def __init__(self, layout: Owner, name: str, parameter: torch.nn.Parameter) -> None:
        self._layout = weakref.ref(layout)
        self.name, self.parameter, self.shape = name, parameter, tuple(parameter.shape)
        self.places: list[tuple[torch.nn.Module, str]] = []
        self.cuts: list[tuple[Channel, int | None]] = []
        self.steps: tuple[Step, ...] = ()
        self.mesh: Any = None
        self.stage: int | None = None
        self.is_held = True
        self.is_hooked = False
        self.leaf: Tensor = parameter
        self._local: Tensor | None = None
        self._former: Any = None

    def whole(self) -> Tensor:
        """A new tensor, so that even an assignment to its `data` leaves `leaf` in the parameter's memory."""
        return self._after(self.steps) if self.steps else self.leaf.view_as(self.leaf)

    def _after(self, steps: tuple[Step, ...], x: Any = None) -> Any:
        x = self.leaf if x is None else x
        for operator, arguments in steps:
            x = operator(x, *arguments)
        return x

    def changed_part(self, written: Tensor, leaf: Tensor, groups: tuple[str, ...]) -> Tensor:
        """What `leaf` becomes when ranks of those groups, which have different batches, have written to the whole."""
        for group in groups:
            before = self._after(self.steps if self.stage is None else self.steps[:-1], leaf)
            written = _operators.merged_writes(written, before, group, self.name)
        return self.own_part(written)

    def run_hooks(self, gradient: Tensor) -> Tensor:
        """On the whole gradient, as in one process. A hook may still bring in DTensors, such as the parameter."""
        whole = self.gathered(local(gradient))
        with implicit_replication():
            for hook in _hooks.take_over(private.gradient_hooks(self.parameter)[0]):
                changed = hook(whole)
                whole = whole if changed is None else changed.full_tensor() if isinstance(changed, DTensor) else changed
        if whole.shape != self.shape:
            raise RuntimeError(f"a hook on {self.name} has changed the size of its gradient")
        return divided_like(gradient, self.own_part(whole).clone(memory_format=torch.contiguous_format))

    def set_hooked(self, is_hooked: bool) -> None:
        self.is_hooked, table = is_hooked, private.gradient_hooks(self.parameter)[0] or {}
        if not is_hooked or not self.parameter.requires_grad:
            return
        _hooks.take_over(table)
        if not any(hook.func is _run_hooks for hook in table.values()):
            self.parameter.register_hook(torch.utils.hooks.unserializable_hook(RealHook(_run_hooks, weakref.ref(self))))

    def own_part(self, whole: Tensor) -> Tensor:
        for channel, dim in self.cuts:
            if dim is not None:
                whole = whole.narrow(dim, *own_span(whole.shape[dim], channel.rank, channel.size))
        return whole

    def gathered(self, part: Tensor) -> Tensor:
        """Undoes `own_part`. DTensor's own collectives crash on a GPU's tensors over Gloo."""
        shape, undoing = list(self.shape), []
        for channel, dim in self.cuts:
            if dim is not None:
                undoing.append((channel, dim, shape[dim]))
                shape[dim] = own_span(shape[dim], channel.rank, channel.size)[1]
        for channel, dim, size in reversed(undoing):
            part = wait(channel.all_gather([part], [dim], [size]))
        return part

    def distributed(self, part: Tensor) -> Tensor:
        if self.mesh is None:
            return part
        placements = [Replicate() if dim is None else Shard(dim) for _, dim in self.cuts]
        strides = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(part, self.mesh, placements, shape=torch.Size(self.shape), stride=strides)

    def hold(self, part: Tensor) -> None:
        """Makes this the rank's part."""
        self._become(as_divided_parameter(torch.nn.Parameter(self.distributed(part), self.parameter.requires_grad)))
        self.refresh()

    def unlink(self) -> None:
        """Until the next `refresh`. PyTorch cannot convert a DTensor that a graph holds on to."""
        self.leaf, self._local = self.leaf.detach(), None

    def release(self, device: torch.device) -> None:
        """Leaves it to another stage. The leaf only stands for its type."""
        self.is_held, self.mesh, self.steps = False, None, ()
        self.leaf = torch.empty(
            0, dtype=self.parameter.dtype, device=device, requires_grad=self.parameter.requires_grad
        )
        self._become(None)

    def _become(self, new: torch.nn.Parameter | None) -> None:
        if not isinstance(self.parameter, DTensor):
            self._former = weakref.ref(self.parameter)
        if new is not None:
            vars(new).update(vars(self.parameter) | vars(new))
            _hooks.carry_over(self.parameter, new)
        self.parameter = torch.nn.Parameter(self.leaf.detach(), requires_grad=False) if new is None else new
        for module, key in self.places:
            module._parameters[key] = new

    def retire_former(self) -> None:
        """Only once the model is in use, since a later strategy may fail and put the former parameter back."""
        former, self._former = self._former and self._former(), None
        if type(former) is torch.nn.Parameter:
            former.__class__ = _Replaced

    def refresh(self) -> bool:
        """Follows `to()`, `requires_grad_()` and assignments. Says whether there is a new leaf."""
        if not self.is_held:
            return False
        module, key = self.places[0]
        parameter = dict.get(module._parameters, key)
        if parameter is not self.parameter:
            if parameter is None or parameter.shape != self.shape or isinstance(parameter, DTensor) != bool(self.cuts):
                raise RuntimeError(f"{self.name} has been replaced by something that is not divided in the same way")
            self.parameter = parameter
        if self.mesh is None:
            former, self.leaf = self.leaf, self.parameter
            return former is not self.leaf
        part = private.local_tensor(self.parameter)
        if part is self._local and self.leaf.requires_grad == self.parameter.requires_grad:
            return False
        self._local = part
        with torch.inference_mode(False), torch.enable_grad():
            if part.is_meta:
                self.leaf = torch.empty(0, dtype=part.dtype, device="cpu", requires_grad=self.parameter.requires_grad)
            else:
                self.leaf = _Local.apply(self.parameter, self._layout)
        return True
