"""Takes over from the token loop's plain steps while trees pay, and while its buffers have room for one."""

import time
from typing import Any

import torch

from fulmen._generation.cache_loan import CacheLoan
from fulmen._generation.chooser import Chooser
from fulmen._generation.fixed_inputs import Windows, logits_agree
from fulmen._generation.progress import STEPS_AHEAD
from fulmen._generation.request import Request
from fulmen._generation.search import Sampling
from fulmen._generation.speculation import fitness
from fulmen._generation.speculation.drafters import AssistantDrafter, Drafter, TableDrafter
from fulmen._generation.speculation.noise import Noise
from fulmen._generation.speculation.pace import Pace
from fulmen._generation.speculation.tree import Tree, TreeLayout, read_tree
from fulmen._generation.state import STEP, STEP_ERRORS, GenerationState
from fulmen._generation.structure import Unfit
from fulmen._generation.workspace import Place

_MOST_PROOFS = 3  # That may fail by rounding.


def _forget(loan: CacheLoan, tree: Tree) -> None:
    """Clears the places in the cache that the tree has taken."""
    zero = tree.tokens.new_zeros(1)
    loan.workspace.keep_path(zero, zero, tree.layout.nodes, zero)


class Speculator:
    def __init__(self, stand_in: Any, request: Request, chooser: Chooser, vocabulary: int) -> None:
        self._generation: GenerationState = stand_in._fulmen_generation
        self._model, self._request, self._chooser = stand_in._fulmen_model, request, chooser
        nodes, device = request.nodes, request.tokens.device
        self._drafter: Drafter
        if request.assistant is not None:
            self._drafter = AssistantDrafter(self._generation, request.assistant, nodes, request.prompt_mask)
        else:
            readable = getattr(self._model.get_input_embeddings(), "num_embeddings", vocabulary)
            self._drafter = TableDrafter(self._generation, nodes, min(readable, vocabulary), device)
        self.nodes, depth = self._drafter.nodes, self._drafter.depth
        noise_rows = (STEPS_AHEAD[device.type] + 1) * (depth + 1) if request.config.do_sample else 0
        self._layout = TreeLayout(self.nodes, depth, vocabulary, noise_rows, Place.current(device))
        self._is_over = False

    def pace(self, loan: CacheLoan) -> Pace:
        key = (self._layout, self._drafter.key, loan.capacity.bit_length())
        return self._generation.paces.setdefault(key, Pace())

    def _room(self, loan: CacheLoan) -> int:
        return min(loan.capacity - loan.length, self._chooser.search.layout.capacity - self._chooser.length)

    def wants_turn(self, loan: CacheLoan) -> bool:
        if self._is_over or self._generation.failed_trees[loan.form] >= _MOST_PROOFS:
            return False
        return self._room(loan) >= self.nodes and self.pace(loan).wants_trees

    def run(self, loan: CacheLoan) -> None:
        """No step is under way before or after it. `Progress` counts the tokens."""
        tree = self._generation.workspaces.take(Tree, self._layout)
        try:
            windows = fitness.windows_of(self._model, loan)
            room = min(self._room(loan), self._positions_left(loan))
            if room < self.nodes:
                raise Unfit("a draft might lie beyond its positions")
            if self._is_proven(loan, tree, windows):
                tokens_left = self._request.max_length - self._chooser.length
                try:
                    room = min(room, self._drafter.begin(tree, self._chooser.sequences(), tokens_left + self.nodes))
                    self._step_through(room, loan, tree, windows)
                    # To resume, an assistant would have to read the whole sequence again.
                    self._is_over |= self._request.assistant is not None and not self.pace(loan).wants_trees
                finally:
                    self._drafter.end()
        except Unfit:
            self._is_over = True
        finally:
            self._generation.workspaces.give_back(tree)

    def _positions_left(self, loan: CacheLoan) -> int:
        return fitness.position_limit(self._model) - max(int(position.max()) for position in loan.workspace.positions)

    def _read(self, loan: CacheLoan, tree: Tree, windows: Windows) -> None:
        try:
            self._generation.compiled(read_tree, **STEP)(self._model, loan.workspace, tree, windows)
        except STEP_ERRORS as error:
            _forget(loan, tree)
            self._generation.failed_trees[loan.form] += 1
            raise Unfit("it cannot read a tree") from error

    def _is_proven(self, loan: CacheLoan, tree: Tree, windows: Windows) -> bool:
        """Equal roots get equal logits, unless the model goes by their places in the cache, or ignores the mask."""
        proof = (loan.form, self._layout)
        if proof not in self._generation.proven_forms:
            if fitness.rescales_by_furthest_position(self._model):
                self._generation.failed_trees[loan.form] = _MOST_PROOFS
                return False
            tree.tokens.copy_(loan.workspace.tokens[0])
            tree.shape_as(torch.arange(self.nodes, device=tree.tokens.device))
            self._read(loan, tree, windows)
            _forget(loan, tree)
            if not logits_agree(tree.logits[-1], tree.logits[0], self._model.dtype):
                self._generation.failed_trees[loan.form] += 1
                return False
            self._generation.proven_forms.add(proof)
        return True

    def _step_through(self, room: int, loan: CacheLoan, tree: Tree, windows: Windows) -> None:
        chooser, pace, most = self._chooser, self.pace(loan), self._drafter.depth + 1
        progress, search = chooser.progress, chooser.search
        assert isinstance(search, Sampling)
        steps_before, clock = progress.steps, time.perf_counter()
        noise = Noise(tree.noise, chooser.length) if len(tree.noise) else None
        tree.max_length.fill_(self._request.max_length)

        def note(tokens: int) -> None:
            nonlocal clock
            earlier, clock = clock, time.perf_counter()
            pace.note_tree(clock - earlier, tokens)
            self._is_over |= tokens == 0

        try:
            while pace.wants_trees and not (progress.has_ended or self._is_over):
                furthest = progress.steps - steps_before + progress.unread * most
                is_near_end = chooser.length + furthest >= self._request.max_length
                if progress.unread and (is_near_end or furthest + self.nodes > room):
                    progress.catch_up()
                    continue
                if furthest + self.nodes > room:
                    break
                if noise is not None:
                    noise.draw_up_to(chooser.length + furthest + most)
                self._drafter.draft(tree, search)
                self._read(loan, tree, windows)
                self._drafter.accept(tree, loan.workspace, search, chooser.choice)
                progress.note_tree(tree.report, note)
        finally:
            progress.catch_up()
            if noise is not None:
                noise.return_unused(chooser.length + progress.steps - steps_before)
