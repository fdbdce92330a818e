"""The built-in transforms."""

from fulmen.transforms import autocast, cudagraph, quantization
from fulmen.transforms._patterns import ReplacePattern
from fulmen.transforms.constant_folding import ConstantFolding
from fulmen.transforms.materialization import MaterializationTransform
from fulmen.transforms.qlora import LORATransform

__all__ = [
    "ConstantFolding",
    "LORATransform",
    "MaterializationTransform",
    "ReplacePattern",
    "autocast",
    "cudagraph",
    "quantization",
]
