"""The values of some of `jit`'s options."""

import dataclasses
import enum

__all__ = ["CACHE_OPTIONS", "SHARP_EDGES_OPTIONS", "DebugOptions"]


class CACHE_OPTIONS(enum.StrEnum):
    CONSTANT_VALUES = "constant values"
    SAME_INPUT = "same input"
    SYMBOLIC_VALUES = "symbolic values"
    NO_CACHING = "no caching"


class SHARP_EDGES_OPTIONS(enum.StrEnum):
    """What cannot be compiled safely runs eagerly after a warning. ERROR forbids that, as `fullgraph=True` does."""

    ALLOW = "allow"
    WARN = "warn"
    ERROR = "error"


@dataclasses.dataclass(kw_only=True)
class DebugOptions:
    """For `jit(debug_options=...)`, which reads them once.

    Args:
        check_traces: a flag or a level, which changes nothing, since every trace is verified.
        record_interpreter_history: keep what `last_interpreter_log` gives.
        show_interpreter_progress: print the name of each function that a compilation enters, to standard error.
    """

    check_traces: bool | int = False
    record_interpreter_history: bool = False
    show_interpreter_progress: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int if name == "check_traces" else bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
