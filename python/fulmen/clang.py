"""Thunder's middle level of operations. Here they are those of `fulmen.torch`, which broadcast and promote too."""

from fulmen.torch import __getattr__ as __getattr__
from fulmen.torch import true_divide as true_divide
