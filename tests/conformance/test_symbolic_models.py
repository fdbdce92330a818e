"""Real models on batches whose sizes change."""

import copy
import random

import pytest
import torch
import zoo
from test_models import RECURRENT, among, assert_agree, pytest_generate_tests, step  # noqa: F401
from torch.utils._pytree import tree_map_only
from zoo import ZOO, V

import fulmen
from checks import assert_same, kernel_count, strict

pytestmark = pytest.mark.filterwarnings("ignore")

MIXTURES_OF_EXPERTS = ("mixtral", "qwen3_moe", "deepseek_v3")


def on(device, tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def batch(size, length, padded=True):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (size, 1))).long()
    mask[0], mask[1, -1] = 1, 0
    ids = torch.randint(3, V, (size, length)) * mask
    inputs = {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100)}
    return (), {**inputs, "attention_mask": mask} if padded else inputs


def check_stream(model, batches, device, **options):
    reference = copy.deepcopy(model.to(device))
    compiled = strict(model, **options)
    for inputs in on(device, batches):
        assert_agree(step(compiled, model, inputs), step(reference, reference, inputs), 2e-3)
    return compiled


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_training_on_thirty_batch_shapes(name, padded, device):
    shapes = random.Random(0).sample([(size, length) for size in range(2, 10) for length in range(2, 34)], 27)
    shapes += [(2, 2), (4, 4), (8, 32)]  # Equal to each other, to the number of heads and to the width.
    compiled = check_stream(ZOO[name]()[0].train(), [batch(*shape, padded) for shape in shapes], device)
    assert fulmen.cache_misses(compiled) == 2, str(fulmen.explain(compiled))
    assert kernel_count(compiled) > 0


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_decoding_with_a_growing_cache(name, masked, device):
    model = ZOO[name]()[0].eval().to(device)
    compiled = strict(model)

    @torch.no_grad()
    def decode(forward):
        ids, cache, logits = torch.arange(3, 13, device=device).view(2, 5), None, []
        for length in range(5, 56):
            mask = (torch.arange(length, device=device) >= torch.tensor([[0], [2]], device=device)).long()
            out = forward(input_ids=ids, attention_mask=mask if masked else None, past_key_values=cache, use_cache=True)
            ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
            logits.append(out.logits)
        return logits

    assert_same(decode(compiled), decode(model))
    assert fulmen.cache_misses(compiled) <= 3, str(fulmen.explain(compiled))


@pytest.mark.parametrize("experts", ["default", "eager"])
@pytest.mark.parametrize("name", MIXTURES_OF_EXPERTS)
def test_routing_does_not_recompile(name, experts, device):
    model = ZOO[name]()[0].train()
    if experts != "default":
        if not hasattr(model, "set_experts_implementation"):
            pytest.skip("this version of transformers has one implementation")
        model.set_experts_implementation(experts)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("gate.weight"):
            torch.nn.init.normal_(parameter)
    compiled = check_stream(model, [batch(4, 12) for _ in range(12)], device)
    assert fulmen.cache_misses(compiled) <= 2, str(fulmen.explain(compiled))


@among(name for name in ZOO if name != "mamba")  # It loops over the positions in Python.
def test_changing_sizes(sampled, device, monkeypatch):
    batches = []
    for size, length in [(2, 8), (3, 11), (4, 13), (6, 10), (5, 9), (7, 12)]:
        monkeypatch.setattr(zoo, "B", size)
        monkeypatch.setattr(zoo, "T", length)
        batches.append(ZOO[sampled].inputs())
    compiled = check_stream(ZOO[sampled]()[0].train(sampled in RECURRENT), batches, device)
    assert fulmen.cache_misses(compiled) <= 3, str(fulmen.explain(compiled))
