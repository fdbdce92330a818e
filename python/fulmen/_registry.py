"""Things that users ask for by name, which installed packages can add to."""

from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """The entry points of the group `fulmen.<kind>s` are loaded when their names are first asked for."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.entries: dict[str, T] = {}

    def _entry_points(self) -> Any:
        from importlib.metadata import entry_points  # Slow to import.

        return entry_points(group=f"fulmen.{self._kind}s")

    def add(self, name: str, entry: T) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"the name of a {self._kind} must be a string, not {name!r}")
        self.entries[name] = entry

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.entries, *sorted(self._entry_points().names)]))

    def find(self, name: str) -> T | None:
        if name not in self.entries and name in (points := self._entry_points()).names:
            try:
                self.entries[name] = points[name].load()
            except Exception as error:
                raise ImportError(f"cannot load the {self._kind} {name!r} from {points[name].value}") from error
        return self.entries.get(name)

    def get(self, name: object) -> T:
        found = self.find(name) if isinstance(name, str) else None
        if found is None:
            raise ValueError(
                f"unknown {self._kind} {name!r}; the {self._kind}s are {', '.join(map(repr, self.names()))}"
            )
        return found
