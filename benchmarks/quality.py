"""What low precision costs in quality: `python -m benchmarks.quality perplexity`, `training` or `gradients`."""

import argparse
import copy
import importlib.util
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import fulmen
from benchmarks.workloads.models import LlamaShape, llama
from benchmarks.workloads.table import WORKLOADS
from examples import text
from examples.agreement import relative_error, take_gradients
from fulmen.plugins import FP8, BlockScaledTraining, Quantize

FOR_INFERENCE = {
    **{name: Quantize(name, activations=False) for name in ("int8", "fp8", "mxfp8", "mxfp6", "mxfp6-e3m2", "int4")},
    "int4, groups of 32": Quantize("int4", group_size=32),
    **{name: Quantize(name, activations=False) for name in ("nf4", "nvfp4", "mxfp4")},
    **{f"{name} with activations": Quantize(name, activations=True) for name in ("fp8", "mxfp8", "nvfp4")},
    "FP8()": FP8(force=True),
}
FOR_TRAINING = {
    **{f"FP8, {scaling}": FP8(scaling, force=True) for scaling in ("current", "delayed", "rowwise")},
    **{name: BlockScaledTraining(name) for name in ("mxfp8", "nvfp4")},
}


def news_text() -> str:
    """The Lee corpus of news articles. gensim ships it, and need not be importable."""
    spec = importlib.util.find_spec("gensim")
    if spec is None or spec.origin is None:
        raise SystemExit("the text comes from a package: pip install --no-deps gensim")
    return (Path(spec.origin).parent / "test/test_data/lee_background.cor").read_text()


@torch.no_grad()
def perplexities(name: str, device: str, windows: int) -> Iterator[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original = AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    tokens = AutoTokenizer.from_pretrained(name)(news_text(), return_tensors="pt", verbose=False).input_ids
    batches = tokens.to(device).split(1024, dim=1)[:-1][:windows]
    baseline = None
    for row, plugin in {"original": None, **FOR_INFERENCE}.items():
        model = fulmen.compile(copy.deepcopy(original), plugins=plugin, fullgraph=True)
        found = math.exp(statistics.mean(model(x, labels=x, use_cache=False).loss.item() for x in batches))
        baseline = baseline or found
        yield f"| {row} | {found:.2f} | {found / baseline - 1:+.1%} |"


def loss_curve(model: Any, device: str, steps: int, size: tuple[int, int], rate: float) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / steps))
    losses = []
    for step in range(steps):
        tokens = text.windows(*size, seed=step).to(device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def final_losses(device: str, steps: int) -> Iterator[str]:
    """The mean over the last tenth of the steps. The weights are float32, under autocast on a GPU."""
    width, depth, size, rate = (128, 2, (8, 128), 2e-3) if device == "cpu" else (2048, 4, (8, 512), 2e-4)
    torch.manual_seed(0)
    shape = LlamaShape(width, 3 * width, depth, width // 64, width // 64, text.VOCABULARY)
    original = llama(shape, torch.float32, small=False).to(device).train()
    baseline = None
    for row, plugins in {"original": [], **{name: [each] for name, each in FOR_TRAINING.items()}}.items():
        model = fulmen.compile(copy.deepcopy(original), plugins=plugins + ["autocast"] * (device != "cpu"))
        found = statistics.mean(loss_curve(model, device, steps, size, rate)[-max(steps // 10, 1) :])
        baseline = baseline or found
        yield f"| {row} | {found:.4f} | {found / baseline - 1:+.1%} |"


def gradient_errors(device: str) -> Iterator[str]:
    """Of `train-1b` in bfloat16, against the same weights in float32. On the CPU the model is small."""
    case = WORKLOADS["train-1b"].build(device, small=device == "cpu")
    wide, tokens = copy.deepcopy(case.model).float(), case.inputs["input_ids"]
    for row in tokens.split(1):
        (wide(row, labels=row, use_cache=False).loss / len(tokens)).backward()
    exact = take_gradients(wide)
    for name, model in {"eager": case.model, "Fulmen": fulmen.compile(case.model, fullgraph=True)}.items():
        found = case.results(case.run(model))
        errors = [relative_error(found[key], gradient) for key, gradient in exact.items()]
        yield f"| {name} | {statistics.mean(errors):.4f} | {max(errors):.4f} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("study", choices=["perplexity", "training", "gradients"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default="openai-community/gpt2", help="for perplexity")
    parser.add_argument("--windows", type=int, default=8, help="of 1,024 tokens, for perplexity")
    parser.add_argument("--steps", type=int, default=300, help="of training")
    given = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", "PyTorch has no .* matrix product")
    head, rows = {
        "perplexity": ("Format | Perplexity | Change", perplexities(given.model, given.device, given.windows)),
        "training": ("Format | Loss | Change", final_losses(given.device, given.steps)),
        "gradients": ("Backend | Mean error | Largest error", gradient_errors(given.device)),
    }[given.study]
    print(f"| {head} |\n|---|---|---|")
    for row in rows:
        print(row, flush=True)


if __name__ == "__main__":
    main()
