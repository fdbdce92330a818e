"""How tokens come from scores: what greedy search, sampling and beam search share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fulmen._generation.workspace import LARGEST_CONSTANT_BATCH, Place, Workspace

_NO_PROBABILITIES = "probability tensor contains either `inf`, `nan` or element < 0"  # As PyTorch says it.

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class SearchLayout(NamedTuple):
    rows: int
    beams: int
    capacity: int
    vocabulary: int
    place: Place


class Choice(NamedTuple):
    """The settings that a step is compiled for."""

    processors: Sequence[Processor]
    samples: bool
    returns_scores: bool
    returns_logits: bool
    beams: Any = None


def sample(scores: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """What `torch.multinomial` picks from the softmax of each row when it draws this exponential noise."""
    return (scores - noise.log()).argmax(-1)


class BannedUntil:
    """A logits processor. For each token, `table` has the length that a sequence needs before that token may follow."""

    def __init__(self, table: torch.Tensor, length: torch.Tensor) -> None:
        self.table, self.length = table, length

    def __call__(self, sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.where(self.length < self.table, -math.inf, scores)


class Search(Workspace):
    """A row of `sequences` repeats its last token to the end, which changes nothing for the repetition penalty."""

    parents: torch.Tensor | None = None  # The row that each row continues, if rows can change places.

    def __init__(self, layout: SearchLayout) -> None:
        super().__init__(layout)
        self.sequences = self.new_rows(layout.capacity, varying=[1])
        self.length = self.new([1])
        self.chosen = self.new_rows()  # The last step's tokens.
        self.goes_on = self.new([1], torch.bool)
        self.is_end = self.new([layout.vocabulary], torch.bool)
        self._ban_tables: list[torch.Tensor] = []

    def new_rows(self, *shape: int, dtype: torch.dtype = torch.int64, varying: Sequence[int] = ()) -> torch.Tensor:
        rows_vary = self.layout.rows > LARGEST_CONSTANT_BATCH and self.layout.beams == 1
        return self.new([self.layout.rows, *shape], dtype, [0, *varying] if rows_vary else varying)

    @functools.cached_property
    def logits(self) -> torch.Tensor:
        """For a step that runs the model apart from the choice."""
        return self.new_rows(self.layout.vocabulary, dtype=torch.float32)

    def among(self, tokens: torch.Tensor) -> torch.Tensor:
        """A flag for each token of the vocabulary. `tokens` may lie outside it."""
        device = self.layout.place.device
        return torch.isin(torch.arange(self.layout.vocabulary, device=device), tokens.to(device))

    def banning(self, index: int, until: list[tuple[torch.Tensor, int]]) -> BannedUntil:
        while len(self._ban_tables) <= index:
            self._ban_tables.append(self.new([self.layout.vocabulary], torch.int32))
        table = self._ban_tables[index].zero_()
        for tokens, length in sorted(until, key=lambda ban: ban[1]):
            table.masked_fill_(self.among(tokens), length)
        return BannedUntil(table, self.length)

    def start(self, request: Any) -> None:
        self.sequences[:, : request.tokens.shape[1]] = request.tokens
        self.length.fill_(request.tokens.shape[1])
        self.goes_on.fill_(True)
        self.is_end.fill_(False)
        for tokens in request.end_tokens:
            self.is_end |= self.among(tokens)

    def take_over(self, smaller: "Search") -> None:
        for name, theirs in vars(smaller).items():
            if isinstance(theirs, torch.Tensor) and name != "logits":
                mine = getattr(self, name)
                if mine.shape != theirs.shape:
                    mine.copy_(theirs[..., -1:])
                mine[..., : theirs.shape[-1]] = theirs

    def appended(self, sequences: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        is_ahead = torch.arange(sequences.shape[-1], device=tokens.device) >= self.length
        return torch.where(is_ahead, tokens[..., None], sequences)

    def scores_of(self, logits: torch.Tensor) -> torch.Tensor:
        """What the logits processors are given."""
        return logits

    def choose(self, scores: torch.Tensor, choice: Choice) -> torch.Tensor:
        """Appends a token to each row. Returns those tokens."""
        raise NotImplementedError

    def check_end(self) -> None:
        """Raises if the search has ended because it could not choose."""

    def result(self, request: Any, length: int) -> dict[str, Any]:
        """Fields of transformers' output."""
        raise NotImplementedError


class Sampling(Search):
    """Each row goes its own way, greedily or by chance."""

    def __init__(self, layout: SearchLayout) -> None:
        super().__init__(layout)
        self.unfinished = self.new_rows(dtype=torch.bool)
        self.padding = self.new([1])
        self.pads = self.new([1], torch.bool)
        self.has_failed = self.new([1], torch.bool)  # An assertion would keep the step out of CUDA graphs.

    def start(self, request: Any) -> None:
        super().start(request)
        self.unfinished.fill_(True)
        self.has_failed.fill_(False)
        self.pads.fill_(request.pads)
        if request.pads:
            self.padding.copy_(request.config._pad_token_tensor)

    def choose(self, scores: torch.Tensor, choice: Choice) -> torch.Tensor:
        if choice.samples:
            self.has_failed.logical_or_(self.goes_on & ~scores.amax(-1).isfinite().all())
            best = sample(scores, torch.empty_like(scores).exponential_())
        else:
            best = scores.argmax(-1)
        chosen = torch.where(self.pads & ~self.unfinished, self.padding, best)
        self.stop(self.is_end[best] | self.has_failed)
        self.sequences.copy_(self.appended(self.sequences, chosen))
        self.length.add_(1)
        self.chosen.copy_(chosen)
        return chosen

    def check_end(self) -> None:
        if self.has_failed.item():
            raise RuntimeError(_NO_PROBABILITIES)

    def stop(self, rows: torch.Tensor) -> None:
        self.unfinished.copy_(self.unfinished & ~rows)
        self.goes_on.copy_(self.unfinished.any(0, keepdim=True))

    def result(self, request: Any, length: int) -> dict[str, Any]:
        return {"sequences": self.sequences[:, :length].clone(memory_format=torch.contiguous_format)}
