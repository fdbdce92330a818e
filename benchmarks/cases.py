"""The ways a model is run (inference, a stream, a training step, generation), each with its check against eager."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from examples.agreement import check_agreement, check_tokens, take_gradients


@dataclass
class Case:
    model: Any
    inputs: dict[str, Any]

    def run(self, model: Callable[..., Any]) -> Any:
        """One timed call of `model`, which is `self.model` or a compiled form of it."""
        raise NotImplementedError

    def results(self, output: Any) -> Mapping[str, torch.Tensor]:
        """Everything to compare, taken straight after the `run` that gave `output`."""
        return output if isinstance(output, Mapping) else {"output": output}

    def check(self, results: Mapping[str, torch.Tensor], tolerance: float) -> float:
        """Returns how far `results` are from eager's, and raises AssertionError if that is beyond `tolerance`."""
        return check_agreement(results, self.results(self.run(self.model)), tolerance)


class Inference(Case):
    def run(self, model: Callable[..., Any]) -> Any:
        return model(**self.inputs)


class Stream(Case):
    """One call is a pass over `inputs["batches"]`, whose sizes differ."""

    def run(self, model: Callable[..., Any]) -> Any:
        for batch in self.inputs["batches"]:
            output = model(**batch)
        return output

    def check(self, results: Mapping[str, torch.Tensor], tolerance: float) -> float:
        return Inference(self.model, self.inputs["batches"][-1]).check(results, tolerance)


class Training(Case):
    def run(self, model: Callable[..., Any]) -> torch.Tensor:
        self.model.zero_grad()
        loss = model(**self.inputs).loss
        loss.backward()
        return loss.detach()

    def results(self, output: torch.Tensor) -> Mapping[str, torch.Tensor]:
        return {"loss": output, **take_gradients(self.model)}


class Generation(Case):
    def run(self, model: Any) -> torch.Tensor:
        return model.generate(**self.inputs)

    def check(self, results: Mapping[str, torch.Tensor], tolerance: float) -> float:
        tokens, prompt = results["output"], self.inputs["input_ids"]
        start = prompt.shape[1]
        if tokens.shape[1] != start + self.inputs["max_new_tokens"] or not torch.equal(tokens[:, :start], prompt):
            raise AssertionError(f"expected the prompt and {self.inputs['max_new_tokens']} tokens: {tokens.tolist()}")
        return check_tokens(self.model(input_ids=tokens, use_cache=False).logits, tokens, start, tolerance)
