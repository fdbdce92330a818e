"""What compiled code prints, logs, warns of and leaves behind when it raises."""

import logging
import time
import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

import fulmen
from checks import assert_same, kernel_count, strict

LARGE = 1 << 19  # Elements that a warm call does not copy for the sake of undoing.


def fails_after_a_cut(big, index, log):
    big += 1
    log.append(big[0].item() > 0)
    table = big[:4] * 2
    log.append(table)
    try:
        picked = table[index]
    finally:
        log.append("finally")
    log.append("after")
    return picked


def fails_in_the_segment_that_writes(big, index, log):
    big += 1
    log.append("before")
    picked = big[:4][index]
    log.append(picked.item() > 0)


def fails_after_writing_a_part(big, index, log):
    big[1:] += 1
    log.append("before")
    return big[:4][index]


def fails_after_reading_what_it_wrote(big, index, log):
    big.mul_(2).add_(1)
    log.append("before")
    return big[index * LARGE // 4].cumsum(0)


def raises_on_a_new_branch(big, index, log):
    big += 1
    log.append(big[:2] * 2)
    if index > 3:
        raise IndexError("too far")


def handles_the_error(big, index, log):
    big += 1
    log.append(big[0].item() > 0)
    try:
        log.append(big[:4][index])
    except IndexError:
        big[0] = -5
        log.append("handled")


@pytest.mark.parametrize(
    "fn",
    [
        fails_after_a_cut,
        fails_in_the_segment_that_writes,
        fails_after_writing_a_part,
        fails_after_reading_what_it_wrote,
        raises_on_a_new_branch,
        handles_the_error,
    ],
)
def test_an_error_after_a_large_write_keeps_the_effects_before_it(fn):
    def run(function):
        big, log = torch.zeros(LARGE), []
        for index in (0, 1, 9, 2, 9):
            try:
                function(big, torch.tensor([index]), log)
            except IndexError:
                log.append("raised")
        return big, log

    assert_same(run(strict(fn)), run(fn))


def test_an_error_on_a_gpu_after_a_write_keeps_the_effects_before_it(device):
    def fn(cache, matrix, log):
        cache[1] += 1
        log.append("before")
        return torch.linalg.cholesky(matrix * cache[1, 0])

    def run(function):
        cache, log = torch.zeros(2, LARGE, device=device), []
        for sign in (1, 1, -1, 1):
            try:
                function(cache, sign * torch.eye(2, device=device), log)
            except torch.linalg.LinAlgError:
                log.append("raised")
        return cache, log

    assert_same(run(strict(fn)), run(fn))


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("through_a_view", [False, True])
@pytest.mark.parametrize("ending", ["raises", "falls back"])
@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_a_write_that_autograd_recorded_happens_once(ending, through_a_view, has_history, device):
    def fn(x, weight, log):
        (x[1:] if through_a_view else x).add_(weight).relu_()
        log.append("before")
        if ending == "raises":
            raise KeyError
        time.time()

    def run(function):
        source = torch.arange(-1.0, 3.0, device=device, requires_grad=has_history)
        weight, log = torch.tensor(0.5, device=device, requires_grad=True), []
        x = source * 2
        try:
            function(x, weight, log)
        except KeyError:
            log.append("raised")
        (x * x).sum().backward()
        return x, source.grad, weight.grad, log

    assert_same(run(fulmen.jit(fn)), run(fn))


def test_a_printed_tensor_shows_eagers_grad_fn(capsys, device):
    layer = torch.nn.Linear(2, 2, device=device)
    torch.nn.init.ones_(layer.weight)
    torch.nn.init.zeros_(layer.bias)

    def fn(x):
        y = layer(x)
        print(y, y[0], [y.relu()], layer.bias)
        z = y * 2
        row = z[0]
        z.add_(1)
        print(z, row)
        z[0] = 3
        loss = z.sum()
        print(f"{z} {loss:.1f}", repr(loss), loss)
        print(torch.ones(1, requires_grad=True), y.detach())
        return loss

    x = torch.ones(1, 2, device=device)
    fn(x)
    wanted, compiled = capsys.readouterr().out, strict(fn)
    for _ in range(2):
        compiled(x)
        assert capsys.readouterr().out == wanted


def report(logger):
    logger.warning("from the caller", stacklevel=2)
    warnings.warn("from the caller", stacklevel=2)


def test_records_and_warnings_name_the_programs_line(caplog):
    logger = logging.getLogger("fulmen.test")

    def fn(x):
        logger.warning("size %d", len(x))
        logging.LoggerAdapter(logger).error(f"{len(x)} rows")
        warnings.warn("here", stacklevel=1)
        report(logger)
        return x + 1

    def run(function):
        caplog.clear()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for size in (2, 3, 4):
                function(torch.ones(size))
        records = [(record.message, record.pathname, record.lineno, record.funcName) for record in caplog.records]
        return records, [(str(warning.message), warning.filename, warning.lineno) for warning in seen]

    assert run(strict(fn)) == run(fn)


def test_a_warning_that_is_an_error_is_raised_where_it_is_given():
    def fn(x, is_caught):
        try:
            warnings.warn("careful", DeprecationWarning, stacklevel=1)
        except DeprecationWarning:
            if not is_caught:
                raise
            return x * 0
        return x.add_(1)

    compiled, x = strict(fn), torch.ones(())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert [compiled(x, is_caught).item() for is_caught in (True, False)] == [2, 3]
        warnings.filterwarnings("error", "care", module=__name__)
        assert compiled(x, True) == 0
        with pytest.raises(DeprecationWarning):
            compiled(x, False)
    assert x == 3


def test_record_function_shows_in_a_profile(device):
    def fn(x):
        with record_function("outer"):
            y = x @ x
            with record_function("inner"):
                y = y.sin()
        return (y + 1).cumsum(0)

    compiled, x = strict(fn, cuda_graphs=False), torch.randn(8, 8, device=device, requires_grad=True)
    compiled(x).sum().backward()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        compiled(x).sum().backward()
    events = profiler.events()
    [outer], [inner] = ([event for event in events if event.name == name] for name in ("outer", "inner"))
    assert inner.cpu_parent is outer
    assert all(event.cpu_parent is not outer for event in events if event.name == "aten::cumsum")
    assert (fulmen.cache_misses(compiled), kernel_count(compiled) > 0) == (1, True)
