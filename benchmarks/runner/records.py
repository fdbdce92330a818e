"""What passes between the runner and the process that measures."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Job:
    workload: str
    backend: str
    device: str
    small: bool = False
    profile: bool = False
    duration: float = 1.0  # Seconds of timing.
    turns: int = 1  # They are spread over this many turns, between those of other jobs.


@dataclass
class Result:
    workload: str
    backend: str
    status: Literal["ok", "unavailable", "failed"] = "ok"
    reason: str | None = None
    median_seconds: float | None = None
    first_call_seconds: float | None = None
    peak_memory_bytes: int | None = None
    error_against_eager: float | None = None
    kernels: list[tuple[str, int, float]] = field(default_factory=list)
