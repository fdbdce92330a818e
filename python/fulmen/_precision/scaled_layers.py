"""What the interpreter runs in place of linear layers, for products whose operands are rounded on the way in."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._capture.checkpoints import update_once
from fulmen._precision import formats, hardware, layers, library, operators
from fulmen._precision.minifloats import E4M3
from fulmen.core.transform_common import Transform

HISTORIES = ("fp8_input_amax", "fp8_weight_amax", "fp8_gradient_amax")
_DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}

# The time saved grows with the product of the three sizes, and that of the casts with the sum of their pairs. From an
# H100's rates for arithmetic and memory, FP8 gains once the first is this many times the second.
_LEAST_RATIO = 640


def _least_rows(columns: int, depth: int) -> int | None:
    gain = columns * depth - _LEAST_RATIO * (columns + depth)
    return -(-_LEAST_RATIO * columns * depth // gain) if gain > 0 else None


def _largest(x: Tensor) -> Tensor:
    """As `amax_of` in the extension takes it, so that the two are one computation."""
    return x.detach().float().abs().amax(1).amax()


class ScaledLayers:
    """One compilation's settings. The model itself stays as it is."""

    def __init__(self, scaling: str, model: Any, skip: Sequence[layers.Selector] | None, force: bool) -> None:
        self._is_delayed = scaling == "delayed"
        self._scaling = "tensorwise" if scaling in ("current", "delayed") else scaling
        self._force = force
        self._names = (
            {x: name for name, x in layers.linear_layers(model).items()} if isinstance(model, nn.Module) else {}
        )
        self._skipped = layers.left_out(model, skip)
        self._has_history: set[nn.Module] = set()

    def warn_of_emulation(self, model: Any) -> None:
        devices = layers.devices_of(model.parameters() if isinstance(model, nn.Module) else ())
        instead = "operands are rounded to it and multiplied in the model's dtype, which is slower than without it"
        hardware.warn_without_tensor_cores(devices, self._scaling, instead)

    def lookasides(self) -> dict[Any, Callable[..., Any]]:
        table: dict[Any, Callable[..., Any]] = {nn.Linear.forward: self._layer, nn.functional.linear: self._function}
        transposed = layers.transposed_class()
        return table | ({transposed.forward: self._transposed_layer} if transposed else {})

    def _function(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._linear(None, input, weight, bias, 1)

    def _layer(self, layer: Any, input: Tensor) -> Tensor:
        return self._linear(layer, input, layer.weight, layer.bias, 1)

    def _transposed_layer(self, layer: Any, x: Tensor) -> Tensor:
        return self._linear(layer, x, layer.weight, layer.bias, 0)

    def _obstacle(self, x: Tensor, weight: Tensor, dim: int) -> str | None:
        if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[dim] or x.numel() == 0 or weight.numel() == 0:
            return "it is not a product of matrices"
        if x.dtype not in _DTYPE_NAMES or x.dtype != weight.dtype:
            return "of its dtype"
        columns, depth = weight.shape[1 - dim], weight.shape[dim]
        if self._scaling in formats.BLOCK_FORMATS:
            return None
        if not self._is_aligned(weight):
            return f"its sizes are not multiples of {hardware.alignment(self._scaling)}"
        least = 1 if self._force else _least_rows(int(columns), int(depth))
        if least is None:
            return "it is too small to gain"
        return f"it gains only from {least} rows on" if math.prod(x.shape[:-1]) < least else None

    def _is_aligned(self, weight: Tensor) -> bool:
        unit = hardware.alignment(self._scaling)
        return weight.shape[0] % unit == 0 and weight.shape[1] % unit == 0

    def _linear(self, layer: Any, given: Tensor, stored: Tensor, bias: Tensor | None, dim: int) -> Tensor:
        """`dim` is the weight's depth."""
        x, weight = layers.as_autocast_would(given), layers.as_autocast_would(stored)
        name = self._names.get(layer) or f"a weight of {list(weight.shape)}"
        if obstacle := self._skipped.get(layer) or self._obstacle(x, weight, dim):
            operators.remark(x, name, f"left in {_DTYPE_NAMES.get(x.dtype, 'its dtype')}, because {obstacle}")
            return torch.ops.aten.linear.default(given, stored if dim == 1 else stored.t(), bias)
        is_native = self._is_aligned(weight) and hardware.has_tensor_cores(x.device, self._scaling)
        shown = self._scaling if self._scaling in formats.BLOCK_FORMATS else "FP8"
        operators.remark(x, name, f"in {shown}" if is_native else f"in emulated {shown}")
        rows = x.reshape(-1, x.shape[-1])
        is_training = self._is_delayed and layer in self._names and layer.training and torch.is_grad_enabled()
        state = self._advance(layer, rows, weight) if is_training else (None, None, None, False)
        product = operators.scaled_product(rows, weight, 1, dim, self._scaling, is_native, False, *state)
        product = product if bias is None else product + layers.as_autocast_would(bias)
        return product.view(*x.shape[:-1], weight.shape[1 - dim])

    def _advance(self, layer: Any, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
        """The last arguments of a product with delayed scaling. Only a layer's first step waits for its own amaxes."""
        is_first = layer not in self._has_history
        if is_first:
            self._has_history.add(layer)
        amaxes = []
        for name, operand in zip(HISTORIES, (x, weight), strict=False):
            history, amax = update_once(getattr(layer, name)), _largest(operand)
            earlier = history.amax().float()
            amaxes.append(torch.where(earlier > 0, earlier, amax if is_first else E4M3.largest))
            history.copy_(library.with_latest(history, amax))
        return *amaxes, getattr(layer, HISTORIES[2]), is_first


class AddHistories(Transform):
    """Gives linear layers the buffers of delayed scaling, which `state_dict` then saves."""

    def __init__(self, length: int, skip: Sequence[layers.Selector] | None) -> None:
        self._length, self._skip = length, skip

    def transform_module(self, model: Any) -> None:
        skipped = layers.left_out(model, self._skip)
        for name, layer in layers.linear_layers(model).items():
            device = next(x.device for x in (*layer.parameters(), *layer.buffers()))
            for key in HISTORIES if layer not in skipped else ():
                if not hasattr(layer, key):
                    place = "cpu" if device.type == "meta" else device
                    layer.register_buffer(key, torch.zeros(self._length, dtype=torch.float32, device=place))
                elif len(getattr(layer, key)) != self._length:
                    raise ValueError(f"the layer {name!r} has a history of {len(getattr(layer, key))} steps already")

    def transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        layer = model.get_submodule(submodule_name)
        return {key: torch.zeros(self._length) for key in HISTORIES if hasattr(layer, key)} | state_dict

    def reverse_transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        return {key: value for key, value in state_dict.items() if key not in HISTORIES}
