"""The built-in transforms."""

from fulmen.transforms import autocast, cudagraph, quantization
from fulmen.transforms._constant_folding import ConstantFolding
from fulmen.transforms._lora import LORATransform
from fulmen.transforms._materialization import MaterializationTransform
from fulmen.transforms._patterns import ReplacePattern

__all__ = [
    "ConstantFolding",
    "LORATransform",
    "MaterializationTransform",
    "ReplacePattern",
    "autocast",
    "cudagraph",
    "quantization",
]
