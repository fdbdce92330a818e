"""Running an executed trace under Python's eyes, for the transforms and the edited files that ask for it."""

from collections.abc import Callable, Sequence
from typing import Any

from fulmen._trace import execution_file
from fulmen._trace.op_facts import facts
from fulmen._trace.traces import Trace, finished_trace

RUN_HOOKS = ("before_run", "before_op", "after_op", "after_run")


class Run:
    """One execution of a forward or a backward trace. A call has one of each for each of its segments.

    Attributes:
        traces: that segment after each pass. The last is the one that runs.
        symbols: the present value of each symbolic size and number, by name.
        executors: those of the compilation, as `jit` takes them.
    """

    def __init__(self, traces: list[Trace], symbols: dict[str, Any], is_backward: bool, executors: Any) -> None:
        self.traces = traces
        self.symbols = symbols
        self.is_backward = is_backward
        self.executors = executors


class _StandIn:
    def __init__(self, stages: Sequence[Any], watchers: Sequence[Any], executors: Any) -> None:
        self._traces = [finished_trace([stage]) for stage in stages]
        self._is_backward = stages[-1].name == "backward"
        self._watchers = watchers
        self._executors = executors
        self._read_symbols = facts.symbol_reader(stages)
        self._edited = execution_file.edited_version(self._traces[-1])
        self._runner = facts.WatchedRunner(stages[-1])
        self._ops = list(self._traces[-1].bound_symbols)

    def __call__(self, inputs: list[Any], numbers: bytes) -> list[Any]:
        run = Run(self._traces, self._read_symbols(numbers), self._is_backward, self._executors)

        def before(position: int, operands: list[Any]) -> None:
            for watcher in self._watchers:
                _call_users(watcher.before_op, run, self._ops[position], operands)

        def after(position: int, operands: list[Any], results: list[Any]) -> None:
            for watcher in reversed(self._watchers):
                _call_users(watcher.after_op, run, self._ops[position], operands, results)

        for watcher in self._watchers:
            _call_users(watcher.before_run, run, list(inputs))
        if self._edited:
            outputs: list[Any] = _call_users(self._edited, inputs, run.symbols)
        else:
            outputs = self._runner.run(inputs, run.symbols, before, after)
        for watcher in reversed(self._watchers):
            _call_users(watcher.after_run, run, list(outputs))
        return outputs


def _call_users(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        vars(error)["_fulmen_raised_by_hook"] = True  # Or the call would start again in eager.
        raise


def stand_in_for(stages: Sequence[Any], watchers: Sequence[Any], executors: Any) -> _StandIn | None:
    """None in the usual case, which leaves the trace to C++."""
    return _StandIn(stages, watchers, executors) if watchers or execution_file.is_set() else None
