"""Timing one model under several sets of plugins."""

import contextlib
import copy
import dataclasses
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fulmen._compile import compile
from fulmen._module import ThunderModule
from fulmen._pytorch.snapshots import snapshot_generators
from fulmen._tools.copies import copy_tensors
from fulmen._tools.explain import explain
from fulmen._tools.measure import peak_memory
from fulmen._tools.tables import format_bytes, format_seconds, format_table
from fulmen.core.recipe import _as_plugin

_WARM_UP_CALLS = 5  # Enough for a CUDA graph to be captured.


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One row. Errors are norms of the difference from eager, relative to eager's, and None if nothing compares."""

    name: str
    first_call_seconds: float | None = None
    seconds: float | None = None
    weight_bytes: int | None = None
    peak_bytes: int | None = None
    error: float | None = None
    gradient_error: float | None = None
    note: str = ""


class Comparison(tuple[Measurement, ...]):
    """Eager's row, and then one for each set of plugins. It prints as a table."""

    def __repr__(self) -> str:
        def shown(value: Any, how: Callable[[Any], str]) -> str:
            return "" if value is None else how(value)

        columns: dict[str, Callable[[Measurement], str]] = {
            "Plugins": lambda row: row.name,
            "Time": lambda row: shown(row.seconds, format_seconds),
            "Speed-up": lambda row: shown(row.seconds, lambda seconds: f"{self[0].seconds / seconds:.2f}x"),
            "First call": lambda row: shown(row.first_call_seconds, format_seconds),
            "Weights": lambda row: shown(row.weight_bytes, format_bytes),
            "Peak above that": lambda row: shown(row.peak_bytes, format_bytes),
            "Error": lambda row: shown(row.error, "{:.1e}".format),
            "Gradient error": lambda row: shown(row.gradient_error, "{:.1e}".format),
        }
        filled = {title: cell for title, cell in columns.items() if any(map(cell, self))}
        cells = [list(filled), *([cell(row) for cell in filled.values()] for row in self)]
        notes = [f"{row.name}: {row.note}" for row in self if row.note]
        return "\n".join([format_table(cells, range(1, len(filled))), *notes])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _relative_error(actual: Mapping[Any, torch.Tensor], expected: Mapping[Any, torch.Tensor]) -> float | None:
    pairs = [(actual[key], want) for key, want in expected.items() if key in actual and actual[key].shape == want.shape]
    floats = [(got, want) for got, want in pairs if want.is_floating_point() or want.is_complex()]
    wrong = size = 0.0
    for got, want in floats or pairs:
        wide = torch.complex128 if want.is_complex() else torch.float64
        got, want = got.to(wide), want.to(wide)
        is_same = (got == want) | (got.isnan() & want.isnan())
        wrong += float((got - want).masked_fill(is_same, 0).abs().square().sum())
        size += float(want.nan_to_num(0, 0, 0).abs().square().sum())
    return (wrong / (size or 1)) ** 0.5 if pairs else None


@contextlib.contextmanager
def _same_random_numbers() -> Iterator[None]:
    restore, state = snapshot_generators([]), random.getstate()
    try:
        yield
    finally:
        restore()
        random.setstate(state)


class _Trial:
    """Calls a copy of the model on copies of the arguments."""

    def __init__(self, model: Any, plugins: list[Any] | None, arguments: Any, backward: bool) -> None:
        has_module = isinstance(getattr(model, "__self__", model), torch.nn.Module)
        model = copy.deepcopy(model) if has_module else model
        self.callable = model if plugins is None else compile(model, plugins=plugins)
        module = getattr(model, "__self__", model) if has_module else torch.nn.Module()
        self._given, self._backward = arguments, backward
        self._parameters = dict(module.named_parameters())
        state = [*self._parameters.values(), *module.buffers()]
        self.weight_bytes = sum(tensor.nbytes for tensor in state) if state else None
        devices = [tensor.device for tensor in state + _tensors(arguments)]
        self.device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))

    def prepared_call(self) -> Callable[[], tuple[dict[Any, Any], dict[Any, Any]]]:
        """It gives the results and the gradients."""
        args, kwargs = copy_tensors(self._given)
        sources: dict[Any, Any] = {**dict(enumerate(_tensors((args, kwargs)))), **self._parameters}
        wanted = {key: tensor for key, tensor in sources.items() if tensor.requires_grad}

        def call() -> tuple[dict[Any, Any], dict[Any, Any]]:
            with torch.set_grad_enabled(self._backward):
                outputs = _tensors(self.callable(*args, **kwargs))
                found = (
                    torch.autograd.grad(_loss(outputs), list(wanted.values()), allow_unused=True)
                    if self._backward
                    else ()
                )
            gradients = {key: grad for key, grad in zip(wanted, found, strict=False) if grad is not None}
            return {position: output.detach() for position, output in enumerate(outputs)}, gradients

        return call

    def timed(self) -> tuple[float, Any]:
        call = self.prepared_call()
        start = self._now()
        result = call()
        return self._now() - start, result

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def _loss(outputs: list[torch.Tensor]) -> torch.Tensor:
    output = next((output for output in outputs if output.requires_grad), None)
    if output is None:
        raise ValueError("backward=True needs a result that requires a gradient")
    return output if output.ndim == 0 else output.abs().square().mean()


def _on_cpu(tensors: dict[Any, torch.Tensor]) -> dict[Any, torch.Tensor]:
    return {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}


def _measure(name: str, trial: _Trial, repeats: int, reference: list[Any]) -> Measurement:
    """The first one fills `reference`."""
    first_call_seconds, found = trial.timed()
    found = list(map(_on_cpu, found))
    errors = [_relative_error(got, want) for got, want in zip(found, reference, strict=False)] or [None, None]
    reference += [] if reference else found
    del found
    times = [trial.timed()[0] for _ in range(_WARM_UP_CALLS + repeats)][_WARM_UP_CALLS:]
    peak = peak_memory(trial.prepared_call(), trial.device)
    note = ""
    with contextlib.suppress(TypeError):  # It is eager's.
        note = "".join(f"ran eagerly, since {event}" for event in explain(trial.callable).fallbacks[:1])
    median = statistics.median(times)
    return Measurement(name, first_call_seconds, median, trial.weight_bytes, peak, errors[0], errors[1], note)


def compare_plugins(
    model: Callable[..., Any],
    plugin_sets: Sequence[Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    repeats: int = 20,
) -> Comparison:
    """Measure time, memory and error against eager for each set of plugins. Print the result for a table.

    Each set gets a copy of the module and of the tensors among the arguments. One that fails gets a note in its row.

    Args:
        plugin_sets: each is what `compile` takes as `plugins`. None is Fulmen with no plugin.
        backward: also differentiate the first result that requires it, or its mean square if it is no scalar.
        repeats: how many calls the median time is taken over.
    """
    if not callable(model) or isinstance(model, ThunderModule):
        raise TypeError(f"expected a function or a module that is not compiled yet, not {type(model).__name__}")
    for name, value in (("plugin_sets", plugin_sets), ("args", args)):
        if not isinstance(value, list | tuple):
            raise TypeError(f"{name} must be a list or a tuple, not {type(value).__name__}")
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    sets = [list(each) if isinstance(each, list | tuple) else [] if each is None else [each] for each in plugin_sets]
    instances = [list(map(_as_plugin, each)) for each in sets]
    reference: list[Any] = []

    def measure(name: str, plugins: list[Any] | None) -> Measurement:
        gc.collect()
        with _same_random_numbers():
            return _measure(name, _Trial(model, plugins, (args, dict(kwargs or {})), backward), repeats, reference)

    rows = [measure("eager", None)]
    for given, plugins in zip(sets, instances, strict=True):
        names = (x if isinstance(x, str) else type(made).__name__ for x, made in zip(given, plugins, strict=True))
        name = " + ".join(names) or "none"
        try:
            rows.append(measure(name, plugins))
        except Exception as error:
            rows.append(Measurement(name, note=f"failed with {type(error).__name__}: {error}"))
    return Comparison(rows)
