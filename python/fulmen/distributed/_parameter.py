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

# They may give their operand's memory, but are no way to write to a part of it.
_CONVERSIONS = frozenset({"contiguous", "detach", "pin_memory", "resolve_conj", "resolve_neg", "to"})
_VIEWS_WITHOUT_SCHEMA = frozenset({"T", "H", "atleast_1d", "atleast_2d", "atleast_3d", "einsum"})
_TWIN = "_fulmen_twin"


@functools.cache
def _is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, private.OpOverloadPacket) else []
    is_view = name in _VIEWS_WITHOUT_SCHEMA or any(getattr(packet, each).is_view for each in overloads)
    return is_view and name not in _CONVERSIONS


def _name_of(function: Any) -> str:
    """A property comes as its `__get__`, and an overload's name has two parts."""
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


class DividedParameter(DTensor):
    """Keeps the writes that a DTensor would drop: an assignment to `data`, and a write to a view that spans ranks.

    With a history, such a view is DTensor's copy. Its *twin*, which has none, takes the writes to the parameter.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        with private.DisableTorchFunctionSubclass():
            if _is_view(name):
                return _view_of(func, args, kwargs)
            result = func(*args, **kwargs)
        is_write = name.endswith("_") and name.startswith("__i") == name.endswith("__")
        for written in leaves(args[:1]) if is_write else ():  # A `foreach` op takes a list.
            if type(written) is cls and _TWIN in vars(written):
                vars(written)[_TWIN].copy_(written.full_tensor().detach())
        return result

    @property
    def data(self) -> Tensor:
        return vars(self)[_TWIN].data if _TWIN in vars(self) else as_divided_parameter(super().data)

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
        return vars(self)[_TWIN].detach() if _TWIN in vars(self) else as_divided_parameter(super().detach())

    def _plain(self) -> Tensor:
        plain = super().detach()
        vars(plain).update(vars(self))
        return plain.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def _writable_whole(self) -> Tensor:
        """Laid out as this one, which decides whether a reshape of it is a view."""
        values = self.full_tensor()
        order = sorted(range(self.ndim), key=self.stride, reverse=True)
        whole = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=values.device).copy_(values)
        watched.call_on_write(whole := watched.watch(whole, True), self._keep)
        return whole

    def __getitem__(self, index: Any) -> Any:
        if self.requires_grad and torch.is_grad_enabled():
            return _with_twins(Tensor.__getitem__, (self, index), {}, self)
        return _on_plain(Tensor.__getitem__, ((self, index), {}), self)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.requires_grad and torch.is_grad_enabled():
            return super().__setitem__(index, value)
        self[...][_whole(index)] = _whole(value)


def _shares_memory(views: Any, base: DividedParameter) -> bool:
    memory = private.local_tensor(base).untyped_storage()
    return all(isinstance(x, DTensor) and private.local_tensor(x).untyped_storage() is memory for x in leaves(views))


def _on_plain(view: Callable[..., Any], arguments: Any, base: DividedParameter) -> Any:
    plain = vars(base)[_TWIN] if _TWIN in vars(base) else as_divided_parameter(base.detach())._writable_whole()
    args, kwargs = _whole(map_leaves(lambda x: plain if x is base else x, arguments))
    with private.EnableTorchFunction():
        return view(*args, **kwargs)


def _with_twins(view: Callable[..., Any], args: Any, kwargs: Any, base: DividedParameter) -> Any:
    taken = view(*args, **kwargs)
    if _TWIN in vars(base) or not _shares_memory(taken, base):
        twins = _on_plain(view, (args, kwargs), base)
        for each, twin in zip(leaves(taken), leaves(twins), strict=True):
            if type(twin) is not watched.Watched:  # It is a copy in eager too.
                return taken
            vars(each)[_TWIN] = twin
    return map_leaves(as_divided_parameter, taken)


def _view_of(view: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """DTensor copies where a view would need other ranks' elements."""
    base, *others = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    if type(base) is not DividedParameter or (others and view is torch.einsum):
        return view(*args, **kwargs)
    if base.requires_grad and torch.is_grad_enabled():
        return _with_twins(view, args, kwargs, base)
    with contextlib.suppress(RuntimeError):  # It refuses some such views. If eager does too, that raises below.
        if _TWIN not in vars(base) and _shares_memory(taken := view(*args, **kwargs), base):
            return map_leaves(as_divided_parameter, taken)
    return _on_plain(view, (args, kwargs), base)


def _whole(tree: Any) -> Any:
    return private.pytree.tree_map_only(DTensor, DTensor.full_tensor, tree)


def as_divided_parameter(tensor: Tensor) -> Any:
    if type(tensor) is DTensor:
        tensor.__class__ = DividedParameter
    return tensor


# Optimizers and clipping would otherwise take them one by one. DTensor lists itself in the same way.
for _module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
    importlib.import_module(_module)._foreach_supported_types.append(DividedParameter)
