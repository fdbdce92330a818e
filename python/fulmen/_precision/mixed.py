"""Running a function under autocast."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def checked_dtype(dtype: object, *others: torch.dtype) -> torch.dtype:
    allowed = (torch.bfloat16, torch.float16, *others)
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise ValueError(f"autocast takes {' or '.join(map(str, allowed))}, not {dtype!r}")
    return dtype


def widened(tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return tree.float() if tree.dtype in (torch.float16, torch.bfloat16) else tree
    if type(tree) is dict:
        return {key: widened(value) for key, value in tree.items()}
    return type(tree)(map(widened, tree)) if type(tree) in (tuple, list) else tree


@contextlib.contextmanager
def in_precision(dtype: torch.dtype) -> Iterator[None]:
    """Autocast on every kind of device. Float32 turns it off."""
    settings = (None, False) if dtype == torch.float32 else (dtype, True)
    on_gpus = torch.autocast("cuda", *settings) if torch.cuda.is_available() else contextlib.nullcontext()
    with torch.autocast("cpu", *settings), on_gpus:
        yield
