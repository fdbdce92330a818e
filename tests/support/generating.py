"""What the tests of `generate` share."""

import torch
import transformers

import fulmen

VOCABULARY = 64
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
FAMILIES = {
    "llama": SHAPE,
    "mistral": SHAPE | {"sliding_window": 6},
    "qwen2": SHAPE,
    "gemma2": SHAPE | {"sliding_window": 6, "tie_word_embeddings": False},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
}
SAMPLING = {"do_sample": True, "temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.2}


def tiny(device, family="llama", **changes):
    # Large weights make the tokens depend on the whole context.
    settings = TOKENS | FAMILIES[family] | {"initializer_range": 0.4} | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def prompts(device, *lengths):
    """Padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def strict(model):
    return fulmen.compile(model, fullgraph=True)


def generate_both(compiled, model, **arguments):
    """Checks the tokens and the state that the generator is left in."""
    results, draws = [], []
    for generator, own in ((compiled, {}), (model, {"disable_compile": True})):
        torch.manual_seed(3)
        results.append(generator.generate(**arguments, **own))
        draws.append(torch.rand(4, device=model.device))
    got, want = (getattr(result, "sequences", result) for result in results)
    assert got.tolist() == want.tolist()
    assert (got.dtype, got.device, got.stride()) == (want.dtype, want.device, want.stride())
    assert torch.equal(*draws)
    return results


def ran_token_loop(compiled):
    """Whether the model's last step was on fixed buffers."""
    return "workspace" in str(fulmen.last_prologue_traces(compiled)[0])


def assert_close_outputs(got, want):
    assert (type(got), got.keys()) == (type(want), want.keys())
    for name in want:
        mine, theirs = (tensors_of(output[name]) for output in (got, want))
        torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-3, msg=lambda text, name=name: f"{name}: {text}")


def tensors_of(item):
    """Those of a cache come with its lengths."""
    if isinstance(item, transformers.Cache | transformers.cache_utils.CacheLayerMixin) or hasattr(item, "conv_states"):
        item = {name: member for name, member in vars(item).items() if not name.startswith("_")}
    if isinstance(item, dict | list | tuple):
        return [each for member in (item.values() if isinstance(item, dict) else item) for each in tensors_of(member)]
    return [item] if isinstance(item, torch.Tensor | int) else []


def state_of(model):
    return [(type(module), dict(vars(module)), dict(module._modules)) for module in model.modules()]


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value)

    def end(self):
        self.events.append("end")


class AvoidsLastToken(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter(1, input_ids[:, -1:], -100.0)


class StopsAtSum(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids.sum(1) > 500


WHOLE_OUTPUT = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
