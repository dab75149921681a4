"""A user's `autograd.Function` that stays in PyTorch saves tensors as it does in eager PyTorch."""

import gc

import pytest

torch = pytest.importorskip("torch")

from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")


class Peaks(torch.autograd.Function):
    """hotgrad has no `cummax`."""

    @staticmethod
    def forward(ctx, x):
        out = x.cummax(0).values.exp()
        ctx.save_for_backward(x, out)
        ctx.slopes, ctx.length = x.cos(), len(x)
        return out

    @staticmethod
    def backward(ctx, g):
        x, out = ctx.saved_tensors
        return g * x * out * ctx.slopes / ctx.length


class Once(torch.autograd.Function):
    """Differentiating its rule would miss that the saved slopes depend on the input."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        ctx.mark_dirty(x)
        ctx.mark_non_differentiable(signs := x.sign())
        return x.square_(), signs

    backward = staticmethod(lambda ctx, g, _: 3 * g * ctx.saved_tensors[0])


def peaks(x):
    return Peaks.apply(x)


def squared(x):
    whole = x * 2
    _, signs = Squared.apply(whole)
    return whole * signs.sum()


def points(count=4):
    return torch.linspace(1, 2, count, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "function", [peaks, squared, lambda x: checkpoint(peaks, x.sin(), use_reentrant=False)]
)
def test_two_orders_of_derivatives(function):
    def derivatives(each, x):
        (first,) = torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    ours = compiled(function)
    for count in 4, 5:
        assert_same(*(torch.stack(derivatives(x, points(count))) for x in (ours, function)))


@pytest.mark.parametrize("place", [0, 1])
def test_a_write_to_a_saved_tensor_is_an_error(place):
    x = points() * 2
    out = compiled(peaks)(x)
    (x, out)[place].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_backward_pass_frees_saved_tensors():
    ours = compiled(peaks)
    ours(points() * 2)
    gc.disable()
    try:
        out = ours(points() * 2)
        memory, loss = StorageWeakRef(out.untyped_storage()), out.sum()
        del out
        assert not memory.expired()
        loss.backward()
        assert memory.expired()
    finally:
        gc.enable()


def test_once_differentiable():
    x = points()
    out = compiled(lambda x: Once.apply(x) * x)(x)
    (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert_same(first, x.sin() + x * x.cos())
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()
