"""The table of workloads: what is built, where it belongs, and who competes on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.runner.meters import SAMPLE_SECONDS
from benchmarks.workloads import models, pretrained, training_models
from benchmarks.workloads.cases import Case
from benchmarks.workloads.wide import generation, inference, training
from examples.agreement import TOLERANCES


@dataclass(frozen=True)
class Workload:
    title: str
    builder: Callable[..., Case]
    device: str
    dtype: torch.dtype
    compiled_peers: tuple[str, ...] = ("default",)
    plugins: tuple[str, ...] = ()
    symbolic: bool = False  # Also measured with every size of the inputs symbolic.
    deep: bool = False  # Eager's own rounding error triples, over about 32 layers or through the choice of experts.
    large: bool = False  # Too large to run in float32 as well on an 80 GB card, so checked against eager alone.
    suite: str = "core"
    eager_first: bool = False  # An eager call loads PyTorch's libraries before the first call is timed.
    sample_seconds: float = SAMPLE_SECONDS  # Calls follow one another this long before the host waits for the device.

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

wide = partial(on_gpu, suite="wide", eager_first=True, sample_seconds=0.06)
wide_with_graphs = partial(wide, compiled_peers=("graphs",))  # Launches dominate these.
wide_with_flex = partial(wide, compiled_peers=("default", "flex"))  # These have sparse masks.
generate, train = models.llama_generation, models.llama_training

WORKLOADS = {
    "generate-1b": on_gpu(
        "Llama-3.2-1B, 100 tokens", partial(generate, models.LLAMA_1B), compiled_peers=("default", "graphs", "tuned")
    ),
    "generate-8b": generating(
        "Llama-3-8B, 100 tokens", partial(generate, models.LLAMA_8B), plugins=("quantize-int4",), deep=True, large=True
    ),
    "generate-1b-batch": generating("batch 8", partial(generate, models.LLAMA_1B, batch=8)),
    "generate-1b-long": generating("a prompt of 4,096", partial(generate, models.LLAMA_1B, length=4096)),
    "generate-qwen": generating("Qwen2.5-1.5B", partial(generate, models.QWEN_1_5B, family="qwen2"), deep=True),
    "generate-gpt2": generating("GPT-2", models.gpt2_generation),
    "prompt-8b": on_gpu(
        "Llama-3-8B reading 2,048 tokens",
        partial(models.llama_prompt, models.LLAMA_8B, 2048),
        compiled_peers=("causal",),
        plugins=("quantize-int4",),
        deep=True,
        large=True,
    ),
    "vit": on_gpu("ViT-B/16, batch 128", models.vit, symbolic=True),
    "mlp": on_gpu(
        "two linear layers, batch 64, float32", models.mlp, dtype=torch.float32, compiled_peers=("default", "graphs")
    ),
    "bert": on_gpu("BERT-large, 1 x 128 with a mask", models.bert, compiled_peers=("default", "graphs")),
    "bert-stream": on_gpu(
        "BERT-large on 100 batches of 8, in 31 lengths", models.bert_stream, compiled_peers=("dynamic",)
    ),
    "train-1b": on_gpu(
        "Llama-3.2-1B, 4 x 2048",
        partial(train, models.LLAMA_1B, 4, 2048),
        compiled_peers=("default", "causal"),
        symbolic=True,
        large=True,
    ),
    "train-7b": on_gpu(
        "Llama-2-7B, 1 x 4096",
        partial(train, models.LLAMA_7B, 1, 4096),
        compiled_peers=("default", "causal"),
        plugins=("fp8",),
        deep=True,
        large=True,
    ),
    "step-1b": on_gpu(
        "`train-1b` with clipping and AdamW",
        partial(training_models.llama_step, models.LLAMA_1B, 4, 2048),
        compiled_peers=("default", "causal"),
        large=True,
    ),
    "train-litgpt": on_gpu("LitGPT's Llama-3.2-1B, 4 x 2048", training_models.litgpt_llama, large=True),
    "train-gpt2": on_gpu("GPT-2 under autocast, 16 x 1024", training_models.gpt2_autocast),
    "train-resnet": on_gpu("ResNet-50 under autocast, batch 256", training_models.resnet_autocast, deep=True),
    "train-pinn": on_gpu(
        "a physics-informed loss on 65,536 points, width 128, float32",
        partial(training_models.burgers, 128, 65536),
        dtype=torch.float32,
        compiled_peers=(),  # torch.compile has no second derivatives.
    ),
    "tiny-add": on_cpu("`a + b` on 8 elements", models.tiny_add),
    "fusion": on_cpu("gate, RMS norm and softmax on 2048 x 1024", models.fusion),
    "llama-latency": on_cpu("8 layers of width 64, 8 tokens", models.llama_latency),
    "llama-train": on_cpu("4 layers of width 256, 4 x 128", partial(train, models.LLAMA_SHALLOW, 4, 128)),
    "llama-step": on_cpu(
        "`llama-train` with clipping and AdamW", partial(training_models.llama_step, models.LLAMA_SHALLOW, 4, 128)
    ),
    "bert-base": on_cpu("pretrained, 128 tokens", pretrained.bert_base),
    "gpt2-generate": on_cpu("pretrained, 8 + 32 tokens", pretrained.gpt2_generation),
    "per-sample": on_cpu("clipped gradients of 128 examples, by `vmap`", models.per_sample_gradients),
    "pinn": on_cpu(
        "a physics-informed loss on 4,096 points, width 64",
        partial(training_models.burgers, 64, 4096),
        compiled_peers=(),
    ),
    "generate-moe": wide_with_graphs("Qwen3-MoE, 4 layers", generation.mixture_of_experts, deep=True),
    "generate-sampled": wide_with_graphs("Llama-3.2-1B, top-p sampling", generation.sampled),
    "generate-batch64": wide_with_graphs("Llama-3.2-1B, 64 prompts of 128", generation.large_batch),
    "generate-beams": wide_with_graphs("Llama-3.2-1B, 4 beams", generation.beams),
    "generate-hybrid": wide_with_graphs("Qwen3-Next, 4 layers", generation.hybrid, deep=True),
    "generate-whisper": wide_with_graphs("Whisper-small", generation.whisper),
    "generate-vlm": wide_with_graphs("LLaVA on a Llama of 1B, one image", generation.vision_language),
    "infer-embeddings": wide("ModernBERT, 64 x 256, padded", inference.embeddings),
    "infer-resnet": wide_with_graphs("ResNet-50, batch 64", partial(inference.classifier, "resnet50", 64)),
    "infer-convnext": wide("ConvNeXt-T, batch 128", partial(inference.classifier, "convnext_tiny", 128)),
    "infer-swin": wide("Swin-T, batch 128", partial(inference.classifier, "swin_tiny_patch4_window7_224", 128)),
    "infer-flux": wide("FLUX.1, 6 blocks, 4,608 tokens", inference.flux),
    "infer-unet": wide_with_graphs("Stable Diffusion 1.5's U-Net, batch 2", inference.unet),
    "train-moe": wide("Qwen3-MoE, 2 layers, 2 x 2048", training.mixture_of_experts),
    "train-padded": wide_with_flex("Llama, 4 layers, 4 x 2048, padded", training.padded),
    "train-packed": wide_with_flex("Llama, 4 layers, 8 documents in one row of 8,192", training.packed),
    "train-softcap": wide_with_flex("Gemma 2, 4 layers, 1 x 4096", training.softcap),
    "train-lora": wide("LoRA on 8 layers of Llama-3.2-1B, 2 x 1024", training.lora),
    "train-mamba2": wide("Mamba-2, 2 layers, 2 x 1024", training.mamba2),
    "train-t5": wide("T5-small under autocast, 16 x 512", training.t5),
    "train-bert": wide_with_graphs("BERT-base under autocast, 32 x 128", training.bert),
    "train-vit": wide("ViT-B/16 under autocast, batch 32", partial(training.classifier, "vit_base_patch16_224", 32)),
    "train-efficientnet": wide(
        "EfficientNet-B0 under autocast, batch 64", partial(training.classifier, "efficientnet_b0", 64), deep=True
    ),
    "train-flex": wide("`flex_attention` with a window and a bias, 2 x 4096", training.flex),
    "train-graph": wide("a graph network on a million edges, float32", training.graph_network, dtype=torch.float32),
    "train-nerf": wide("a radiance field under autocast, 8,192 rays", training.radiance_field),
}
