"""Cases like those of `programs`, about generation and adapters."""

import torch
import transformers
from observations import rand, tokens, weights_of
from torch import nn

import fulmen


def tiny_lm(family="Llama", **options):
    sizes = {
        "vocab_size": 40,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "max_position_embeddings": 64,
        "initializer_range": 0.3,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    config = getattr(transformers, family + "Config")(**sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generator_of(jit, model):
    """Only `compile` takes over `generate`."""
    return model if jit(model) is model else fulmen.compile(model, fullgraph=True)


def generate_new_prompt_same_cache(jit):
    """A static cache left by one prompt has no effect on the next."""
    model = generator_of(jit, tiny_lm())
    return [
        model.generate(tokens(1, n, seed=s), max_new_tokens=new, do_sample=False, cache_implementation="static")
        for n, s, new in ((7, 0, 6), (3, 1, 4), (7, 2, 1), (7, 0, 1), (1, 3, 9))
    ]


def generate_left_padded_batch(jit):
    """Rows of a left-padded batch that end at different steps give eager's tokens and scores."""
    model, seen = generator_of(jit, tiny_lm()), []
    for pads in ((0, 3, 5), (4, 0, 1), (2, 2)):
        ids = tokens(len(pads), 6, seed=len(pads))
        mask = (torch.arange(6) >= torch.tensor(pads)[:, None]).long()
        out = model.generate(
            ids * mask,
            attention_mask=mask,
            max_new_tokens=7,
            do_sample=False,
            repetition_penalty=1.3,
            eos_token_id=list(range(3, 10)),
            return_dict_in_generate=True,
            output_scores=True,
            cache_implementation="static",
        )
        seen.append((out.sequences, [s / 10 for s in out.scores]))
    return seen


def generate_across_sliding_window(jit):
    """Decoding that starts below, at or above the window and crosses it gives eager's tokens."""
    model = generator_of(jit, tiny_lm("Gemma2", sliding_window=5, query_pre_attn_scalar=4, tie_word_embeddings=False))
    return [
        model.generate(tokens(2, n, seed=n), max_new_tokens=8, do_sample=False, cache_implementation=kind)
        for n, kind in ((2, "static"), (5, "static"), (9, None), (4, None))
    ]


def generate_continues_full_window_cache(jit):
    """A returned cache that is longer than the window can be continued with several new tokens."""
    model = generator_of(jit, tiny_lm("Mistral", sliding_window=4))
    first = model.generate(tokens(1, 6), max_new_tokens=4, do_sample=False, return_dict_in_generate=True)
    cache = first.past_key_values
    lengths = int(cache.get_seq_length()), tuple(cache.layers[0].keys.shape)
    longer = torch.cat([first.sequences, tokens(1, 3, seed=1)], 1)
    return lengths, model.generate(longer, past_key_values=cache, max_new_tokens=4, do_sample=False)


def generate_beams_reorder_cache(jit):
    """Beam search reorders the cache at each step, twice over, with either kind of cache."""
    model, seen = generator_of(jit, tiny_lm()), []
    for seed, kind in ((0, None), (1, "static"), (2, "static")):
        out = model.generate(
            tokens(2, 4, seed=seed),
            num_beams=3,
            num_return_sequences=2,
            max_new_tokens=5,
            do_sample=False,
            cache_implementation=kind,
            return_dict_in_generate=True,
            output_scores=True,
        )
        seen.append((out.sequences, out.sequences_scores, out.beam_indices))
    return seen


def generate_dynamic_rope_resets(jit):
    """Rotary frequencies that grew for a long sequence are reset for a short one."""
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}
    model = generator_of(jit, tiny_lm(max_position_embeddings=6, rope_parameters=rope))
    return [
        model.generate(tokens(1, n, seed=n), max_new_tokens=new, do_sample=False)
        for n, new in ((3, 9), (2, 3), (9, 3), (4, 2))
    ]


def adapter_disabled_switched_merged(jit):
    """Disabling, switching, rescaling and merging LoRA adapters all reach the compiled model."""
    import peft

    def config(r):
        return peft.LoraConfig(r=r, target_modules=["0", "2"], init_lora_weights=False)

    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), config(2)).eval()
    f, x = jit(model), rand(2, 4)
    seen = [f(x)]
    with model.disable_adapter():
        seen.append(f(x))
    model.add_adapter("other", config(3))
    model.set_adapter("other")
    seen.append(f(x))
    model.base_model.model[0].set_scale("other", 0.25)
    seen.append(f(x))
    model.merge_adapter()
    seen.append(f(x))
    with model.disable_adapter():  # Forward itself unmerges the weights.
        seen.append(f(x))
    return [*seen, f(x)], weights_of(model)
