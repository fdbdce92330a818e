"""Turns the figures into the blocks of Markdown that the README and the docs ask for by name."""

from collections.abc import Iterable, Sequence

from benchmarks.figures.store import Figure, Store, Table
from benchmarks.runner import report
from benchmarks.runner.backends import is_fulmen, plugin_of
from benchmarks.runner.comparisons import Comparison, mean_speedup, peers_of, with_fastest_peers
from benchmarks.runner.report import duration, markdown
from benchmarks.workloads.table import WORKLOADS

H100 = "NVIDIA H100 80GB HBM3"
README_ROWS = ("generate-1b", "generate-8b", "train-7b", "train-gpt2", "vit", "bert")
KINDS = ("inference", "training", "low-precision")
COLUMNS = (
    "Workload",
    "Eager",
    "`torch.compile`",
    "Fulmen",
    "Speed-up",
    "First call",
    "`torch.compile`'s first call",
    "Slowest early call",
    "Error (eager's)",
)


def suite_on_h100(store: Store, suite: str) -> list[Figure]:
    return [figure for figure in store.on(H100) if WORKLOADS[figure.workload].suite == suite]


def cost(figure: Figure | None) -> str:
    if figure is None:
        return ""
    peer = "" if figure.backend in ("eager", "default") or is_fulmen(figure.backend) else figure.backend
    return ", ".join(filter(None, (duration(figure.median_seconds), report.memory(figure.peak_memory_bytes), peer)))


def row_of(ours: Figure, figures: Sequence[Figure]) -> list[str]:
    peers = peers_of(ours.workload, figures)
    eager = next((peer for peer in peers if peer.backend == "eager"), None)
    compiled = next((peer for peer in peers if peer.backend != "eager"), None)
    if ours.backend == "fulmen":
        label = f"`{ours.workload}`: {WORKLOADS[ours.workload].title}"
    else:
        label = f"`{ours.workload}` with " + (
            f"`{plugin}`" if (plugin := plugin_of(ours.backend)) else "symbolic sizes"
        )
    return [
        label,
        cost(eager),
        cost(compiled),
        cost(ours) + (", falls back" if ours.fallback else ""),
        report.speedup(ours, peers),
        duration(ours.first_call_seconds, digits=2),
        duration(compiled and compiled.first_call_seconds),
        report.slowest_early_call(ours),
        report.errors(ours),
    ]


def commits(figures: Iterable[Figure]) -> str:
    return ", ".join(dict.fromkeys(figure.commit for figure in figures))


def kind_of(figure: Figure) -> str:
    if plugin_of(figure.backend):
        return "low-precision"
    return "training" if figure.workload.startswith(("train", "step")) else "inference"


def workload_table(figures: Sequence[Figure], kind: str | None = None) -> str:
    ours = [figure for figure in figures if is_fulmen(figure.backend) and kind in (None, kind_of(figure))]
    rows = [row_of(figure, figures) for figure in ours]
    filled = [index for index in range(len(COLUMNS)) if any(row[index] for row in rows)]
    headings, *rows = ([row[index] for index in filled] for row in (COLUMNS, *rows))
    peers = commits(peer for figure in ours for peer in peers_of(figure.workload, figures))
    setups = ". ".join(dict.fromkeys(figure.describe() for figure in ours))
    return f"{markdown(headings, rows)}\n\n*{setups}. Fulmen at {commits(ours)}; peers at {peers}.*"


def stored_table(table: Table) -> str:
    return f"{markdown(table.rows[0], table.rows[1:])}\n\n*{table.describe()}. At {table.commit}.*"


def wide_summary(wide: Sequence[Comparison]) -> str:
    best, worst = wide[0], wide[-1]
    return (
        f"Over the {len(wide)} workloads, the geometric mean of the speed-ups is **{mean_speedup(wide):.2f}x**. "
        f"The worst is `{worst.ours.workload}`, at **{worst.speedup:.2f}x**,\n"
        f"and the best is `{best.ours.workload}`, at {best.speedup:.2f}x. "
        f"Fulmen is slower than the fastest peer on {sum(row.speedup < 1 for row in wide)}."
    )


def readme_table(store: Store, wide: Sequence[Comparison]) -> str:
    def line(label: str, comparison: Comparison) -> list[str]:
        ours, peer = comparison
        compiled = next(row for row in peers_of(ours.workload, store.on(H100)) if row.backend != "eager")
        return [
            f"{label}`{ours.workload}`: {WORKLOADS[ours.workload].title}",
            duration(peer.median_seconds),
            duration(ours.median_seconds),
            f"{comparison.speedup:.2f}x",
            f"{duration(ours.first_call_seconds, digits=2)} ({duration(compiled.first_call_seconds)})",
        ]

    core = {comparison.ours.workload: comparison for comparison in with_fastest_peers(suite_on_h100(store, "core"))}
    rows = [
        [f"**Wide suite: geometric mean of {len(wide)} workloads**", "", "", f"**{mean_speedup(wide):.2f}x**", ""],
        line("Its worst, ", wide[-1]),
        line("Its best, ", wide[0]),
        *(line("", core[name]) for name in README_ROWS),
    ]
    return markdown(("Workload", "Fastest peer", "Fulmen", "Speed-up", "First call (`torch.compile`'s)"), rows)


def blocks(store: Store) -> dict[str, str]:
    wide = with_fastest_peers(suite_on_h100(store, "wide"))
    others = dict.fromkeys(figure.machine for figure in store.figures if figure.machine != H100)
    return {
        "readme": readme_table(store, wide),
        "wide-summary": wide_summary(wide),
        "wide": workload_table(suite_on_h100(store, "wide")),
        **{kind: workload_table(suite_on_h100(store, "core"), kind) for kind in KINDS},
        "other-machines": "\n\n".join(f"**{name}**\n\n{workload_table(store.on(name))}" for name in others),
        **{table.table: stored_table(table) for table in store.tables},
    }
