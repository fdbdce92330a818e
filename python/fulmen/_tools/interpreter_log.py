"""What the interpreter did during the last compilation."""

import dis
import functools
import linecache
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from fulmen._module import compiled_functions

Entry = dis.Instruction | dict[str, Any]


def _history(fn: object) -> Sequence[tuple[Any, ...]]:
    functions = compiled_functions(fn)
    if not functions[0]._options.debug.record_interpreter_history:
        raise TypeError("there is no log without jit(debug_options=DebugOptions(record_interpreter_history=True))")
    for function in functions:
        if function._history is not None:
            return list(function._history)
    raise TypeError("there is no log, since no call has been compiled yet")


def _entries(history: Sequence[tuple[Any, ...]]) -> Iterator[Entry]:
    @functools.cache
    def instructions(code: CodeType) -> dict[int, dis.Instruction]:
        return {instruction.offset: instruction for instruction in dis.get_instructions(code)}

    positions: list[tuple[int, int | None]] = []  # The last offset and line of each frame.
    for kind, subject, detail in history:
        if kind == "enter":
            positions.append((-1, None))
            yield {"kind": "InterpreterCall", "fn": subject.co_qualname, "filename": subject.co_filename}
        elif kind == "leave":
            positions.pop()
            yield {"kind": "InterpreterReturn", "fn": subject.co_qualname, "how": detail}
        elif kind == "divert":
            yield {"kind": "Lookaside", "fn": subject, "replace_with": detail}
        elif kind == "native":
            yield {"kind": "Opaque", "fn": subject}
        elif detail != positions[-1][0]:  # One of CPython's instructions may be several of the interpreter's.
            instruction = instructions(subject)[detail]
            line = instruction.positions and instruction.positions.lineno
            if line and line != positions[-1][1]:
                yield {"kind": "Line", "fn": subject.co_qualname, "filename": subject.co_filename, "lineno": line}
            positions[-1] = detail, line or positions[-1][1]
            yield instruction


def last_interpreter_log(fn: object) -> list[Entry]:
    """The instructions of the last compilation, between dicts for lines, calls, returns, lookasides and C functions."""
    return list(_entries(_history(fn)))


def last_interpreted_instructions(fn: object) -> list[dis.Instruction]:
    """The instructions of the last compilation, in the order in which they ran."""
    return [entry for entry in _entries(_history(fn)) if isinstance(entry, dis.Instruction)]


def _describe(entry: dict[str, Any]) -> str:
    match entry["kind"]:
        case "InterpreterCall":
            return f"Interpreting {entry['fn']} ({entry['filename']})"
        case "InterpreterReturn":
            return f"{entry['fn']} {entry['how']}"
        case "Lookaside":
            return f"Lookaside from {entry['fn']} to {entry['replace_with']}"
        case "Opaque":
            return f"Calling {entry['fn']}"
    return f"{entry['lineno']}: {linecache.getline(entry['filename'], entry['lineno']).strip()}"


def print_last_interpreter_log(
    fn: object,
    /,
    print_fn: Callable[[str], object] = print,
    use_colors: bool = False,
    indent: bool = True,
    max_depth: int | None = None,
    color_internals: bool = False,
    print_source_code: bool = True,
) -> None:
    """Print the log of the last compilation, down to `max_depth` nested calls.

    Args:
        use_colors: show lines of source in bold.
        color_internals: with `use_colors`, dim the instructions.
    """
    depth = 0
    for entry in _entries(_history(fn)):
        if isinstance(entry, dis.Instruction):
            kind, text, style = "", f"  {entry.opname} {entry.argrepr}".rstrip(), "2" if color_internals else ""
        else:
            kind, text, style = entry["kind"], _describe(entry), "1" if entry["kind"] == "Line" else ""
        depth -= kind == "InterpreterReturn"
        if (max_depth is None or depth <= max_depth) and (print_source_code or kind != "Line"):
            print_fn("  " * depth * indent + (f"\x1b[{style}m{text}\x1b[0m" if use_colors and style else text))
        depth += kind == "InterpreterCall"
