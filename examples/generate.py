"""Text generation with a Llama-shaped model.

    python examples/generate.py deepseek-ai/DeepSeek-R1-Distill-Llama-8B --prompt "Why does thunder follow lightning?"

Without a name, the weights and the prompt are random. On a GPU the model then has that one's shape.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import fulmen
from agreement import check_tokens
from common import DEVICE, DTYPE, ON_GPU, TOLERANCE, summarize

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("name", nargs="?", help="a model on the Hugging Face Hub, or a folder")
parser.add_argument("--prompt", default="Thunder follows lightning because")
parser.add_argument("--tokens", type=int, default=100 if ON_GPU else 20, help="the most tokens to generate")
arguments = parser.parse_args()

torch.manual_seed(0)
if arguments.name:
    tokenizer = AutoTokenizer.from_pretrained(arguments.name)
    model = AutoModelForCausalLM.from_pretrained(arguments.name, dtype=DTYPE).to(DEVICE)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(DEVICE)
else:
    config = LlamaConfig(
        hidden_size=4096 if ON_GPU else 128,
        intermediate_size=14336 if ON_GPU else 256,
        num_hidden_layers=32 if ON_GPU else 2,
        num_attention_heads=32 if ON_GPU else 8,
        num_key_value_heads=8 if ON_GPU else 2,
        vocab_size=128256 if ON_GPU else 512,
        eos_token_id=None,
    )
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
        prompt = torch.randint(config.vocab_size, (1, 8))

compiled = fulmen.compile(model, fullgraph=True)
greedy = {"max_new_tokens": arguments.tokens, "do_sample": False, "repetition_penalty": 1.0}
for title, generator in (("Fulmen, compiling", compiled), ("Fulmen", compiled), ("eager", model)):
    start = time.perf_counter()
    output = generator.generate(prompt, attention_mask=torch.ones_like(prompt), **greedy).cpu()
    print(f"{title}: {output.shape[1] - prompt.shape[1]} tokens in {time.perf_counter() - start:.3f} s")
    if generator is compiled:
        tokens = output.to(DEVICE)

if arguments.name:
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
with torch.no_grad():
    # Eager's own rounding error triples over 32 layers.
    error = check_tokens(model(tokens, use_cache=False).logits, tokens, prompt.shape[1], 3 * TOLERANCE)
summarize("Generation", compiled, error)
