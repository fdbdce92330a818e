"""A write to part of an input reads and writes that part alone."""

import random
import threading
import time

import pytest
import torch

import fulmen
from allocations import peak_bytes
from checks import assert_same, check, kernel_count, library_calls, strict

ROWS, COLUMNS = 4096, 48


def add_to_row(out, x, i, index):
    out[i] += x


def assign_rows(out, x, i, index):
    out[i : i + 2] = x.sin()


def through_nested_views(out, x, i, index):
    out.view(-1, 2, COLUMNS).transpose(0, 1)[0, i // 2][::3].mul_(0.5).add_(x[::3])


def to_a_column_of_the_transpose(out, x, i, index):
    out.t()[:, i] -= x


def several_times(out, x, i, index):
    out[i] += x
    out[i + 1] = out[i] * 2
    out[i, ::2] = out[i + 1, 1::2]


def swap_rows(out, x, i, index):
    old = out[i].clone()
    out[i] = out[i + 1] + x
    out[i + 1] = old
    return old + 1


def read_by_a_library(out, x, i, index):
    before = out[i : i + 2] @ x
    out[i] += x
    return before + out[i : i + 2] @ x


def add_at_indices(out, x, i, index):
    out[index] += x


def index_add(out, x, i, index):
    out.index_add_(0, index, x.expand(2, -1))


def index_copy(out, x, i, index):
    out.index_copy_(0, index[:1], x[None].cos())
    out.index_copy_(0, index[1:], x[None] + 1)


def index_fill(out, x, i, index):
    out.index_fill_(0, index - ROWS, 3.0)


def index_put_on_a_view(out, x, i, index):
    out.view(-1).index_put_((index * COLUMNS + 5,), x[:2], accumulate=True)


def scatter_number(out, x, i, index):
    out.scatter_(0, index[:1, None].expand(1, COLUMNS), 7.0)


def scatter_add(out, x, i, index):
    out.scatter_add_(0, index[:1, None].expand(1, COLUMNS), x[None])


def put(out, x, i, index):
    out.put_(index * COLUMNS, x[:2], accumulate=True)


def mask_a_row(out, x, i, index):
    out[i].masked_fill_(x > 0, 2.0)


def mask_rows(out, x, i, index):
    out.masked_fill_((torch.arange(len(out), device=out.device) == index[0])[:, None], 2.0)


def through_data(out, x, i, index):
    with torch.no_grad():
        out.data[i] += x


def into_an_out_argument(out, x, i, index):
    torch.add(out[i + 1], x, out=out[i])


def through_an_opaque_view(out, x, i, index):
    out.unfold(1, 2, 4).index_add_(0, index, x[:24].view(12, 2).expand(2, 12, 2))


WRITES = [
    add_to_row,
    assign_rows,
    through_nested_views,
    to_a_column_of_the_transpose,
    several_times,
    swap_rows,
    read_by_a_library,
    add_at_indices,
    index_add,
    index_copy,
    index_fill,
    index_put_on_a_view,
    scatter_number,
    scatter_add,
    put,
    mask_a_row,
    mask_rows,
    through_data,
    into_an_out_argument,
]


def settled_peak(call, device):
    """The call that captures a CUDA graph also allocates workspaces."""
    return min(peak_bytes(call, device) for _ in range(3))


def arguments(out, i):
    return out, torch.linspace(-1, 1, COLUMNS, device=out.device), i, torch.tensor([i, i + 1], device=out.device)


@pytest.mark.parametrize("fn", WRITES)
def test_a_write_gives_eagers_values_and_copies_no_buffer(fn, device):
    compiled = strict(fn)
    mine = torch.randn(ROWS, COLUMNS, device=device)
    theirs = mine.clone()
    for i in (2, 2, 6, 10, 2):  # The position becomes symbolic.
        assert_same(compiled(*arguments(mine, i)), fn(*arguments(theirs, i)))
        assert_same(mine, theirs)
    given = arguments(mine, 4)
    assert settled_peak(lambda: compiled(*given), device) < mine.nbytes // 2


@pytest.mark.parametrize("fn", WRITES)
def test_a_write_without_generated_kernels(fn, device):
    check(fn, *arguments(torch.randn(ROWS, COLUMNS, device=device), 2), executors=["torch"])


@torch.library.custom_op("partial_writes::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    meanwhile.action()
    return x.clone()


meanwhile.register_fake(torch.empty_like)


@pytest.mark.parametrize("ending", ["returns", "raises", "falls back"])
@pytest.mark.parametrize("fn", [*WRITES, through_an_opaque_view])
@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_a_row_that_is_written_meanwhile_survives(fn, ending, device):
    """Also when the call is undone, to be repeated by eager."""

    def program(out, x, i, index):
        fn(out, x, i, index)
        y = meanwhile(out[i])
        if ending == "falls back":
            y.sum().item()
            time.time()

    def write_another_row():
        nonlocal writes
        writes += 1
        mine[-1] += 1
        if ending == "raises":
            raise KeyError

    mine, writes = torch.zeros(ROWS, COLUMNS, device=device), 0
    theirs = mine.clone()
    meanwhile.action = write_another_row
    compiled = fulmen.jit(program, fullgraph=ending != "falls back")
    for _ in range(2):
        if ending == "raises":
            with pytest.raises(KeyError):
                compiled(*arguments(mine, 2))
        else:
            compiled(*arguments(mine, 2))
        fn(*arguments(theirs, 2))
        theirs[-1] = writes
        assert_same(mine, theirs)


def test_an_update_of_a_row_is_one_kernel(device):
    compiled = check(add_to_row, *arguments(torch.randn(ROWS, COLUMNS, device=device), 2))
    assert kernel_count(compiled) == 1
    assert not library_calls(fulmen.last_traces(compiled)[-1])


def test_an_update_by_a_transposed_tensor_of_any_size(device):
    def fn(out, x):
        out[1:] += x.t()

    compiled = strict(fn, cache="symbolic values")
    for rows, columns in ((301, 259), (130, 517)):
        mine, x = torch.randn(rows + 1, columns, device=device), torch.randn(columns, rows, device=device)
        theirs = mine.clone()
        compiled(mine, x)
        fn(theirs, x)
        assert_same(mine, theirs)


@pytest.mark.parametrize("fn", [add_to_row, add_at_indices, scatter_add])
def test_threads_keep_their_rows(fn, device):
    out, compiled = torch.zeros(ROWS, COLUMNS, device=device), strict(fn)
    want = out.clone()

    def work(function, target, i):
        given = arguments(target, i)
        for _ in range(100):
            function(*given)

    threads = [threading.Thread(target=work, args=(compiled, out, i)) for i in range(0, 8, 2)]
    for thread in threads:
        thread.start()
    for i, thread in enumerate(threads):
        work(fn, want, 2 * i)
        thread.join()
    assert_same(out, want)


@pytest.mark.parametrize("fn", [add_at_indices, index_add, index_copy, scatter_add])
def test_a_bad_index_changes_what_it_does_in_eager(fn):
    compiled, mine = strict(fn), torch.zeros(1 << 14, COLUMNS)
    compiled(*arguments(mine, 2))
    theirs = mine.clone()
    for function, out in ((compiled, mine), (fn, theirs)):
        out, x, i, _ = arguments(out, 2)
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            function(out, x, i, torch.tensor([1 << 20, 1 << 20] if fn is scatter_add else [3, 1 << 20]))
    assert_same(mine, theirs)


def test_backward_sees_a_part_as_it_was(device):
    def fn(x, state):
        y = x * state[1].clone()
        state[1] += 1
        z = x * state[1].exp()
        state[1:3] *= 2
        return y.sin() + z

    check(fn, torch.randn(4, device=device, requires_grad=True), torch.randn(5, 4, device=device))


def read_before(x, state):
    y = x * state[1].clone()
    state[1] += 1
    return y.sin()


def read_after(x, state):
    state[1] += 1
    return (x * state[1].clone()).sin()


def multiplied_after(x, state):
    state[1:3] = x.detach()
    return (state[1:3] @ x).sin()


@pytest.mark.parametrize("fn", [read_before, read_after, multiplied_after])
def test_backward_keeps_only_the_part_that_it_reads(fn, device):
    x, state = torch.randn(COLUMNS, device=device, requires_grad=True), torch.randn(ROWS, COLUMNS, device=device) / 8
    compiled = check(fn, x, state, cuda_graphs=False)
    assert settled_peak(lambda: compiled(x, state), device) < state.nbytes // 2

    def second_derivative(function):
        [first] = torch.autograd.grad(function(x, state.clone()).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    assert_same(second_derivative(compiled), second_derivative(fn))


def test_a_row_of_a_parameter_is_written_without_a_gradient(device):
    def fn(weight, x):
        with torch.no_grad():
            weight[1] = x
        return (weight * weight).sum(0)

    check(fn, torch.randn(3, 4, device=device, requires_grad=True), torch.randn(4, device=device))


def test_a_custom_operator_writes_to_the_input_itself(device):
    addresses = []

    @torch.library.custom_op(f"partial_writes::store_{device}", mutates_args=["cache"])
    def store(x: torch.Tensor, cache: torch.Tensor) -> None:
        addresses.append(cache.data_ptr())
        cache[0] = x

    def fn(x, cache):
        store(x * 2, cache)
        return cache[0] + 1

    cache, compiled = torch.zeros(4, 3, device=device), strict(fn)
    for _ in range(2):
        assert compiled(torch.ones(3, device=device), cache).tolist() == [3] * 3
    assert addresses == [cache.data_ptr()] * 2


def random_view(rng):
    row, column = rng.randrange(4), rng.randrange(4)
    return rng.choice(
        [
            lambda t: t[row],
            lambda t: t[:, column],
            lambda t: t.t()[column],
            lambda t: t.view(-1)[row : row + 10 : 3],
            lambda t: t.diagonal(),
        ]
    )


def random_step(rng):
    first, second, a, b = random_view(rng), random_view(rng), rng.randrange(2), rng.randrange(2)
    return rng.choice(
        [
            lambda buffers, values, index: values.append(first(buffers[a]).clone()),
            lambda buffers, values, index: values.append(first(buffers[a]) * values[-1]),
            lambda buffers, values, index: values.append(buffers[a] @ values[0]),
            lambda buffers, values, index: values.append(buffers[a].sum(0) + values[-1]),
            lambda buffers, values, index: values.append(buffers[a][index][0]),
            lambda buffers, values, index: first(buffers[a]).add_(values[-1]),
            lambda buffers, values, index: first(buffers[a]).copy_(values[len(values) // 2]),
            lambda buffers, values, index: first(buffers[a]).copy_(second(buffers[b]).clone()),
            lambda buffers, values, index: first(buffers[a]).sub_(second(buffers[b]) * 0.5),
            lambda buffers, values, index: buffers[a].index_add_(b, index, values[-1].unsqueeze(b)),
            lambda buffers, values, index: buffers[a].index_copy_(0, index, values[-1][None] + 1),
            lambda buffers, values, index: first(buffers[a]).index_fill_(0, index, 0.25),
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_reads_and_writes(seed, device):
    rng = random.Random(seed)
    steps = [random_step(rng) for _ in range(10)]

    def fn(first, second, x, index):
        values = [x]
        for step in steps:
            step((first, second), values, index)
        return [value + 1 for value in values[::2]]

    first, second = torch.randn(4, 4, device=device), torch.randn(4, 4, device=device)
    check(fn, first, second, torch.randn(4, device=device), torch.tensor([seed % 4], device=device))


@pytest.mark.parametrize("method", ["index_add_", "index_copy_", "scatter_add_"])
def test_backward_notices_a_write_that_pytorch_made_to_a_view(method, device):
    x, state = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    loss = (x * state).sum()
    strict(lambda state, index: getattr(state[1:], method)(0, index, x.detach()[:2] * 2))(state, x.long()[:2].cumsum(0))
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
