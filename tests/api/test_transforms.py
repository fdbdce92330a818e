import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
import fulmen.torch as ltorch
from checks import assert_same, duplicate, gradients, kernel_count, names, strict
from fulmen.core import prims
from fulmen.core.proxies import variableify
from fulmen.core.trace import TraceTag, from_trace, tracectx
from fulmen.core.transforms import (
    TOPOSORT_ORDER,
    VISIT_TYPE,
    add_transform,
    bsym_list_to_dag,
    insert_inplace,
    replace_inplace,
    toposort_bsym_dag,
    visitor_transform,
)
from fulmen.core.vjp_utils import get_saved_for_backward_tensors


class Edit(fulmen.Transform):
    def __init__(self, edit):
        self.edit = edit

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        return prologue, self.edit(computation), epilogue


class EditLate(fulmen.Transform):
    def __init__(self, edit):
        self.transform_trace_post_optimization = edit


def replacing(sym, by):
    return Edit(lambda trace: visitor_transform(trace, lambda b: by(*b.args) if b.sym == sym else None))


def agrees(fn, reference, transform, *args, **options):
    compiled = strict(fn, transforms=[transform], **options)
    for _ in range(2):
        mine, theirs = duplicate(args), duplicate(args)
        got, want = compiled(*mine), reference(*theirs)
        assert_same((got, mine), (want, theirs), strides=False)
        assert_same(gradients(got, mine), gradients(want, theirs), strides=False)
    assert fulmen.cache_misses(compiled) == 1
    return compiled


def by_from_bsym(trace):
    new = from_trace(trace)
    new.bound_symbols = [b.from_bsym(sym=ltorch.tanh) if b.sym == ltorch.relu else b for b in trace.bound_symbols]
    return new


def by_swapping(trace):
    new, swaps = from_trace(trace), {}
    for b in trace.bound_symbols:
        b = b.from_bsym_swap_proxies(swaps)
        if b.sym == ltorch.relu:
            with tracectx(new):
                swaps[variableify(b.output)] = torch.tanh(b.args[0])
        else:
            new.bound_symbols.append(b)
    return new


def by_visiting(trace):
    def visit(b):
        if b.sym != ltorch.relu:
            return VISIT_TYPE.NO_OP
        2 * (2 * b.args[0]).sigmoid() - 1
        return VISIT_TYPE.REPLACE

    return visitor_transform(trace, visit)


def by_binding(trace):
    for i, b in enumerate(trace.bound_symbols):
        if b.sym == ltorch.relu:
            trace.bound_symbols[i] = prims.tanh.bind(b.args[0], output=b.output)
    return trace


def in_place(trace):
    for i in reversed(range(len(trace.bound_symbols))):
        if trace.bound_symbols[i].sym.name == "relu":
            replace_inplace(trace, i, lambda b: b.args[0].tanh())
    return trace


@pytest.mark.parametrize("edit", [by_from_bsym, by_swapping, by_visiting, by_binding, in_place])
@pytest.mark.parametrize("cache", [None, "symbolic values"])
def test_each_way_to_replace_an_op_gives_its_gradient(edit, cache, device):
    def fn(x, w, act=torch.relu):
        return act(act(x @ w).cumsum(1) * 2).transpose(0, 1)

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 4), (4, 5)))
    compiled = agrees(fn, lambda x, w: fn(x, w, torch.tanh), Edit(edit), x, w, cache=cache)
    assert kernel_count(compiled) == 1
    assert "Edit" in fulmen.last_traces(compiled)[2].python()
    if cache:
        x = torch.randn(7, 2, 4, device=device, requires_grad=True)
        assert_same(compiled(x, w), fn(x, w, torch.tanh))
        assert fulmen.cache_misses(compiled) == 1


def test_in_place_ops_show_as_their_plain_forms_and_inputs_are_still_written():
    def fn(x, act=torch.relu_):
        act(x[0])
        return x.t(), x + 1

    compiled = agrees(fn, lambda x: fn(x, torch.tanh_), Edit(by_from_bsym), torch.randn(2, 3))
    x = torch.randn(2, 3)
    assert compiled(x)[0].data_ptr() == x.data_ptr()


def test_a_transform_sees_every_segment_and_views_among_the_results():
    def fn(x, act=torch.relu):
        y = act(x)
        return act(y - 1).t() if y.sum() < 100 else y

    agrees(fn, lambda x: fn(x, torch.tanh), Edit(by_from_bsym), torch.randn(3, 3, requires_grad=True))
    agrees(
        lambda x: (x * 2).t(), lambda x: (x * 2).flip(0), replacing(ltorch.t, lambda x: x.flip(0)), torch.randn(3, 3)
    )


def test_later_ops_follow_a_change_of_shape_or_dtype():
    def fn(x, act=torch.relu):
        return (act(x) * 3).softmax(-1).sum(0)

    def other(x):
        return torch.cat([x, x + 1], 1).double()

    agrees(fn, lambda x: fn(x, other), replacing(ltorch.relu, other), torch.randn(3, 4, requires_grad=True))


def test_a_new_op_gets_no_gradient_where_the_old_one_had_none():
    def fn(x, act=torch.relu):
        with torch.no_grad():
            y = act(x)
        return y * x, y

    for edit in (by_swapping, by_visiting, by_from_bsym):
        agrees(fn, lambda x: fn(x, torch.tanh), Edit(edit), torch.randn(4, requires_grad=True))


def test_a_real_tensor_in_a_trace_stays_live_and_gets_its_gradient():
    scale = nn.Parameter(torch.full((4,), 2.0))
    compiled = strict(lambda x: x.relu().cumsum(0), transforms=[replacing(ltorch.relu, lambda x: x * (scale + 1))])
    x = torch.randn(4)
    for _ in range(2):
        got, want = compiled(x), (x * (scale + 1)).cumsum(0)
        assert_same((got, gradients(got, scale)), (want, gradients(want, scale)))
        scale.data.add_(1)


def test_a_factory_in_a_transform_is_recorded_and_not_frozen():
    noisy = replacing(ltorch.relu, lambda x: x + torch.rand(x.shape, device=x.device) + torch.tensor([1.0, 2.0]))
    compiled = strict(torch.relu, transforms=[noisy])
    for seed in (1, 2):
        torch.manual_seed(seed)
        got = compiled(torch.zeros(2))
        torch.manual_seed(seed)
        assert_same(got, torch.rand(2) + torch.tensor([1.0, 2.0]))


def test_results_share_memory_only_where_they_did():
    table = torch.ones(3)
    for by in (lambda x: x, lambda x: table):
        x = torch.ones(3)
        a, b = strict(lambda x: (x.relu(), x.relu()), transforms=[replacing(ltorch.relu, by)])(x)
        assert len({t.data_ptr() for t in (a, b, x, table)}) == 4


def drop_first(trace):
    del trace.bound_symbols[0]
    return trace


def return_twice(trace):
    trace.bound_symbols[-1] = prims.python_return.bind(trace.output * 2, output=None)
    return trace


def append_junk(trace):
    trace.bound_symbols.append("print(1)")
    return trace


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (Edit(drop_first), r"t\d+ is used before it is defined, by .*mul"),
        (Edit(return_twice), "returns 2 tensors"),
        (Edit(append_junk), "holds a str"),
        (Edit(lambda trace: None), "returned a NoneType"),
        (replacing(ltorch.relu, lambda x: x[:2]), "mul.*broadcast"),
        (replacing(ltorch.relu, lambda x: x.add_(1)), "writes in place"),
        (EditLate(drop_first), "used before it is defined"),
    ],
)
def test_a_transform_that_breaks_a_trace_is_named(transform, message):
    compiled = fulmen.jit(lambda x: x.relu() * x, transforms=[transform])
    with pytest.raises(
        fulmen.TransformError, match=f"(?s)^{type(transform).__name__} made an invalid trace: .*{message}"
    ):
        compiled(torch.randn(3))


def test_an_error_in_a_transform_reaches_the_caller_and_undoes_the_call():
    def fn(x, log):
        log.append(1)
        x.add_(1)
        try:
            return x * x.sum().item()
        except KeyError:
            return x

    def fail(trace):
        return {}["key"] if "mul" in names(trace) else trace

    x, log = torch.zeros(2), []
    with pytest.raises(KeyError) as caught:
        fulmen.jit(fn, transforms=[Edit(fail)])(x, log)
    assert (log, x.tolist(), caught.value.__notes__) == ([], [0, 0], ["Raised by Edit, while Fulmen was compiling"])


def test_a_call_does_not_run_eagerly_without_its_transform():
    with pytest.raises(fulmen.CaptureError):
        fulmen.jit(lambda x: x.relu().apply_(abs), transforms=[Edit(by_from_bsym)])(torch.ones(1))


def test_late_hooks_get_forward_and_backward_even_once_the_callable_is_gone():
    seen = []

    def double_results(trace):
        first = next(line for line in trace.bound_symbols if line.sym is not prims.unpack_sequence)
        seen.append((trace.tags, len(get_saved_for_backward_tensors(trace)), first.sym.is_fusion))
        if TraceTag.BACKWARD in trace.tags:
            trace.bound_symbols.pop()
            with tracectx(trace):
                prims.python_return([x * 2 for x in trace.output])
        return trace

    x = torch.randn(3, requires_grad=True)
    y = strict(torch.sin, transforms=[EditLate(double_results)])(x)
    gc.collect()
    y.sum().backward()
    assert_same(x.grad, 2 * x.detach().cos())
    assert seen == [({TraceTag.AUGMENTED_FORWARD}, 1, True), ({TraceTag.BACKWARD}, 0, True)]


class KeepsItsModule(fulmen.Transform):
    def transform_module(self, model):
        self.model = model

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        return prologue, by_from_bsym(computation), epilogue


def test_a_transform_that_keeps_its_module_can_be_copied_and_is_freed():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.randn(2)
    compiled = strict(model, transforms=[KeepsItsModule()])
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)), compiled):
        assert fulmen.list_transforms(twin)[0].model is twin
        assert_same(twin(x), model[0](x).tanh())
    alive = weakref.ref(model)
    del model, compiled, twin
    gc.collect()
    assert alive() is None


def test_a_failed_transform_leaves_the_module_as_it_was():
    class Fails(fulmen.Transform):
        def transform_module(self, model):
            model[0].weight.requires_grad_(False)
            model[0].extra = nn.Parameter(torch.ones(1))
            model[0].register_forward_hook(lambda *args: 0)
            model.add_module("more", nn.ReLU())
            raise OSError

    model, x = nn.Sequential(nn.Linear(2, 2)), torch.randn(2)
    before = model(x), list(model.state_dict())
    with pytest.raises(OSError):
        fulmen.jit(model, transforms=[Fails()])
    assert_same((model(x), list(model.state_dict())), before)
    assert model[0].weight.requires_grad and len(model) == 1


def test_transforms_apply_in_order_and_can_be_added():
    first = strict(torch.relu, transforms=[Edit(by_from_bsym)])
    both = add_transform(first, transform=replacing(ltorch.tanh, torch.cos))
    x = torch.randn(3)
    assert_same((first(x), both(x)), (x.tanh(), x.cos()))


@pytest.mark.parametrize("order", TOPOSORT_ORDER)
def test_reordering_keeps_random_ops_and_writes_in_order(order):
    def fn(x):
        a, b = torch.rand(3), torch.rand(3)
        y = x.sin()
        x.add_(a)
        return y - b

    def reorder(trace):
        roots, leaves = bsym_list_to_dag(trace.bound_symbols)
        start = roots if order is TOPOSORT_ORDER.TOP_DOWN else leaves
        trace.bound_symbols = toposort_bsym_dag(start, order, lambda ready: len(ready) - 1)
        return trace

    results = []
    for f in (fn, strict(fn, transforms=[Edit(reorder)])):
        torch.manual_seed(0)
        results.append((f(x := torch.ones(3)), x))
    assert_same(*results)


def test_a_finished_trace_can_be_read_edited_and_run():
    compiled = strict(lambda x, w: F.linear(x, w).relu())
    x, w = torch.randn(2, 3), torch.randn(4, 3)
    compiled(x, w)
    trace = fulmen.last_traces(compiled)[0]
    linear, relu = trace.bound_symbols
    assert linear.args == (*trace.args, None) and relu.args[0] is linear.output and trace.output == (relu.output,)
    assert (relu.output.shape, relu.output.dtype, relu.output.device) == ((2, 4), torch.float32, x.device)
    assert relu.output.device.devicetype == fulmen.devices.DeviceType.CPU and relu.source_filename == __file__
    assert_same(by_from_bsym(trace).python_callable()(x, w), F.linear(x, w).tanh())
    insert_inplace(trace, 1, lambda: linear.output.exp())
    assert "ltorch.exp" in trace.python()
    with pytest.raises(RuntimeError, match="tracectx"):
        relu.output + 1


def test_symbols_show_by_name_once_compiled():
    compiled = strict(lambda x: x.view(-1) * x.shape[0], cache="symbolic values")
    compiled(torch.randn(2, 3))
    trace = fulmen.last_traces(compiled)[0]
    assert (trace.args[0].shape, trace.bound_symbols[1].args[1]) == (("s0", "s1"), "s0")


def test_trace_records_without_running():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    trace = fulmen.trace()(lambda x: layer(x)[:, :1].T / 2, x)
    assert_same(trace.python_callable()(x), layer(x)[:, :1].T.detach() / 2)
