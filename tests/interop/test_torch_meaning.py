"""The back end keeps PyTorch's meaning: of its ops, of writing in place, and of its autograd."""

import copy
import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch_steps import assert_same, check_training, compiled  # noqa: E402

from hotgrad.torch import explain  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("error:hotgrad left"), pytest.mark.usefixtures("each_way")]
LABELS = torch.tensor([1, -100, 0, 5])


def leaves(rows=4):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, 6, generator=generator).double().requires_grad_() for _ in range(2)]


def check(function, sizes=(4,)):
    ours = compiled(function)
    for rows in sizes:
        found = []
        for each in (ours, function):
            inputs = leaves(rows)
            outputs = each(*inputs)
            outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
            total = sum(y.nan_to_num().sin().sum() for y in outputs if y.requires_grad)
            if isinstance(total, torch.Tensor):
                total.backward()
            found.append([*outputs, *inputs, *(x.grad for x in inputs)])
        for place, (mine, theirs) in enumerate(zip(*found, strict=True)):
            assert_same(mine, theirs, f"result {place}")
            assert mine is None or mine.requires_grad == theirs.requires_grad


def written_through_a_view(x, y):
    z = x * y
    z[1:, 2].mul_(3)
    return z.exp()


def with_an_old_name(x, y):
    z = x + y
    before = z * 2
    z.add_(y).relu_()
    return before + z


def partly_without_gradients(x, y):
    z = x * y
    with torch.no_grad():
        scale = z.abs().amax(1, keepdim=True)
        z.mul_(2)
    return z / scale


def partly_under_autocast(x, y):
    whole = (x.detach() * 2).round().float()  # so that bfloat16 holds the products exactly
    with torch.autocast("cpu"):
        product = whole @ whole.T
    return product, product + x @ y.T, whole @ whole.T


def with_autocast_turned_off(x, y):
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        return (x.detach() * 64).round().float() @ (y.detach() * 64).round().float().T


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: -g)


FUNCTIONS = {
    "arithmetic": lambda x, y: (torch.add(x, y, alpha=2) / (3 - y * y).exp(), 2**x, x.clamp(0, 1)),
    "promotion": lambda x, y: (
        (x > 0) + (y > 0),
        (x > 0) * 2.5,
        (x.float() * y[0, 0]).detach(),
        LABELS / 2,
    ),
    "comparing integers": lambda x, y: (LABELS > 0.5, (LABELS == 1).sum(), LABELS.byte() + 200),
    "shapes": lambda x, y: (torch.cat([x, y], 1).split(5, 1)[1].t(), x[None].expand(2, -1, -1) * y),
    "indexing": lambda x, y: (x[LABELS.clamp(0, 3), 1:], y.gather(1, LABELS.abs()[:2, None] % 6)),
    "reductions": lambda x, y: (x.sum(), x.mean(0), y.cumsum(1), y.softmax(0), x.amax(1)),
    "masks": lambda x, y: (x.masked_fill(y > 0, -2), torch.where(x > y, x, 0.5), x.tril(1)),
    "decomposed": lambda x, y: (
        functional.mse_loss(x, y),
        functional.mish(x),
        x.chunk(2, 1)[0] * 2,
    ),
    "left to PyTorch": lambda x, y: torch.sinc((x * y).exp()).cummax(1).values @ y.T,
    "another dtype": lambda x, y: (x.half() * 2).double() + y,
    "ignored rows": lambda x, y: functional.cross_entropy(x * y, LABELS, label_smoothing=0.1),
    "all rows ignored": lambda x, y: functional.cross_entropy(x, LABELS * 0 - 100),
    "detached": lambda x, y: (x.detach() * y, (x * y).detach()),
    "an unused input": lambda x, y: x * y.shape[1],
    "an input as an output": lambda x, y: (x, y.t(), x * y),
    "written through a view": written_through_a_view,
    "an old name": with_an_old_name,
    "partly without gradients": partly_without_gradients,
    "partly under autocast": partly_under_autocast,
    "autocast turned off": with_autocast_turned_off,
    "a constant": lambda x, y: x * torch.tensor([1.0, 2, 3, 4, 5, 6]) + y,
    "a custom gradient": lambda x, y: Reversed.apply(x) * y,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    check(FUNCTIONS[name])


def test_sizes_that_change():
    check(lambda x, y: (x.view(len(x) * 2, 3).tanh() / len(y), y[: len(y) // 2] + 1), (4, 7, 2, 7))


def test_explain_lists_what_stayed():
    explanation = explain(FUNCTIONS["left to PyTorch"], *leaves())
    assert {"sinc", "cummax"} == explanation.in_pytorch.keys()
    assert {"mul", "exp", "matmul"} <= explanation.on_hotgrad.keys()
    assert "sinc (1): hotgrad has no such op" in str(explanation)


def test_tied_weights_and_a_norm_that_is_used_twice():
    torch.manual_seed(0)
    linear, norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
    model = nn.Sequential(linear, nn.ReLU(True), norm, linear, nn.SiLU(True), norm).double()
    batches = [leaves(rows)[0].detach() for rows in (8, 8, 5)]
    check_training(model, batches, lambda model, x: model(x).sin().mean() + model(2 * x).sum())


def test_accumulation_hooks_and_retained_graphs():
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1)).double(), []
    twin = copy.deepcopy(model)
    for each, runner in ((twin, compiled(twin)), (model, model)):
        each[0].weight.register_hook(lambda g: seen.append(g) or 2 * g)
        first, second = (runner(x).sum() for x in leaves())
        first.backward(retain_graph=True)
        (first + second).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.backward()
    assert len(seen) == 4
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


def test_a_weight_that_changes_without_its_version_is_read_again():
    model, x = nn.Conv2d(16, 16, 3).double(), torch.ones(1, 16, 6, 6).double()
    ours = compiled(model)
    with torch.no_grad():
        for _ in range(3):
            model.weight.data.mul_(2)
            assert_same(ours(x), model(x))


def test_a_saved_input_that_changed_raises():
    x, y = (each * 1 for each in leaves())
    product = compiled(lambda x, y: (x.t() @ y).sum())(x, y)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize(
    "copied", [torch.clone, lambda x: x.t().clone().t(), lambda x: x.to(x.dtype, copy=True)]
)
def test_an_input_may_change_once_it_has_been_copied(copied):
    leaf, _ = leaves()
    x = leaf * 1
    total = compiled(lambda x: copied(x).sin().sum())(x)
    x.add_(1)
    total.backward()
    torch.testing.assert_close(leaf.grad, leaf.cos())


def test_writing_to_outputs_and_gradients_corrupts_nothing():
    function = compiled(lambda x, y: ((x + y).exp(), torch.ones(3), x + y))
    for _ in range(2):
        x, y = leaves()
        grown, ones, total = function(x, y)
        assert ones.tolist() == [1, 1, 1]
        loss = grown.sum() + total.sum()
        for output in (grown, ones, total):
            output.detach().zero_()
        loss.backward()
        x.grad.zero_()
        assert_same(y.grad, (x + y).detach().exp() + 1)


def test_outputs_that_share_memory_still_do():
    whole, part = compiled(lambda x: (y := x * 2, y[0]))(torch.ones(2, 2))
    part.zero_()
    assert whole.tolist() == [[0, 0], [2, 2]]


@pytest.mark.parametrize(
    "dropout", [nn.Dropout().eval(), nn.Dropout(0), lambda x: torch.dropout(x, 0.5, False)]
)
def test_an_idle_dropout_gives_its_input_itself(dropout):
    x = torch.ones(3)
    compiled(lambda x: dropout(x).add_(1))(x)
    assert x.tolist() == [2, 2, 2]


def test_an_input_that_is_written_to():
    x, function = torch.ones(3), compiled(lambda x: (x * 2, x.add_(1) * 2))
    assert [y.tolist() for y in (*function(x), x)] == [[2] * 3, [4] * 3, [2] * 3]


def test_an_unused_output_gives_no_gradient():
    x, y = leaves()
    compiled(lambda x, y: (x.sin(), y.sin()))(x, y)[0].sum().backward()
    assert_same(x.grad, x.detach().cos())
    assert y.grad is None


def test_dropout_repeats_under_pytorch_s_seed():
    function = compiled(lambda x: (functional.dropout(x, 0.25), functional.dropout(x, 0.25)))
    x, runs = torch.ones(4000, requires_grad=True), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(function(x))
    assert runs[0][0].equal(runs[1][0])
    assert not runs[0][0].equal(runs[2][0]) and not runs[0][0].equal(runs[0][1])
    assert abs((runs[0][0] == 0).float().mean() - 0.25) < 0.03
    runs[0][1].sum().backward()
    assert x.grad.equal(runs[0][1])


def test_it_is_found_by_name_with_no_import():
    program = """
import sys, hotgrad
assert "torch" not in sys.modules
import torch
print(torch.compile(lambda x: x * 2, backend="hotgrad")(torch.ones(1)).item())
print("hotgrad.interop.torch.subgraph" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2.0\nTrue\n"


@pytest.mark.linux
def test_kernels_run_on_pytorch_s_threads_with_the_same_bits():
    program = """
import os, torch, hotgrad
f, x = torch.compile(lambda x: (x @ x).sum(0), backend="hotgrad"), torch.randn(500, 500)
for count in (1, 3):
    torch.set_num_threads(count)
    f(x), x.exp()
torch.set_num_threads(1)
alone = f(x)
torch.set_num_threads(5)
torch.ones(10**6).exp()
before = len(os.listdir("/proc/self/task"))
print(f(x).equal(alone), len(os.listdir("/proc/self/task")) - before, hotgrad.get_num_threads())
"""
    environment = os.environ | {"HOTGRAD_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    assert output == "True 0 2\n"
