"""Cross-entropy stores no log-softmax, and large logits that are not returned are never whole."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from allocations import peak_bytes, saved_storages
from checks import assert_same, check, gradients, products, strict

# The smallest logits that are chunked, and only in two.
ROWS, CLASSES, WIDTH = 2048, 8192, 8


def labels_for(shape, classes, device):
    labels = torch.randint(classes, shape, device=device)
    labels.view(-1)[::5] = -100
    return labels


def backward_trace(compiled):
    return fulmen.last_backward_traces(compiled)[-1]


def reads_of(trace, tensor):
    """How many kernels read a tensor of this shape."""
    shape = str(list(tensor.shape))
    names = re.findall(rf'(\w+): "\S+ \w+{re.escape(shape)}"', str(trace))
    calls = re.findall(r"^  [^#]*= \w+_fusion\d+\((.*?)\)", str(trace), re.MULTILINE)
    return sum(any(name in call.split(", ") for name in names) for call in calls)


def is_chunked(compiled):
    return len(products(fulmen.last_traces(compiled)[-1])) > 1 and not products(backward_trace(compiled))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0.0), (True, 0.0), (False, 0.2), (True, 0.2)])
def test_options(device, reduction, weighted, smoothing):
    def fn(logits, labels, weights):
        return F.cross_entropy(logits, labels, weights, reduction=reduction, label_smoothing=smoothing)

    logits = torch.randn(10, 33, device=device, requires_grad=True)
    compiled = check(fn, logits, labels_for((10,), 33, device), torch.rand(33, device=device) if weighted else None)
    assert reads_of(backward_trace(compiled), logits) == 1
    logits = logits.detach().requires_grad_()
    none_counts = torch.full((10,), -100, device=device)
    got, want = (f(logits, none_counts, torch.ones(33, device=device) if weighted else None) for f in (compiled, fn))
    assert_same([got, gradients(got, logits)], [want, gradients(want, logits)])


def as_transformers(logits, labels):
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, logits.size(-1)), shifted.view(-1))


def with_shifted_logits(logits, labels):
    return F.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / 1000


def with_classes_second(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels)


def as_two_steps(logits, labels):
    return F.nll_loss(F.log_softmax(logits, -1).float().flatten(0, 1), labels.flatten())


def as_litgpt(logits, labels):
    pairs = zip(logits.flatten(0, 1).split(128), labels.flatten().split(128), strict=True)
    losses = [F.cross_entropy(part, wanted, reduction="none") for part, wanted in pairs]
    return torch.cat(losses).sum() / (labels != -100).sum()


def with_a_mask_and_a_soft_cap(logits, labels):
    losses = F.cross_entropy(3 * torch.tanh(logits / 3).flatten(0, 1), labels.flatten(), reduction="none")
    mask = labels % 3 != 0
    return (losses.view_as(labels) * mask).sum() / mask.sum()


def with_weights_and_smoothing(logits, labels):
    weights = torch.linspace(0.5, 2, logits.size(-1), device=logits.device)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten().abs(), weights, ignore_index=100, label_smoothing=0.1)


SPELLINGS = [
    as_transformers,
    with_shifted_logits,
    with_classes_second,
    as_two_steps,
    as_litgpt,
    with_a_mask_and_a_soft_cap,
    with_weights_and_smoothing,
]


@pytest.fixture
def operands(device):
    """Features, a weight, a bias and labels."""
    shapes = [(2, ROWS // 2 + 1, WIDTH), (CLASSES, WIDTH), (CLASSES,)]
    floats = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    return *floats, labels_for(shapes[0][:2], CLASSES, device)


def assert_agrees(compiled, fn, *args, dtype=None):
    """Gradients of a mean over many rows are small, so they are compared in proportion to the largest."""
    got, want = compiled(*args), fn(*args)
    assert_same(got, want, dtype=dtype)
    for mine, theirs in zip(gradients(got, args), gradients(want, args), strict=True):
        assert (mine is None) == (theirs is None)
        if mine is not None:
            scale = theirs.abs().max().clamp(min=1e-30)
            assert_same(mine / scale, theirs / scale, strides=False, dtype=dtype)


def projected(loss):
    return lambda x, weight, bias, labels: loss(F.linear(x, weight, bias), labels)


@pytest.mark.parametrize("loss", SPELLINGS)
@pytest.mark.usefixtures("library_products")
def test_logits_that_are_not_returned_are_chunked(operands, loss):
    compiled = strict(projected(loss))
    assert_agrees(compiled, projected(loss), *operands)
    assert products(fulmen.last_traces(compiled)[-1]) == ["linear", "mm", "mm", "linear", "mm", "addmm"]
    assert not products(backward_trace(compiled))


@pytest.mark.parametrize("loss", SPELLINGS)
def test_logits_that_are_returned_are_all_that_is_saved(device, loss):
    def fn(x, weight, labels):
        logits = F.linear(x, weight)
        return loss(logits.float(), labels), logits

    x, weight = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in ((2, 160, 4), (200, 4)))
    args = x, weight, labels_for((2, 160), 200, device)
    compiled = strict(fn)
    assert_agrees(compiled, fn, *args, dtype=torch.bfloat16)
    *small, largest = sorted(saved_storages(lambda: compiled(*args)))
    assert largest <= 2 * 160 * 200 * 2 and sum(small) < largest / 4


def test_chunks_lower_the_peak_with_and_without_gradients(device):
    head, x = nn.Linear(WIDTH, CLASSES // 2, device=device), torch.randn(4 * ROWS, WIDTH, device=device)
    labels = labels_for((4 * ROWS,), CLASSES // 2, device)
    compiled = strict(lambda: F.cross_entropy(head(x), labels), cuda_graphs=False)
    chunk_bytes = 4 * len(x) * head.out_features / 8
    for call, chunks in ((lambda: compiled().backward(), 2), (torch.no_grad()(compiled), 1)):
        call()
        assert peak_bytes(call, device) < (chunks + 0.2) * chunk_bytes


def by_matmul(x, weight, bias, labels):
    return as_transformers(x @ weight.t() + bias, labels)


def by_addmm(x, weight, bias, labels):
    return F.cross_entropy(torch.addmm(bias, x.flatten(0, 1), weight.t().contiguous()), labels.flatten())


def with_a_tied_weight(x, weight, bias, labels):
    return as_transformers(F.linear(x + F.embedding(labels.abs(), weight), weight), labels)


def in_pieces(x, weight, bias, labels):
    pairs = zip(x.split(400, 1), labels.split(400, 1), strict=True)
    losses = [F.cross_entropy(F.linear(a, weight).flatten(0, 1), b.flatten(), reduction="none") for a, b in pairs]
    return torch.cat(losses).mean()


def unreduced_and_frozen(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight.detach()).transpose(1, 2), labels, reduction="none")


@pytest.mark.parametrize("fn", [by_matmul, by_addmm, with_a_tied_weight, in_pieces, unreduced_and_frozen])
def test_projections(operands, fn):
    compiled = strict(fn)
    assert_agrees(compiled, fn, *operands)
    assert is_chunked(compiled)


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.usefixtures("library_products")
def test_frozen_operands_cost_no_product(operands, frozen):
    operands[frozen].requires_grad_(False)
    compiled = strict(projected(as_transformers))
    assert_agrees(compiled, projected(as_transformers), *operands)
    assert len(products(fulmen.last_traces(compiled)[-1])) == 4 and is_chunked(compiled)


@pytest.mark.usefixtures("library_products")
def test_rows_that_count_in_unknown_ways_are_not_chunked(operands):
    def focal(logits, labels):
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return (losses * (1 - torch.exp(-losses))).mean()

    compiled = strict(projected(focal))
    assert_agrees(compiled, projected(focal), *operands)
    assert products(fulmen.last_traces(compiled)[-1]) == ["linear"]


def test_autocast(operands, device):
    fn = torch.autocast(device, torch.bfloat16)(projected(as_litgpt))
    compiled = strict(fn)
    assert_agrees(compiled, fn, *operands, dtype=torch.bfloat16)
    assert is_chunked(compiled)


def test_symbolic_rows(operands):
    x, weight, bias, labels = operands
    fn = projected(with_shifted_logits)
    compiled = strict(fn, cache="symbolic values")
    for length in (x.size(1), 77, 3):
        assert_agrees(compiled, fn, x[:, :length].clone(), weight, bias, labels[:, :length].clone())
    assert fulmen.cache_misses(compiled) == 1 and is_chunked(compiled)


@pytest.mark.parametrize("loss", [as_transformers, as_litgpt])
@pytest.mark.usefixtures("library_products")
def test_a_step_that_runs_its_own_backward(operands, loss):
    def step(*args):
        total = projected(loss)(*args)
        return total.detach(), [1000 * grad for grad in torch.autograd.grad(total, args[:3])]

    compiled = strict(step)
    assert_same(compiled(*operands), step(*operands), strides=False)
    assert products(fulmen.last_traces(compiled)[-1]) == ["linear", "mm", "mm", "linear", "mm", "addmm"]


def test_second_backward_and_second_derivative(operands):
    def run(f):
        loss = f(*operands) * 1000
        first = torch.autograd.grad(loss, operands[:3], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, operands[2], create_graph=True)
        return first, torch.autograd.grad(loss, operands[:3], retain_graph=True), gradients(slope, operands[2])

    fn = projected(as_transformers)
    assert_same(run(strict(fn)), run(fn), strides=False)


def test_no_gradient_where_no_row_counts_even_for_an_infinite_cotangent(operands):
    *floats, labels = operands
    loss = strict(projected(with_shifted_logits))(*floats, torch.full_like(labels, -100))
    assert not any(grad.any() for grad in torch.autograd.grad(loss / 0, floats))


def test_a_label_out_of_range_raises_as_in_eager():
    x, weight, labels = torch.randn(ROWS, WIDTH), torch.randn(CLASSES, WIDTH), labels_for((ROWS,), CLASSES, "cpu")
    compiled = strict(lambda x: F.cross_entropy(F.linear(x, weight), labels))
    compiled(x.requires_grad_())
    labels[-1] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x)


def test_overwriting_small_logits_before_backward_is_harmless(device):
    def run(f):
        x = torch.arange(12.0, device=device).view(3, 4).requires_grad_()
        logits = x * 0.5
        loss = f(logits, torch.tensor([0, 3, 1], device=device))
        logits.detach().zero_()
        return torch.autograd.grad(loss, x)

    assert_same(run(strict(F.cross_entropy)), run(F.cross_entropy))


def test_large_logits_that_come_in_are_not_copied(device):
    logits = torch.randn(ROWS + 1, CLASSES, device=device, requires_grad=True)
    compiled, labels = strict(F.cross_entropy), labels_for((ROWS + 1,), CLASSES, device)
    assert_agrees(compiled, F.cross_entropy, logits, labels)
    assert peak_bytes(lambda: compiled(logits, labels), device) < logits.nbytes / 100


def test_the_printed_trace_runs():
    logits, labels = torch.randn(6, 5), labels_for((6,), 5, "cpu")
    compiled = strict(lambda logits, labels: F.cross_entropy(logits, labels, label_smoothing=0.1))
    want = compiled(logits, labels)
    (trace,) = (trace for trace in fulmen.last_traces(compiled) if "fusion of losses" in str(trace))
    assert_same(trace.python_callable()(logits, labels), [want])
