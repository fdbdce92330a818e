"""What passes between the runner and the process that measures."""

from dataclasses import dataclass, field
from typing import Literal, Self

Status = Literal["ok", "unavailable", "failed"]


@dataclass(frozen=True)
class Job:
    workload: str
    backend: str
    device: str
    small: bool = False
    profile: bool = False
    duration: float = 1.0  # Seconds of timing.
    turns: int = 1  # They are spread over this many turns, between those of other jobs.
    baseline: str | None = None  # The folder of another build of Fulmen, to run in place of this one.


@dataclass
class Result:
    workload: str
    backend: str
    status: Status = "ok"
    reason: str | None = None
    median_seconds: float | None = None
    first_call_seconds: float | None = None
    peak_memory_bytes: int | None = None
    slowest_early_seconds: float | None = None
    error_against_eager: float | None = None
    error_against_float32: float | None = None
    eager_error_against_float32: float | None = None
    fallback: str | None = None  # Why Fulmen left the call, or a part of it, to PyTorch.
    is_baseline: bool = False
    kernels: list[tuple[str, int, float]] = field(default_factory=list)

    @classmethod
    def of(cls, job: Job, status: Status = "ok", reason: str | None = None) -> Self:
        return cls(job.workload, job.backend, status, reason, is_baseline=job.baseline is not None)
