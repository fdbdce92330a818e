"""Quantization as a transform, under Thunder's name."""

from fulmen._precision.packed_layers import Setting as _Setting
from fulmen._precision.quantization import PackAlike as _PackAlike

__all__ = ["BitsAndBytesLinearQuant4bit"]


class BitsAndBytesLinearQuant4bit(_PackAlike):
    """The transform of the plugin "quantize-nf4". It neither needs bitsandbytes nor stores weights as that does."""

    def __init__(self) -> None:
        super().__init__(_Setting("nf4"), None, None)
