"""Linear layers that keep their weight as codes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fulmen._precision import formats, hardware, layers, operators

# With no more rows than this, a product only waits for the weight.
_FEW_ROWS = 16


class Setting(NamedTuple):
    """How a layer is to be quantized."""

    format: str
    group_size: int | None = None
    activations: bool | None = None

    @property
    def scaling(self) -> str:
        """That of its activations."""
        return "rowwise" if self.format == "fp8" else self.format

    @property
    def may_round_activations(self) -> bool:
        return self.format in formats.BLOCK_FORMATS if self.activations is None else self.activations

    def block(self, depth: int) -> int:
        return self.group_size or formats.FORMATS[self.format].block or formats.padded_depth(depth)

    @property
    def names(self) -> tuple[str, str, str]:
        """Of its buffers. With the format among them, `load_state_dict` refuses the codes of another."""
        return f"weight_{self.format.replace('-', '_')}", "weight_scales", "weight_factor"

    def __str__(self) -> str:
        options = [
            f"{name}={value}" for name, value in zip(self._fields[1:], self[1:], strict=True) if value is not None
        ]
        return " with ".join([self.format, *options])

    def checked(self) -> "Setting":
        name, size, activations = self
        if not isinstance(name, str) or name not in formats.FORMATS:
            raise ValueError(f"format must be one of {', '.join(map(repr, formats.FORMATS))}, not {name!r}")
        if size is not None and name not in ("int8", "int4", "nf4"):
            raise ValueError(f"{name} has no group_size to choose")
        if size is not None and (type(size) is not int or not 32 <= size <= 1 << 16 or size.bit_count() != 1):
            raise ValueError(f"group_size must be a power of two from 32 to 65536, not {size!r}")
        if not isinstance(activations, bool | None):
            raise TypeError(f"activations must be True, False or None, not {activations!r}")
        if activations and not isinstance(formats.FORMATS[name], formats.Scaled):
            raise ValueError(f"{name} is for weights only, and cannot have activations=True")
        return self


class PackedLayer:
    """Comes before a layer's own class. `weight` is unpacked whenever it is read, so any `forward` goes on working.

    The compiler moves the unpacking into the product.
    """

    _unpacked_class: type
    _setting: Setting
    _codes_name: str
    _block: int
    _depth: int
    _is_transposed: bool
    weight_scales: Tensor
    weight_factor: Tensor | None
    weight_like: Tensor  # Empty. It follows `Module.to`, and has the weight's dtype.

    def _packed(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return getattr(self, self._codes_name), self.weight_scales, self.weight_factor

    def _unpacked(self, packed: tuple[Any, ...]) -> Tensor:
        matrix = operators.unpack(*packed, self._setting.format, self._block, self._depth, self.weight_like.dtype)
        return matrix.t() if self._is_transposed else matrix

    @property
    def weight(self) -> Tensor:
        return self._unpacked(self._packed())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._unpacked_class, isinstance(self, _RoundsActivations)), vars(self)


class _RoundsActivations(PackedLayer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        scaling, packed = self._setting.scaling, self._packed()
        is_aligned = self._depth % formats.PACKING_UNIT == 0 and packed[0].shape[0] % hardware.alignment(scaling) == 0
        is_native = is_aligned and hardware.has_tensor_cores(input.device, scaling)
        if self._setting.activations is None and not (is_native and input.numel() > _FEW_ROWS * self._depth):
            return self._unpacked_class.forward(self, input)  # type: ignore[attr-defined]
        rows = layers.as_autocast_would(input.reshape(-1, input.shape[-1]))
        weight = layers.as_autocast_would(self.weight.t() if self._is_transposed else self.weight)
        product = operators.scaled_packed_product(rows, weight, *packed, scaling, is_native)
        product = product if self.bias is None else product + layers.as_autocast_would(self.bias)
        return product.view(*input.shape[:-1], weight.shape[0])


@functools.cache
def _packed_class(base: type, rounds_activations: bool) -> type:
    mixin = _RoundsActivations if rounds_activations else PackedLayer
    return type(f"Packed{base.__name__}", (mixin, base), {"_unpacked_class": base})


def _blank(base: type, rounds_activations: bool) -> Any:
    return object.__new__(_packed_class(base, rounds_activations))


def matrix_of(layer: Any, weight: Tensor) -> Tensor:
    return weight.detach().t() if layers.is_transposed(layer) else weight.detach()


def packed_state(name: str, matrix: Tensor, setting: Setting) -> dict[str, Tensor]:
    if not matrix.is_meta and not all(bound.isfinite() for bound in matrix.aminmax()):
        raise ValueError(f"the weight of {name!r} has a NaN or an infinity, and cannot be quantized")
    packed = formats.pack(matrix, setting.format, setting.block(matrix.shape[1]))
    return {key: value for key, value in zip(setting.names, packed, strict=True) if value is not None}


def _has_plain_forward(kind: Any) -> bool:
    return kind.forward in (nn.Linear.forward, getattr(layers.transposed_class(), "forward", None))


def install(layer: Any, setting: Setting, state: Mapping[str, Tensor]) -> Callable[[], None]:
    """Makes a layer a packed one, in place so that its hooks and its other tensors stay. The result undoes that."""
    kind: type = type(layer)
    parameters = dict(layer._parameters)
    depth = matrix_of(layer, layer.weight).shape[1]
    like = state[setting.names[0]].new_empty(0, dtype=layer.weight.dtype)
    del layer.weight
    for name in setting.names:
        layer.register_buffer(name, state.get(name))
    layer.register_buffer("weight_like", like, persistent=False)
    facts = {"_setting": setting, "_codes_name": setting.names[0], "_block": setting.block(depth), "_depth": depth}
    vars(layer).update(facts, _is_transposed=layers.is_transposed(layer))
    layer.__class__ = _packed_class(kind, setting.may_round_activations and _has_plain_forward(kind))

    def undo() -> None:
        layer.__class__ = kind
        for name in (*setting.names, "weight_like", *facts, "_is_transposed"):
            delattr(layer, name)
        layer._parameters.clear()
        layer._parameters.update(parameters)

    return undo


def obstacle(layer: nn.Module, shared: set[Tensor]) -> str | None:
    """Why a linear layer cannot be packed, if it cannot."""
    if isinstance(layer, PackedLayer):
        return f"it is quantized already, as {layer._setting}"
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.ndim != 2 or weight.numel() == 0:
        return "its weight is not a plain matrix"
    if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return f"its weight is {weight.dtype}"
    return "another module shares its weight" if weight in shared else None


def still_to_pack(model: nn.Module, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Those of the named layers that are not yet packed in that way. It is an error if one cannot be."""
    linear, shared = layers.linear_layers(model), layers.shared_parameters(model)
    wanted = {name: x for name, x in settings.items() if getattr(linear.get(name), "_setting", None) != x}
    for name, setting in wanted.items():
        if name not in linear:
            raise ValueError(f"the model has no linear layer named {name!r}")
        if reason := obstacle(linear[name], shared):
            raise ValueError(f"the layer {name!r} cannot be packed as {setting}: {reason}")
    return wanted
