"""Lightning's `Trainer`: fitting, validation, a checkpoint, and resuming from it."""

import tempfile

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen
from common import summarize
from text import VOCABULARY, Wrap, check_losses, windows


class NextByte(lightning.LightningModule):
    def __init__(self, wrap: Wrap) -> None:
        super().__init__()
        layers = nn.Embedding(VOCABULARY, 16), nn.Flatten(), nn.Linear(128, 64), nn.GELU(), nn.Dropout(0.1)
        # Compile the network, and leave Lightning its own module, whose hooks and logging are Python's business.
        self.network = wrap(nn.Sequential(*layers, nn.LayerNorm(64), nn.Linear(64, VOCABULARY)))
        self.losses: list[float] = []

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.network(batch[:, :-1]), batch[:, -1])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.loss(batch)
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("validation loss", self.loss(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(wrap: Wrap, epochs: int, folder: str, checkpoint: str | None = None) -> tuple[nn.Module, list[float], str]:
    torch.manual_seed(0)
    module = NextByte(wrap)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, devices=1, gradient_clip_val=1.0, default_root_dir=folder, **quiet)
    loaders = [DataLoader(windows(count, 9, seed=count), batch_size=32) for count in (128, 32)]
    trainer.fit(module, *loaders, ckpt_path=checkpoint)
    losses = [*module.losses, trainer.callback_metrics["validation loss"].item()]
    return module.network, losses, trainer.checkpoint_callback.best_model_path


def train(wrap: Wrap) -> tuple[nn.Module, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        _, first, checkpoint = fit(wrap, 1, folder)
        network, second, _ = fit(wrap, 2, folder, checkpoint)
    return network, first + second


compiled, losses = train(lambda network: fulmen.compile(network, fullgraph=True))
summarize("Lightning's Trainer", compiled, check_losses(losses, train(lambda network: network)[1], 0.01))
