"""Linear layers that keep their weight as codes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import TensorWeakRef

from fulmen._precision import formats, hardware, layers, operators
from fulmen._pretrained import wrap_savers
from fulmen._pytorch import private, watched

# With no more rows than this, a product only waits for the weight.
_FEW_ROWS = 16

_FACTS = ("_setting", "_codes_name", "_block", "_depth", "_is_transposed")
# The weight that a layer last gave out, for as long as somebody holds it.
_given_weights: "weakref.WeakKeyDictionary[Any, TensorWeakRef]" = weakref.WeakKeyDictionary()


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


class PackedLayer(nn.Module):
    """Comes before a layer's own class. `weight` is unpacked whenever it is read, so any `forward` goes on working.

    The compiler moves the unpacking into the product. A write to `weight` makes the layer a plain one again, since
    packing the new values would round a small change away.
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
        weight = self._unpacked(self._packed())
        return watched.watch(weight, True) if watched.is_tracing() else self._writable(weight)

    def _stamp(self) -> list[Any]:
        return [self.weight_like.dtype, *((id(x), private.version_of(x)) for x in self._packed() if x is not None)]

    def _given_weight(self) -> Tensor | None:
        return _given_weights[self]() if self in _given_weights else None

    def _writable(self, values: Tensor) -> Tensor:
        weight = self._given_weight()
        if weight is not None and (weight.dtype, weight.device) == (values.dtype, values.device):
            watched.refill(weight, values)
        elif type(weight := watched.watch(values.detach(), True)) is not watched.Watched:
            return weight
        _given_weights[self] = TensorWeakRef(weight)
        watched.call_on_write(weight, functools.partial(self._keep_written, self._stamp()))
        return weight

    def _keep_written(self, stamp: list[Any], weight: Tensor) -> None:
        if not isinstance(self, PackedLayer) or stamp != self._stamp():
            raise RuntimeError("this weight was read before its packed layer changed; read it again to write to it")
        self._become_plain(weight)
        watched.stop_watching(weight, nn.Parameter)

    def _become_plain(self, weight: Any) -> None:
        kind, others = self._unpacked_class, dict(self._parameters)
        if kind not in type(self).__bases__:
            raise RuntimeError(f"the weight of a {type(self).__name__} is packed, and cannot be changed")
        for name in (*self._setting.names, "weight_like", *_FACTS):
            delattr(self, name)
        _given_weights.pop(self, None)
        self.__class__ = kind
        self._parameters.clear()
        self._parameters.update({"weight": weight} | others)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is None or value is not self._given_weight():
            if not isinstance(value, nn.Parameter | None):
                raise TypeError(f"weight must be a torch.nn.Parameter or None, not a {type(value).__name__}")
            self._become_plain(value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            self._become_plain(None)
        nn.Module.__delattr__(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`type()` casts even integers. Codes and scales follow only its device."""
        packed = self._packed()

        def convert(tensor: Tensor) -> Tensor:
            if any(tensor is x for x in packed) and (sample := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(convert, *args, **kwargs)

    def _pack_entries(self, state: dict[str, Any], prefix: str, name: str) -> None:
        """Puts codes in the place of a plain weight in a state dict."""
        if f"{prefix}weight" not in state:
            return
        weight, scales = state[f"{prefix}weight"], self.weight_scales
        matrix = matrix_of(self, weight)
        if matrix.shape != (len(scales), self._depth):
            raise ValueError(f"{name!r} cannot take a weight of the shape {list(weight.shape)}")
        matrix = matrix.to(matrix.device if scales.is_meta else scales.device, self.weight_like.dtype)
        state.update({prefix + key: x for key, x in packed_state(name, matrix, self._setting).items()})
        del state[f"{prefix}weight"]

    def _unpack_entries(self, state: dict[str, Any], prefix: str, device: str | None = None) -> None:
        if prefix + self._codes_name in state:
            packed = tuple(state.pop(prefix + key, None) for key in self._setting.names)
            state[f"{prefix}weight"] = self._unpacked(packed).contiguous().to(device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        errors, state_dict = args[-1], dict(state_dict)
        try:
            self._pack_entries(state_dict, prefix, prefix.removesuffix("."))
            for key, own in zip(self._setting.names, self._packed(), strict=True):
                if own is not None and (given := state_dict.get(prefix + key, own)).dtype != own.dtype:
                    raise ValueError(f"{prefix}{key} has been cast to {given.dtype}, but is the bits of a weight")
        except ValueError as error:
            errors.append(str(error))
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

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
    wrap_savers()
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
    weight = layer.weight
    depth = matrix_of(layer, weight).shape[1]
    like = state[setting.names[0]].new_empty(0, dtype=weight.dtype)
    del layer.weight
    for name in setting.names:
        layer.register_buffer(name, state.get(name))
    layer.register_buffer("weight_like", like, persistent=False)
    facts = setting, setting.names[0], setting.block(depth), depth, layers.is_transposed(layer)
    vars(layer).update(zip(_FACTS, facts, strict=True))
    layer.__class__ = _packed_class(kind, setting.may_round_activations and _has_plain_forward(kind))
    wrap_savers()
    return functools.partial(layer._become_plain, weight)


@contextlib.contextmanager
def staying_packed(module: nn.Module) -> Iterator[None]:
    """What is written meanwhile to the weights of its packed layers, as by an initialiser, is packed at the end."""
    settings = {x: x._setting for x in module.modules() if isinstance(x, PackedLayer)}
    yield
    for layer, setting in settings.items():
        if not isinstance(layer, PackedLayer):
            install(layer, setting, packed_state(type(layer).__name__, matrix_of(layer, layer.weight), setting))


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
