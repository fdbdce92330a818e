"""A tree of drafted tokens, and the choice of the path through it that the model agrees with."""

from typing import Any, NamedTuple

import torch

from fulmen._generation.fixed_inputs import FixedInputs
from fulmen._generation.search import BannedUntil, Choice, Sampling, sample
from fulmen._generation.workspace import Place, Workspace


class TreeLayout(NamedTuple):
    nodes: int
    depth: int
    vocabulary: int
    noise_rows: int  # One for each token that the steps under way may choose by chance.
    place: Place


class Verdict(NamedTuple):
    """What the model made of each node."""

    sequences: torch.Tensor  # As in a `Search`.
    lengths: torch.Tensor
    scores: torch.Tensor


class Tree(Workspace):
    """Node 0 is the sequence's last token, which the model has yet to read. A parent comes before its children."""

    def __init__(self, layout: TreeLayout) -> None:
        super().__init__(layout)
        self.tokens = self.new([layout.nodes])
        self.parents = self.new([layout.nodes])  # A root is its own.
        self.ancestors = self.new([layout.nodes, layout.nodes], torch.bool)  # A row includes the node itself.
        self.logits = self.new([layout.nodes, layout.vocabulary], torch.float32)
        self.noise = self.new([layout.noise_rows, layout.vocabulary], torch.float32)
        self.max_length = self.new([1])
        self.report = self.new([layout.depth + 3])  # See `Progress`.

    def shape_as(self, parents: torch.Tensor) -> None:
        node = reached = torch.arange(len(parents), device=parents.device)
        ancestors = reached[:, None] == node
        for _ in range(self.layout.depth):
            reached = parents[reached]
            ancestors = ancestors | (reached[:, None] == node)
        self.parents.copy_(parents)
        self.ancestors.copy_(ancestors)

    def _paths(self, depths: torch.Tensor) -> torch.Tensor:
        """For each node, its ancestor at each depth. Beyond its own depth, that is itself."""
        levels = torch.minimum(torch.arange(self.layout.depth + 1, device=depths.device), depths[:, None])
        is_there = self.ancestors[:, None, :] & (depths == levels[:, :, None])
        return (is_there * torch.arange(len(depths), device=depths.device)).sum(2)

    def accept(self, workspace: FixedInputs, search: Sampling, choice: Choice) -> Verdict:
        """Appends the drafts that the model would have chosen one by one, and its own choice after them.

        It appends nothing if that path has scores that are not numbers, since a rejected draft may have caused them.
        """
        depths = self.ancestors.sum(1) - 1
        paths, lengths = self._paths(depths), search.length + depths
        ahead = torch.arange(search.sequences.shape[1], device=depths.device) - search.length
        drafted = self.tokens[paths][:, (ahead + 1).clamp(0, self.layout.depth)]
        sequences, scores = torch.where(ahead < 0, search.sequences, drafted), self.logits.clone()
        for processor in choice.processors:
            of_nodes = BannedUntil(processor.table, lengths[:, None]) if type(processor) is BannedUntil else processor
            scores = of_nodes(sequences, scores)
        best = sample(scores, self.noise[lengths % len(self.noise)]) if choice.samples else scores.argmax(1)

        follows = (self.tokens == best[self.parents]) & ~search.is_end[self.tokens] & (lengths < self.max_length)
        is_reached = (follows | (depths == 0) | ~self.ancestors).all(1)
        last = torch.where(is_reached, depths, -1).argmax(0, keepdim=True)
        path = paths[last][0]
        is_sound = scores.amax(1).isfinite()[path].all()
        count = (depths[last] + 1) * (search.goes_on & is_sound)

        chosen = best[path]
        is_new = (ahead >= 0) & (count > 0)
        search.sequences.copy_(torch.where(is_new, chosen[ahead.clamp(0, self.layout.depth)], search.sequences))
        search.length.add_(count)
        search.stop((count > 0) & (search.is_end[chosen[-1:]] | (search.length >= self.max_length)))
        workspace.keep_path(path, count, self.layout.nodes, chosen[-1:])
        self.report.copy_(torch.cat([search.goes_on.long(), count, chosen]))
        return Verdict(sequences, lengths, scores)


def read_tree(model: Any, workspace: FixedInputs, tree: Tree, windows: Any) -> None:
    tree.logits.copy_(workspace.run_tree(model, tree.tokens, tree.ancestors, windows))
