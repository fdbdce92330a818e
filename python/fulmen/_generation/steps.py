"""The functions that the token loop compiles. They change their workspaces in place, and nothing else."""

from typing import Any

import torch

from fulmen._generation.fixed_inputs import FixedInputs
from fulmen._generation.search import Choice, Search


def choose_token(workspace: FixedInputs | None, search: Search, choice: Choice, scores: torch.Tensor) -> torch.Tensor:
    """Appends a token to each sequence and readies the next step. Returns the scores that it went by."""
    for processor in choice.processors:
        scores = processor(search.sequences, scores)
    chosen = search.choose(scores, choice)
    if workspace is not None:
        workspace.advance(chosen, search.goes_on)
    return scores


def second_half(workspace: FixedInputs | None, search: Search, choice: Choice, logits: torch.Tensor) -> tuple[Any, Any]:
    """Returns the scores and logits that are wanted."""
    scores = choose_token(workspace, search, choice, search.scores_of(logits))
    return scores.clone() if choice.returns_scores else None, logits.clone() if choice.returns_logits else None


def choose_processed(workspace: FixedInputs | None, search: Search, choice: Choice, scores: torch.Tensor) -> None:
    choose_token(workspace, search, choice, scores)


def first_half(model: Any, workspace: FixedInputs, parents: torch.Tensor | None, logits: torch.Tensor) -> None:
    logits.copy_(workspace.run(model, parents))


def step(model: Any, workspace: FixedInputs, search: Search, choice: Choice) -> tuple[Any, Any]:
    return second_half(workspace, search, choice, workspace.run(model, search.parents))
