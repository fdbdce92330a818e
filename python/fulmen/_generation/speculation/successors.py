"""Drafts without a second model: from the sequence so far, and from what the model predicted after the same tokens."""

from typing import NamedTuple

import torch

from fulmen._generation.fixed_inputs import FixedInputs
from fulmen._generation.search import Choice, Sampling
from fulmen._generation.speculation.tree import Tree, Verdict
from fulmen._generation.workspace import Place, Workspace

_SLOTS = 2**17 - 1  # For each length of context. It is a prime.
_SUCCESSORS = 8
_KEY_FACTOR = 1_000_003

# How far each source is believed. It shares what the sources before it have left.
_TRUST_IN_COPY = 0.17  # For each token that matches, up to `_CONTEXT`.
_TRUST_IN_TABLES = (0.7, 0.6, 0.6)  # From the longest context to the shortest.
_CONTEXT = 4
_ORDERS = len(_TRUST_IN_TABLES)


class SuccessorLayout(NamedTuple):
    tokens: int  # That the model can read.
    place: Place


def _contexts(sequences: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Each row's last tokens, newest first."""
    back = torch.arange(1, _CONTEXT + 1, device=lengths.device)
    return sequences.gather(1, (lengths[:, None] - back).clamp(min=0))


def _places(contexts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A key and a row of the table for the last tokens of each context, from the most to one."""
    keys = [contexts[:, 0]]
    for back in range(1, _ORDERS):
        keys.insert(0, keys[0] * _KEY_FACTOR + contexts[:, back])
    stacked = torch.stack(keys, 1)
    return stacked, stacked % _SLOTS + torch.arange(_ORDERS, device=contexts.device) * _SLOTS


def _copied(contexts: torch.Tensor, search: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
    """The token that last followed the longest match of each context in the sequence, and that match's length."""
    sequence = search.sequences[0]
    position = torch.arange(len(sequence), device=sequence.device)
    matches, length = position < search.length, torch.zeros_like(position)
    for back in range(_CONTEXT):
        earlier = position - (back + 1)
        matches = matches & (earlier >= 0) & (sequence[earlier.clamp(min=0)] == contexts[:, back, None])
        length = length + matches
    best = ((length << 32) + position).amax(1)
    return sequence[best & 0xFFFFFFFF], best >> 32


class Successors(Workspace):
    """The model's likeliest tokens after each of the last one, two and three, from all the nodes that it has read.

    It outlives a call. Rows that collide or mix only make worse drafts.
    """

    def __init__(self, layout: SuccessorLayout) -> None:
        super().__init__(layout)
        self.keys = self.new([_ORDERS * _SLOTS]).fill_(-1)
        self.tokens = self.new([_ORDERS * _SLOTS, _SUCCESSORS], torch.int32).zero_()
        self.chances = self.new([_ORDERS * _SLOTS, _SUCCESSORS], torch.float32).zero_()

    def learn(self, verdict: Verdict) -> None:
        keys, rows = _places(_contexts(verdict.sequences, verdict.lengths))
        scores, tokens = verdict.scores.topk(min(_SUCCESSORS, verdict.scores.shape[1]), sorted=False)
        self.keys[rows] = keys
        self.tokens[rows, : tokens.shape[1]] = tokens[:, None].int()
        self.chances[rows, : tokens.shape[1]] = scores.softmax(1).nan_to_num(0)[:, None]

    def _children(self, contexts: torch.Tensor, search: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens that may follow each context, and their chances."""
        keys, rows = _places(contexts)
        copied, matched = _copied(contexts, search)
        shares = [matched * _TRUST_IN_COPY]
        left, is_found = 1 - shares[0], self.keys[rows] == keys
        for order, trust in enumerate(_TRUST_IN_TABLES):
            shares.append(left * trust * is_found[:, order])
            left = left - shares[-1]
        tokens = torch.cat([copied[:, None], self.tokens[rows].flatten(1)], 1).clamp(0, self.layout.tokens - 1)
        of_tables = self.chances[rows] * torch.stack(shares[1:], 1)[:, :, None]
        chances = torch.cat([shares[0][:, None], of_tables.flatten(1)], 1)
        # A token that several sources name gets all their chances, in its first place.
        is_same, place = tokens[:, :, None] == tokens[:, None], torch.arange(tokens.shape[1], device=tokens.device)
        is_first = ~(is_same & (place < place[:, None])).any(2)
        return tokens, (is_same * chances[:, None]).sum(2) * is_first

    def draft(self, tree: Tree, search: Sampling) -> None:
        """Grows the likeliest paths level by level, and keeps their likeliest nodes."""
        nodes, depth = tree.layout.nodes, tree.layout.depth
        width = min(nodes - 1, 2 + nodes // 4)
        contexts = _contexts(search.sequences, search.length)
        tokens, parents = [contexts[:, 0]], [torch.zeros_like(search.length)]
        chances, first = [torch.ones_like(search.length, dtype=torch.float32)], 0
        for _ in range(depth):
            children, theirs = self._children(contexts, search)
            of_paths = (theirs.clamp(max=1) * chances[-1][:, None]).flatten()
            best, places = of_paths.topk(min(width, len(of_paths)), sorted=False)
            above = places // children.shape[1]
            parents.append(first + above)
            first += len(contexts)
            tokens.append(children.flatten()[places])
            chances.append(best)
            contexts = torch.cat([tokens[-1][:, None], contexts[above][:, :-1]], 1)
        # No child is likelier than its parent, so the sort keeps parents first.
        kept = torch.cat(chances).sort(descending=True, stable=True).indices[:nodes]
        tree.tokens.copy_(torch.cat(tokens)[kept])
        tree.shape_as((torch.cat(parents)[kept][:, None] == kept).long().argmax(1))


def draft(successors: Successors, tree: Tree, search: Sampling) -> None:
    successors.draft(tree, search)


def accept_and_learn(
    successors: Successors, tree: Tree, workspace: FixedInputs, search: Sampling, choice: Choice
) -> None:
    successors.learn(tree.accept(workspace, search, choice))
