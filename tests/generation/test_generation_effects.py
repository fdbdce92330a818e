"""What hooks and users' modules see during `generate`, and decoders that are not causal."""

import copy

import pytest
import torch
import transformers

from checks import assert_same
from generating import SHAPE, TOKENS, generate_both, prompts, ran_token_loop, strict, tiny

pytestmark = pytest.mark.usefixtures("runs_ahead")


def ending_early(model, device):
    arguments = prompts(device, 8) | {"max_new_tokens": 9}
    return arguments | {"eos_token_id": model.generate(**arguments)[0, 11].item()}


@pytest.mark.parametrize("kind", ["after", "before", "global"])
def test_hooks_see_each_step_once_as_in_eager(device, kind):
    model = tiny(device, num_hidden_layers=1, attn_implementation="eager")
    arguments, embedding, seen = ending_early(model, device), model.model.embed_tokens, []

    def look(module, args, *output):
        if module is embedding:
            seen.append(args[0])

    register = {
        "after": embedding.register_forward_hook,
        "before": embedding.register_forward_pre_hook,
        "global": torch.nn.modules.module.register_module_forward_pre_hook,
    }[kind]
    attention, compiled = model.model.layers[0].self_attn, strict(model)
    with register(look), attention.register_forward_hook(lambda module, args, output: seen.append(output[1])):
        generate_both(compiled, model, **arguments)
    assert_same(seen[: len(seen) // 2], seen[len(seen) // 2 :], strides=False)
    generate_both(compiled, model, **arguments)
    assert ran_token_loop(compiled)


class Watcher(torch.nn.Module):
    def __init__(self, inner, effect):
        super().__init__()
        self.inner, self.effect, self.seen = inner, effect, []
        self.register_buffer("count", torch.zeros((), device=inner.weight.device))

    def forward(self, tokens):
        if self.effect == "keeps":
            self.seen.append(tokens)
        elif self.effect == "counts":
            self.count.add_(1)
        return self.inner(tokens)


@pytest.mark.parametrize(("effect", "cache"), [("keeps", None), ("counts", "static"), (None, None)])
def test_a_module_with_side_effects_runs_as_in_eager(device, effect, cache):
    reference = tiny(device, num_hidden_layers=1)
    arguments = ending_early(reference, device) | {"cache_implementation": cache, "disable_compile": True}
    reference.model.embed_tokens = Watcher(reference.model.embed_tokens, effect)
    compiled = strict(copy.deepcopy(reference))
    assert_same(*(model.generate(**arguments) for model in (compiled, reference)))
    got, want = (model.model.embed_tokens for model in (compiled, reference))
    assert_same((got.seen, got.count), (want.seen, want.count), strides=False)
    assert ran_token_loop(compiled) == (effect is None)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"is_causal": False}), ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 10})],
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_decoder_that_is_not_causal(device, family, changes, attention):
    config = transformers.AutoConfig.for_model(family, **TOKENS | SHAPE | changes, initializer_range=0.4)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device).eval()
    arguments = prompts(device, 8, 5) | {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    got, want = generate_both(strict(model), model, **arguments)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)
