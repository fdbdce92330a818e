"""How Fulmen says that it could not compile a call."""

import linecache
import traceback
import warnings


class FallbackWarning(UserWarning):
    """Some of a call could not be compiled, and ran eagerly."""


class CaptureError(RuntimeError):
    """A call could not be compiled, and `fullgraph=True` forbids running it eagerly."""


class TransformError(RuntimeError):
    """A transform or an executor made a trace that cannot run, or an operator did not do what it declared."""


FallbackWarning.__module__ = CaptureError.__module__ = TransformError.__module__ = "fulmen"


def _place(file: str, line: int) -> str:
    """Where the compiled function was called, if no line of it is to blame."""
    for frame, number in () if file else traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("fulmen", "torch"):
            file, line = frame.f_code.co_filename, number
            break
    source = linecache.getline(file, line).strip()
    return (f"\n  at {file}:{line}" if file else "") + (f"\n    {source}" if source else "")


def warn_of_fallback(cause: str, file: str, line: int) -> None:
    warnings.warn(f"Fulmen runs this eagerly: {cause}{_place(file, line)}", FallbackWarning, stacklevel=2)


def raise_capture_error(cause: str, file: str, line: int) -> None:
    raise CaptureError(f"Fulmen cannot compile this call: {cause}{_place(file, line)}")
