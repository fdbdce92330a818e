"""The plugins that quantize weights, and those that train in FP8 or in a block format."""

from collections.abc import Sequence
from typing import Any

import torch

from fulmen._precision import formats, layers
from fulmen._precision.packed_layers import Setting
from fulmen._precision.quantization import PackAlike
from fulmen._precision.scaled_layers import AddHistories, ScaledLayers
from fulmen.core.recipe import Lookaside, Plugin

_Skip = Sequence[str | torch.nn.Module] | None


class Quantize(Plugin):
    """Replaces the weights of linear layers with packed codes. It changes the model itself, and freezes those weights.

    Args:
        format: "int8", "int4", "nf4", "fp8", "mxfp8", "mxfp6", "mxfp6-e3m2", "mxfp4" or "nvfp4".
        group_size: how many weights of a row share a scale, for the first three.
        activations: whether to round a layer's input to the format too. None does so for a block format, where
            tensor cores multiply it and the input has many rows.
        skip: modules to leave alone, or the ends of their names. By default, a language model's head.
        device: where to move the model, a layer at a time as it is packed.
    """

    def __init__(
        self,
        format: str,
        *,
        group_size: int | None = None,
        activations: bool | None = None,
        skip: _Skip = None,
        device: str | torch.device | None = None,
    ) -> None:
        self._transform = PackAlike(Setting(format, group_size, activations), skip, device)

    def setup_transforms(self) -> list[Any]:
        return [self._transform]

    def validate(self, model: Any, plugins: Sequence[Plugin]) -> None:
        layers.require_module(model)


class QuantizeInt4(Quantize):
    """`Quantize("int4")`."""

    def __init__(
        self, *, group_size: int | None = None, skip: _Skip = None, device: str | torch.device | None = None
    ) -> None:
        super().__init__("int4", group_size=group_size, skip=skip, device=device)


class _ScaledProducts(Plugin):
    def __init__(self, scaling: str, skip: _Skip, force: bool) -> None:
        self._scaling, self._force = scaling, force
        self._skip = None if skip is None else layers.checked_selectors("skip", skip)
        self._pending: list[Lookaside] = []

    def validate(self, model: Any, plugins: Sequence[Plugin]) -> None:
        if any(isinstance(other, _ScaledProducts) for other in plugins):
            raise ValueError("two plugins choose the format of the products in linear layers; keep one")
        if self._scaling == "delayed" and not isinstance(model, torch.nn.Module):
            raise TypeError("delayed scaling keeps its state in a torch.nn.Module; a function takes another scaling")
        scaled = ScaledLayers(self._scaling, model, self._skip, self._force)
        scaled.warn_of_emulation(model)
        self._pending = [Lookaside(*pair) for pair in scaled.lookasides().items()]

    def setup_lookasides(self) -> list[Lookaside]:
        lookasides, self._pending = self._pending, []
        return lookasides

    def setup_config(self) -> dict[str, Any]:
        return {"fullgraph": True}  # Eager would compute something else.


class FP8(_ScaledProducts):
    """Multiplies in FP8 in linear layers: E4M3 for inputs and weights, and E5M2 for gradients.

    Args:
        scaling: "current" scales each tensor by its own amax, and "rowwise" each row. "delayed" takes the largest
            amax of earlier steps, which saves a pass over the tensor.
        history: how many steps "delayed" remembers.
        skip: modules to leave alone, or the ends of their names. By default, a language model's head.
        force: whether to take the layers too that are too small to gain.
    """

    def __init__(
        self, scaling: str = "current", *, history: int = 1024, skip: _Skip = None, force: bool = False
    ) -> None:
        if scaling not in ("current", "delayed", "rowwise"):
            raise ValueError(f"scaling must be 'current', 'delayed' or 'rowwise', not {scaling!r}")
        if type(history) is not int or not 1 <= history <= 1 << 16:
            raise ValueError(f"history must be an integer from 1 to 65536, not {history!r}")
        if not isinstance(force, bool):
            raise TypeError(f"force must be True or False, not {force!r}")
        super().__init__(scaling, skip, force)
        self._history = history

    def setup_transforms(self) -> list[Any]:
        return [AddHistories(self._history, self._skip)] if self._scaling == "delayed" else []


class BlockScaledTraining(_ScaledProducts):
    """Rounds the inputs, weights and gradients of linear layers to a block format. The weights stay trainable.

    Args:
        format: "mxfp8", "mxfp6", "mxfp6-e3m2", "mxfp4" or "nvfp4".
        skip: modules to leave alone, or the ends of their names. By default, a language model's head.
    """

    def __init__(self, format: str, *, skip: _Skip = None) -> None:
        if format not in formats.BLOCK_FORMATS:
            raise ValueError(f"format must be one of {', '.join(map(repr, formats.BLOCK_FORMATS))}, not {format!r}")
        super().__init__(format, skip, force=True)
