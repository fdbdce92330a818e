"""Finding the smallest plan that keeps to an error budget."""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fulmen._precision import layers, packed_layers
from fulmen._precision.packed_layers import Setting
from fulmen._precision.plans import Plan
from fulmen._precision.quantization import candidates
from fulmen._tools.comparison import _relative_error, _same_random_numbers, _tensors, compare_plugins
from fulmen._tools.copies import copy_tensors
from fulmen._tools.tables import format_bytes, format_seconds, format_table

Metric = Callable[[Any, Any], Any]
Choice = dict[str, str]


def _output_error(output: Any, reference: Any) -> float:
    error = _relative_error(dict(enumerate(_tensors(output))), dict(enumerate(_tensors(reference))))
    if error is None:
        raise ValueError("the model returns no tensor to compare; give a metric")
    return error


def _as_call(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return (sample if isinstance(sample, tuple) else (sample,)), {}


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


class _Trials:
    """Runs the model eagerly with some layers packed, and puts them back."""

    def __init__(
        self, model: Any, calls: list[Any], metric: Metric, names: Sequence[str], formats: Sequence[str]
    ) -> None:
        self._model, self._calls, self._metric = model, calls, metric
        self._references = list(self._outputs())
        self._states: dict[tuple[str, str], dict[str, torch.Tensor]] = {}
        self.savings: dict[tuple[str, str], int] = {}
        for name in names:
            layer = model.get_submodule(name)
            for format in formats:
                state = packed_layers.packed_state(name, packed_layers.matrix_of(layer, layer.weight), Setting(format))
                self._states[name, format] = {key: x.cpu() for key, x in state.items()}
                self.savings[name, format] = layer.weight.nbytes - sum(x.nbytes for x in state.values())

    def _outputs(self) -> Iterator[Any]:
        for call in self._calls:
            args, kwargs = copy_tensors(call)
            with _same_random_numbers():
                output = self._model(*args, **kwargs)
            yield output

    def saved(self, choice: Choice) -> int:
        return sum(self.savings[item] for item in choice.items())

    def error(self, choice: Choice) -> float:
        with contextlib.ExitStack() as undoing:
            for name, format in choice.items():
                layer = self._model.get_submodule(name)
                state = {key: x.to(layer.weight.device) for key, x in self._states[name, format].items()}
                undoing.callback(packed_layers.install(layer, Setting(format, activations=False), state))
            errors = [float(self._metric(*pair)) for pair in zip(self._outputs(), self._references, strict=True)]
        mean = sum(errors) / len(errors)
        return math.inf if math.isnan(mean) else mean


class _Move(NamedTuple):
    price: float  # In squared error for each byte saved, since the errors of layers are about independent.
    name: str
    format: str


def _moves(name: str, errors: dict[str, float], trials: _Trials) -> Iterator[_Move]:
    """One layer's steps to ever smaller formats, each the cheapest from where the last one ended."""
    saved, spent, price = 0, 0.0, 0.0
    while options := [
        _Move((error**2 - spent) / (trials.savings[name, format] - saved), name, format)
        for format, error in errors.items()
        if trials.savings[name, format] > saved and math.isfinite(error)
    ]:
        move = min(options)
        saved, spent, price = trials.savings[name, move.format], errors[move.format] ** 2, max(price, move.price)
        yield move._replace(price=price)


def _best_choice(trials: _Trials, sensitivities: dict[str, dict[str, float]], budget: float) -> Choice:
    each = (move for name, errors in sensitivities.items() for move in _moves(name, errors, trials))
    moves = sorted(each, key=lambda move: move.price)

    def after(count: int) -> Choice:
        return {move.name: move.format for move in moves[:count]}

    # Whatever the estimates were worth, the count that this ends on has been measured and is within the budget.
    return after(bisect.bisect(range(1, len(moves) + 1), False, key=lambda count: trials.error(after(count)) > budget))


def _check_arguments(model: Any, samples: Any, budget: Any, formats: Any, metric: Any) -> None:
    layers.require_module(model)
    for name, items in (("samples", samples), ("formats", formats)):
        if not isinstance(items, list if name == "samples" else list | tuple) or not items:
            raise TypeError(f"{name} must be a list with at least one item")
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 <= budget < math.inf:
        raise ValueError(f"budget must be a finite number from 0, not {budget!r}")
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function of an output and the original's, not {metric!r}")
    for format in formats:
        Setting(format).checked()


def search(
    model: torch.nn.Module,
    samples: list[Any],
    budget: float,
    *,
    formats: Sequence[str] = ("int8", "int4"),
    metric: Metric | None = None,
    skip: Sequence[str | torch.nn.Module] | None = None,
    timed: bool = True,
) -> Plan:
    """A small plan whose measured error is within the budget. Print it for the tables. The model stays as it is.

    Args:
        samples: the inputs of some calls. Each is a tuple of arguments, a dict of keyword arguments, or one argument.
        budget: the most that the mean of `metric` over the samples may be.
        formats: those that a layer may get, besides staying as it is.
        metric: `metric(output, original_output)`. By default, the norm of the difference relative to the original's.
        skip: as for `fulmen.plugins.Quantize`.
        timed: whether to compile a copy of the model for each row of the table, and time it on the first sample.
    """
    _check_arguments(model, samples, budget, formats, metric)
    model, calls = layers.original(model), list(map(_as_call, samples))
    names = list(candidates(model, None if skip is None else layers.checked_selectors("skip", skip)))
    if not names:
        raise ValueError("the model has no linear layer that can be packed")
    with _evaluating(model):
        trials = _Trials(model, calls, metric or _output_error, names, formats)
        choices: dict[str, Choice] = {"unchanged": {}} | {f"all {x}": dict.fromkeys(names, x) for x in formats}
        errors = {row: trials.error(choice) for row, choice in choices.items()}
        if errors["unchanged"] > budget:
            raise ValueError(f"the unchanged model has an error of {errors['unchanged']:.3g}, above the budget")
        sensitivities = {name: {format: trials.error({name: format}) for format in formats} for name in names}
        allowed = [choice for row, choice in choices.items() if errors[row] <= budget]
        best = max([_best_choice(trials, sensitivities, budget), *allowed], key=trials.saved)
        choices["this plan"], errors["this plan"] = best, trials.error(best)
        timings = compare_plugins(model, list(map(Plan, choices.values())), *calls[0])[1:] if timed else ()

    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    rows = [[row, f"{errors[row]:.2e}", format_bytes(size - trials.saved(choices[row]))] for row in choices]
    for row, timing in zip(rows, timings, strict=False):
        row.append(timing.note if timing.seconds is None else format_seconds(timing.seconds))
    by_layer = [[name, *(f"{x:.2e}" for x in sensitivities[name].values()), best.get(name, "")] for name in names]
    tables = (
        [["Layer", *sensitivities[names[0]], "Chosen"], *by_layer],
        [["", "Error", "Weights", *["Time"] * timed], *rows],
    )
    plan = Plan({name: best[name] for name in names if name in best})
    plan._findings = "\n\n".join(format_table(table, range(1, len(table[0]))) for table in tables)
    return plan
