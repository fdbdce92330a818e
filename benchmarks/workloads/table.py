"""The table of workloads: what is built, where it belongs, and who competes on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.workloads import models, pretrained, training_models
from benchmarks.workloads.cases import Case
from examples.agreement import TOLERANCES


@dataclass(frozen=True)
class Workload:
    builder: Callable[..., Case]
    device: str
    dtype: torch.dtype
    compiled_peers: tuple[str, ...] = ("default",)
    plugins: tuple[str, ...] = ()
    symbolic: bool = False  # Also measured with every size of the inputs symbolic.
    deep: bool = False  # About 32 layers, over which eager's own rounding error triples.

    @property
    def backends(self) -> tuple[str, ...]:
        ours = ["fulmen", *["fulmen-symbolic"] * self.symbolic, *(f"fulmen+{plugin}" for plugin in self.plugins)]
        return ("eager", *ours, *self.compiled_peers)

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype] * (3 if self.deep else 1)

    def build(self, device: str, small: bool, **changes: int) -> Case:
        """Gives the same weights and inputs every time."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.builder(self.dtype, small, **changes)


on_gpu = partial(Workload, device="cuda", dtype=torch.bfloat16)
on_cpu = partial(Workload, device="cpu", dtype=torch.float32)
generating = partial(on_gpu, compiled_peers=("graphs", "tuned"))

WORKLOADS = {
    "mlp": on_gpu(models.mlp, dtype=torch.float32, compiled_peers=("default", "graphs")),
    "bert": on_gpu(models.bert, compiled_peers=("default", "graphs")),
    "bert-stream": on_gpu(models.bert_stream, compiled_peers=("dynamic",)),
    "vit": on_gpu(models.vit, symbolic=True),
    "generate-1b": on_gpu(
        partial(models.llama_generation, models.LLAMA_1B), compiled_peers=("default", "graphs", "tuned")
    ),
    "generate-8b": on_gpu(
        partial(models.llama_generation, models.LLAMA_8B),
        compiled_peers=("graphs", "tuned"),
        plugins=("quantize-int4",),
        deep=True,
    ),
    "prompt-8b": on_gpu(
        partial(models.llama_prompt, models.LLAMA_8B, 2048),
        compiled_peers=("causal",),
        plugins=("quantize-int4",),
        deep=True,
    ),
    "generate-1b-batch": generating(partial(models.llama_generation, models.LLAMA_1B, batch=8)),
    "generate-1b-long": generating(partial(models.llama_generation, models.LLAMA_1B, length=4096)),
    "generate-qwen": generating(partial(models.llama_generation, models.QWEN_1_5B, family="qwen2"), deep=True),
    "generate-gpt2": generating(models.gpt2_generation),
    "train-1b": on_gpu(
        partial(models.llama_training, models.LLAMA_1B, 4, 2048), compiled_peers=("default", "causal"), symbolic=True
    ),
    "train-7b": on_gpu(
        partial(models.llama_training, models.LLAMA_7B, 1, 4096),
        compiled_peers=("default", "causal"),
        plugins=("fp8",),
        deep=True,
    ),
    "step-1b": on_gpu(
        partial(training_models.llama_step, models.LLAMA_1B, 4, 2048), compiled_peers=("default", "causal")
    ),
    "train-litgpt": on_gpu(training_models.litgpt_llama),
    "train-gpt2": on_gpu(training_models.gpt2_autocast),
    "train-resnet": on_gpu(training_models.resnet_autocast, deep=True),
    "tiny-add": on_cpu(models.tiny_add),
    "fusion": on_cpu(models.fusion),
    "llama-latency": on_cpu(models.llama_latency),
    "bert-base": on_cpu(pretrained.bert_base),
    "gpt2-generate": on_cpu(pretrained.gpt2_generation),
    "per-sample": on_cpu(models.per_sample_gradients),
    "llama-train": on_cpu(partial(models.llama_training, models.LLAMA_SHALLOW, 4, 128)),
    "llama-step": on_cpu(partial(training_models.llama_step, models.LLAMA_SHALLOW, 4, 128)),
}
