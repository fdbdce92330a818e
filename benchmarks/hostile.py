"""Programs that work against a compiler, each over a long run on the CPU: Fulmen's time as a multiple of eager's."""

import argparse
import itertools
import random
import resource
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import fulmen

WIDTH, ROWS, TURNS = 64, 32, 40

Function = Callable[..., Any]
Program = tuple[Function, Callable[[Function], object]]  # What is compiled, and a step that calls it.


def _layers(count: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count))


def _rows(count: int = ROWS) -> torch.Tensor:
    return torch.ones(count, WIDTH)


def new_text_as_an_argument() -> Program:
    model, names = nn.Sequential(*_layers(4)), map(str, itertools.count())
    return lambda x, name: model(x) * len(name), lambda f: f(_rows(), next(names))


def new_text_in_an_attribute() -> Program:
    model, names = nn.Sequential(*_layers(4)), map(str, itertools.count())

    def step(f: Function) -> object:
        vars(model)["name"] = next(names)
        return f(_rows())

    return lambda x: model(model(x) * len(model.name)), step


def random_flags() -> Program:
    layers = _layers(12)

    def forward(x: torch.Tensor, *flags: bool) -> torch.Tensor:
        for layer, flag in zip(layers, flags, strict=True):
            x = layer(x) if flag else x
        return x

    return forward, lambda f: f(_rows(), *random.choices((False, True), k=len(layers)))


def list_of_any_length() -> Program:
    model = nn.Sequential(*_layers(4))
    return lambda xs: model(torch.cat([x.sin() for x in xs])), lambda f: f([_rows(4)] * random.randint(1, 40))


def hooks_that_pile_up() -> Program:
    model = nn.Sequential(*_layers(4))
    handles: list[Any] = []

    def step(f: Function) -> object:
        handles.append(model[0].register_forward_hook(lambda module, args, output: None))
        if len(handles) > 64:
            handles.pop(0).remove()
        return f(_rows())

    return model, step


def dropped_layers() -> Program:
    layers = _layers(12)

    def forward(x: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            if torch.rand([]) > 0.2:
                x = x + layer(x)
        return x.sum()

    return forward, lambda f: f(_rows()).backward()


def routed_experts() -> Program:
    experts = _layers(16)

    def forward(x: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
        result = torch.zeros_like(x)
        for expert in routes.unique().tolist():
            (rows,) = torch.where(routes == expert)
            result.index_add_(0, rows, experts[expert](x[rows]))
        return result

    return forward, lambda f: f(_rows(16), torch.randint(len(experts), (16,)))


def loop_over_positions() -> Program:
    cell = _layers(1)[0]

    def forward(x: torch.Tensor) -> torch.Tensor:
        state = x[0]
        for position in range(len(x)):
            state = cell(state + x[position])
        return state.sum()

    return forward, lambda f: f(_rows(random.randint(2, 100))).backward()


def loop_until_small() -> Program:
    def forward(x: torch.Tensor) -> torch.Tensor:
        while x.norm() > 1:
            x = x * 0.9
        return x

    return forward, lambda f: f(_rows() * random.uniform(1, 100))


def clock_after_each_op() -> Program:
    def forward(x: torch.Tensor) -> torch.Tensor:
        for _ in range(50):
            x = x + 1
            time.perf_counter()
        return x

    return forward, lambda f: f(_rows(1))


def value_of_each_element() -> Program:
    return lambda x: sum(x[i].item() for i in range(50)), lambda f: f(torch.rand(50))


def python_over_values() -> Program:
    model = nn.Sequential(*_layers(4))

    def forward(x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        count = 0
        for token in tokens.tolist():
            count += token % 3 == 0
        return model(x) * count

    return forward, lambda f: f(_rows(), torch.randint(100, (random.randint(10, 500),)))


PROGRAMS = [
    new_text_as_an_argument,
    new_text_in_an_attribute,
    random_flags,
    list_of_any_length,
    hooks_that_pile_up,
    dropped_layers,
    routed_experts,
    loop_over_positions,
    loop_until_small,
    clock_after_each_op,
    value_of_each_element,
    python_over_values,
]


class Measurement(NamedTuple):
    steps: int
    misses: int
    whole_run: float  # With compilation.
    last_quarter: float


def _cpu_time() -> float:
    """With that of the C++ compiler."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(program: Callable[[], Program], seconds: float) -> Measurement:
    """Eager and compiled code take turns on the same inputs, until eager has run for `seconds`."""
    function, step = program()
    compiled = fulmen.jit(function)
    eager_times, compiled_times, steps = [], [], 0
    for turn in range(TURNS):
        random.seed(turn)
        torch.manual_seed(turn)
        count, start, end = 0, _cpu_time(), time.thread_time() + seconds / TURNS
        while count == 0 or time.thread_time() < end:
            step(function)
            count += 1
        eager_times.append(_cpu_time() - start)

        random.seed(turn)
        torch.manual_seed(turn)
        start = _cpu_time()
        for _ in range(count):
            step(compiled)
            time.thread_time()  # As in eager's loop.
        compiled_times.append(_cpu_time() - start)
        steps += count
    late = slice(-TURNS // 4, None)
    whole_run, last_quarter = (sum(compiled_times[part]) / sum(eager_times[part]) for part in (slice(None), late))
    return Measurement(steps, fulmen.cache_misses(compiled), whole_run, last_quarter)


def main() -> None:
    programs = {program.__name__: program for program in PROGRAMS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hostile", description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="program", help=f"of {', '.join(programs)}")
    parser.add_argument("--seconds", type=float, default=20, help="how long eager runs each")
    arguments = parser.parse_args()
    if unknown := set(arguments.programs) - set(programs):
        parser.error(f"there is no program {unknown.pop()!r}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", fulmen.FallbackWarning)
    print("| program | steps | misses | whole run | last quarter |\n| --- | --- | --- | --- | --- |")
    for name in arguments.programs or programs:
        steps, misses, whole_run, last_quarter = measure(programs[name], arguments.seconds)
        print(f"| {name.replace('_', ' ')} | {steps} | {misses} | {whole_run:.2f} | {last_quarter:.2f} |", flush=True)


if __name__ == "__main__":
    main()
