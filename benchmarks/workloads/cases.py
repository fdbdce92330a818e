"""The ways a model is run (inference, a stream, a training step, generation), each with the check of its results."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch.utils._pytree import tree_map_only

from examples.agreement import check_agreement, relative_error, take_gradients, token_shortfall

Tensors = Mapping[str, torch.Tensor]


class Errors(NamedTuple):
    against_eager: float
    against_float32: float | None = None
    eager_against_float32: float | None = None


def median_error(actual: Tensors, expected: Tensors) -> float:
    """The median, since a gradient that should be zero, such as a key's bias's, has no meaningful relative error."""
    return torch.tensor([relative_error(actual[name], want) for name, want in expected.items()]).nanmedian().item()


def is_within_rounding(actual: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> bool:
    """Whether `actual` differs from eager's tensor by no more than a few times eager's own error."""
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
        return False
    return bool(torch.dist(actual.float(), eager.float()) <= 4 * torch.dist(eager.float(), exact.float()))


@dataclass
class Case:
    model: Any
    inputs: dict[str, Any]
    autocast: torch.dtype | None = field(default=None, kw_only=True)  # Around the model, outside what is compiled.

    @property
    def subject(self) -> Any:
        """What Fulmen compiles."""
        return self.model

    def prepare_check(self) -> None:
        """Comes before the `run` whose results are checked."""

    def run(self, model: Callable[..., Any]) -> Any:
        """One timed call of `model`, which is `self.model` or a compiled form of it."""
        raise NotImplementedError

    def forward(self, model: Callable[..., Any]) -> Any:
        if self.autocast is None:
            return model(**self.inputs)
        with torch.autocast(next(self.model.parameters()).device.type, self.autocast):
            return model(**self.inputs)

    def results(self, output: Any) -> Tensors:
        """Everything to compare, taken straight after the `run` that gave `output`."""
        if isinstance(output, tuple):
            return {f"output[{index}]": tensor for index, tensor in enumerate(output)}
        return output if isinstance(output, Mapping) else {"output": output}

    def eager_results(self) -> Tensors:
        return self.results(self.run(self.model))

    def in_float32(self) -> Self:
        """A copy with the same weights and inputs, which computes in float32."""
        inputs = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, self.inputs)
        return replace(self, model=copy.deepcopy(self.model).float(), inputs=inputs, autocast=None)

    def check(self, results: Tensors, tolerance: float, reference: Self | None = None) -> Errors:
        """Raises AssertionError if `results` are further from eager's than `tolerance`. `reference` is in float32."""
        eager = self.eager_results()
        exact = reference.eager_results() if reference else eager
        common = results.keys() & eager.keys()
        close = {name for name in common if is_within_rounding(results[name], eager[name], exact[name])}
        if close != results.keys() | eager.keys():
            rest = [{name: side[name] for name in side if name not in close} for side in (results, eager)]
            check_agreement(*rest, tolerance)
        if reference is None:
            return Errors(median_error(results, eager))
        return Errors(median_error(results, eager), median_error(results, exact), median_error(eager, exact))


class Inference(Case):
    def run(self, model: Callable[..., Any]) -> Any:
        return self.forward(model)


class Stream(Case):
    """One call is a pass over `inputs["batches"]`, whose sizes differ."""

    def run(self, model: Callable[..., Any]) -> Any:
        for batch in self.inputs["batches"]:
            output = model(**batch)
        return output

    def eager_results(self) -> Tensors:
        return self.results(self.model(**self.inputs["batches"][-1]))


class Training(Case):
    """The loss is the model's own or, if it returns a plain tensor, that tensor's mean square."""

    def run(self, model: Callable[..., Any]) -> torch.Tensor:
        self.model.zero_grad()
        output = self.forward(model)
        loss = output.float().square().mean() if isinstance(output, torch.Tensor) else output.loss
        del output  # The logits would stay in memory through the backward pass.
        loss.backward()
        return loss.detach()

    def results(self, output: torch.Tensor) -> Tensors:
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

    def results(self, output: torch.Tensor) -> Tensors:
        results = {"loss": output}
        for name, parameter in self.model.named_parameters():
            for key, tensor in {"value": parameter, **self.optimizer.state[parameter]}.items():
                results[f"{name}.{key}"] = tensor.detach().clone()
        return results

    def eager_results(self) -> Tensors:
        self.model.load_state_dict(self.before_check[0])
        self.optimizer.load_state_dict(self.before_check[1])
        self.before_check = None
        return super().eager_results()


class Generation(Case):
    """Sequences cannot be compared: rounding decides a near tie, and everything after it differs. So the model reads
    the generated sequence, and each token's logit is compared with the lowest that its way of decoding may choose."""

    def run(self, model: Any) -> torch.Tensor:
        return model.generate(**self.inputs)

    def logits(self, new_tokens: torch.Tensor) -> torch.Tensor:
        """Those that each of the new tokens was chosen from."""
        inputs = {name: value for name, value in self.inputs.items() if isinstance(value, torch.Tensor)}
        if self.model.config.is_encoder_decoder:
            start = torch.full_like(new_tokens[:, :1], self.model.config.decoder_start_token_id)
            inputs["decoder_input_ids"] = torch.cat([start, new_tokens[:, :-1]], 1)
        else:
            tokens = torch.cat([inputs["input_ids"], new_tokens[:, :-1]], 1)
            inputs.update(input_ids=tokens, attention_mask=None, logits_to_keep=new_tokens.shape[1])
        return self.model(**inputs, use_cache=False).logits

    def least_eligible(self, logits: torch.Tensor) -> torch.return_types.min:
        """At each position, the logit and the index of the worst token that may be chosen."""
        logits = logits.to(torch.float32, copy=True)
        if "min_new_tokens" in self.inputs:
            logits[..., self.model.generation_config.eos_token_id] = -math.inf
        if self.inputs.get("do_sample"):
            ranked = logits.sort(-1, descending=True).values
            mass = (ranked / self.inputs["temperature"]).softmax(-1).cumsum(-1)
            least = ranked.gather(-1, (mass < self.inputs["top_p"]).sum(-1, keepdim=True))
        else:
            least = logits.topk(self.inputs.get("num_beams", 1)).values[..., -1:]
        return logits.masked_fill_(logits < least, math.inf).min(-1)

    def check(self, results: Tensors, tolerance: float, reference: Self | None = None) -> Errors:
        tokens, count = results["output"], self.inputs["max_new_tokens"]
        if not torch.equal(tokens[:, :-count], self.inputs.get("input_ids", tokens[:, :0])) or tokens.shape[1] < count:
            raise AssertionError(f"expected the prompt and {count} tokens: {tokens.tolist()}")
        new_tokens = tokens[:, -count:]
        logits = self.logits(new_tokens)
        eager = self.least_eligible(logits)
        error = token_shortfall(logits, new_tokens, eager.values)
        if not error <= tolerance:
            raise AssertionError(f"a generated token falls {error:.3g} short of eager's best; the limit is {tolerance}")
        if reference is None:
            return Errors(error)
        logits = reference.logits(new_tokens)
        least = self.least_eligible(logits).values
        return Errors(error, token_shortfall(logits, new_tokens, least), token_shortfall(logits, eager.indices, least))
