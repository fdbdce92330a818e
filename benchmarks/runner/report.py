"""Formats results as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.runner.backends import is_fulmen
from benchmarks.runner.records import Result

COLUMNS = ("workload", "backend", "median", "vs fastest peer", "vs eager", "first call", "peak memory", "error")
KERNELS_SHOWN = 30


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1e-4:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.999 else f"{seconds:.3g} s"


def memory(size: int | None) -> str:
    return "" if size is None else f"{size / 2**30:.2f} GiB"


def outcome(result: Result) -> str:
    """Why a result has no figures, on one line."""
    first_line = (result.reason or "").partition("\n")[0]
    return f"{result.status}: {first_line[:200]}"


def speedup(result: Result, rivals: Iterable[Result]) -> str:
    """How many times faster `result` is than the fastest of `rivals`."""
    times = [rival.median_seconds for rival in rivals if rival.median_seconds]
    return f"{min(times) / result.median_seconds:.2f}x" if times and result.median_seconds else ""


def markdown(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (columns, ["---"] * len(columns), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def progress_line(result: Result) -> str:
    title = f"{result.workload} / {result.backend}"
    if result.status != "ok":
        return f"{title}: {outcome(result)}"
    line = f"{title}: {duration(result.median_seconds)}, first call {duration(result.first_call_seconds)}"
    if result.peak_memory_bytes is not None:
        line += f", {memory(result.peak_memory_bytes)}"
    if result.error_against_eager is not None:
        line += f", error {result.error_against_eager:.2g}"
    return line


def summary_row(result: Result, results: Sequence[Result]) -> list[str]:
    peers = [other for other in results if other.workload == result.workload and not is_fulmen(other.backend)]
    return [
        result.workload,
        result.backend,
        duration(result.median_seconds) if result.status == "ok" else outcome(result),
        speedup(result, peers),
        speedup(result, (peer for peer in peers if peer.backend == "eager")),
        duration(result.first_call_seconds),
        memory(result.peak_memory_bytes),
        "" if result.error_against_eager is None else f"{result.error_against_eager:.2g}",
    ]


def summary_table(results: Sequence[Result]) -> str:
    return markdown(COLUMNS, (summary_row(result, results) for result in results))


def kernel_table(result: Result) -> str:
    total = ("all", sum(kernel[1] for kernel in result.kernels), sum(kernel[2] for kernel in result.kernels))
    shown = (total, *result.kernels[:KERNELS_SHOWN])
    rows = ((duration(seconds), str(calls), name[:100]) for name, calls, seconds in shown)
    return markdown(("time", "calls", "kernel"), rows)
