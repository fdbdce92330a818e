"""The passes that prepare a trace for fusion are logged one by one, and each trace can be executed."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, names, strict
from fulmen._ops import primitives


def passes(traces):
    return [trace._segments[0].provenance.partition(" (took")[0] for trace in traces]


def first_with(name, traces):
    return next(pass_name for pass_name, trace in zip(passes(traces), traces, strict=True) if name in names(trace))


def updates(cache, position, x):
    cache.index_copy_(0, position, x[:1, :8].sin())
    cache[3, 2:] += 1
    return (x[0] * 2,)


def reductions(cache, position, x):
    return x.sum(), x.amax(0)


@pytest.mark.parametrize(
    ("fn", "cache", "op", "name"),
    [
        (updates, "constant values", "commit", "placement of updates"),
        (reductions, "symbolic values", "pieces", "splitting of large ops"),
    ],
    ids=["updates", "reductions"],
)
def test_each_rewrite_shows_under_its_own_name(fn, cache, op, name, device):
    def arguments():
        torch.manual_seed(0)
        return torch.randn(5, 8).to(device), torch.tensor([2]).to(device), torch.rand(100_003, 12).to(device)

    compiled, want_arguments = strict(fn, cache=cache), arguments()
    want = fn(*want_arguments)
    assert_same(compiled(*arguments()), want)
    traces = fulmen.last_traces(compiled)
    assert first_with(op, traces) == name
    assert passes(traces)[-1] == "fusion" and len(set(passes(traces))) == len(traces)
    assert set(passes(traces)) <= fulmen.explain(compiled).pass_seconds.keys()
    for trace in traces[1:]:
        given = arguments()
        inputs = [dict(zip(("cache", "position", "x"), given, strict=True))[arg.name] for arg in trace.args]
        assert_same((tuple(trace.python_callable()(*inputs)), given), (want, want_arguments))


def test_segments_and_backward_have_the_same_passes():
    def fn(x):
        y = x.sin()
        return y.cos() if y.sum() > 0 else y

    compiled = strict(fn)
    compiled(torch.ones(3, requires_grad=True)).sum().backward()
    forward, backward = fulmen.last_traces(compiled), fulmen.last_backward_traces(compiled)
    assert passes(forward)[1 - len(backward) :] == passes(backward)[1:]
    for trace, name in zip(forward, passes(forward), strict=True):
        assert [segment.provenance.startswith(name) for segment in trace._segments] == [True, True]


@pytest.mark.parametrize("padding", [-1, 3])
def test_sorted_embedding_gradients_run_on_pytorch_too(padding):
    indices, summands = torch.randint(9, (200,)), torch.randn(200, 8)
    table, addend = torch.zeros(12, 8, requires_grad=True), torch.randn(12, 8)
    F.embedding(indices, table, padding if padding >= 0 else None).backward(summands)
    keys, order, starts = primitives.sort_lookups(indices, 12, padding)
    chunk_sums = primitives.sum_chunks(summands, order, keys, length=64)
    assert_same(primitives.sum_rows(summands, order, starts, chunk_sums, addend), table.grad + addend)
