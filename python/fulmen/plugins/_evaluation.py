"""Running the ops of a trace one by one through PyTorch, and comparing what comes out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch.snapshots import snapshot_generators
from fulmen._pytorch.trees import leaves, map_leaves
from fulmen._tools import fusion_prims
from fulmen._trace import op_facts
from fulmen._trace.op_facts import facts

Values = dict[str, Tensor]

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_SHARE_OF_OUTLIERS = 1e-4  # A rounding error may tip a comparison here and there.
_MARGIN_OVER_EAGERS_ERROR = 4


def names(tensors: Iterable[op_facts.Layout]) -> list[str]:
    return [tensor.name for tensor in tensors]


def named(layouts: Iterable[op_facts.Layout], tensors: Iterable[Any]) -> Values:
    return {name: x.detach() for name, x in zip(names(layouts), tensors, strict=True) if isinstance(x, Tensor)}


def is_uninitialised(op: Any) -> bool:
    """A collective that has only been started gives a buffer that is still being filled."""
    return "empty" in op.name or (op.module == "prims" and op.name in ("all_reduce", "all_gather", "reduce_scatter"))


def pick_results(op: Any, returned: Any) -> list[Any]:
    flat = leaves(returned) if op_facts.results(op) else []
    return [flat[position] for position in facts.result_positions(op)] or flat


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
        return torch.float64
    return leaf.double() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _call(op: Any, values: Values, symbols: dict[str, Any], is_wide: bool) -> Values:
    args, kwargs = facts.arguments(op, values, symbols)
    if is_wide:
        args, kwargs = map_leaves(_widened, (args, kwargs))
    if facts.overwrites(op):
        args[0] = args[0].clone()
    function = getattr(fusion_prims, op.name) if op.module == "fusion" else facts.function(op)
    layouts = op_facts.results(op)
    made = named(layouts, pick_results(op, function(*args, **kwargs)))
    # A composite that was recorded under autocast has its casts in its body.
    if op.body and not is_wide and any(made[tensor.name].dtype != tensor.dtype for tensor in layouts):
        raise TypeError
    return made


def evaluate(ops: Iterable[Any], values: Values, symbols: dict[str, Any], is_wide: bool = False) -> Values:
    """Adds the results of the ops to `values`, but for those that PyTorch cannot compute. It overwrites nothing.

    With `is_wide` it computes in float64. One rank may do that alone, so it then leaves out what communicates.
    """
    for op in ops:
        if is_wide and facts.communicates(op):
            continue
        try:
            values |= _call(op, values, symbols, is_wide)
        except Exception:
            evaluate(op.body, values, symbols, is_wide)
    return values


@contextlib.contextmanager
def random_state_kept(ops: Iterable[Any] = ()) -> Iterator[None]:
    restore = snapshot_generators([generator for op in ops for generator in facts.generators(op)])
    try:
        yield
    finally:
        restore()


def difference(actual: Any, expected: Any, exact: Callable[[], Any], leniency: float = 1) -> str | None:
    """None if they agree to rounding. `exact` gives `expected` in float64, or None, to judge a close case."""
    if actual is None or expected is None:
        return None
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"it gives {actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}"
    tolerance = _TOLERANCES.get(expected.real.dtype, 0) * leniency
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    scale = float(expected.nan_to_num(0, 0, 0).abs().square().mean().nan_to_num().sqrt())

    def outliers(slack: float) -> Tensor:
        return ~torch.isclose(actual, expected, rtol=tolerance, atol=tolerance * scale + slack, equal_nan=True)

    def are_few(wrong: Tensor) -> bool:
        return int(wrong.sum()) <= _SHARE_OF_OUTLIERS * wrong.numel()

    if are_few(wrong := outliers(0)):
        return None
    if tolerance and (truth := exact()) is not None and truth.shape == expected.shape:
        own_error = float((expected - truth).nan_to_num(0, 0, 0).abs().max())
        if are_few(wrong := outliers(_MARGIN_OVER_EAGERS_ERROR * own_error)):
            return None
    worst = int((actual - expected).abs().nan_to_num(torch.inf).where(wrong, -1).argmax())
    index = [int(i) for i in torch.unravel_index(torch.tensor(worst), wrong.shape)]
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ, "
        f"such as {actual[*index].item():.6g} in place of {expected[*index].item():.6g} at {index}"
    )
