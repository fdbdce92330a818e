"""The host's side of a search: its buffers, the processors and criteria that cannot be compiled, and its results."""

from typing import Any

import torch

from fulmen._generation import processors, steps
from fulmen._generation.beams import BeamRules, Beams
from fulmen._generation.fixed_inputs import FixedInputs
from fulmen._generation.progress import Progress
from fulmen._generation.request import Request
from fulmen._generation.search import Choice, Sampling, Search, SearchLayout
from fulmen._generation.state import GenerationState
from fulmen._generation.workspace import Place, capacity_for


class Chooser:
    def __init__(self, generation: GenerationState, request: Request, vocabulary: int) -> None:
        self._generation, self._request, self._vocabulary = generation, request, vocabulary
        config = request.config
        self.length = request.tokens.shape[1]  # With the steps that were launched after the end.
        self.search = self._new_search()
        self.search.start(request)
        self.progress = Progress(request.tokens.device, request.streamer, bool(config.do_sample))
        self._processors = processors.for_steps(request.processors, self.length)
        wants_scores, wants_logits = (
            bool(config.return_dict_in_generate and flag) for flag in (config.output_scores, config.output_logits)
        )
        rules = BeamRules.of(config) if request.beams > 1 else None
        self._plain = Choice((), bool(config.do_sample), wants_scores, wants_logits, rules)
        self._choice: Choice | None = None
        self._outputs: list[tuple[Any, Any]] = []

    @property
    def needs_host(self) -> bool:
        """Whether the host has work to do between the model and the choice."""
        return self._processors is None

    @property
    def only_appends(self) -> bool:
        """Whether nothing comes of a step but its tokens."""
        wants_outputs = self._plain.returns_scores or self._plain.returns_logits
        return not (self.needs_host or self._request.other_criteria or wants_outputs)

    @property
    def choice(self) -> Choice:
        if self._choice is None:
            self._choice = self._plain._replace(processors=processors.bound_to(self.search, self._processors or []))
        return self._choice

    def sequences(self) -> torch.Tensor:
        return self.search.sequences[:, : self.length]

    def _new_search(self) -> Search:
        request, device = self._request, self._request.tokens.device
        capacity = capacity_for(self.length, request.max_length - self.length + request.nodes, device)
        layout = SearchLayout(len(request.tokens), request.beams, capacity, self._vocabulary, Place.current(device))
        return self._generation.workspaces.take(Beams if request.beams > 1 else Sampling, layout)

    def make_room(self) -> None:
        if self.length == self.search.layout.capacity:
            smaller, self.search, self._choice = self.search, self._new_search(), None
            self.search.take_over(smaller)
            self._generation.workspaces.give_back(smaller)

    def choose(self, workspace: FixedInputs | None, logits: torch.Tensor) -> None:
        """The first token is chosen eagerly, since that would cost a compilation for a single use."""
        is_first = not self._outputs
        if not (is_first or self.needs_host):
            second_half = self._generation.compiled(steps.second_half, runs_model=False)
            self.note_step(second_half(workspace, self.search, self.choice, logits))
            return
        # The model's kernels are under way. Users' code must not run for a step after the end.
        if not self.progress.catch_up():
            return
        logits = logits.to(torch.float32, copy=True)
        sequences = self.sequences().clone(memory_format=torch.contiguous_format)
        scores = self._request.processors(sequences, self.search.scores_of(logits))
        choose = steps.choose_processed if is_first else self._generation.compiled(steps.choose_processed, False)
        choose(workspace, self.search, self._plain, scores)
        self.note_step((scores if self._plain.returns_scores else None, logits if self._plain.returns_logits else None))

    def note_step(self, outputs: tuple[Any, Any]) -> None:
        self._outputs.append(outputs)
        self.length += 1
        if self._request.other_criteria:
            assert isinstance(self.search, Sampling)
            sequences = self.sequences().clone(memory_format=torch.contiguous_format)
            scores = tuple(scores for scores, _ in self._outputs) if self._plain.returns_scores else None
            stopped = torch.zeros_like(self.search.unfinished)
            for criterion in self._request.other_criteria:
                stopped = stopped | criterion(sequences, scores)
            self.search.stop(stopped.bool())
        self.progress.note_step(self.search)

    def result(self) -> dict[str, Any]:
        """Fields of transformers' output."""
        request, count = self._request, self.progress.steps
        length = request.tokens.shape[1] + count
        if length - 1 > (request.length_criterion.max_position_embeddings or length):
            request.length_criterion(self.search.sequences[:, : length - 1], None)  # For its warning.
        scores, logits = zip(*self._outputs[:count], strict=True)
        return self.search.result(request, length) | {
            "scores": scores if self._plain.returns_scores else None,
            "logits": logits if self._plain.returns_logits else None,
        }
