"""transformers' `Trainer`: training with evaluation and checkpoints, resuming, and loading what was saved."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

import fulmen
from agreement import check_agreement
from common import summarize
from text import VOCABULARY, Wrap, check_losses, windows

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def dataset(count: int) -> list[dict[str, object]]:
    """Trainer drops the column that the model does not take, and weighs micro-batches by their counts of labels."""
    rows = windows(count, 32, seed=count)
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(32) < i, -100), "note": "x"}
        for i, row in enumerate(rows)
    ]


def run(wrap: Wrap, folder: Path, checkpoint: str | None = None) -> tuple[torch.nn.Module, list[float]]:
    torch.manual_seed(0)
    model = wrap(
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SIZES))
    )
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=3e-3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=dataset(24), eval_dataset=dataset(8))
    trainer.train(resume_from_checkpoint=checkpoint)
    return model, [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]


def compile_model(model: torch.nn.Module) -> torch.nn.Module:
    return fulmen.compile(model, fullgraph=True)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    _, expected = run(lambda model: model, folder / "eager")
    _, losses = run(compile_model, folder / "compiled")
    compiled, resumed = run(compile_model, folder / "resumed", str(folder / "compiled" / "checkpoint-2"))
    saved = AutoModelForCausalLM.from_pretrained(folder / "resumed" / "checkpoint-4").to(compiled.device)

check_agreement(saved.state_dict(), compiled.state_dict(), 0)
error = max(check_losses(curve, expected, 1e-3) for curve in (losses, resumed))
summarize("transformers' Trainer", compiled, error)
