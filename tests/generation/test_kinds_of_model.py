"""The token loop with encoders, images, audio, recurrent states and windows, and with beams."""

import copy

import pytest
import torch
import transformers

import fulmen
from fulmen._generation import fixed_inputs
from generating import (
    SHAPE,
    TOKENS,
    VOCABULARY,
    WHOLE_OUTPUT,
    AvoidsLastToken,
    assert_close_outputs,
    generate_both,
    prompts,
    ran_token_loop,
    strict,
    tiny,
)

pytestmark = pytest.mark.usefixtures("runs_ahead")

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
STATE_SPACE = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_ssm": 32, "mamba_d_state": 8, "mamba_chunk_size": 4}
TWO_STACKS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.4, "decoder_start_token_id": 1}
TWO_STACKS |= {
    f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("attention_heads", 4), ("ffn_dim", 32))
}
EYE = {"model_type": "clip_vision_model", "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}
IMAGE_TOKEN = VOCABULARY
KINDS = {
    "t5": (
        "Seq2SeqLM",
        {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "bart": ("Seq2SeqLM", TWO_STACKS),
    "whisper": ("SpeechSeq2Seq", TWO_STACKS | {"max_source_positions": 10, "begin_suppress_tokens": [5, 6]}),
    "llava": (
        "ImageTextToText",
        {
            "text_config": {"model_type": "llama", **TOKENS, **SHAPE, "vocab_size": 72, "initializer_range": 0.4},
            "vision_config": EYE | {"image_size": 16, "patch_size": 8},
            "image_token_index": IMAGE_TOKEN,
        },
    ),
    "qwen3_next": (
        "CausalLM",
        SHAPE
        | EXPERTS
        | LINEAR
        | {"shared_expert_intermediate_size": 16, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "mamba2": (
        "CausalLM",
        {
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_heads": 8,
            "head_dim": 8,
            "state_size": 8,
            "n_groups": 1,
            "chunk_size": 4,
        },
    ),
    "falcon_h1": ("CausalLM", SHAPE | STATE_SPACE | {"num_hidden_layers": 1}),
    "gemma2": ("CausalLM", SHAPE | {"sliding_window": 6}),
    "phi3": ("CausalLM", SHAPE),
}


def build(kind, device, **changes):
    task, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(kind, **TOKENS | {"initializer_range": 0.4} | settings | changes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).to(device).eval()
    if kind == "llava":  # Its first call installs hooks under a lock, which `fullgraph=True` refuses among threads.
        model(**inputs_for(kind, device))
    return model


def inputs_for(kind, device, length=9):
    if kind == "whisper":
        return {"input_features": torch.randn(2, 80, 20, device=device)}
    inputs = prompts(device, length, 5)
    if kind == "llava":
        inputs["input_ids"][:, -5:-1] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.randn(2, 3, 16, 16, device=device)
    return inputs


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_returns_what_eager_does(device, kind, beams, small_buffers):
    model = build(kind, device)
    compiled = strict(model)
    arguments = {"num_beams": beams, "max_new_tokens": 24, "min_new_tokens": 10, "eos_token_id": list(range(2, 30, 3))}
    assert_close_outputs(*generate_both(compiled, model, **inputs_for(kind, device), **arguments, **WHOLE_OUTPUT))
    assert not fulmen.explain(compiled).fallbacks
    assert any(each.__name__ in ("step", "first_half") and each._hits > 4 for each in compiled._compiled_functions())


@pytest.mark.parametrize("kind", ["t5", "llava", "qwen3_next"])
def test_a_new_length_compiles_nothing(device, kind):
    model = build(kind, device)
    compiled, misses = strict(model), []
    for length in (9, 12, 14):
        generate_both(compiled, model, **inputs_for(kind, device, length), max_new_tokens=length)
        misses.append(fulmen.cache_misses(compiled))
    assert ran_token_loop(compiled)
    assert misses[0] == misses[2]
    assert len(compiled._generation.workspaces._idle) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"length_penalty": 2.0, "num_return_sequences": 3},
        {"length_penalty": -0.5, "repetition_penalty": 1.3},
        {"early_stopping": True, "num_return_sequences": 2},
        {"early_stopping": "never", "length_penalty": 0.5},
        {"do_sample": True, "top_k": 20},
        {"logits_processor": [AvoidsLastToken()]},
        {"eos_token_id": None},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_rules_of_beam_search(device, options):
    model = tiny(device, num_hidden_layers=1)
    compiled = strict(model)
    arguments = {"num_beams": 3, "max_new_tokens": 14, "eos_token_id": [2, 3, 4, 5]} | options
    for _ in range(4):
        generate_both(compiled, model, **prompts(device, 7, 4), **arguments)
    assert ran_token_loop(compiled)
    assert_close_outputs(*generate_both(compiled, model, **prompts(device, 7, 4), **arguments, **WHOLE_OUTPUT))


def test_embeddings_in_place_of_tokens(device):
    model = tiny(device)
    compiled = strict(model)
    inputs = {
        "inputs_embeds": torch.randn(2, 7, 32, device=device),
        "attention_mask": prompts(device, 7, 4)["attention_mask"],
    }
    generate_both(
        compiled, model, **inputs, max_new_tokens=9, min_new_tokens=3, eos_token_id=[2, 3], repetition_penalty=1.4
    )
    assert ran_token_loop(compiled)


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_next"])
def test_a_cache_that_the_user_passes_is_kept_up_to_date(device, kind):
    model = build(kind, device)
    compiled, tokens = strict(model), prompts(device, 8)["input_ids"]
    mine, theirs = (transformers.DynamicCache(config=model.config) for _ in range(2))
    for _ in range(3):
        turn = {
            "attention_mask": torch.ones_like(tokens),
            "max_new_tokens": 20,
            "min_new_tokens": 3,
            "eos_token_id": list(range(2, 20)),
        }
        want = model.generate(tokens, **turn, past_key_values=theirs)
        assert torch.equal(compiled.generate(tokens, **turn, past_key_values=mine), want)
        assert ran_token_loop(compiled)
        assert_close_outputs({"cache": mine}, {"cache": theirs})
        tokens = torch.cat([want, tokens[:, :3]], 1)


def test_a_sliding_layer_keeps_little_more_than_its_window(device, small_buffers):
    model = build("gemma2", device)
    compiled = strict(model)
    generate_both(compiled, model, **prompts(device, 100, 60), max_new_tokens=20)
    *_, latest = (each for each in compiled._generation.workspaces._idle if isinstance(each, fixed_inputs.FixedInputs))
    sliding, _, full, _ = (state.shape[2] for state in latest.states)
    assert sliding < 100 / 3 < 100 < full


def test_a_window_that_only_the_cache_applies(device):
    model = tiny(device, sliding_window=6)  # Llama's mask knows nothing of it.
    generate_both(strict(model), model, **prompts(device, 8, 5), max_new_tokens=12)


@pytest.mark.parametrize("change", ["before", "after", "midway"])
def test_what_a_models_class_does_to_its_inputs_counts(device, change):
    class Meddling(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            is_due = change != "midway" or input_ids.shape[1] > 9
            tokens = (input_ids + 1) % VOCABULARY if change == "before" else input_ids
            inputs = super().prepare_inputs_for_generation(tokens, **kwargs)
            if change != "before" and is_due:
                inputs["input_ids"] = (inputs["input_ids"] + 1) % VOCABULARY
            return inputs

    Meddling.prepare_inputs_for_generation.__module__ = transformers.LlamaForCausalLM.__module__
    model = tiny(device)
    model.__class__ = Meddling
    generate_both(strict(model), model, **prompts(device, 5, 3), max_new_tokens=12)


def test_a_model_that_drops_its_cache_midway(device):
    model = build("phi3", device, original_max_position_embeddings=12)
    inputs = prompts(device, 8) | {"max_new_tokens": 10}
    generate_both(strict(model), model, **inputs)


def test_a_model_that_takes_the_capacity_for_the_length_keeps_its_own_cache(device):
    shape = {
        "hidden_size": 32,
        "num_layers": 1,
        "num_heads": 4,
        "attention_types": [[["local"], 1]],
        "window_size": 126,
    }
    model = transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(**TOKENS, **shape, initializer_range=0.4))
    compiled = strict(model.to(device).eval())
    for length in (124, 5):
        generate_both(compiled, model, **prompts(device, length), max_new_tokens=4)
        assert not ran_token_loop(compiled)


def test_a_step_that_gains_a_side_effect_midway_loses_nothing(device):
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny(device, max_position_embeddings=12, rope_parameters=scaling)
    generate_both(strict(copy.deepcopy(model)), model, **prompts(device, 8, 5), max_new_tokens=10)


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "google/flan-t5-small"])
def test_pretrained_encoder_decoders_give_eagers_tokens(name):
    is_whisper = "whisper" in name
    try:
        auto = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForSeq2SeqLM
        model, reader = auto.from_pretrained(name).float(), transformers.AutoProcessor.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    if is_whisper:
        seconds = torch.arange(32000) / 16000
        inputs = reader((2000 * seconds * (1 + seconds)).sin().numpy(), sampling_rate=16000, return_tensors="pt")
    else:
        texts = ["Translate to German: The house is small, and the garden is large.", "Why is the sky blue?"]
        inputs = reader(text=texts, return_tensors="pt", padding=True)
    compiled = strict(model)
    for options in ({}, {"num_beams": 2}, *([{"return_timestamps": True}] if is_whisper else [])):
        generate_both(compiled, model, **inputs, max_new_tokens=12, min_new_tokens=6, **options)
        assert ran_token_loop(compiled)
