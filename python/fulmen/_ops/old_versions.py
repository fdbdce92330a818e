"""Operators that earlier versions of torch compute in a way of their own."""

import torch

# Each with the first version that agrees with Fulmen's kernels.
_SETTLED_IN = {
    # The gradient at -3 and 3 differed even between the vectorised loop and its tail.
    "aten::hardswish": "2.8",
    "aten::hardswish_backward": "2.8",
    # Some rows of NaNs became zeros.
    "aten::_scaled_dot_product_flash_attention_for_cpu": "2.6",
}

LEFT_TO_PYTORCH = [target for target, version in _SETTLED_IN.items() if torch.__version__ < version]
