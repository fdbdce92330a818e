"""Python state that compiled code shares with other threads."""

import collections
import contextlib
import random
import socket
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import fulmen
from checks import assert_same, strict
from threads import idle_thread

PATIENCE = 60
COUNT = 0


@torch.library.custom_op("threads::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    """Lets another thread do something in the middle of a call, once."""
    if pause.actions:
        elsewhere(pause.actions.pop())
    return x.clone()


pause.register_fake(torch.empty_like)
pause.actions = []


def elsewhere(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join(PATIENCE)
    assert not thread.is_alive()


@pytest.fixture(autouse=True)
def not_alone():
    with idle_thread():
        yield


class Slotted:
    __slots__ = ("count",)


def make_state():
    cell = 0

    def count_in_cell():
        nonlocal cell
        cell += 1
        return cell

    slotted = Slotted()
    slotted.count = 0
    return types.SimpleNamespace(
        count=0,
        jobs=collections.deque(range(100)),
        stack=list(range(100)),
        log=[],
        window=collections.deque(maxlen=50),
        seen=set(),
        table={"count": 0},
        counts=[0, 0],
        order=collections.OrderedDict.fromkeys(range(100)),
        count_in_cell=count_in_cell,
        slotted=slotted,
        kind=type("Kind", (), {"count": 0}),
    )


def summary(state):
    plain = {name: value for name, value in vars(state).items() if name not in ("count_in_cell", "slotted", "kind")}
    return plain, state.count_in_cell(), state.slotted.count, state.kind.count


def count(state):
    state.count += 1


def take_a_ticket(state):
    ticket = state.count
    state.count = ticket + 1
    return ticket


def count_and_tell(state):
    state.count += 1
    return state.count


def count_in_a_dict(state):
    state.table["count"] = state.table.get("count", 0) + 1


def count_in_a_list(state):
    state.counts[1] += 1


def count_in_a_slot(state):
    state.slotted.count += 2


def count_in_a_class(state):
    state.kind.count += 1


def add_a_new_member(state):
    state.seen.add(len(state.seen))


def add_a_new_key(state):
    state.table.setdefault(len(state.table), "new")


UPDATES = [
    count,
    take_a_ticket,
    count_and_tell,
    count_in_a_dict,
    count_in_a_list,
    count_in_a_slot,
    count_in_a_class,
    add_a_new_member,
    add_a_new_key,
    pytest.param(lambda state: state.count_in_cell(), id="count_in_a_cell"),
    pytest.param(lambda state: state.jobs.popleft(), id="popleft"),
    pytest.param(lambda state: state.jobs.pop(), id="pop"),
    pytest.param(lambda state: state.jobs.rotate(), id="rotate"),
    pytest.param(lambda state: state.stack.pop(), id="list_pop"),
    pytest.param(lambda state: state.stack.pop(0), id="list_pop_first"),
    pytest.param(lambda state: state.stack.insert(1, "new"), id="insert"),
    pytest.param(lambda state: state.log.append("line"), id="append"),
    pytest.param(lambda state: state.window.appendleft("line"), id="appendleft"),
    pytest.param(lambda state: state.order.popitem(last=False), id="popitem"),
]


@pytest.mark.parametrize("writes_tensor", [False, True])
@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_by_another_thread_is_not_lost(update, comes_first, writes_tensor, device):
    def program(state, x):
        result = update(state) if comes_first else None
        y = pause(x)
        if writes_tensor:
            x += y * 0 + 1
        return result if comes_first else update(state)

    for earlier_calls in (0, 3):
        compiled, results = strict(program), []
        mine, theirs, x = make_state(), make_state(), torch.zeros(2, device=device)
        for call in range(earlier_calls + 2):
            pause.actions = [lambda: results.append(update(mine))] * (call == earlier_calls)  # noqa: B023
            results.append(compiled(mine, x))
        wanted = [update(theirs) for _ in results]
        assert collections.Counter(results) == collections.Counter(wanted)
        assert summary(mine) == summary(theirs)
        assert x.tolist() == [(earlier_calls + 2) * writes_tensor] * 2


@pytest.mark.parametrize("update", UPDATES)
def test_tracing_neither_shows_nor_loses_an_update(update):
    class LetsOthersRun(fulmen.Transform):
        def transform_trace_post_optimization(self, trace, **kwargs):
            elsewhere(lambda: results.append(update(mine)))
            return trace

    mine, theirs, results = make_state(), make_state(), []
    compiled = strict(lambda state, x: (update(state), x + 1)[0], transforms=[LetsOthersRun()])
    own = compiled(mine, torch.ones(2))
    assert [*results, own] == [update(theirs) for _ in range(len(results) + 1)]
    assert summary(mine) == summary(theirs)


def test_other_threads_see_no_placeholder_of_a_tensor():
    class Looks(fulmen.Transform):
        def transform_trace_post_optimization(self, trace, **kwargs):
            elsewhere(lambda: seen.append((state.count, list(state.log), dict(state.table), COUNT)))
            return trace

    def program(x):
        global COUNT
        state.count = state.table["count"] = COUNT = x + 1
        state.log.append(x * 2)
        return torch.stack(state.log) + state.count + COUNT

    state, seen = make_state(), []
    assert strict(program, transforms=[Looks()])(torch.ones(1)).tolist() == [[6]]
    assert seen[0] == (0, [], {"count": 0}, 0)


def test_workers_share_a_queue_and_a_buffer(device):
    jobs, done, stats = collections.deque(range(200)), collections.deque(), {"calls": 0}
    out, weight = torch.zeros(200, 64, device=device), torch.ones(64, 64, device=device)

    @strict
    def work():
        job = jobs.popleft()
        out[job] += (weight @ weight)[0]
        done.append(job)
        stats["calls"] += 1

    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(work) for _ in range(200)]:
            future.result()
    assert (sorted(done), list(jobs), stats) == (list(range(200)), [], {"calls": 200})
    assert_same(out, torch.full_like(out, 64))


def ticket_first(state, out, x):
    row = take_a_ticket(state)
    out[row] += pause(x)


def ticket_after_computing(state, out, x):
    y = x * 1
    row = take_a_ticket(state)
    out[row] += pause(y)


def ticket_before_a_read_of_values(state, out, x):
    row = take_a_ticket(state)
    out[row] += pause(x)
    return out[row].item()


@pytest.mark.parametrize("fn", [ticket_first, ticket_after_computing, ticket_before_a_read_of_values])
def test_no_two_threads_are_given_one_row(fn, device):
    state, out, x = make_state(), torch.zeros(10, device=device), torch.ones((), device=device)
    compiled = strict(fn)
    for _ in range(5):
        pause.actions = [lambda: fn(state, out, x)]
        compiled(state, out, x)
    assert (state.count, out.tolist()) == (10, [1] * 10)
    assert fulmen.cache_misses(compiled) == 2


def test_taking_jobs_does_not_keep_recompiling():
    jobs = collections.deque(range(2, 30))
    compiled = strict(lambda x: x * jobs.popleft())
    assert [compiled(torch.ones(())).item() for _ in range(28)] == list(range(2, 30))
    assert fulmen.cache_misses(compiled) == 2


def test_threads_store_their_own_results():
    results = [None, None]

    def program(x, i):
        results[i] = pause(x) + 1

    compiled = strict(program)
    for _ in range(2):
        results[:] = None, None
        pause.actions = [lambda: results.__setitem__(1, "theirs")]
        compiled(torch.zeros(()), 0)
        assert results == [1, "theirs"]


@pytest.mark.parametrize("update", [count, take_a_ticket])
def test_calls_that_share_a_counter_overlap(update):
    def program(state, x):
        update(state)
        return pause(x)

    compiled, state, x = strict(program), make_state(), torch.ones(2)
    for _ in range(3):
        compiled(state, x)
    hits = fulmen.cache_hits(compiled)
    pause.actions = [lambda: compiled(state, x)]
    compiled(state, x)
    assert (state.count, fulmen.cache_hits(compiled)) == (5, hits + 2)


def test_a_counter_does_not_run_ahead_of_the_tensor_that_it_announces():
    def program(state, x):
        x += pause(x)
        take_a_ticket(state)

    compiled, state, x, seen = strict(program), make_state(), torch.ones(()), []
    for _ in range(4):
        pause.actions = [lambda: seen.append(state.count)]
        compiled(state, x)
    assert seen == [0, 1, 2, 3]


def test_a_call_that_raises_takes_one_job():
    jobs, table = collections.deque([0, 1, 0, 9, 1]), torch.arange(2)
    compiled = strict(lambda index: table[index + jobs.popleft()])
    for _ in range(3):
        compiled(torch.tensor([0]))
    with pytest.raises(IndexError):
        compiled(torch.tensor([0]))
    assert list(jobs) == [1]


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_after_a_large_write_is_not_lost(update):
    def program(state, x):
        x += pause(x[0]) * 0 + 1
        return update(state)

    compiled, results = strict(program), []
    mine, theirs, x = make_state(), make_state(), torch.zeros(1 << 19)
    for _ in range(4):
        pause.actions = [lambda: results.append(update(mine))]
        results.append(compiled(mine, x))
    assert results == [update(theirs) for _ in range(8)]
    assert (summary(mine), x.unique().tolist()) == (summary(theirs), [4])


@pytest.mark.parametrize("ending", ["falls back", "raises", "fails in a segment"])
@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_another_thread_never_draws_the_same_numbers_twice(ending):
    def program(x, index):
        y = pause(torch.rand(2) + x)
        if ending == "fails in a segment":
            return y[index]
        y.sum().item()
        return time.time() if ending == "falls back" else {}["missing"]

    compiled, drawn = fulmen.jit(program), []
    for _ in range(3):
        pause.actions = [lambda: drawn.extend(torch.rand(4).tolist())]
        with contextlib.suppress(KeyError, IndexError):
            compiled(torch.zeros(2), torch.tensor([5]))
        drawn.extend(torch.rand(8).tolist())
    assert len(set(drawn)) == len(drawn) == 36


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
@pytest.mark.parametrize("draw", [lambda: torch.rand(2), random.random, numpy.random.random])
def test_a_thread_that_waits_for_input_and_draws_nothing_changes_no_numbers(draw):
    """As in a notebook, whose threads wait on sockets and wake now and then."""

    def program(x):
        y = x + draw()
        y.sum().item()
        return pause(y) + {}["missing"]

    def numbers(function):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        with pytest.raises(KeyError):
            function(torch.zeros(2))
        return torch.as_tensor(draw()).tolist()

    ours, theirs = socket.socketpair()
    echo = threading.Thread(target=lambda: [theirs.send(byte) for byte in iter(lambda: theirs.recv(1), b"")])
    with ours, theirs:
        echo.start()
        want = numbers(program)
        pause.actions = [lambda: (ours.send(b"?"), ours.recv(1))] * 2
        got = numbers(fulmen.jit(program))
        ours.shutdown(socket.SHUT_WR)
        echo.join()
    assert got == want


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_a_call_that_has_written_keeps_what_it_read_when_it_falls_back():
    def program(state, x):
        step = state.table["step"]
        x += pause(x[0]) * 0 + step
        x[0].item()
        return step, time.time() > 0, state.table["step"]

    state, x = make_state(), torch.zeros(1 << 19)
    state.table["step"] = 1
    pause.actions = [lambda: state.table.update(step=5)]
    assert (fulmen.jit(program)(state, x), x.unique().tolist()) == ((1, True, 5), [1])
