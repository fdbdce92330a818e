"""Times Llama-3-8B on prompts of several lengths, with packed weights, as a multiple of its time in bfloat16."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial

import torch

import fulmen
from benchmarks.runner import meters
from benchmarks.workloads import models
from examples.agreement import TOLERANCES, check_agreement
from fulmen.plugins import Quantize

FORMATS = ("int8", "int4", "nf4", "fp8")
LENGTHS = (8, 32, 128, 256, 512, 1024, 2048)


def time_prompts(name: str | None, options: argparse.Namespace) -> Iterator[float]:
    torch.manual_seed(0)
    with torch.device(options.device):
        model = models.llama(models.LLAMA_8B, torch.bfloat16, small=options.device == "cpu").eval()
    plugins = [Quantize(name, activations=False)] if name else []
    compiled = fulmen.compile(model, plugins=plugins, fullgraph=True)
    read = partial(compiled, use_cache=False, logits_to_keep=1)
    for length in (20, 21):  # After two lengths, one trace serves them all, as in generate().
        read(torch.zeros(1, length, dtype=torch.int64, device=options.device))
    for length in options.lengths:
        prompt = torch.randint(model.config.vocab_size, (1, length), device=options.device)
        step = partial(read, prompt)
        want = model(prompt, use_cache=False, logits_to_keep=1).logits
        check_agreement({"logits": step().logits}, {"logits": want}, 3 * TOLERANCES[torch.bfloat16])
        yield meters.median_seconds(step, options.device, meters.warm_up(step, options.device), options.duration)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prompts", description=__doc__)
    add = parser.add_argument
    add("--formats", nargs="+", default=FORMATS, metavar="NAME", help="default: %(default)s")
    add("--lengths", nargs="+", type=int, default=LENGTHS, metavar="TOKENS", help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="on the CPU the model is small")
    add("--duration", type=float, default=0.15, metavar="SECONDS", help="time each prompt this long (default: 0.15)")
    options = parser.parse_args(arguments)
    print("| Tokens |", " | ".join(map(str, options.lengths)), "|\n|---|" + "---|" * len(options.lengths))
    plain = list(time_prompts(None, options))
    print("| bfloat16 |", " | ".join(f"{seconds * 1e3:.1f} ms" for seconds in plain), "|", flush=True)
    for name in options.formats:
        ratios = (seconds / base for seconds, base in zip(time_prompts(name, options), plain, strict=True))
        print(f"| {name} |", " | ".join(f"{ratio:.2f}x" for ratio in ratios), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
