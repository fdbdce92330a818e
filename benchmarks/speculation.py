"""Measures the plugin "speculate": the tokens that a step gains on a pretrained model, or what a step costs."""

import argparse
import itertools
import sys
import time
from typing import Any
from unittest import mock

import torch
import transformers

import fulmen
from benchmarks.workloads import models
from benchmarks.workloads.requests import EARLIER_REQUESTS, REQUESTS
from fulmen._generation.speculation.pace import Pace
from fulmen.plugins import Speculate


def timed_answers(compiled: Any, prompts: list[Any], tokens: int) -> tuple[list[Any], float]:
    start = time.perf_counter()
    answers = [compiled.generate(**prompt, max_new_tokens=tokens, do_sample=False).tolist() for prompt in prompts]
    return answers, time.perf_counter() - start


def measure_gain(options: argparse.Namespace) -> None:
    """Each size starts with an empty table, which it keeps from one request to the next."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def encode(text: str) -> Any:
        turn = [{"role": "user", "content": text}]
        inputs: Any = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        return inputs.to(options.device)

    prompts = {kind: [encode(text) for text in texts] for kind, texts in REQUESTS.items()}
    warm_up = [encode("Count from one to twenty.")]
    plain = fulmen.compile(model, fullgraph=True)
    timed_answers(plain, warm_up, 32)
    wanted = {kind: timed_answers(plain, each, options.tokens) for kind, each in prompts.items()}
    print("| Nodes |", " | ".join(prompts), "| All | Speed over plain steps |\n|---|---|---|" + "---|" * len(prompts))
    for nodes in options.nodes:
        compiled = fulmen.compile(model, plugins=Speculate(nodes), fullgraph=True)
        timed_answers(compiled, warm_up, 32)
        timed_answers(compiled, [encode(text) for text in EARLIER_REQUESTS] if options.warm else [], options.tokens)
        counts, seconds = [fulmen.explain(compiled).speculation], 0.0
        for kind, each in prompts.items():
            answers, taken = timed_answers(compiled, each, options.tokens)
            if answers != wanted[kind][0]:
                raise AssertionError(f"with {nodes} nodes, the answers for {kind} differ from those of plain steps")
            counts.append(fulmen.explain(compiled).speculation)
            seconds += taken
        spans = [*itertools.pairwise(counts), (counts[0], counts[-1])]
        gains = [f"{(end.tokens - start.tokens) / (end.steps - start.steps):.2f}" for start, end in spans]
        speed = sum(taken for _, taken in wanted.values()) / seconds
        print(f"| {nodes} |", " | ".join(gains), f"| {speed:.2f}x |", flush=True)


def measure_cost(options: argparse.Namespace) -> None:
    """The weights are random, which does not change the time of a step."""
    with torch.device(options.device):
        model = models.llama(models.LLAMA_8B, torch.bfloat16, small=options.device == "cpu").eval()
        prompt = torch.randint(model.config.vocab_size, (1, 128))
    print("| Nodes | Plain step | Step with a tree | Ratio |\n|---|---|---|---|")
    for nodes in options.nodes:
        compiled: Any = fulmen.compile(model, plugins=Speculate(nodes), fullgraph=True)
        compiled.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=options.tokens)
        pace = max(compiled._generation.paces.values(), key=lambda each: each.trees)
        plain, tree = pace.step_seconds()
        print(f"| {nodes} | {plain * 1e3:.2f} ms | {tree * 1e3:.2f} ms | {tree / plain:.2f} |", flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    add = parser.add_argument
    add("figure", choices=("gain", "cost"), help="tokens in a step, or its time on Llama-3-8B (small on the CPU)")
    add("--nodes", nargs="+", type=int, default=(4, 16, 32), help="sizes of the tree (default: %(default)s)")
    add("--tokens", type=int, default=160, help="the most in an answer (default: %(default)s)")
    add("--warm", action="store_true", help="for the gain, first answer 30 requests on other subjects")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the gain (default: %(default)s)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    with mock.patch.object(Pace, "_earn", lambda *_: None):  # Never backs off.
        (measure_gain if options.figure == "gain" else measure_cost)(options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
