"""Builds the training workloads that go beyond a transformers Llama's loss and backward."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads.cases import Case, Training, WholeStep
from benchmarks.workloads.models import LlamaShape, llama_training


class Output(NamedTuple):
    loss: torch.Tensor


class WithLoss(nn.Module):
    """Every backend compiles the network together with its loss."""

    def __init__(self, network: nn.Module, loss: Callable[..., torch.Tensor], autocast: torch.dtype | None) -> None:
        super().__init__()
        self.network, self.loss, self.autocast = network.train(), loss, autocast

    def float(self) -> Self:
        self.autocast = None
        return super().float()

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> Output:
        with torch.autocast(x.device.type, self.autocast, enabled=self.autocast is not None):
            return Output(self.loss(self.network, x, labels))


def llama_step(shape: LlamaShape, batch: int, length: int, dtype: torch.dtype, small: bool) -> Case:
    case = llama_training(shape, batch, length, dtype, small)
    return WholeStep(case.model, case.inputs, torch.optim.AdamW(case.model.parameters(), lr=1e-4, fused=True))


def litgpt_llama(dtype: torch.dtype, small: bool) -> Case:
    from litgpt import GPT

    def loss(network: nn.Module, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(network(tokens).flatten(0, 1).float(), labels.flatten())

    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_query_groups": 1, "head_size": 16, "intermediate_size": 176}
    sizes |= {"vocab_size": 256, "padded_vocab_size": 256}
    length = 16 if small else 2048
    network = GPT.from_name("Llama-3.2-1B", block_size=length, **(sizes if small else {}))
    network.apply(network._init_weights).to(dtype)
    tokens = torch.randint(network.config.vocab_size, (4, length + 1))
    inputs = {"x": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}
    return Training(WithLoss(network, loss, None), inputs)


def gpt2_autocast(dtype: torch.dtype, small: bool) -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(network: nn.Module, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return network(input_ids=tokens, labels=labels, use_cache=False).loss

    sizes: dict[str, Any] = {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 256} if small else {}
    config = GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, bos_token_id=None, eos_token_id=None)
    tokens = torch.randint(config.vocab_size, (4, 16) if small else (16, 1024))
    return Training(WithLoss(GPT2LMHeadModel(config), loss, dtype), {"x": tokens, "labels": tokens})


def resnet_autocast(dtype: torch.dtype, small: bool) -> Case:
    from torchvision.models.resnet import Bottleneck, ResNet

    def loss(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(network(images), labels)

    network = ResNet(Bottleneck, [1, 1, 1, 1] if small else [3, 4, 6, 3], width_per_group=4 if small else 64)
    # With residual branches at full strength, rounding alone decides the gradients of a random ResNet.
    for block in network.modules():
        if isinstance(block, Bottleneck):
            nn.init.constant_(block.bn3.weight, 0.1)
    batch, side = (4, 64) if small else (256, 224)
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    model = WithLoss(network.to(memory_format=torch.channels_last), loss, dtype)
    return Training(model, {"x": images, "labels": torch.randint(1000, (batch,))})


def burgers(width: int, points: int, dtype: torch.dtype, small: bool) -> Case:
    """A physics-informed loss: the residual of Burgers' equation, plus the misfit of the initial condition."""

    def loss(network: nn.Module, inside: torch.Tensor, initial: torch.Tensor) -> torch.Tensor:
        inside = inside.detach().requires_grad_()
        u = network(inside)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), inside, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), inside, create_graph=True)[0][:, 0]
        misfit = network(initial)[:, 0] + torch.sin(torch.pi * initial[:, 0])
        return (u_t + u * u_x - 0.01 / torch.pi * u_xx).square().mean() + misfit.square().mean()

    width, points = (8, 32) if small else (width, points)
    hidden = [layer for inputs in (2, width, width, width) for layer in (nn.Linear(inputs, width), nn.Tanh())]
    network = nn.Sequential(*hidden, nn.Linear(width, 1)).to(dtype)
    inside, initial = (torch.rand(count, 2, dtype=dtype) * 2 - 1 for count in (points, points // 16))
    inside[:, 1].abs_()
    initial[:, 1] = 0
    return Training(WithLoss(network, loss, None), {"x": inside, "labels": initial})
