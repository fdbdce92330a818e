"""Real architectures in bfloat16, at a width whose matrix products go straight to cuBLASLt."""

import copy

import pytest
import torch
import transformers

from checks import on_hopper, profiled, strict
from examples.agreement import relative_error, take_gradients

pytestmark = [on_hopper, pytest.mark.filterwarnings("ignore")]

DEVICE, BATCH, LENGTH, WIDTH, VOCABULARY = "cuda", 16, 512, 1024, 2048

IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": WIDTH // 64}
PLAIN = {**SIZES, "intermediate_size": 2 * WIDTH}
GROUPED = {**PLAIN, "num_key_value_heads": 2, "head_dim": 64}

MODELS = {
    "llama": ("LlamaForCausalLM", GROUPED),
    "llama with LoRA": ("LlamaForCausalLM", GROUPED),
    "qwen2": ("Qwen2ForCausalLM", {**GROUPED, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", GROUPED),
    "gemma2": ("Gemma2ForCausalLM", GROUPED),
    "olmo2": ("Olmo2ForCausalLM", GROUPED),
    "phi": ("PhiForCausalLM", GROUPED),
    "starcoder2": ("Starcoder2ForCausalLM", GROUPED),
    "gpt2": ("GPT2LMHeadModel", SIZES),
    "gpt_neox": ("GPTNeoXForCausalLM", {**PLAIN, "hidden_act": "gelu_fast"}),
    "bert": ("BertForMaskedLM", PLAIN),
    "t5": ("T5ForConditionalGeneration", {**SIZES, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}),
}


def build(name):
    """Without dropout, whose masks depend on the dtype. The weights are float32, with the values of bfloat16s."""
    class_name, sizes = MODELS[name]
    model_class = getattr(transformers, class_name)
    with torch.device(DEVICE):
        model = model_class(model_class.config_class(**IDS, **sizes))
    if name.endswith("LoRA"):
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, init_lora_weights=False, target_modules="all-linear"))
    for path, parameter in model.named_parameters():
        if path.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval().bfloat16().float()


def infer(model, tokens):
    with torch.no_grad():
        return {"logits": model(input_ids=tokens, labels=tokens).logits}


def loss(model, tokens):
    return {"loss": model(input_ids=tokens, labels=tokens).loss}


def whole_step(model, tokens):
    results = loss(model, tokens)
    results["loss"].backward()
    return {"loss": results["loss"].detach()}


def outcome(function, model, tokens, autocast=False):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        results = function(model, tokens)
    if "loss" in results and results["loss"].requires_grad:
        results["loss"].backward()
    return results | take_gradients(model)


VARIANTS = {
    "inference": (infer, {}),
    "training": (loss, {}),
    "autocast": (loss, {}),
    "recomputed": (loss, {"memory_budget": 0}),
    "symbolic": (loss, {"cache": "symbolic values"}),
    "whole step": (whole_step, {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", MODELS)
def test_results_are_as_near_to_float32_as_eagers(name, variant):
    (function, options), autocast = VARIANTS[variant], variant == "autocast"
    precise = build(name)
    model = copy.deepcopy(precise).to(torch.float32 if autocast else torch.bfloat16)
    compiled = strict(function, cuda_graphs=False, **options)
    for length in (LENGTH, LENGTH - 5 if variant == "symbolic" else LENGTH):
        tokens = torch.randint(3, VOCABULARY, (BATCH, length), device=DEVICE)
        exact = outcome(function, precise, tokens)
        want, got = (outcome(each, model, tokens, autocast) for each in (function, compiled))
        assert got.keys() == want.keys()
        largest = max(result.norm() for path, result in exact.items() if path != "loss")
        for path, right in exact.items():
            assert got[path].dtype == want[path].dtype, path
            # A key's bias, for one, has no gradient but rounding error.
            if right.norm() > 1e-5 * largest:
                assert relative_error(got[path], right) <= 1.5 * relative_error(want[path], right) + 2e-3, path
    events = profiled(lambda: outcome(compiled, model, tokens, autocast))
    assert events & {"fulmen::linear", "fulmen::mm", "fulmen::addmm", "fulmen::mm_add"}
    torch.cuda.empty_cache()
