"""Giving memory and values to a model that was built on the meta device."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from fulmen._precision.packed_layers import staying_packed
from fulmen._pytorch import private
from fulmen.core.transform_common import Transform

_Init = Callable[["MaterializationTransform", Any], object]


def _marker(dtype: torch.dtype) -> Any:
    """What a tensor holds until it is initialised."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def marked_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full_like(tensor, _marker(tensor.dtype), device=device)


def is_marked(tensor: torch.Tensor) -> bool:
    marker = _marker(tensor.dtype)
    return bool((tensor.isnan() if marker is torch.nan else tensor == marker).all()) and tensor.numel() > 0


def reset_modules(model: Any, modules: Iterable[torch.nn.Module]) -> None:
    """transformers initialises every submodule from the model, and PyTorch's modules do so themselves."""
    by_model = getattr(model, "_init_weights", None)
    for module in modules:
        with staying_packed(module):
            for name in ("reset_parameters", "_reset_parameters"):
                if hasattr(module, name):
                    getattr(module, name)()
            if by_model is not None:
                by_model(module)


def _loader(load: Callable[[Any], object]) -> _Init:
    def init(transform: "MaterializationTransform", model: Any) -> None:
        def lacks_values(module: torch.nn.Module) -> bool:
            return any(id(x) in transform._unset and x.numel() for x in private.unsaved_buffers(module))

        reset_modules(model, filter(lacks_values, model.modules()))
        load(model)

    return init


class MaterializationTransform(Transform):
    """Allocates a model's meta tensors on `device`, moves the others there, and calls `init(transform, model)`.

    Tied weights stay tied. A tensor that `init` leaves unset is an error.
    """

    def __init__(self, device: str | torch.device, *, init: _Init) -> None:
        if not callable(init):
            raise TypeError(f"init must be a function of the transform and the model, not {init!r}")
        self.device, self.init = torch.device(device), init
        self._unset: dict[int, int] = {}  # The version of each new tensor.

    @staticmethod
    def init_from_original_state_dict(state_dict: Mapping[str, Any]) -> _Init:
        """Load weights from before any transform."""
        return _loader(lambda model: model.load_original_state_dict(state_dict))

    @staticmethod
    def init_from_transformed_state_dict(state_dict: Mapping[str, Any]) -> _Init:
        return _loader(lambda model: model.load_state_dict(state_dict))

    @staticmethod
    def init_from_original_module_init() -> _Init:
        """Initialise each submodule as its constructor does, by `reset_parameters` or transformers' `_init_weights`."""

        def init(transform: "MaterializationTransform", model: Any) -> None:
            def is_new(module: torch.nn.Module) -> bool:
                return any(id(x) in transform._unset for x in (*module.parameters(False), *module.buffers(False)))

            modules: list[torch.nn.Module] = []
            model.apply(modules.append)  # Children first, as constructors run.
            reset_modules(model, filter(is_new, modules))

        return init

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            data = marked_like(tensor, self.device)
        elif (data := tensor.to(self.device)) is tensor:
            return tensor
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        placed = torch.nn.Parameter(data.detach(), tensor.requires_grad) if is_parameter else data
        if tensor.is_meta:
            self._unset[id(placed)] = private.version_of(placed)
        return placed

    def transform_module(self, model: Any) -> None:
        placed: dict[torch.Tensor, torch.Tensor] = {}
        self._unset = {}
        for module in model.modules():
            for name, tensor in (
                *module.named_parameters(recurse=False, remove_duplicate=False),
                *module.named_buffers(recurse=False, remove_duplicate=False),
            ):
                if tensor not in placed:
                    placed[tensor] = self._placed(tensor)
                setattr(module, name, placed[tensor])
        with torch.no_grad(), self.device:
            self.init(self, model)
        tensors = (*model.named_parameters(), *model.named_buffers())
        unset = [name for name, x in tensors if self._unset.get(id(x)) == private.version_of(x) and is_marked(x)]
        if unset:
            raise ValueError(f"init gave no value to {', '.join(unset[:8])}{', ...' if len(unset) > 8 else ''}")
