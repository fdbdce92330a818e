"""The loop over the tokens after the prompt, in which the host does little but launch one compiled step for each."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fulmen._errors import CaptureError
from fulmen._generation import steps
from fulmen._generation.cache_loan import CacheLoan
from fulmen._generation.chooser import Chooser
from fulmen._generation.fixed_inputs import logits_agree
from fulmen._generation.model_inputs import ModelInputs, attends_under_masks, is_made_for_fixed_caches
from fulmen._generation.request import Request
from fulmen._generation.speculation.speculator import Speculator
from fulmen._generation.state import STEP, STEP_ERRORS, GenerationState
from fulmen._generation.structure import Unfit

_MOST_TRIES = 3  # Of fixed buffers, in one call.
_REFUSED = object()


class TokenLoop:
    """Steps on fixed buffers, to which the cache is lent. Where the model cannot, it steps on the cache itself."""

    def __init__(self, stand_in: Any, request: Request, inputs: ModelInputs, vocabulary: int) -> None:
        self._generation: GenerationState = stand_in._fulmen_generation
        self._stand_in, self._model = stand_in, stand_in._fulmen_model
        self._request, self._inputs = request, inputs
        self._chooser = Chooser(self._generation, request, vocabulary)
        self._progress = self._chooser.progress
        self._is_trusted = is_made_for_fixed_caches(stand_in)
        can_be_fixed = not inputs.needs_output and attends_under_masks(stand_in)
        self._tries_left = _MOST_TRIES if can_be_fixed else 0
        self._loan: CacheLoan | None = None
        self._launched = 0  # Tokens that the model has been given.
        speculates = request.nodes and self._is_trusted and self._chooser.only_appends
        self._speculator = Speculator(stand_in, request, self._chooser, vocabulary) if speculates else None

    def run(self, logits: torch.Tensor) -> dict[str, Any]:
        """Goes on from the logits of the prompt's last token. Returns fields of transformers' output."""
        chooser, request = self._chooser, self._request
        try:
            chooser.choose(None, logits)
            # transformers has a mixture of experts use other kernels for single tokens.
            with getattr(self._model, "_optimize_model_for_decode", contextlib.nullcontext)():
                while chooser.length < request.max_length and not self._progress.has_ended:
                    chooser.make_room()
                    if self._speculator is None or self._loan is None:
                        self._step()
                    else:
                        self._step_or_speculate(self._speculator, self._loan)
            self._progress.catch_up()
            self._end_loan(request.keeps_cache)
            if request.keeps_cache:
                self._follow_beams()
            if request.streamer is not None:
                request.streamer.end()
            return chooser.result()
        finally:
            self._end_loan(request.keeps_cache)
            self._generation.workspaces.give_back(chooser.search)

    def _step_or_speculate(self, speculator: Speculator, loan: CacheLoan) -> None:
        if not speculator.wants_turn(loan):
            start = time.perf_counter()
            self._step()
            speculator.pace(loan).note_plain_step(time.perf_counter() - start)
        elif self._progress.catch_up():
            before = self._progress.steps
            try:
                speculator.run(loan)
            finally:
                tokens = self._progress.steps - before
                self._chooser.length += tokens
                self._note_read(loan, tokens)
            if tokens == 0:
                self._step()

    def _note_read(self, loan: CacheLoan, tokens: int) -> None:
        self._launched += tokens
        loan.length += tokens
        self._inputs.skip(tokens)

    def _step(self) -> None:
        earlier = self._loan
        is_outgrown = earlier is not None and earlier.is_full
        if (is_outgrown or self._inputs.is_prepared_by_user) and not self._progress.catch_up():
            return
        arguments = self._renew_loan() if earlier is None or is_outgrown else self._load(earlier)
        loan = self._loan
        if not (loan is earlier and self._may_run_ahead(loan)) and not self._progress.catch_up():
            return
        if loan is None or not self._step_on_buffers(loan):
            self._step_on_cache(arguments)

    def _may_run_ahead(self, loan: CacheLoan | None) -> bool:
        """Whether nobody would notice one step too many."""
        if loan is None or self._request.other_criteria:
            return False
        return not (self._request.keeps_cache and (loan.is_recurrent or self._request.beams > 1))

    def _next_arguments(self) -> Mapping[str, Any]:
        return self._inputs.next(self._chooser.sequences())

    def _plan_loan(self, arguments: Mapping[str, Any]) -> CacheLoan | None:
        if not self._tries_left:
            return None
        tokens_left = self._request.max_length - self._chooser.length + self._request.nodes
        with contextlib.suppress(Unfit):
            loan = CacheLoan(
                arguments, self._inputs, tokens_left, self._request.beams > 1, self._speculator is not None
            )
            if loan.form not in self._generation.refused_forms:
                return loan
        self._tries_left -= 1
        return None

    def _renew_loan(self) -> Mapping[str, Any]:
        """Gives the arguments of the next step."""
        outgrown, self._loan = self._loan, None
        if outgrown is not None:
            outgrown.give_back(copies=False)
        arguments = self._next_arguments()
        loan = self._plan_loan(arguments)
        if loan is not None and (self._is_trusted or (loan.form, loan.capacity) in self._generation.proven_forms):
            loan.begin(self._generation.workspaces)
            self._loan = loan
            if outgrown is not None:
                self._generation.workspaces.give_back(outgrown.workspace)
        return arguments

    def _load(self, loan: CacheLoan) -> Mapping[str, Any] | None:
        """Gives the arguments of the next step, if the host had to prepare them."""
        arguments = None
        if loan.needs_host:
            try:
                arguments = self._next_arguments()
                loan.load(arguments, self._chooser.search.goes_on)
            except (Unfit, AttributeError, TypeError):  # The last two come from looking for keys that are lent.
                self._tries_left -= 1
                self._progress.catch_up()
                self._end_loan()
        return arguments

    def _end_loan(self, needs_cache: bool = True) -> None:
        loan, self._loan = self._loan, None
        if loan is not None:
            if self._progress.has_ended:
                loan.length -= self._launched + 1 - self._progress.steps
            if needs_cache:
                loan.give_back()
            self._generation.workspaces.give_back(loan.workspace)

    def _attempt(self, loan: CacheLoan, step: Callable[..., Any], *operands: Any) -> Any:
        """A step that is refused leaves everything as it was."""
        compiled = self._generation.compiled(step, **STEP)
        misses = getattr(compiled, "_misses", 0)
        try:
            return compiled(self._model, *operands)
        except STEP_ERRORS as error:  # An op that fails on the real cache too raises there.
            # The step may have moved some beams or states on before that op, and that cannot be taken back.
            if not isinstance(error, CaptureError) and (loan.is_recurrent or self._request.beams > 1):
                raise
            self._tries_left = 0
            is_new = getattr(compiled, "_misses", 0) != misses  # Otherwise the cause is a mode that may pass.
            if is_new and isinstance(error, CaptureError):
                self._generation.refused_forms.add(loan.form)
            return _REFUSED

    def _step_on_buffers(self, loan: CacheLoan) -> bool:
        chooser, search = self._chooser, self._chooser.search
        is_whole = self._is_trusted and not chooser.needs_host
        if is_whole:
            outputs = self._attempt(loan, steps.step, loan.workspace, search, chooser.choice)
        else:
            outputs = self._attempt(loan, steps.first_half, loan.workspace, search.parents, search.logits)
        if outputs is _REFUSED:
            self._progress.catch_up()
            self._end_loan()
            return self._progress.has_ended
        self._note_read(loan, 1)
        if is_whole:
            chooser.note_step(outputs)
        else:
            chooser.choose(loan.workspace, search.logits)
        return True

    def _step_on_cache(self, arguments: Mapping[str, Any] | None) -> None:
        """A model that transformers does not vouch for also steps on buffers here, to show that it gets the same."""
        search = self._chooser.search
        arguments = arguments or self._next_arguments()
        trial, proof = None if self._is_trusted else self._plan_loan(arguments), None
        if trial is not None:
            proof = (trial.form, trial.capacity)
            if (
                self._attempt(trial, steps.first_half, trial.oversized_copy(), search.parents, search.logits)
                is _REFUSED
            ):
                proof = None
        self._follow_beams()
        output = self._stand_in(**arguments, return_dict=True)
        self._launched += 1
        self._inputs.note_output(output)
        logits = output.logits[:, -1].to(search.sequences.device, torch.float32)
        if proof is not None and logits_agree(search.logits, logits, self._model.dtype):
            self._generation.proven_forms.add(proof)
        elif proof is not None:
            self._tries_left -= 1
        self._chooser.choose(None, logits)

    def _follow_beams(self) -> None:
        if (parents := self._chooser.search.parents) is not None and self._inputs.cache is not None:
            self._inputs.cache.reorder_cache(parents)
