"""Calling the trace hooks of transforms."""

from fulmen.core.transform_common import Transform

_EARLY = "transform_traces_pre_prologue"
_LATE = "transform_trace_post_optimization"


def overrides(transform: Transform, hook: str) -> bool:
    return getattr(getattr(transform, hook), "__func__", None) is not getattr(Transform, hook)


def has_trace_hooks(transform: Transform) -> bool:
    return overrides(transform, _EARLY) or overrides(transform, _LATE)
