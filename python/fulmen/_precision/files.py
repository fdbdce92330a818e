"""What the stored formats share."""

import collections
import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path` whole or not at all."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its folder does not exist")
    partial = target.with_name(f".fulmen-{secrets.token_hex(8)}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def described(kind: str, version: int, **contents: Any) -> str:
    return json.dumps({"kind": f"fulmen {kind}", "version": version, **contents}, indent=1)


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(key for key, _ in pairs)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ValueError(f"it has {repeated[0]!r} twice")
    return dict(pairs)


def read_description(path: PathLike, text: str | bytes, kind: str, version: int, *tables: str) -> list[dict[str, Any]]:
    """The named tables of what `described` wrote."""
    try:
        found = json.loads(text or "null", object_pairs_hook=_table)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)} is not a {kind} of Fulmen's, or is damaged: {error}") from None
    if not isinstance(found, dict) or found.get("kind") != f"fulmen {kind}":
        raise ValueError(f"{os.fspath(path)} is not a {kind} of Fulmen's, or is damaged")
    if found.get("version") != version:
        raise ValueError(
            f"{os.fspath(path)} has the format version {found.get('version')!r}, and this Fulmen reads {version}"
        )
    if not all(isinstance(found.get(table), dict) for table in tables):
        raise ValueError(f"{os.fspath(path)} is damaged: it lacks {' or '.join(tables)}")
    return [found[table] for table in tables]
