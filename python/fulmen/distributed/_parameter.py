"""A divided parameter, as users hold it."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fulmen._pytorch import private, watched
from fulmen._pytorch.trees import leaves, map_leaves

_VIEWS = """view view_as reshape flatten unflatten squeeze unsqueeze t transpose permute
    narrow select chunk split unbind diagonal"""


class DividedParameter(DTensor):
    """Keeps the writes that a DTensor would drop: an assignment to `data`, and a write to a view that spans ranks."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        return as_divided_parameter(super().data)

    @data.setter
    def data(self, new: Tensor) -> None:
        if (new.shape, new.dtype) != (self.shape, self.dtype):
            raise RuntimeError("a divided parameter takes only data of its own shape and dtype; use the module's to()")
        # Not a copy, since `old = p.data` must keep the old values.
        self._local_tensor = self._divided(new).to_local().contiguous().data

    def _divided(self, whole: Any) -> Any:
        """In the same way as this one."""
        whole = whole.detach()
        if not isinstance(whole, DTensor):
            whole = DTensor.from_local(whole, self.device_mesh, [Replicate()] * self.device_mesh.ndim)
        return whole.redistribute(placements=self.placements)

    def _keep(self, whole: Tensor) -> None:
        with torch.no_grad():
            self.copy_(self._divided(whole))

    def detach(self) -> Tensor:
        return as_divided_parameter(super().detach())

    def _plain(self) -> Tensor:
        plain = super().detach()
        vars(plain).update(vars(self))
        return plain.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __getitem__(self, index: Any) -> Any:
        if self.requires_grad and torch.is_grad_enabled():
            return super().__getitem__(index)
        whole = watched.watch(self.full_tensor().clone(), True)
        watched.call_on_write(whole, self._keep)
        return whole[_whole(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.requires_grad and torch.is_grad_enabled():
            return super().__setitem__(index, value)
        self[...][_whole(index)] = _whole(value)


def _keeping_writes(view: Callable[..., Any]) -> Callable[..., Any]:
    """DTensor copies where a view would need other ranks' elements."""

    @functools.wraps(view)
    def take(self: DividedParameter, *args: Any, **kwargs: Any) -> Any:
        if self.requires_grad and torch.is_grad_enabled():
            return view(self, *args, **kwargs)
        memory = private.local_tensor(self).untyped_storage()
        with contextlib.suppress(RuntimeError):  # It refuses some such views. If eager does too, that raises below.
            taken = view(self, *args, **kwargs)
            if all(private.local_tensor(x).untyped_storage() is memory for x in leaves(taken)):
                return map_leaves(as_divided_parameter, taken)
        return view(self[...], *_whole(args), **_whole(kwargs))

    return take


for _name in _VIEWS.split():
    setattr(DividedParameter, _name, _keeping_writes(getattr(Tensor, _name)))


def _whole(tree: Any) -> Any:
    return private.pytree.tree_map_only(DTensor, DTensor.full_tensor, tree)


def as_divided_parameter(tensor: Tensor) -> Any:
    if type(tensor) is DTensor:
        tensor.__class__ = DividedParameter
    return tensor


# Optimizers and clipping would otherwise take them one by one. DTensor lists itself in the same way.
for _module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
    importlib.import_module(_module)._foreach_supported_types.append(DividedParameter)
