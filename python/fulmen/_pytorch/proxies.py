"""Tensors without data, and the dispatch mode that records what is done to them."""

from collections.abc import Callable
from typing import Any

import torch

from fulmen._pytorch import private
from fulmen._pytorch.private import DispatchKey

# Without these, composite operators reach the mode whole, and lazy views as they are.
ABOVE_DISPATCH_KEYS = private.key_set(
    DispatchKey.AutogradFunctionality,
    DispatchKey.AutogradOther,
    DispatchKey.AutogradNestedTensor,
    DispatchKey.ADInplaceOrView,
    DispatchKey.Conjugate,
    DispatchKey.Negative,
)

NO_DATA = "this tensor is a placeholder that Fulmen used while tracing, and has no data"


class Proxy(torch.Tensor):
    __torch_function__ = private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(NO_DATA)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Proxy({self.device} {self.dtype}{list(self.shape)})"


def make_proxy(sizes: Any, strides: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Any:
    """C++ code that reads its memory, as a composite operator may, raises and is then run for real."""
    options: dict[str, Any] = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    proxy = private.make_wrapper_subclass(Proxy, sizes, strides, **options)
    if private.forbid_data_access is not None:
        private.forbid_data_access(private.storage_handle(proxy), NO_DATA)
        return proxy
    if any(isinstance(size, torch.SymInt) for size in (*sizes, *strides)):
        # PyTorch's own check for missing data goes by a count of elements, which stays as it was for symbolic sizes.
        size = proxy.untyped_storage().nbytes()
        proxy = private.make_wrapper_subclass(Proxy, (1,), (1,), storage_size=size, **options)
        with torch.no_grad():
            restride_proxy(proxy, sizes, strides)
    private.forbid_mutable_data_access(proxy)
    return proxy


def restride_proxy(proxy: Proxy, sizes: Any, strides: Any) -> None:
    with private.DisableTorchDispatch():
        proxy.as_strided_(sizes, strides)


def retype_proxy(proxy: Proxy, other: Proxy) -> None:
    """Gives it the dtype, device, sizes and strides of the other."""
    with private.DisableTorchDispatch():
        proxy.requires_grad = False
        proxy.data = other


def set_lazy_bits(proxy: Proxy, is_conj: bool, is_neg: bool) -> None:
    private.set_conj(proxy, is_conj)
    private.set_neg(proxy, is_neg)


def set_proxy_requires_grad(proxy: Proxy, requires_grad: bool) -> None:
    proxy.requires_grad = requires_grad


class RecordingMode:
    """Not a TorchDispatchMode, whose entry sets process-wide flags and imports Dynamo."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        self._autocast_devices: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, with_autograd: bool) -> Any:
        if with_autograd:
            return self._call(function, args, kwargs)
        if not private.is_any_autocast_enabled():
            with private.ExcludeKeys(ABOVE_DISPATCH_KEYS):
                return self._call(function, args, kwargs)
        self._autocast_devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        # Its cache would hand out a stale cast after a write, and proxies to later eager code.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with private.ExcludeKeys(ABOVE_DISPATCH_KEYS):
                return self._call(function, args, kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches)

    def decompose(self, function: Callable[..., Any], args: Any, kwargs: Any, with_autocast: bool) -> Any:
        """Records from inside the handler, where PyTorch has turned off the mode and autocast."""
        if not with_autocast:
            return self._call(function, args, kwargs)
        with (
            private.SetKeyExcluded(DispatchKey.AutocastCPU, "cpu" not in self._autocast_devices),
            private.SetKeyExcluded(DispatchKey.AutocastCUDA, "cuda" not in self._autocast_devices),
        ):
            return self._call(function, args, kwargs)

    def record_users_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        private.pop_dispatch_mode()
        try:
            return self._handler(operator, args, kwargs)
        finally:
            private.push_dispatch_mode(self)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        private.push_dispatch_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            private.pop_dispatch_mode()


def active_recording() -> RecordingMode | None:
    count = private.dispatch_mode_count()
    mode = private.dispatch_mode_at(count - 1) if count else None
    return mode if isinstance(mode, RecordingMode) else None
