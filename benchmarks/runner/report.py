"""Formats results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.runner.comparisons import mean_speedup, peers_of, with_baselines, with_fastest_peers
from benchmarks.runner.records import Result

COLUMNS = (
    "workload",
    "backend",
    "median",
    "vs fastest peer",
    "vs eager",
    "first call",
    "slowest early call",
    "peak memory",
    "error against float32 (eager's)",
)
KERNELS_SHOWN = 30


def duration(seconds: float | None, digits: int = 3) -> str:
    if seconds is None:
        return ""
    seconds = float(f"{seconds:.{digits}g}")
    if seconds < 1e-4:
        return f"{seconds * 1e6:g} us"
    return f"{seconds * 1e3:g} ms" if seconds < 1 else f"{seconds:g} s"


def memory(size: int | None) -> str:
    return "" if size is None else f"{size / 2**30:.3g} GiB"


def slowest_early_call(result: Result) -> str:
    """As a multiple of the steady time."""
    return f"{result.slowest_early_seconds / result.median_seconds:.2f}x" if result.slowest_early_seconds else ""


def errors(result: Result) -> str:
    if result.error_against_float32 is None:
        return ""
    return f"{result.error_against_float32:.2g} ({result.eager_error_against_float32:.2g})"


def backend_name(result: Result) -> str:
    return f"{result.backend} (baseline)" if result.is_baseline else result.backend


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
    title = f"{result.workload} / {backend_name(result)}"
    if result.status != "ok":
        return f"{title}: {outcome(result)}"
    line = f"{title}: {duration(result.median_seconds)}, first call {duration(result.first_call_seconds)}"
    if result.peak_memory_bytes is not None:
        line += f", {memory(result.peak_memory_bytes)}"
    if result.error_against_eager is not None:
        line += f", {result.error_against_eager:.2g} from eager"
    if result.fallback:
        line += f", falls back: {result.fallback}"
    return line


def summary_row(result: Result, results: Sequence[Result]) -> list[str]:
    peers = peers_of(result.workload, results)
    return [
        result.workload,
        backend_name(result),
        duration(result.median_seconds) if result.status == "ok" else outcome(result),
        speedup(result, peers),
        speedup(result, (peer for peer in peers if peer.backend == "eager")),
        duration(result.first_call_seconds),
        slowest_early_call(result),
        memory(result.peak_memory_bytes),
        errors(result),
    ]


def summary_table(results: Sequence[Result], other_peers: Sequence[Result] = ()) -> str:
    return markdown(COLUMNS, (summary_row(result, [*results, *other_peers]) for result in results))


def suite_summary(suite: str, results: Sequence[Result]) -> str:
    """One line, or none if Fulmen met no peer."""
    if not (rows := with_fastest_peers(results)):
        return ""
    line = f"{suite} suite: geometric mean {mean_speedup(rows):.2f}x (rows: {len(rows)})"
    line += f"; worst {rows[-1].ours.workload}, {rows[-1].speedup:.2f}x"
    untimed = [row.workload for row in results if backend_name(row) == "fulmen" and row.status != "ok"]
    return f"{line}; without {', '.join(untimed)}" if untimed else line


def all_kernels(result: Result) -> tuple[str, int, float]:
    return "all", sum(kernel[1] for kernel in result.kernels), sum(kernel[2] for kernel in result.kernels)


def baseline_table(results: Sequence[Result]) -> str:
    """Each cost of this build as a multiple of the baseline's. Kernels are known only for rows with a profile."""
    ratios = {}
    for pair in with_baselines(results):
        costs = [
            (row.median_seconds, row.first_call_seconds, row.peak_memory_bytes, *all_kernels(row)[1:]) for row in pair
        ]
        ratios[pair.ours.workload, pair.ours.backend] = [
            new / old if new and old else None for new, old in zip(*costs, strict=True)
        ]
    columns = zip(*ratios.values(), strict=True)
    ratios["geometric mean", ""] = [statistics.geometric_mean(column) if all(column) else None for column in columns]
    rows = ([*names, *(f"{ratio:.3f}" if ratio else "" for ratio in row)] for names, row in ratios.items())
    return markdown(
        ("over the baseline", "backend", "median", "first call", "peak memory", "launches", "kernel time"), rows
    )


def kernel_table(result: Result) -> str:
    shown = (all_kernels(result), *result.kernels[:KERNELS_SHOWN])
    rows = ((duration(seconds), str(calls), name[:100]) for name, calls, seconds in shown)
    return markdown(("time", "calls", "kernel"), rows)
