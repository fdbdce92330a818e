"""Finding the op that makes the first NaN."""

from typing import Any

from torch import Tensor

from fulmen._trace import op_facts
from fulmen.plugins._evaluation import Values, evaluate, is_uninitialised, named, names
from fulmen.plugins._findings import finding


def _has_nan(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex()) and bool(tensor.isnan().any())


def _origin(op: Any, name: str, values: Values) -> tuple[Any, str | None]:
    """Follows a NaN back through a kernel. Gives the op that made it, or else the first to read it and from where."""
    makers = {made: inner for inner in op.body if op.is_fusion for made in names(op_facts.results(inner))}
    maker = makers.get(name, op)
    while tainted := [operand for operand in names(op_facts.operands(maker)) if _has_nan(values.get(operand))]:
        if tainted[0] not in makers:
            return maker, tainted[0]
        maker = makers[tainted[0]]
    return maker, None


def check_for_nans(run: Any, op: Any, operands: Values, outputs: list[Any]) -> None:
    results = named(op_facts.results(op), outputs)
    if op.name.startswith("_scaled_dot_product") and not op.name.endswith("backward"):
        results = dict(list(results.items())[:1])  # The others have padding.
    tainted = [name for name, tensor in results.items() if _has_nan(tensor)]
    if not tainted or is_uninitialised(op):
        return
    values = evaluate(op.body if op.is_fusion else [], dict(operands), run.symbols)
    # Of several results, that which is computed first.
    order = [name for inner in op.body for name in names(op_facts.results(inner)) if name in tainted]
    maker, source = _origin(op, (order or tainted)[0], values)
    statement = str(maker).partition("  # ")[0] + (f", in {op.name}" if op.is_fusion else "")
    if source is not None:
        raise finding(maker, run.is_backward, "is given a NaN", f"it is in {source}, which {statement} reads")
    raise finding(maker, run.is_backward, "makes the first NaN", statement)
