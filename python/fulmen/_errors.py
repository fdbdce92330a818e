"""How Fulmen says that it could not compile a call."""

import linecache
import warnings


class FallbackWarning(UserWarning):
    """A call could not be compiled, and ran eagerly."""


class CaptureError(RuntimeError):
    """A call could not be compiled, and `fullgraph=True` forbids running it eagerly."""


class TransformError(RuntimeError):
    """A transform or an executor made a trace that cannot run, or an operator did not do what it declared."""


FallbackWarning.__module__ = CaptureError.__module__ = TransformError.__module__ = "fulmen"


def _place(file: str, line: int) -> str:
    source = linecache.getline(file, line).strip()
    return (f"\n  at {file}:{line}" if file else "") + (f"\n    {source}" if source else "")


def warn_of_fallback(cause: str, file: str, line: int) -> None:
    warnings.warn(f"Fulmen runs this call eagerly: {cause}{_place(file, line)}", FallbackWarning, stacklevel=2)


def raise_capture_error(cause: str, file: str, line: int) -> None:
    raise CaptureError(f"Fulmen cannot compile this call: {cause}{_place(file, line)}")
