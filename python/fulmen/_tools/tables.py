"""Figures as text."""

from collections.abc import Collection, Sequence


def format_table(rows: Sequence[Sequence[str]], numeric_columns: Collection[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def pad(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in numeric_columns else cell.ljust(widths[column])

    return "\n".join("  ".join(pad(column, cell) for column, cell in enumerate(row)).rstrip() for row in rows)


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"
