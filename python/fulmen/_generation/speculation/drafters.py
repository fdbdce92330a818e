"""The host's side of drafting: each drafter fills a tree before a step, and takes the step's outcome."""

from typing import Any, Protocol

import torch

from fulmen._generation.cache_loan import CacheLoan
from fulmen._generation.fixed_inputs import FixedInputs
from fulmen._generation.model_inputs import ModelInputs, read_prompt
from fulmen._generation.search import Choice, Sampling
from fulmen._generation.speculation import fitness, successors
from fulmen._generation.speculation.tree import Tree
from fulmen._generation.state import STEP, STEP_ERRORS, GenerationState
from fulmen._generation.structure import Unfit
from fulmen._generation.workspace import Place

_MOST_DEPTH = 8
_MOST_CHAIN = 5


class Drafter(Protocol):
    key: Any  # Drafters with equal keys gain and cost about the same.
    nodes: int
    depth: int

    def begin(self, tree: Tree, sequences: torch.Tensor, tokens_left: int) -> int:
        """Returns for how many more tokens it has room. May raise `Unfit`, as may `draft`."""

    def draft(self, tree: Tree, search: Sampling) -> None: ...

    def accept(self, tree: Tree, workspace: FixedInputs, search: Sampling, choice: Choice) -> None: ...

    def end(self) -> None: ...


class TableDrafter:
    key = None

    def __init__(self, generation: GenerationState, nodes: int, tokens: int, device: torch.device) -> None:
        self._generation, self._layout = generation, successors.SuccessorLayout(tokens, Place.current(device))
        self.nodes, self.depth = nodes, min(nodes - 1, _MOST_DEPTH)

    def begin(self, tree: Tree, sequences: torch.Tensor, tokens_left: int) -> int:
        self._successors = self._generation.workspaces.take(successors.Successors, self._layout)
        return tokens_left

    def draft(self, tree: Tree, search: Sampling) -> None:
        self._generation.compiled(successors.draft, runs_model=False)(self._successors, tree, search)

    def accept(self, tree: Tree, workspace: FixedInputs, search: Sampling, choice: Choice) -> None:
        accept = self._generation.compiled(successors.accept_and_learn, runs_model=False)
        accept(self._successors, tree, workspace, search, choice)

    def end(self) -> None:
        self._generation.workspaces.give_back(self._successors)


def extend_chain(assistant: Any, workspace: FixedInputs, tree: Tree, search: Sampling) -> None:
    """Reads the chain's next token, and drafts the one after it."""
    depth = workspace.slot - (search.length - 1)
    best = workspace.run(assistant, None).argmax(1).clamp(max=tree.layout.vocabulary - 1)
    node = torch.arange(tree.layout.nodes, device=best.device)
    tree.tokens.copy_(torch.where(node == depth, workspace.tokens[0], tree.tokens))
    workspace.advance(best, search.goes_on)


def accept_and_rewind(own: FixedInputs, tree: Tree, workspace: FixedInputs, search: Sampling, choice: Choice) -> None:
    tree.accept(workspace, search, choice)
    own.tokens.copy_(workspace.tokens)
    surplus = own.slot - (search.length - 1)
    for counter in (*own.positions, own.slot):
        counter.sub_(surplus)


class AssistantDrafter:
    """A smaller model with the same vocabulary drafts a chain, on fixed buffers of its own."""

    def __init__(self, generation: GenerationState, stand_in: Any, nodes: int, mask: torch.Tensor | None) -> None:
        self._generation, self._stand_in, self._prompt_mask = generation, stand_in, mask
        self.key = id(stand_in._fulmen_model)
        self.depth = min(nodes - 1, _MOST_CHAIN)
        self.nodes = self.depth + 1
        self._loan: CacheLoan | None = None

    def _read(self, sequences: torch.Tensor) -> ModelInputs:
        """All but the last token."""
        tokens, mask = sequences[:, :-1], torch.ones_like(sequences[:, :-1])
        if self._prompt_mask is not None:
            mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask
        plain = {"do_sample": False, "num_beams": 1, "use_cache": True, "cache_implementation": "dynamic"}
        plain |= {"attention_mask": mask, "max_new_tokens": 1, "pad_token_id": 0}
        inputs, _ = read_prompt(self._stand_in, lambda: self._stand_in.generate(tokens, **plain))
        if inputs is None:
            raise Unfit("the assistant has a loop of its own")
        return inputs

    def begin(self, tree: Tree, sequences: torch.Tensor, tokens_left: int) -> int:
        room = fitness.position_limit(self._stand_in) - sequences.shape[1]
        if room < self.nodes:
            raise Unfit("the sequence is too long for the assistant")
        inputs = self._read(sequences)
        loan = CacheLoan(inputs.next(sequences), inputs, tokens_left + self.nodes, has_beams=False, has_trees=False)
        if loan.needs_host or loan.is_recurrent or loan.length != sequences.shape[1] - 1:
            raise Unfit("the assistant cannot take tokens back")
        loan.begin(self._generation.workspaces)
        self._loan = loan
        tree.shape_as((torch.arange(self.nodes, device=sequences.device) - 1).clamp(min=0))
        return min(room, loan.capacity - loan.length)

    def draft(self, tree: Tree, search: Sampling) -> None:
        assert self._loan is not None
        step = self._generation.compiled(extend_chain, runs_model=False, **STEP)
        try:
            for _ in range(self.nodes):
                step(self._stand_in._fulmen_model, self._loan.workspace, tree, search)
        except STEP_ERRORS as error:
            raise Unfit("the assistant's step cannot be compiled") from error

    def accept(self, tree: Tree, workspace: FixedInputs, search: Sampling, choice: Choice) -> None:
        assert self._loan is not None
        accept = self._generation.compiled(accept_and_rewind, runs_model=False)
        accept(self._loan.workspace, tree, workspace, search, choice)

    def end(self) -> None:
        loan, self._loan = self._loan, None
        if loan is not None:
            self._generation.workspaces.give_back(loan.workspace)
