"""Sampling without a sort keeps the tokens that transformers keeps."""

import pytest
import torch
from transformers import TopPLogitsWarper

import fulmen
from checks import NO_GPU
from fulmen._generation import nucleus
from generating import generate_both, prompts, strict, tiny


@pytest.fixture(autouse=True)
def never_sorts(monkeypatch):
    monkeypatch.setattr(nucleus, "MOST_SORTED", {"cpu": 0, "cuda": 0})


@pytest.mark.parametrize("vocabulary", [1, 7, 4096, 50257, 262400])
def test_the_nucleus_is_that_of_a_stable_sort(device, vocabulary):
    scores = torch.randn(6, vocabulary, device=device) * torch.tensor([1, 4, 30, 0, 2, 2], device=device)[:, None]
    scores[4] = scores[4].bfloat16()  # With many ties.
    scores[5, 1::2] = -torch.inf
    compiled = fulmen.jit(lambda processor, scores: processor(None, scores), fullgraph=True)
    ordered, order = scores.double().sort(stable=True)
    running = torch.empty_like(ordered).scatter(1, order, ordered.softmax(1).cumsum(1))
    is_best = torch.zeros_like(scores, dtype=torch.bool).scatter(1, order[:, -1:], True)
    for top_p in (0.0, 0.1, 0.9, 0.999):
        got = compiled(nucleus.Nucleus(TopPLogitsWarper(top_p)), scores)
        is_clear = ((running - (1 - top_p)).abs() > 1e-5) | is_best
        want = scores.masked_fill((running <= 1 - top_p) & ~is_best, -torch.inf)
        assert torch.equal(got[is_clear], want[is_clear])
    assert "sort" not in str(fulmen.last_traces(compiled)[-1])


def test_a_seed_gives_eagers_tokens_from_a_large_vocabulary(device):
    model = tiny(device, vocab_size=32000, initializer_range=0.8)
    compiled = strict(model)
    for top_p in (0.9, 0.3):
        generate_both(compiled, model, **prompts(device, 7, 4), do_sample=True, top_k=0, top_p=top_p, max_new_tokens=30)
    assert device == "cpu" or fulmen.explain(compiled).cuda_graph_replays > 30


@NO_GPU
def test_equal_scores_are_dropped_as_transformers_drops_them():
    scores, warper = torch.randn(3, 50257, device="cuda").bfloat16().float(), TopPLogitsWarper(0.7)
    got = fulmen.jit(nucleus.Nucleus(warper).__call__, fullgraph=True)(None, scores)
    assert ((got != warper(None, scores)).sum(1) <= 1).all()  # transformers' sums round.


def test_scores_that_are_not_numbers_raise_as_in_eager(runs_ahead):
    model, inputs = tiny("cpu"), prompts("cpu", 7) | {"do_sample": True, "top_p": 0.9, "top_k": 0}
    is_unread = ~torch.isin(torch.arange(model.config.vocab_size), inputs["input_ids"])
    model.get_input_embeddings().weight.data[is_unread] = torch.nan
    for generator in (model, strict(model)):
        with pytest.raises(RuntimeError, match="probability tensor contains"):
            generator.generate(**inputs, max_new_tokens=20)
