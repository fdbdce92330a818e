import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import on_ranks
from torch import nn
from training import VOCABULARY, Net, backward_names, batch, compare, forward_names, llama, overlapped_products, strict

import fulmen
from checks import assert_same, gradients
from fulmen.distributed import FSDPType, column_parallel, row_parallel, tensor_parallel
from fulmen.plugins import DDP, FSDP, TensorParallel


def collectives(names):
    return [name for name in names if name in ("all_gather", "all_reduce", "reduce_scatter")]


def divided(model):
    return {name for name, p in model.named_parameters() if p.to_local().shape != p.shape}


@pytest.mark.parametrize("ranks", [2, 4])
@on_ranks(None)
def test_an_unmodified_llama_trains(ranks):
    model = compare(llama(use_cache=False), lambda m: strict(m, "tp"))
    assert divided(model) == {name for name, _ in model.named_parameters() if name.endswith("proj.weight")}
    assert collectives(forward_names(model)) == collectives(backward_names(model)) == ["all_reduce"] * 4
    assert all(overlapped_products(fulmen.last_backward_traces(model)[-1], "all_reduce"))


@on_ranks(2)
def test_a_divided_activation_that_is_returned_has_its_gradient():
    def run(model):
        ids = batch(0)["input_ids"]
        out = model(input_ids=ids, labels=ids, use_cache=True)
        keys = out.past_key_values.layers[0].keys
        keys.retain_grad()
        out.loss.backward()
        return keys.grad

    reference = llama()
    assert_same(run(strict(copy.deepcopy(reference), "tp")), run(reference), strides=False)


@on_ranks(2)
def test_an_unmodified_llama_generates():
    reference, model = (model := llama().eval()), strict(copy.deepcopy(model), "tp")
    ids = batch(0)["input_ids"][:2]
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        results = []
        for each in (model, reference):
            torch.manual_seed(1)
            results.append(each.generate(ids, attention_mask=mask, max_new_tokens=5, pad_token_id=0, **options))
        assert_same(*results)
        assert (
            collectives(forward_names(model)) == ["all_gather", "all_reduce", "all_reduce"] * 2
        )  # The first is k and v.


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1}
    rates = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **sizes, **rates))


def gpt2():
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=4, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval()


def qwen3():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=1, head_dim=8, use_cache=False, **sizes)
    return transformers.Qwen3ForCausalLM(config)


def plain_attention():
    return llama(use_cache=False, num_hidden_layers=1, attn_implementation="eager", attention_bias=True)


@pytest.mark.parametrize(
    ("make", "weights", "sums"), [(bert, 6, 2), (gpt2, 2, 1), (qwen3, 7, 2), (plain_attention, 7, 2)]
)
@on_ranks(2)
def test_other_transformers_with_changing_sizes(make, weights, sums):
    reference, model = (model := make()), strict(copy.deepcopy(model), "tp")
    for step, length in enumerate((4, 6, 7)):
        for each in (model, reference):
            torch.manual_seed(step)
            each(**{key: value[: length - 2] for key, value in batch(step, length).items()}).loss.backward()
    assert_same([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert sum(name.endswith("weight") for name in divided(model)) == weights
    assert collectives(forward_names(model)) == ["all_reduce"] * sums and fulmen.cache_misses(model) == 2


class Pair(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(6, 8), nn.Linear(8, 4), between
        self.gain = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.second(self.between(self, self.first(x)))


BETWEEN = {
    "pointwise": (lambda self, h: nn.functional.gelu(h) * 2, 0),
    "a whole parameter": (lambda self, h: h * self.gain, 0),
    "heads": (lambda self, h: h.view(3, 4, 2).softmax(-1).flatten(1), 0),
    "batched heads": (lambda self, h: (h.view(3, 4, 2, 1) @ h.view(3, 4, 1, 2)).sum(-1).flatten(1), 0),
    "in place": (lambda self, h: h.relu_(), 0),
    "a norm": (lambda self, h: nn.functional.layer_norm(h, [8]), 1),
    "positions": (lambda self, h: h.tril(), 0),
    "a flip": (lambda self, h: h.flip(-1), 1),
    "halves": (lambda self, h: torch.cat(h.chunk(2, -1)[::-1], -1), 1),
    "a scan": (lambda self, h: h.cumsum(-1), 1),
    "mixed rows": (lambda self, h: h.reshape(8, 3).T.softmax(0), 1),
    "the weight itself": (lambda self, h: h + self.first.weight.sum(), 1),
}


@on_ranks(2)
def test_a_gather_stays_only_where_the_whole_is_needed():
    for name, (between, gathers) in BETWEEN.items():
        reference, model = (model := Pair(between)), fulmen.jit(copy.deepcopy(model), fullgraph=True)
        model = row_parallel(column_parallel(model, ["first"]), ["second"])
        x = torch.randn(3, 6, requires_grad=True)
        got, want = model(x), reference(x)
        assert_same((got, gradients(got, x)), (want, gradients(want, x)))
        for each in (model, reference):
            each(x).square().sum().backward()
        used = [(p, q) for p, q in zip(model.parameters(), reference.parameters(), strict=True) if q.grad is not None]
        assert_same([p.grad.full_tensor() for p, _ in used], [q.grad for _, q in used])
        assert collectives(forward_names(model)) == ["all_gather"] * gathers + ["all_reduce"], name


@pytest.mark.parametrize("divide", [column_parallel, row_parallel])
@on_ranks(2)
def test_embeddings_and_a_tied_head(divide):
    base = Net(width=8, depth=1)
    base.embed.padding_idx = 13
    model = compare(base, lambda m: divide(fulmen.jit(m, fullgraph=True), ["embed"]))
    assert divided(model) == {"embed.weight"}
    assert sorted(collectives(forward_names(model))) == ["all_gather", "all_reduce"]
    with pytest.raises(IndexError):
        model(torch.tensor([[VOCABULARY]]))


@on_ranks(4)
def test_with_fsdp_and_with_ddp():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    tp, data = TensorParallel(process_group=mesh["tp"]), mesh["dp"].get_group()
    sharding = FSDP(sharding_strategy=FSDPType.ZERO3, process_group=mesh["dp"])
    model = compare(llama(use_cache=False), lambda m: strict(m, sharding, tp), data)
    assert model.model.layers[0].mlp.up_proj.weight.to_local().shape == (12, 32)
    assert model.model.layers[0].mlp.down_proj.weight.to_local().shape == (16, 24)
    compare(Net(depth=2), lambda m: strict(m, tp, DDP(process_group=mesh["dp"])), data)
    compare(Net(depth=2), lambda m: strict(m, tp, sharding), data)


@on_ranks(2)
def test_planning_and_initializing_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = llama()
    model, reference = tensor_parallel(model, device="cpu"), llama()
    reference.load_state_dict(model.original_state_dict())
    assert len(divided(model)) == 14
    assert_same(model(**batch(0)).logits, reference(**batch(0)).logits)
