"""Beam search on fixed buffers, with the length as a tensor. It ranks and ends hypotheses by transformers' rules."""

from typing import Any, NamedTuple

import torch

from fulmen._generation.search import Choice, Search, SearchLayout

_OUT = -1e9  # Added to a score, this takes a hypothesis out of the running.


class BeamRules(NamedTuple):
    candidates: int  # Enough that every beam can go on, even if each end token follows each beam.
    length_penalty: float
    stops_when_full: bool
    hopes_for_max_length: bool

    @staticmethod
    def of(config: Any) -> "BeamRules":
        ends = 0 if config._eos_token_tensor is None else len(config._eos_token_tensor)
        hopes = config.early_stopping == "never" and config.length_penalty > 0
        return BeamRules(
            config.num_beams * (1 + max(ends, 1)), config.length_penalty, config.early_stopping is True, hopes
        )


def _pick(options: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return options.gather(1, order if options.ndim == 2 else order[..., None].expand(-1, -1, options.shape[2]))


class Beams(Search):
    """The rows are the running beams. Each prompt also has as many places for its best finished hypotheses."""

    parents: torch.Tensor

    def __init__(self, layout: SearchLayout) -> None:
        super().__init__(layout)
        places = (layout.rows // layout.beams, layout.beams)
        self.parents = self.new_rows()
        self.lineage = self.new_rows(layout.capacity, varying=[1])  # The parent at each position.
        self.totals = self.new(places, torch.float32)
        self.best, self.best_lineage = (self.new([*places, layout.capacity], varying=[2]) for _ in range(2))
        self.best_scores = self.new(places, torch.float32)
        self.best_counts = self.new(places)  # Of their new tokens.
        self.is_finished = self.new(places, torch.bool)
        self.may_improve = self.new([places[0], 1], torch.bool)
        self.prompt_length, self.max_length = self.new([1]), self.new([1])

    def start(self, request: Any) -> None:
        super().start(request)
        self.best.copy_(self.sequences.view_as(self.best))
        self.totals.fill_(_OUT)[:, 0] = 0  # The beams begin alike, so only one counts.
        self.best_scores.fill_(_OUT)
        self.best_counts.zero_()
        self.is_finished.fill_(False)
        self.may_improve.fill_(True)
        self.prompt_length.fill_(request.tokens.shape[1])
        self.max_length.fill_(request.max_length)

    def scores_of(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(-1)

    def choose(self, scores: torch.Tensor, choice: Choice) -> torch.Tensor:
        (prompts, beams), vocabulary, rules = self.totals.shape, scores.shape[1], choice.beams
        # This tells the compiler that the lengths are one symbol.
        if any(each.shape[-1] != self.sequences.shape[1] for each in (self.lineage, self.best, self.best_lineage)):
            raise ValueError("the buffers of a search must have one length")
        every = (scores + self.totals.view(-1, 1)).view(prompts, -1)
        if choice.samples:
            picks = torch.multinomial(every.softmax(-1), rules.candidates)
            totals = every.gather(1, picks)
        else:
            totals, picks = every.topk(rules.candidates)
        parents = picks // vocabulary + beams * torch.arange(prompts, device=picks.device)[:, None]
        tokens = picks % vocabulary
        sequences, lineage = (
            self.appended(self.sequences[parents], tokens),
            self.appended(self.lineage[parents], parents),
        )
        ends = self.is_end[tokens] | (self.length + 1 >= self.max_length)
        count = self.length + 1 - self.prompt_length
        self._rank_finished(sequences, lineage, totals, ends, count, rules)

        totals, kept = (totals + ends * _OUT).topk(beams)
        self.totals.copy_(totals)
        for mine, options in ((self.sequences, sequences), (self.lineage, lineage), (self.parents, parents)):
            mine.copy_(_pick(options, kept).flatten(0, 1))
        self.chosen.copy_(_pick(tokens, kept).flatten())
        self.length.add_(1)

        hoped = self.max_length - self.prompt_length if rules.hopes_for_max_length else count
        to_beat = torch.where(self.is_finished, self.best_scores.amin(1, keepdim=True), _OUT)
        bound = totals[:, :1] / hoped.float() ** rules.length_penalty
        self.may_improve.logical_and_((bound > to_beat).any(1, keepdim=True))
        self.goes_on.logical_and_(self.may_improve.any() & ~ends.all())
        if rules.stops_when_full:
            self.goes_on.logical_and_(~self.is_finished.all())
        return self.chosen

    def _rank_finished(
        self,
        sequences: torch.Tensor,
        lineage: torch.Tensor,
        totals: torch.Tensor,
        ends: torch.Tensor,
        count: torch.Tensor,
        rules: BeamRules,
    ) -> None:
        beams = self.totals.shape[1]
        ranks = torch.arange(rules.candidates, device=ends.device)
        finishes = ends & (ranks < beams)
        scores = totals / count.float() ** rules.length_penalty
        if rules.stops_when_full:
            scores = scores + self.is_finished.all(1, keepdim=True) * _OUT
        scores = scores + ~self.may_improve * _OUT + ~finishes * _OUT
        order = torch.cat([self.best_scores, scores], 1).topk(beams).indices
        order = torch.where(self.goes_on, order, ranks[:beams])  # A step after the end changes nothing.
        for mine, new in (
            (self.best, sequences),
            (self.best_lineage, lineage),
            (self.best_scores, scores),
            (self.best_counts, count.expand_as(ends)),
            (self.is_finished, finishes),
        ):
            mine.copy_(_pick(torch.cat([mine, new], 1), order))

    def result(self, request: Any, length: int) -> dict[str, Any]:
        config, start = request.config, request.tokens.shape[1]
        returned, device = config.num_return_sequences, self.best.device
        ends, padding = config._eos_token_tensor, config._pad_token_tensor
        filler = -1 if ends is None else (padding or ends[0]).to(device)
        is_made = torch.arange(-start, length - start, device=device) < self.best_counts[..., None]
        count = int(self.best_counts[:, :returned].max())

        def cut(rows: torch.Tensor, first: int) -> torch.Tensor:
            """With the strides of transformers' result, which is part of a buffer for `max_length`."""
            whole = rows.new_empty(*rows.shape[:2], request.max_length - first)
            whole[..., : length - first] = rows[..., first:]
            return whole[:, :returned].flatten(0, 1)[:, : start + count - first]

        return {
            "sequences": cut(torch.where(is_made, self.best[..., :length], filler), 0),
            "beam_indices": cut(torch.where(is_made, self.best_lineage[..., :length], -1).int(), start),
            "sequences_scores": self.best_scores[:, :returned].flatten().clone() if config.output_scores else None,
        }
