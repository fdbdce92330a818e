"""The ways a model is run (inference, a stream, a training step, generation), each with its check against eager."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from examples.agreement import check_agreement, check_tokens, take_gradients


@dataclass
class Case:
    model: Any
    inputs: dict[str, Any]

    @property
    def subject(self) -> Any:
        """What Fulmen compiles."""
        return self.model

    def prepare_check(self) -> None:
        """Comes before the `run` whose results are checked."""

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


@dataclass
class WholeStep(Training):
    """Loss, backward, clipping and the update. Fulmen compiles them as one, and its peers compile the model."""

    optimizer: torch.optim.Optimizer
    before_check: Any = None

    def step(self, model: Callable[..., Any]) -> torch.Tensor:
        loss = model(**self.inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @property
    def subject(self) -> Any:
        return lambda: self.step(self.model)

    def run(self, model: Callable[..., Any]) -> torch.Tensor:
        return self.step(model) if isinstance(model, torch.nn.Module) else model()

    def prepare_check(self) -> None:
        # The running means then hold this step's gradients alone.
        for state in self.optimizer.state.values():
            state["exp_avg"].zero_()
        self.before_check = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def results(self, output: torch.Tensor) -> Mapping[str, torch.Tensor]:
        results = {"loss": output}
        for name, parameter in self.model.named_parameters():
            for key, tensor in {"value": parameter, **self.optimizer.state[parameter]}.items():
                results[f"{name}.{key}"] = tensor.detach().clone()
        return results

    def check(self, results: Mapping[str, torch.Tensor], tolerance: float) -> float:
        self.model.load_state_dict(self.before_check[0])
        self.optimizer.load_state_dict(self.before_check[1])
        self.before_check = None
        return super().check(results, tolerance)


class Generation(Case):
    def run(self, model: Any) -> torch.Tensor:
        return model.generate(**self.inputs)

    def check(self, results: Mapping[str, torch.Tensor], tolerance: float) -> float:
        tokens, prompt = results["output"], self.inputs["input_ids"]
        start = prompt.shape[1]
        if tokens.shape[1] != start + self.inputs["max_new_tokens"] or not torch.equal(tokens[:, :start], prompt):
            raise AssertionError(f"expected the prompt and {self.inputs['max_new_tokens']} tokens: {tokens.tolist()}")
        return check_tokens(self.model(input_ids=tokens, use_cache=False).logits, tokens, start, tolerance)
