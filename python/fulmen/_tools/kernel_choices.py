"""Which template or library runs each heavy op, and why the others do not."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from fulmen._trace.op_facts import facts, operation_of, place_of, results


class Candidate(NamedTuple):
    """One way to run an op. The estimate is less the time of any other kernels that it would absorb."""

    name: str
    configuration: str
    microseconds: float

    def __str__(self) -> str:
        return f"{self.name}{':' * bool(self.configuration)}{self.configuration} at {self.microseconds:.1f} us"


class KernelChoice(NamedTuple):
    """An op's candidates, with the winner first, and the name and the reason of each template that had none."""

    operation: str
    candidates: tuple[Candidate, ...]
    refusals: tuple[tuple[str, str], ...]
    filename: str
    lineno: int

    @property
    def winner(self) -> Candidate:
        return self.candidates[0]

    def __str__(self) -> str:
        place = f" ({self.filename}:{self.lineno})" if self.filename else ""
        lines = [f"{self.operation}{place}: {self.winner}"]
        shown = {self.winner.name}
        for candidate in self.candidates:
            if candidate.name not in shown:
                shown.add(candidate.name)
                lines.append(f"    over {candidate}")
        return "\n".join(lines + [f"    not {name}: {reason}" for name, reason in self.refusals])


def choices_in(log: list[Any]) -> Iterator[KernelChoice]:
    """Those that the passes of one segment made."""
    for op, verdicts in itertools.chain.from_iterable(map(facts.selections, log)):
        yield KernelChoice(
            f"{'in backward, ' * (log[-1].name == 'backward')}{operation_of(op)} to {results(op)[0].text}",
            tuple(
                Candidate(name, configuration, time) for name, configuration, time, refusal in verdicts if not refusal
            ),
            tuple((name, refusal) for name, _, _, refusal in verdicts if refusal),
            *place_of(op),
        )
