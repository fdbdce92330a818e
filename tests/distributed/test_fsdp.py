import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import (
    Net,
    adam,
    assert_same_state,
    backward,
    backward_names,
    batch,
    compare,
    forward_names,
    llama,
    overlapped_products,
    share,
    strict,
    train,
)

import fulmen
from checks import assert_same
from fulmen.core.vjp_utils import get_saved_for_backward_tensors
from fulmen.distributed import FSDPBucketingStrategy, FSDPType, fsdp, full_state_dict
from fulmen.examine.memory_calculation import get_alloc_memory
from fulmen.plugins import FSDP, ActivationCheckpointing
from fulmen.transforms import LORATransform

ZERO3 = {"sharding_strategy": FSDPType.ZERO3}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("kind", ["ZERO2", "ZERO3"])
@on_ranks(None)
def test_training_matches_one_process_and_overlaps_both_passes(ranks, kind):
    model = compare(Net(), lambda m: strict(m, FSDP(sharding_strategy=FSDPType[kind])), dist.group.WORLD)
    forward, back = fulmen.last_traces(model)[-1], fulmen.last_backward_traces(model)[-1]
    assert all(overlapped_products(forward, "all_gather")[2:]) and forward_names(model).count("all_gather") == 5
    assert all(overlapped_products(back, "reduce_scatter")[:-2]) and backward_names(model).count("reduce_scatter") == 5
    regathers = overlapped_products(back, "all_gather")
    assert len(regathers) == (4 if kind == "ZERO3" else 0) and all(regathers[1:])
    assert fulmen.cache_misses(model) == 1


@pytest.mark.parametrize(("strategy", "gathers"), [("NONE", 13), ("LAYER", 7), ("BLOCK", 3)])
@on_ranks(2)
def test_bucketing(strategy, gathers):
    def distribute(model):
        return fulmen.jit(fsdp(model, bucketing_strategy=FSDPBucketingStrategy[strategy], **ZERO3), fullgraph=True)

    assert forward_names(compare(Net(depth=2), distribute, dist.group.WORLD)).count("all_gather") == gathers


def held_bytes(tensors):
    return sum(x.to_local().untyped_storage().nbytes() for x in tensors)


@on_ranks(4)
def test_a_rank_holds_its_share_and_gathers_within_a_bound():
    def make():
        return nn.Sequential(*(nn.Linear(128, 128) for _ in range(12)))

    whole, layer = sum(p.nbytes for p in make().parameters()), 128 * 129 * 4
    peaks = {}
    for prefetch in (0, None, 4.1 * layer / 2**20):
        model = fsdp(fulmen.jit(make(), fullgraph=True), prefetch_mb=prefetch, **ZERO3)
        model(torch.randn(1, 128)).sum().backward()
        traces = fulmen.last_traces(model)[-1], fulmen.last_backward_traces(model)[-1]
        peaks[prefetch] = [get_alloc_memory(trace)[0] - whole / 4 for trace in traces]
    assert [round(forward / layer) for forward, _ in peaks.values()] == [2, 3, 6]
    assert peaks[None][1] < 0.7 * whole
    assert sum(x.numel() * 4 for x in get_saved_for_backward_tensors(traces[0])) < 0.3 * whole
    optimizer = adam(model)
    optimizer.step()
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    assert held_bytes(model.parameters()) == held_bytes(moments) == whole / 4
    assert sum(p.grad.to_local().nbytes for p in model.parameters()) == whole / 4


@on_ranks(2)
def test_pytorchs_own_clipping_an_earlier_optimizer_and_accumulation():
    reference, model = (model := Net(depth=1)), copy.deepcopy(model)
    too_early = adam(model)
    model = strict(model, "fsdp")
    for step in range(2):
        with model.no_sync():
            backward(model, share(batch(step), dist.group.WORLD))
        backward(reference, batch(step))
    got, want = (nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference))
    assert_same(got.full_tensor(), want)
    with pytest.raises(RuntimeError, match="make the optimizer after"):
        too_early.step()
    for each in (model, reference):
        adam(each).step()
    assert_same_state(model, reference)


@on_ranks(2)
def test_llama_on_ranks_that_recompile_at_different_times():
    reference, model = (model := llama()), strict(copy.deepcopy(model), FSDP(**ZERO3))
    for lengths in [(4, 4), (4, 6), (4, 7), (9, 7), (5, 3)]:
        inputs = [
            batch(rank, length) | {"attention_mask": torch.ones(8, length)} for rank, length in enumerate(lengths)
        ]
        backward(model, inputs[dist.get_rank()])
        (sum(reference(**each).loss for each in inputs) / 2).backward()
    assert_same([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert fulmen.cache_misses(model) == 2


@on_ranks(2)
def test_initialization_from_the_meta_device():
    for make in (Net, llama):
        with torch.device("meta"):
            model = make()
        if make is Net:
            model.head.scale = nn.Parameter(torch.tensor(0.5))
        model = fsdp(fulmen.jit(model, fullgraph=True), device="cpu", **ZERO3)
        reference = make()
        spreads = [
            [x.std() for x in each.values() if x.ndim > 1] for each in (full_state_dict(model), reference.state_dict())
        ]
        torch.testing.assert_close(*spreads, rtol=0.6, atol=0)
        reference.load_state_dict(full_state_dict(model))
        assert_same(train(model, adam(model), [0, 1], dist.group.WORLD), train(reference, adam(reference), [0, 1]))


@on_ranks(2)
def test_loading_whole_weights_and_changing_dtype_and_frozen_layers():
    reference = Net(depth=1)
    with torch.device("meta"):
        model = fsdp(fulmen.jit(Net(depth=1), fullgraph=True), device="meta")
    with pytest.raises(RuntimeError, match="meta device"):
        model(**batch(0))
    model.to_empty(device="cpu").load_original_state_dict(reference.state_dict())
    assert_same(dict(model.original_state_dict()), dict(reference.state_dict()))
    for each in (model, reference):
        each.double().blocks[0].up.requires_grad_(False)
        backward(each, batch(0))
    assert_same(
        [p.grad if p.grad is None else p.grad.full_tensor() for p in model.parameters()],
        [p.grad for p in reference.parameters()],
    )


@on_ranks(2)
def test_the_changed_model_also_runs_eagerly():
    compare(Net(depth=1), lambda model: fsdp(model)._model, dist.group.WORLD)


@on_ranks(4)
def test_hybrid_sharding():
    mesh = dist.init_device_mesh("cpu", (2, 2))
    model = compare(Net(), lambda m: strict(m, FSDP(process_group=mesh, **ZERO3)), dist.group.WORLD)
    back = fulmen.last_backward_traces(model)[-1]
    assert "all_reduce" in backward_names(model) and all(overlapped_products(back, "reduce_scatter")[:-2])
    assert model.embed.weight.to_local().shape == (12, 7)


@on_ranks(2)
def test_with_autocast():
    def run(model, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs)["loss"]
        loss.backward()
        return loss

    model = compare(Net(depth=2), lambda m: strict(m, FSDP(**ZERO3)), dist.group.WORLD, run, run, torch.bfloat16)
    saved = get_saved_for_backward_tensors(fulmen.last_traces(model)[-1])
    assert not any(x.shape in ((16, 7), (7, 16)) for x in saved)


@pytest.mark.parametrize("plugin", ["ddp", "fsdp", "tp", "pp"])
@on_ranks(2)
def test_with_lora_and_activation_checkpointing(plugin):
    base = Net(depth=2)
    fulmen.jit(base, transforms=[LORATransform(r=2, weights=["up", "down"])])
    chosen = FSDP(**ZERO3) if plugin == "fsdp" else plugin
    data = dist.group.WORLD if plugin in ("ddp", "fsdp") else None
    model = compare(base, lambda m: strict(m, chosen, ActivationCheckpointing()), data)
    assert fulmen.cache_misses(model) == 1


@on_ranks(2)
def test_with_peft_and_transformers_own_checkpointing():
    import peft

    base = llama(use_cache=False)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    compare(tuned.train(), lambda m: strict(m, FSDP(**ZERO3)), dist.group.WORLD)
