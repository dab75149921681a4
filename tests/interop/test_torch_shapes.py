"""The backend runs a rare shape without a plan, which means the same, and keeps few plans."""

import contextlib
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

import hotgrad as hg  # noqa: E402
from hotgrad.interop.torch import shape_plans  # noqa: E402
from hotgrad.interop.torch.functional_passes import FunctionalPasses  # noqa: E402
from hotgrad.torch import backend  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")


def dynamic(function):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, dynamic=True)


def leaf(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


@pytest.fixture
def plans(monkeypatch):
    """A weak reference to each plan that is made."""
    made, make = [], FunctionalPasses.__init__

    def noted(self, *arguments):
        made.append(weakref.ref(self))
        make(self, *arguments)

    monkeypatch.setattr(FunctionalPasses, "__init__", noted)
    return made


def test_only_the_first_of_many_shapes_is_planned(plans):
    ours = dynamic(lambda x: x.sin() * len(x))
    for size in [*range(2, 40), *range(2, 40)]:
        ours(x := leaf(size)).sum().backward()
        assert_same(x.grad, x.cos() * size)
    assert len(plans) == 1


def test_a_fixed_shape_is_planned_at_its_second_step(plans):
    ours, counts = dynamic(lambda x: x.sin()), []
    for size in 2, 3, 3, 3:
        ours(leaf(size))
        counts.append(len(plans))
    assert counts == [1, 1, 2, 2]


def test_shapes_that_keep_coming_back_are_planned_and_large_ones_sooner(plans):
    ours = dynamic(lambda x: x.sin())
    for size in 2, 3, 1 << 21, 4, 1 << 21, 3:
        ours(torch.zeros(size))
    assert len(plans) == 2
    for size in [3, 4] * 200:
        ours(torch.zeros(size))
    assert len(plans) == 4


def test_the_plans_of_all_subgraphs_share_one_limit(plans, monkeypatch):
    monkeypatch.setattr(shape_plans.ShapePlans, "is_worth_a_plan", lambda *_: True)
    functions = dynamic(lambda x: x.sin()), torch.compile(torch.cos, backend=backend, dynamic=True)
    for size in range(2, 30):
        for each in functions:
            each(leaf(size))
        monkeypatch.setattr(shape_plans, "MOST_BYTES", 5 * plans[-1]().nbytes)
    gc.collect()
    alive = [plan() is not None for plan in plans]
    assert 5 <= sum(alive) <= 8 and all(alive[-5:])
    monkeypatch.setattr(shape_plans, "MOST_BYTES", 0)
    for each in functions * 3:
        each(leaf(50))
    assert len(plans) == len(alive) + 2  # since each keeps the one that it used last


def test_shapes_that_do_not_all_fit_are_planned_ever_more_rarely(plans, monkeypatch):
    monkeypatch.setattr(shape_plans, "MOST_BYTES", 0)
    ours = dynamic(lambda x: x.sin())
    for size in [2, 3, 4] * 300:
        ours(torch.zeros(size))
    assert 4 < len(plans) < 30  # and not 60, which is one for every 15 calls


def decoder_step(x, weight, cache, p):
    def layers(x):
        for _ in range(3):
            x = x + functional.dropout((x @ weight).tanh(), p)
        return x

    cache = torch.cat([cache, (x := layers(x))[:, None]], 1)
    return layers(cache.sin().mean(1) + x.reshape(len(x), -1)), cache


@pytest.mark.parametrize("p", [0, 0.5])
def test_the_ops_that_a_growing_cache_does_not_reach_keep_their_plans(plans, monkeypatch, p):
    def generated(step):
        torch.manual_seed(0)
        found = []
        for batch in 2, 3:
            x, weight, cache = leaf(batch, 6).data, leaf(6, 6).data, leaf(batch, 7, 6).data
            for _ in range(5):
                with torch.no_grad():
                    x, cache = step(x, weight, cache, p)
                found += [x, cache]
        return found

    found = generated(ours := dynamic(decoder_step))
    assert len(plans) == 1 + 2 * 2  # the first call, and two stretches for each batch
    monkeypatch.setattr(shape_plans.ShapePlans, "is_worth_a_plan", lambda *_: True)
    torch.testing.assert_close(found, generated(ours if p else decoder_step))


@pytest.mark.parametrize("rows", [slice(None), 1, slice(1, 3)])
def test_dropout_drops_the_same_elements_with_a_plan_and_without(plans, rows):
    ours = dynamic(
        lambda x: functional.dropout(functional.dropout(x.sin()).exp(), 0.3)[:, rows] * 2
    )
    ours(leaf(3, 7, 5))
    found = []
    for count in 1, 2:
        torch.manual_seed(0)
        y = ours(x := leaf(4, 8, 16))
        found.append([y, *torch.autograd.grad(y.sum(), x), torch.rand(1)])
        assert len(plans) == count
    torch.testing.assert_close(*found)
    assert 0.1 < (found[0][0] == 0).double().mean() < 0.5


def test_a_checkpoint_recomputes_a_new_shape_in_the_same_way():
    ours = dynamic(lambda x: (x.sin() @ x.T).tanh())
    for size in range(2, 6):
        x = leaf(size, 7)
        found = torch.autograd.grad(checkpoint(ours, x, use_reentrant=False).sum(), x)
        torch.testing.assert_close(found, torch.autograd.grad((x.sin() @ x.T).tanh().sum(), x))


def test_a_backward_pass_after_its_shape_has_been_planned():
    ours = dynamic(lambda x: x.tanh().square())
    inputs = [leaf(size) for size in (2, 3, 3, 3)]
    sum(ours(x).sum() for x in inputs).backward()
    for x in inputs:
        assert_same(x.grad, 2 * x.tanh() * (1 - x.tanh().square()))


WRITES = {
    "to a small term": (lambda x, y, w: (x + y[0]).sin(), True),
    "to the input of a frozen layer": (lambda x, y, w: functional.linear(x + 1, w) + y, True),
    "to a factor": (lambda x, y, w: x * y, False),
    "to a factor's base": (lambda x, y, w: x @ y.T, False),
}


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_an_error_only_if_the_gradient_reads_that_input(name):
    function, is_harmless = WRITES[name]
    x, y, w = leaf(2, 2), leaf(2, 2).detach(), torch.eye(2).double()
    (expected,) = torch.autograd.grad(function(x, y, w).sum(), x)
    loss = compiled(function)(x, y, w).sum()
    y.add_(1)
    refused = pytest.raises(RuntimeError, match="modified by an inplace operation")
    with contextlib.nullcontext() if is_harmless else refused:
        loss.backward()
        assert_same(x.grad, expected)


@pytest.mark.usefixtures("each_way")
def test_a_residual_may_be_added_in_place_to_the_input_of_a_frozen_layer():
    found = []
    for each in compiled(functional.linear), functional.linear:
        hidden = (x := leaf(2, 3, 4)) * 2
        hidden += each(hidden, leaf(4, 4).detach())
        found.append(torch.autograd.grad(hidden.sin().sum(), x))
    torch.testing.assert_close(*found)


@pytest.mark.usefixtures("each_way")
def test_an_input_whose_memory_is_freed_is_not_read():
    x, y = leaf(1000), torch.ones(1000).double()
    loss = compiled(lambda x, y: x * y)(x, y).sum()
    y.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@pytest.mark.usefixtures("each_way")
def test_nothing_is_held_after_the_backward_pass():
    ours, x = compiled(lambda x: x.sin().exp().tanh().sum()), leaf(100_000)
    gc.collect()
    before = hg.memory_stats()["in_use"]
    (loss := ours(x)).backward(retain_graph=True)
    assert hg.memory_stats()["in_use"] > before + 2 * x.nbytes
    loss.backward()
    x.grad = None
    assert hg.memory_stats()["in_use"] < before + x.nbytes / 2
