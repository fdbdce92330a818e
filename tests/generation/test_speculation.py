"""Steps that check drafts give the tokens of steps that do not."""

import copy
import random

import pytest
import torch
import transformers

import fulmen
from fulmen._generation.speculation.pace import Pace
from fulmen.plugins import Speculate
from generating import (
    FAMILIES,
    SAMPLING,
    VOCABULARY,
    AvoidsLastToken,
    Collector,
    assert_close_outputs,
    generate_both,
    prompts,
    strict,
    tiny,
)

pytestmark = pytest.mark.usefixtures("runs_ahead")


@pytest.fixture
def never_backs_off(monkeypatch):
    monkeypatch.setattr(Pace, "_earn", lambda *_: None)


def speculating(model, nodes=6):
    return fulmen.compile(model, plugins=Speculate(nodes), fullgraph=True)


def padded(device, length):
    return {name: rows[1:] for name, rows in prompts(device, length + 2, length).items()}


def gained(compiled):
    steps, tokens = fulmen.explain(compiled).speculation
    return tokens - steps


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_the_cache_are_eagers(device, family, attention, never_backs_off):
    model, inputs = tiny(device, family, attn_implementation=attention), padded(device, 9)
    compiled = speculating(model)
    for tokens in (30, 30, 150):  # The last outgrows the buffers on the CPU.
        assert_close_outputs(
            *generate_both(compiled, model, **inputs, max_new_tokens=tokens, return_dict_in_generate=True)
        )
    assert gained(compiled) > 0
    assert not fulmen.explain(compiled).fallbacks


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.3}, SAMPLING | {"temperature": 0.5}], ids=["greedy", "sampled"]
)
def test_processors_ends_and_seeds_act_as_in_eager(device, options, never_backs_off):
    model, inputs = tiny(device), padded(device, 9)
    compiled = speculating(model)
    tokens = generate_both(compiled, model, **inputs, max_new_tokens=40, **options)[0][0, -30:].tolist()
    for count, end in enumerate(tokens):
        streamers = [Collector(), Collector()]
        for generator, streamer in zip((compiled, model), streamers, strict=True):
            torch.manual_seed(3)
            generator.generate(**inputs, **options, max_new_tokens=40, eos_token_id=end, streamer=streamer)
        assert repr(streamers[0].events) == repr(streamers[1].events)
        generate_both(
            compiled, model, **inputs, **options, max_new_tokens=40, eos_token_id=end, min_new_tokens=count + 1
        )
        generate_both(compiled, model, **inputs, **options, max_new_tokens=count + 1)
    assert gained(compiled) > 0


def test_switching_between_plain_steps_and_trees_changes_nothing(device, monkeypatch, small_buffers):
    chance = random.Random(0)
    monkeypatch.setattr(Pace, "_earn", lambda pace, _: setattr(pace, "_is_paused", chance.random() < 0.3))
    model, inputs = tiny(device, "gemma2"), padded(device, 9)
    compiled = speculating(model, 2)
    for _ in range(4):
        assert_close_outputs(
            *generate_both(compiled, model, **inputs, **SAMPLING, max_new_tokens=70, return_dict_in_generate=True)
        )
    assert gained(compiled) > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_tree_chooses_the_best_tokens_in_half_precision(device, dtype, never_backs_off):
    model = tiny(device, hidden_size=256, head_dim=64, intermediate_size=512, initializer_range=0.05).to(dtype)
    compiled, inputs = fulmen.compile(model, plugins="speculate", fullgraph=True), prompts(device, 9)
    for _ in range(2):
        tokens = compiled.generate(**inputs, max_new_tokens=60)
        logits = copy.deepcopy(model).float()(tokens).logits[0, 8:-1]
        torch.testing.assert_close(logits.gather(1, tokens[0, 9:, None])[:, 0], logits.amax(1), atol=0.1, rtol=0)
    assert gained(compiled) > 0


@pytest.mark.parametrize("plugin", ["quantize-int8", "autocast"])
def test_it_combines_with_low_precision(plugin, never_backs_off):
    model, inputs = tiny("cpu", hidden_size=64, head_dim=16, initializer_range=0.1), prompts("cpu", 9)
    compiled = fulmen.compile(model, plugins=[plugin, Speculate(4)], fullgraph=True)
    for _ in range(2):
        tokens = compiled.generate(**inputs, max_new_tokens=30)
    logits = model(tokens).logits[0, 8:-1]
    torch.testing.assert_close(logits.gather(1, tokens[0, 9:, None])[:, 0], logits.amax(1), atol=0.1, rtol=0)
    assert gained(compiled) > 0


def test_drafts_stay_within_the_positions_that_the_model_has(device, never_backs_off):
    model, inputs = tiny(device, "gpt2", n_positions=40), prompts(device, 9)
    compiled = speculating(model)
    for _ in range(2):
        generate_both(compiled, model, **inputs, max_new_tokens=32)
    assert gained(compiled) > 0


def test_a_draft_whose_states_are_not_numbers_spoils_nothing(device, never_backs_off):
    model, inputs = tiny(device), prompts(device, 9)
    used = model.generate(**inputs, max_new_tokens=30).unique()
    unused = ~torch.isin(torch.arange(VOCABULARY, device=device), used)
    model.get_input_embeddings().weight.data[unused] = torch.nan
    compiled = speculating(model, 12)
    for _ in range(2):
        generate_both(compiled, model, **inputs, max_new_tokens=30)
    assert fulmen.explain(compiled).speculation.steps > 0


def test_a_bias_by_the_place_in_the_cache_is_noticed(device, monkeypatch, never_backs_off):
    llama = transformers.models.llama.modeling_llama
    attend = llama.eager_attention_forward

    def with_slope(module, query, key, value, mask, **options):
        slope = torch.arange(key.shape[2], device=key.device)
        return attend(module, query, key, value, slope if mask is None else mask + slope, **options)

    monkeypatch.setattr(llama, "eager_attention_forward", with_slope)
    model, inputs = tiny(device, attn_implementation="eager"), prompts(device, 9)
    compiled = speculating(model)
    for _ in range(2):
        generate_both(compiled, model, **inputs, max_new_tokens=30)
    assert fulmen.explain(compiled).speculation.steps == 0


@pytest.mark.parametrize("fails_on", ["trees", "buffers"])
def test_an_op_that_fails_only_on_the_loops_inputs_leads_to_a_slower_way(fails_on, monkeypatch, never_backs_off):
    llama = transformers.models.llama.modeling_llama
    attend = llama.eager_attention_forward

    def picky(module, query, key, value, mask, **options):
        if query.shape[2] == 6 if fails_on == "trees" else key.shape[2] > 100:
            query = query @ query
        return attend(module, query, key, value, mask, **options)

    monkeypatch.setattr(llama, "eager_attention_forward", picky)
    model, inputs = tiny("cpu", attn_implementation="eager"), prompts("cpu", 9)
    compiled = speculating(model)
    for _ in range(2):
        generate_both(compiled, model, **inputs, max_new_tokens=20)
    assert fulmen.explain(compiled).speculation.steps == 0


@pytest.mark.parametrize("case", ["rows", "processor", "scores", "window", "rescaling"])
def test_what_a_tree_cannot_serve_takes_plain_steps(device, case, never_backs_off):
    scaling = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
    model = tiny(device, "mistral", **scaling if case == "rescaling" else {})
    inputs = prompts(device, *[9] * (1 + (case == "rows"))) | {"max_new_tokens": 20}
    inputs |= {"logits_processor": [AvoidsLastToken()]} if case == "processor" else {}
    inputs |= {"return_dict_in_generate": True, "output_scores": case == "scores"}
    compiled = speculating(model)
    # This cache knows nothing of the window, which only the model's own mask applies.
    got, want = (
        each.generate(**inputs, **{"past_key_values": transformers.DynamicCache()} if case == "window" else {})
        for each in (compiled, model)
    )
    assert_close_outputs(got, want)
    assert fulmen.explain(compiled).speculation.steps == 0


@pytest.mark.parametrize("drafter", ["prompt", "equal", "compiled", "other"])
def test_assisted_decoding_checks_its_drafts_in_the_same_step(device, drafter, never_backs_off):
    model, inputs = tiny(device), padded(device, 9)
    assistant = tiny(device, "mistral") if drafter == "other" else copy.deepcopy(model)
    assistance = {"assistant_model": fulmen.compile(assistant) if drafter == "compiled" else assistant}
    assistance = {"prompt_lookup_num_tokens": 3} if drafter == "prompt" else assistance
    compiled = strict(model)
    for tokens in (30, 150):
        streamer = Collector()
        got = compiled.generate(**inputs, **assistance, max_new_tokens=tokens, streamer=streamer)
        assert torch.equal(got, model.generate(**inputs, max_new_tokens=tokens))
        assert torch.equal(torch.cat(streamer.events[:-1], 1), got.cpu())
    steps, tokens = fulmen.explain(compiled).speculation
    assert tokens >= steps * (3 if drafter in ("equal", "compiled") else 1) > 0


def test_assisted_sampling_and_mistakes_stay_with_transformers(device):
    model = tiny(device)
    compiled = strict(model)
    generate_both(compiled, model, **prompts(device, 9), prompt_lookup_num_tokens=3, do_sample=True, max_new_tokens=6)
    with pytest.raises(ValueError, match="batch_size = 1"):
        compiled.generate(**prompts(device, 9, 9), prompt_lookup_num_tokens=3, max_new_tokens=6)


@pytest.mark.parametrize("cost", [1.2, 3.0])
def test_drafts_that_fail_are_seldom_tried_until_they_pay(cost):
    pace = Pace()

    def seconds_for(tokens, gain):
        seconds = 0
        while tokens > 0:
            if pace.wants_trees:
                pace.note_tree(cost, gain)
                seconds, tokens = seconds + cost, tokens - gain
            else:
                pace.note_plain_step(1)
                seconds, tokens = seconds + 1, tokens - 1
        return seconds

    assert seconds_for(3000, gain=1) < 3000 * 1.05
    assert seconds_for(3000, gain=4) < 3000 * cost / 4 * 1.1


def test_wrong_arguments_are_named():
    for nodes in (1, 129, 2.5, True):
        with pytest.raises(ValueError, match="nodes must be a number of tokens from 2 to 128"):
            Speculate(nodes)
    with pytest.raises(TypeError, match="needs a model of transformers that generates, not a Linear"):
        fulmen.compile(torch.nn.Linear(2, 2), plugins="speculate")
