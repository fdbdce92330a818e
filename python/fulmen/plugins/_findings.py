"""How the debug plugin says what it found."""

from typing import Any

from fulmen._trace import op_facts


class DebugError(RuntimeError):
    """The debug plugin found a NaN, or a result that is not eager's. It names the program's operation and line."""

    operation = ""
    filename = ""
    lineno = 0
    is_backward = False


DebugError.__module__ = "fulmen.plugins"


def finding(op: Any, is_backward: bool, fault: str, detail: str) -> DebugError:
    operation, place = op_facts.operation_of(op), op_facts.place_of(op)
    subject = f"The gradient of `{operation}`" if is_backward else f"`{operation}`"
    error = DebugError(f"{subject} {fault}: {detail}\n  at {place}" + (f"\n    {place.source}" if place.source else ""))
    error.operation, error.is_backward = operation, is_backward
    error.filename, error.lineno = place
    return error
