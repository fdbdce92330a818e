"""One parameter of a model that is divided among ranks."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fulmen._pytorch import private
from fulmen._pytorch.collectives import wait
from fulmen._pytorch.engine import RealHook
from fulmen.distributed._channel import Channel, own_span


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


def _hand_over(reference: "weakref.ref[Weight]", leaf: Tensor) -> None:
    gradient, leaf.grad = leaf.grad, None
    weight = reference()
    if weight is None or gradient is None:
        return
    if weight.parameter.grad is None:
        weight.parameter.grad = weight.distributed(gradient)
    else:
        local(weight.parameter.grad).add_(gradient)


class Weight:
    """Optimizers and checkpoints see `parameter`, a DTensor. Forward reads `leaf`, a plain tensor in the same memory.

    Attributes:
        places: each module that holds it, with its name there.
        cuts: for each dimension of the mesh, the channel and the dimension that it divides, or None.
        stage: the stage of the pipeline that holds it.
    """

    def __init__(self, name: str, parameter: torch.nn.Parameter) -> None:
        self.name, self.parameter, self.shape = name, parameter, tuple(parameter.shape)
        self.places: list[tuple[torch.nn.Module, str]] = []
        self.cuts: list[tuple[Channel, int | None]] = []
        self.steps: tuple[Step, ...] = ()
        self.mesh: Any = None
        self.stage: int | None = None
        self.is_held = True
        self.leaf: Tensor = parameter
        self._local: Tensor | None = None
        self._former: Any = None

    def whole(self) -> Tensor:
        x = self.leaf
        for operator, arguments in self.steps:
            x = operator(x, *arguments)
        return x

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
        self._become(torch.nn.Parameter(self.distributed(part), self.parameter.requires_grad))
        if self.mesh is None:
            self.leaf = self.parameter
        elif self._local is None:
            self.leaf = torch.empty(0, device="cpu", requires_grad=True)
            self.leaf.register_post_accumulate_grad_hook(RealHook(_hand_over, weakref.ref(self)))
        self.refresh()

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
        self.parameter = torch.nn.Parameter(self.leaf.detach(), requires_grad=False) if new is None else new
        for module, key in self.places:
            module._parameters[key] = new

    def retire_former(self) -> None:
        """Only once the model is in use, since a later strategy may fail and put the former parameter back."""
        former, self._former = self._former and self._former(), None
        if type(former) is torch.nn.Parameter:
            former.__class__ = _Replaced

    def refresh(self) -> None:
        """Follows `to()`, `requires_grad_()` and assignments."""
        if not self.is_held:
            return
        module, key = self.places[0]
        parameter = dict.get(module._parameters, key)
        if parameter is not self.parameter:
            if parameter is None or parameter.shape != self.shape or isinstance(parameter, DTensor) != bool(self.cuts):
                raise RuntimeError(f"{self.name} has been replaced by something that is not divided in the same way")
            self.parameter = parameter
        if self.mesh is None:
            self.leaf = self.parameter
            return
        if (part := private.local_tensor(self.parameter)) is not self._local:
            self._local = part
            self.leaf.requires_grad = False
            self.leaf.data = torch.empty(0, dtype=part.dtype, device="cpu") if part.is_meta else part
        if self.leaf.requires_grad != self.parameter.requires_grad:
            self.leaf.requires_grad = self.parameter.requires_grad
