"""A profile as one HTML page, with no scripts. All text goes through `_tag`, which escapes it."""

import html
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from fulmen._tools.tables import format_bytes, format_seconds
from fulmen._trace import op_facts
from fulmen.plugins._timings import LastRun, Row

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""

Anchors = dict[Row, str]


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"' for key, text in attributes.items())
    inner = "".join(child if isinstance(child, _Markup) else html.escape(child, quote=False) for child in children)
    return _Markup(f"<{name}{listed}>{inner}</{name}>")


def _kind(row: Row) -> str:
    return "generated" if row.is_generated else "library"


def _summary(rows: Sequence[Row]) -> _Markup:
    total = sum(row.seconds for row in rows)
    figures = {
        "Forward, in all": format_seconds(sum(row.seconds for row in rows if not row.is_backward)),
        "Backward, in all": format_seconds(sum(row.seconds for row in rows if row.is_backward)),
        "Launches and calls": f"{sum(row.calls for row in rows):,}",
        "Generated kernels": f"{sum(row.seconds for row in rows if row.is_generated) / (total or 1):.0%} of time",
    }
    return _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", figure)) for name, figure in figures.items()))


def _run_names(runs: Sequence[LastRun]) -> Iterator[str]:
    for position, run in enumerate(runs):
        alike = [i for i, other in enumerate(runs) if other.is_backward == run.is_backward]
        number = f" {alike.index(position) + 1}" if len(alike) > 1 else ""
        yield ("Backward" if run.is_backward else "Forward") + number


def _timeline(runs: Sequence[LastRun], anchors: Anchors) -> Iterator[_Markup]:
    longest = max(sum(span.seconds for span in run.spans) for run in runs) or 1
    yield _tag(
        "p",
        "The last run of each trace, with its ops end to end on one scale. ",
        _tag("span", "Generated kernel", class_="key generated"),
        " ",
        _tag("span", "Library call", class_="key library"),
        class_="note",
    )
    for name, run in zip(_run_names(runs), runs, strict=True):
        yield _tag("h3", name, " ", _tag("small", format_seconds(sum(span.seconds for span in run.spans))))
        blocks = [
            _tag(
                "a",
                _tag("span", ", ".join(span.row.operations)),
                href=f"#{anchors.get(span.row, '')}",
                title=f"{span.name}: {', '.join(span.row.operations)}, {format_seconds(span.seconds)}",
                class_=_kind(span.row),
                style=f"width:{span.seconds / longest:.4%}",
                tabindex="-1",
            )
            for span in run.spans
        ]
        yield _tag("div", *blocks, class_="lane")


def _table(rows: Sequence[Row], anchors: Anchors) -> _Markup:
    total, slowest = sum(row.seconds for row in rows) or 1, rows[0].seconds or 1
    figures = ("Share", "Total", "Calls", "Mean", "GB/s")

    def line(row: Row) -> _Markup:
        bar = _tag("i", class_=_kind(row), style=f"width:{row.seconds / slowest:.1%}")
        numbers = (
            f"{row.seconds / total:.1%}",
            format_seconds(row.seconds),
            f"{row.calls:,}",
            format_seconds(row.seconds / row.calls),
            f"{row.bandwidth / 1e9:.1f}",
        )
        return _tag(
            "tr",
            _tag(
                "td",
                _tag("a", ", ".join(row.operations), href=f"#{anchors[row]}"),
                _tag("small", f"{row.direction} \N{MIDDLE DOT} {row.name}"),
                bar,
            ),
            *(_tag("td", text, class_="number", data_label=name) for name, text in zip(figures, numbers, strict=True)),
            _tag("td", ", ".join(f"{Path(file).name}:{number}" for file, number in row.lines), class_="lines"),
        )

    head = _tag("tr", _tag("th", "Operations"), *(_tag("th", x, class_="number") for x in figures), _tag("th", "Lines"))
    return _tag("table", _tag("thead", head), _tag("tbody", *map(line, rows)))


def _kernel(row: Row, anchor: str) -> _Markup:
    facts = (
        f"{row.direction.capitalize()}: {', '.join(row.operations)}. A call takes "
        f"{format_seconds(row.seconds / row.calls)} and moves {format_bytes(row.bytes // row.calls)}."
    )
    results = f" It gives {'; '.join(row.result_types)}." if row.result_types else ""
    lines = [_tag("li", _tag("small", str(place)), _tag("code", place.source)) for place in row.lines]
    source = [_tag("details", _tag("summary", "Generated source"), _tag("pre", row.source))] if row.source else []
    heading = _tag("h3", _tag("span", row.name, class_=f"key {_kind(row)}"))
    return _tag("section", heading, _tag("p", facts + results), _tag("ul", *lines), *source, id=anchor)


def _traces(runs: Sequence[LastRun]) -> Iterator[_Markup]:
    for name, run in zip(_run_names(runs), runs, strict=True):
        yield _tag("h3", name)
        for trace in run.traces:
            stage = op_facts.stage_name(op_facts.segments_of(trace)[0])
            summary = f"After {stage}" + (", as executed" if trace is run.traces[-1] else "")
            yield _tag("details", _tag("summary", summary), _tag("pre", trace.python()))


def render(title: str, rows: Sequence[Row], runs: Sequence[LastRun]) -> str:
    style = _Markup(resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8"))
    body = [_tag("h1", title)]
    if rows and runs:
        anchors = {row: f"kernel{number}" for number, row in enumerate(rows)}
        sections = {
            "Timeline": list(_timeline(runs, anchors)),
            "Times": [_table(rows, anchors)],
            "Kernels": [_kernel(row, anchor) for row, anchor in anchors.items()],
            "Traces": list(_traces(runs)),
        }
        body += [_tag("nav", *(_tag("a", name, href=f"#{name.lower()}") for name in sections)), _summary(rows)]
        for name, parts in sections.items():
            body += [_tag("h2", name, id=name.lower()), *parts]
    else:
        body.append(_tag("p", "No compiled code has run."))
    return f"{_HEAD}{_tag('title', title)}\n{_tag('style', style)}\n{_tag('main', *body)}\n</html>\n"
