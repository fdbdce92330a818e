"""Top-p filtering without a sort of the vocabulary."""

import math
from typing import Any

import torch

# Such sorts cost little beside the model. They are not stable either, so only they know which of equal scores stay.
MOST_SORTED = {"cpu": math.inf, "cuda": 4096}

_DEPTH = 32  # A token whose score is this far below the best has no weight.
_SCORE_BITS = 24  # They tell scores apart to about a float32's rounding.
_WEIGHT_BITS = 40
_MOST_DIGIT_BITS = 14


def _drop_within(sums: torch.Tensor, budget: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """How many of the first sums fit into the budget, and what they leave of it."""
    is_dropped = sums.cumsum(1) <= budget
    return is_dropped.sum(1, keepdim=True), budget - (sums * is_dropped).sum(1, keepdim=True)


class Nucleus:
    """Drops the tokens that transformers' `TopPLogitsWarper` does, by a radix selection.

    A token's key is its score and then its index, which is the order of a stable sort. Each round adds up the weights
    by one digit of the keys, and so finds that digit of the lowest key that stays. Weights are integers, so the order
    in which they are added does not matter.
    """

    def __init__(self, warper: Any) -> None:
        self.warper = warper

    def __call__(self, sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if scores.shape[1] <= MOST_SORTED[scores.device.type]:
            return self.warper(sequences, scores)
        index_bits = (scores.shape[1] - 1).bit_length()
        rounds = -(-(_SCORE_BITS + index_bits) // _MOST_DIGIT_BITS)
        digit_bits = -(-(_SCORE_BITS + index_bits) // rounds)
        last_digit = (1 << digit_bits) - 1

        best = scores.amax(1, keepdim=True)
        below = (scores - best).nan_to_num(0).clamp(min=-_DEPTH)
        index = torch.arange(scores.shape[1], device=scores.device)
        level = ((below * (2**_SCORE_BITS / _DEPTH)).long() + (2**_SCORE_BITS - 1)).clamp(min=0)
        keys = level * (1 << index_bits) + index
        weights = (below.exp() * 2.0**_WEIGHT_BITS).long()

        lowest = torch.zeros_like(best, dtype=torch.int64)
        for done in range(rounds):
            digits = keys >> (rounds - 1 - done) * digit_bits
            counts = (digits >> digit_bits == lowest) & (weights > 0)
            # The others add nothing, and are spread so that a GPU's threads do not queue for one sum.
            bins = torch.where(counts, digits, index) & last_digit
            sums = lowest.new_zeros(len(scores), last_digit + 1).scatter_add(1, bins, weights * counts)
            # One long scan would keep a GPU waiting, so it goes over groups of bins, and then over one group.
            groups = sums.view(len(scores), -1, 1 << digit_bits // 2)
            of_groups = groups.sum(2)
            if done == 0:  # The best token always stays.
                total = of_groups.sum(1, keepdim=True)
                budget = torch.minimum((total.double() * (1 - self.warper.top_p)).long(), total - 1)
            group, budget = _drop_within(of_groups, budget)
            own = groups.gather(1, group.clamp(max=groups.shape[1] - 1)[..., None].expand(-1, 1, groups.shape[2]))
            place, budget = _drop_within(own[:, 0], budget)
            lowest = (lowest * groups.shape[1] + group) * groups.shape[2] + place
        return scores.masked_fill((keys < lowest) & best.isfinite(), self.warper.filter_value)
