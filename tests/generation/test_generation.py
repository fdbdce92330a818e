import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import fulmen
from checks import assert_same, kernel_count
from fulmen._generation import fixed_inputs, rehearsal, workspace
from generating import (
    FAMILIES,
    SAMPLING,
    TOKENS,
    VOCABULARY,
    WHOLE_OUTPUT,
    AvoidsLastToken,
    Collector,
    StopsAtSum,
    assert_close_outputs,
    generate_both,
    prompts,
    ran_token_loop,
    state_of,
    strict,
    tiny,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_search_is_one_compiled_step_for_any_length(device, family):
    model = tiny(device, family)
    compiled = strict(model)
    for length, count, cache in ((8, 12, None), (11, 5, "static"), (140, 30, None)):
        generate_both(compiled, model, **prompts(device, length), max_new_tokens=count, cache_implementation=cache)
        assert fulmen.cache_misses(compiled) == 2
    assert fulmen.cache_hits(compiled) >= 45
    assert ran_token_loop(compiled)
    assert len(compiled._compiled_functions()[0]._last_stages) == 1
    assert kernel_count(compiled) > 0
    assert not fulmen.explain(compiled).recompilations


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_of_a_padded_batch_returns_what_eager_does(device, family, runs_ahead):
    model = tiny(device, family)
    compiled = strict(model)
    arguments = prompts(device, 9, 4, 7) | SAMPLING | {"eos_token_id": list(range(2, 14)), "max_new_tokens": 60}
    arguments |= {"min_new_tokens": 4, "suppress_tokens": [20, 21]}
    arguments |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    got, want = generate_both(compiled, model, **arguments)
    assert ran_token_loop(compiled)
    assert 9 + 4 < got.sequences.shape[1] < 9 + 60
    compiled.generate(**arguments | prompts(device, 9, 4, 7))  # Must not touch the first result.
    assert (type(got), got.keys()) == (type(want), want.keys())
    assert type(got.past_key_values) is type(want.past_key_values)
    for mine, theirs in zip(got.scores + got.logits, want.scores + want.logits, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-3)
    for mine, theirs in zip(got.past_key_values.layers, want.past_key_values.layers, strict=True):
        torch.testing.assert_close((mine.keys, mine.values), (theirs.keys, theirs.values), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loop_compiles_little_and_captures_no_graph_for_each_length(device, family):
    model = tiny(device, family)
    compiled = strict(model)
    with model.get_input_embeddings().register_forward_hook(lambda *_: None):
        generate_both(compiled, model, **prompts(device, 9, 7), max_new_tokens=8, num_beams=2)
        inputs = prompts(device, 11, 8, 9, 10)
        for _ in range(4):
            generate_both(compiled, model, **inputs, max_new_tokens=8)
    assert not ran_token_loop(compiled)
    assert 0 < fulmen.cache_misses(compiled) <= 5 < fulmen.cache_hits(compiled)
    assert fulmen.explain(compiled).cuda_graph_captures <= 2  # The prompt's, before and after it reads the mask.


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("ends", [None, list(range(2, 12))])
def test_users_processors_and_criteria_see_what_they_do_in_eager(device, stops, ends, runs_ahead):
    model, inputs, seen = tiny(device), prompts(device, 11, 8, 9), []

    class Notes(AvoidsLastToken):
        def __call__(self, input_ids, scores):
            seen.append(input_ids)
            return super().__call__(input_ids, scores)

    class Stops(StopsAtSum):
        def __call__(self, input_ids, scores, **kwargs):
            seen.append((input_ids, len(scores)))
            return super().__call__(input_ids, scores)

    custom = {"logits_processor": [Notes()], "stopping_criteria": [Stops()] * stops, "eos_token_id": ends}
    compiled = strict(model)
    got, want = generate_both(compiled, model, **inputs, **custom, **WHOLE_OUTPUT, do_sample=True, max_new_tokens=40)
    assert ran_token_loop(compiled)
    assert (got.sequences.shape[1] < 11 + 40) == bool(stops or ends)
    assert_close_outputs(got, want)
    assert_same(seen[: len(seen) // 2], seen[len(seen) // 2 :])


@pytest.mark.parametrize(
    ("options", "is_token_loop"),
    [
        ({"do_sample": True, "num_return_sequences": 3, "typical_p": 0.8, "epsilon_cutoff": 0.01}, True),
        ({"renormalize_logits": True, "remove_invalid_values": True, "min_length": 12, "eos_token_id": 5}, True),
        ({"use_cache": False}, False),
        ({"no_repeat_ngram_size": 1}, True),
        ({"prefill_chunk_size": 3}, True),
        ({"prompt_lookup_num_tokens": 3, "eos_token_id": 1}, True),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, False),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_which_loop_serves_an_option(device, options, is_token_loop):
    model = tiny(device, num_hidden_layers=1)
    inputs = prompts(device, 8)
    with torch.no_grad():  # transformers takes a lock the first time, which no trace can while other threads run.
        model(**inputs, output_hidden_states=options.get("output_hidden_states"))
    compiled = strict(model)
    generate_both(compiled, model, **inputs, max_new_tokens=8, **options)
    assert ran_token_loop(compiled) == is_token_loop


def test_bfloat16_logits_are_as_close_to_float32_as_eagers(device):
    model = tiny(device, hidden_size=128, head_dim=32, initializer_range=0.05).bfloat16()
    inputs = prompts(device, 8) | {"max_new_tokens": 40, "return_dict_in_generate": True, "output_logits": True}

    def error(generator):
        result = generator.generate(**inputs)
        with torch.no_grad():
            exact = copy.deepcopy(model).float()(result.sequences).logits[:, 7:-1]
        return (torch.stack(result.logits, 1) - exact).norm() / exact.norm()

    assert error(strict(model)) <= 1.5 * error(model)


def test_a_growing_cache_does_not_recompile_attention_written_with_baddbmm(device):
    config = transformers.BloomConfig(**TOKENS, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.4)
    model = transformers.BloomForCausalLM(config).to(device).eval()
    compiled = strict(model)
    generate_both(compiled, model, **prompts(device, 9, 7), max_new_tokens=12)
    assert 0 < fulmen.cache_misses(compiled) <= 3


def test_transformers_loop_with_a_static_cache_never_calls_torch_compile(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: pytest.fail("torch.compile was called"))
    model = tiny(device)
    model.generation_config.compile_config = transformers.CompileConfig()
    model.generation_config.compile_config._compile_all_devices = True
    compiled = strict(model)
    arguments = {"max_new_tokens": 8, "cache_implementation": "static"}
    with model.lm_head.register_forward_hook(lambda *_: None):
        generate_both(compiled, model, **prompts(device, 6), **arguments)
    assert 0 < fulmen.cache_misses(compiled) <= 2


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_returned_cache_continues_a_conversation(device, cache):
    model = tiny(device)
    compiled = strict(model)
    arguments = {"max_new_tokens": 40, "cache_implementation": cache, "return_dict_in_generate": True}
    opening = prompts(device, 8)
    end = model.generate(**opening, max_new_tokens=6)[0, -1].item()
    got, want = generate_both(compiled, model, **opening, **arguments, eos_token_id=end)
    assert_same(*([(layer.keys, layer.values) for layer in out.past_key_values.layers] for out in (got, want)), False)
    tokens = torch.cat([got.sequences, opening["input_ids"][:, :3]], 1)
    reply = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "max_new_tokens": 5}
    expected = model.generate(**reply, past_key_values=want.past_key_values, disable_compile=True)
    assert torch.equal(compiled.generate(**reply, past_key_values=got.past_key_values), expected)
    assert got.past_key_values.get_seq_length() == expected.shape[1] - 1
    assert_close_outputs(*({"cache": out.past_key_values} for out in (got, want)))
    assert ran_token_loop(compiled) == (cache is None)


def test_a_streamer_gets_each_token_once(device, runs_ahead):
    model = tiny(device)
    compiled = strict(model)
    inputs = prompts(device, 8)
    tokens = model.generate(**inputs, max_new_tokens=9)[0, 8:].tolist()
    for end in (tokens[0], tokens[4], tokens[7], tokens[8], None):
        mine, theirs = Collector(), Collector()
        got = compiled.generate(**inputs, max_new_tokens=9, eos_token_id=end, streamer=mine)
        assert torch.equal(got, model.generate(**inputs, max_new_tokens=9, eos_token_id=end, streamer=theirs))
        assert_same(mine.events, theirs.events)
    assert ran_token_loop(compiled)
    assert fulmen.cache_misses(compiled) == 2


def test_a_step_after_the_end_stays_within_the_embeddings(device, runs_ahead):
    model = tiny(device, "gpt2", n_positions=9)
    inputs = prompts(device, 8)
    end = model.generate(**inputs, max_new_tokens=2)[0, -1].item()
    generate_both(strict(model), model, **inputs, max_new_tokens=5, eos_token_id=end, pad_token_id=VOCABULARY + 5)


def test_values_that_are_narrower_than_the_keys_are_widened_as_in_eager(device, monkeypatch):
    update = transformers.Cache.update
    monkeypatch.setattr(transformers.Cache, "update", lambda cache, k, v, *more: update(cache, k, v.bfloat16(), *more))
    model = tiny(device, num_hidden_layers=1)
    compiled = strict(model)
    generate_both(compiled, model, **prompts(device, 5), max_new_tokens=6)
    assert ran_token_loop(compiled)


def test_a_transformers_that_extends_masks_one_token_at_a_time(monkeypatch, small_buffers):
    name = "_update_model_kwargs_for_generation"
    update = getattr(transformers.GenerationMixin, name)
    monkeypatch.setattr(
        transformers.GenerationMixin, name, lambda *args, num_new_tokens=1, **more: update(*args, **more)
    )
    model = tiny("cpu", num_hidden_layers=1)
    compiled = strict(model)
    generate_both(compiled, model, **prompts("cpu", 5, 3), max_new_tokens=30)
    assert ran_token_loop(compiled)


def test_an_op_that_fails_halfway_through_a_step_of_beams_raises(monkeypatch):
    llama = transformers.models.llama.modeling_llama
    attend = llama.eager_attention_forward

    def fails_later(module, query, key, value, mask, **options):
        if key.shape[2] > 100:  # Only fixed buffers are so long.
            query.new_zeros(9)[options["position_ids"]]
        return attend(module, query, key, value, mask, **options)

    monkeypatch.setattr(llama, "eager_attention_forward", fails_later)
    model = tiny("cpu", attn_implementation="eager")
    with pytest.raises(IndexError):
        strict(model).generate(**prompts("cpu", 5), num_beams=3, max_new_tokens=12)


def test_buffers_grow_with_the_sequences(device, small_buffers, monkeypatch):
    monkeypatch.setattr(workspace, "_MOST_IDLE_WORKSPACES", 8)  # Fewer than the call outgrows.
    model = tiny(device)
    compiled = strict(model)
    arguments = {"max_new_tokens": 40, "min_new_tokens": 30, "eos_token_id": list(range(2, 8))}
    generate_both(compiled, model, **prompts(device, 5, 3), **arguments, repetition_penalty=1.5)
    assert fulmen.cache_misses(compiled) == 2
    assert len(compiled._generation.workspaces._idle) == workspace._MOST_IDLE_WORKSPACES


def test_buffers_are_reused_and_freed_with_the_compiled_module(device):
    model = tiny(device)
    compiled = strict(model)
    compiled.generate(**prompts(device, 8), max_new_tokens=4)
    idle = list(compiled._generation.workspaces._idle)
    (kept,) = [each for each in idle if isinstance(each, fixed_inputs.FixedInputs)]
    for state in kept.states:
        state.fill_(torch.nan)
    generate_both(compiled, model, **prompts(device, 5), max_new_tokens=9)
    assert list(compiled._generation.workspaces._idle) == idle
    with torch.inference_mode():
        generate_both(compiled, model, **prompts(device, 5), max_new_tokens=9)
    generate_both(compiled, model, **prompts(device, 5), max_new_tokens=9)
    reference = weakref.ref(kept.states[0])
    del compiled, idle, kept, state
    gc.collect()
    assert reference() is None


def test_large_batches_share_a_compilation(device):
    model = tiny(device, num_hidden_layers=1)
    compiled = strict(model)
    for batch in (17, 20):
        generate_both(compiled, model, **prompts(device, *[5] * batch), max_new_tokens=4)
    assert fulmen.cache_misses(compiled) == 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_model_is_never_changed(device, error):
    model = tiny(device)
    compiled = strict(model)
    before = state_of(model)
    inputs = prompts(device, 8) | {"max_new_tokens": 9, "cache_implementation": "static"}

    class Fails(Collector):
        def put(self, value):
            assert state_of(model) == before
            super().put(value)
            if len(self.events) == 4:
                raise error

    with pytest.raises(error):
        compiled.generate(**inputs, streamer=Fails())
    got = compiled.generate(**inputs)
    assert state_of(model) == before
    assert not vars(inputs["input_ids"])
    calls = fulmen.cache_hits(compiled) + fulmen.cache_misses(compiled)
    assert torch.equal(got, model.generate(**inputs, disable_compile=True))
    assert fulmen.cache_hits(compiled) + fulmen.cache_misses(compiled) == calls


def test_two_threads_generate_at_once(device):
    model = tiny(device)
    compiled = strict(model)
    barrier = threading.Barrier(2, timeout=120)

    class InStep(Collector):
        def put(self, value):
            barrier.wait()

    inputs = [prompts(device, length) | {"max_new_tokens": 9} for length in (5, 8)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda arguments: compiled.generate(**arguments, streamer=InStep()), inputs))
    assert_same(results, [model.generate(**arguments) for arguments in inputs])


def test_changed_weights_are_used(device):
    model = tiny(device)
    compiled = strict(model)
    inputs = prompts(device, 8) | {"max_new_tokens": 9}
    first, _ = generate_both(compiled, model, **inputs)
    model.load_state_dict(tiny(device).state_dict())
    second, _ = generate_both(compiled, model, **inputs)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("method", ["lora", "prompt tuning"])
def test_peft_models(device, method):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, lora_alpha=32),
        "prompt tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[method]
    model = peft.get_peft_model(tiny(device), config).eval()
    compiled = strict(model)
    inputs = prompts(device, 8) | {"max_new_tokens": 6}
    want = model.generate(**inputs)  # peft itself leaves attributes behind on the first call.
    before = state_of(model)
    got = compiled.generate(**inputs)
    assert state_of(model) == before
    assert torch.equal(got, want)
    assert ran_token_loop(compiled)
    if method == "lora":
        with model.disable_adapter():
            assert not torch.equal(got, generate_both(compiled, model, **inputs)[0])


def test_a_model_that_skips_a_layer_of_its_cache(device):
    model = tiny(device, num_hidden_layers=3)
    del model.model.layers[1]
    generate_both(strict(model), model, **prompts(device, 8), max_new_tokens=4)


def test_a_version_of_transformers_that_chooses_otherwise_keeps_its_loop(device, monkeypatch):
    original = transformers.GenerationMixin._sample

    def other(self, input_ids, logits_processor, **kwargs):
        return original(self, input_ids, type(logits_processor)([*logits_processor, AvoidsLastToken()]), **kwargs)

    monkeypatch.setattr(transformers.GenerationMixin, "_sample", other)
    monkeypatch.setattr(rehearsal, "_rehearse", rehearsal._rehearse.__wrapped__)
    model = tiny(device)
    compiled = strict(model)
    generate_both(compiled, model, **prompts(device, 8), max_new_tokens=6)
    assert not ran_token_loop(compiled)
    assert 0 < fulmen.cache_misses(compiled) <= 3 <= fulmen.cache_hits(compiled)


def test_last_traces_follow_the_last_call():
    model = tiny("cpu")
    compiled = strict(model)
    inputs = prompts("cpu", 8)
    for _ in range(2):
        compiled.generate(**inputs, max_new_tokens=3)
        assert ran_token_loop(compiled)
        with torch.no_grad():
            compiled(**inputs)
        assert not ran_token_loop(compiled)


def test_fullgraph_applies_to_generation(tmp_path):
    model = tiny("cpu")
    model.lm_head.register_forward_hook(lambda *_: (tmp_path / "log").write_text("called") and None)
    inputs = prompts("cpu", 8) | {"max_new_tokens": 4}
    with pytest.raises(fulmen.CaptureError):
        strict(model).generate(**inputs)
    compiled = fulmen.compile(model)
    with pytest.warns(fulmen.FallbackWarning):
        generate_both(compiled, model, **inputs)
    assert fulmen.explain(compiled).fallbacks


def test_a_replaced_generate_is_not_silently_eager():
    model = tiny("cpu")
    model.generate = lambda: "replaced"
    with pytest.raises(fulmen.CaptureError, match="replaced"):
        strict(model).generate()
    with pytest.warns(fulmen.FallbackWarning):
        assert fulmen.compile(model).generate() == "replaced"


def test_generate_is_compiled_however_the_module_was():
    model = tiny("cpu")
    chosen = fulmen.compile(model, "hf-transformers")
    for compiled in (chosen, copy.deepcopy(chosen), pickle.loads(pickle.dumps(chosen)), fulmen.jit(model)):
        compiled.generate(**prompts("cpu", 4), max_new_tokens=1)
        assert fulmen.cache_misses(compiled) == 1
    assert not hasattr(fulmen.compile(model.model), "generate")
    with pytest.raises(TypeError, match="Linear"):
        fulmen.compile(torch.nn.Linear(2, 2), "hf-transformers")


def test_other_models_do_not_import_transformers():
    code = "import sys, torch, fulmen; fulmen.compile(torch.nn.ReLU()); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_give_eagers_tokens(name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["The capital of France is", "A compiler"], return_tensors="pt", padding=True)
    compiled = strict(model)
    generate_both(compiled, model, **inputs, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id)
    assert ran_token_loop(compiled)
