"""A format for each layer, as a plugin."""

import os
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fulmen._precision import files, layers, packed_layers
from fulmen._precision.packed_layers import Setting
from fulmen._precision.quantization import PackWeights
from fulmen.core.recipe import Plugin

_KIND, _VERSION = "precision plan", 1


class _PackByName(PackWeights):
    def __init__(self, settings: Mapping[str, Setting]) -> None:
        super().__init__()
        self._by_name = settings

    def _settings(self, model: Any) -> Mapping[str, Setting]:
        return packed_layers.still_to_pack(model, self._by_name)


class Plan(Plugin):
    """Packs each named layer's weight in its own format, and leaves the other layers alone.

    Args:
        formats: from the full name of a linear layer to a format of `fulmen.plugins.Quantize`.
    """

    def __init__(self, formats: Mapping[str, str]) -> None:
        if not isinstance(formats, Mapping) or not all(isinstance(name, str) for name in formats):
            raise TypeError(f"formats must be a dict from the names of layers to formats, not {formats!r}")
        self._by_name = {name: Setting(format, activations=False).checked() for name, format in formats.items()}
        self._findings = ""

    @property
    def formats(self) -> Mapping[str, str]:
        return types.MappingProxyType({name: setting.format for name, setting in self._by_name.items()})

    def save(self, path: files.PathLike) -> None:
        """Write it as JSON."""
        with files.replacing(path) as partial:
            partial.write_text(files.described(_KIND, _VERSION, formats=dict(self.formats)) + "\n")

    @classmethod
    def load(cls, path: files.PathLike) -> "Plan":
        (formats,) = files.read_description(path, Path(path).read_bytes(), _KIND, _VERSION, "formats")
        try:
            return cls(formats)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} is damaged: {error}") from None

    def validate(self, model: Any, plugins: Sequence[Plugin]) -> None:
        layers.require_module(model)

    def setup_transforms(self) -> list[Any]:
        return [_PackByName(self._by_name)]

    def __repr__(self) -> str:
        return f"Plan({dict(self.formats)!r})"

    def __str__(self) -> str:
        return self._findings or repr(self)
