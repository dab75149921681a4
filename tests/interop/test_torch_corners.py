"""At the corners of an op, the back end has PyTorch's own gradient, and PyTorch's own errors."""

import itertools
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch_steps import compiled  # noqa: E402

import hotgrad as hg  # noqa: E402
from hotgrad.interop.torch import aten_rules  # noqa: E402
from hotgrad.interop.torch.rules.elementwise import clamp  # noqa: E402
from hotgrad.torch import explain  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("error:hotgrad left"), pytest.mark.usefixtures("each_way")]


def slopes(function, points):
    x = torch.tensor(points, requires_grad=True)
    return torch.autograd.grad(function(x * 1).sum(), x)[0].tolist()


@pytest.mark.parametrize(
    ("function", "points", "expected"),
    [
        (lambda x: functional.binary_cross_entropy(x.sigmoid(), torch.ones(1)), [18.0], [0]),
        (functional.celu, [95.0], [1]),
        (functional.selu, [95.0], [pytest.approx(1.050701)]),
        (torch.sinc, [0.0], [0]),
        (lambda x: torch.xlogy(x, torch.zeros(1)), [0.0], [0]),
        (functional.hardswish, [-3.0, 3.0], [0, 1]),
        (lambda x: x.abs().where(x == x, 0), [-2.0, math.nan], [-1, 0]),
        (lambda x: functional.elu(x).where(x == x, 0), [2.0, math.nan], [1, 0]),
    ],
)
def test_gradients_that_are_easily_got_wrong(function, points, expected):
    assert slopes(compiled(lambda x: function(x) * 1), points) == expected


def test_kinks_and_saturation():
    def activations(x):
        names = "elu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 softplus"
        clamped = x.clamp(0, 3), x.clamp(min=1), x.clamp(max=1), x.clamp_min(0), x.clamp_max(6)
        return *(getattr(functional, name)(x) for name in names.split()), *clamped

    x = torch.tensor([-200, -3, -1, 0, 1, 3, 6, 20, 200, math.nan], requires_grad=True)
    assert not explain(activations, x).in_pytorch
    for ours, theirs in zip(compiled(activations)(x), activations(x), strict=True):
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        pair = (torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in (ours, theirs))
        torch.testing.assert_close(*(g[:-1] for g in pair))


@pytest.mark.parametrize(("op", "slope"), [(torch.clamp, None), (functional.hardtanh, 0)])
def test_a_clamp_s_gradient_at_a_bound_is_asked_of_pytorch(op, slope, monkeypatch):
    """`hardtanh` stands in for the releases whose `clamp` has no gradient there."""
    rule = aten_rules.RULES["clamp"]
    asking = rule._replace(function=lambda *arguments: clamp(op, *arguments))
    monkeypatch.setitem(aten_rules.RULES, "clamp", asking)
    points = [-1.0, 0.0, 1.0, 2.0, 3.0, math.nan]
    expected = slopes(lambda x: x.clamp(0, 2), points) if slope is None else [0, 0, 1, 0, 0, 0]
    assert slopes(compiled(lambda x: x.clamp(0, 2)), points) == expected


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, i: functional.nll_loss(x, i), [0, -100], [0, -1]),
        (lambda x, i: functional.cross_entropy(x, i), [0, 2], [0, 3]),
        (lambda x, i: x.gather(1, i[None]), [0, 2], [0, -100]),
        (lambda x, i: x.gather(1, i[None]), [0, 2], [0, -1]),
        (lambda x, i: x.index_select(0, i), [0, 1], [0, -1]),
        (lambda x, i: (x.index_select(0, i), x * 2)[1], [0, 1], [0, 2]),
        (lambda x, i: functional.embedding(i, x), [0, 1], [0, -1]),
        (lambda x, i: functional.one_hot(i, 3) * x, [0, 1], [0, -1]),
        (lambda x, p: functional.binary_cross_entropy(p * 1, x[0, :2]), [0.5, 1.0], [0.5, 3.0]),
        (lambda x, y: functional.binary_cross_entropy(x[0, :2], y * 1), [0.0, 1.0], [0.0, 255.0]),
    ],
)
def test_a_value_out_of_range_raises_pytorch_s_error(function, good, bad):
    x, good, bad = torch.arange(6.0).view(2, 3) / 8, torch.tensor(good), torch.tensor(bad)
    ours = compiled(function)
    torch.testing.assert_close(ours(x, good), function(x, good))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(x, bad)
    with pytest.raises(expected.type) as raised:
        ours(x, bad)
    assert str(raised.value) == str(expected.value)


def test_a_composite_op_where_autocast_is_turned_off():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            return torch.einsum("ij,kj->ik", x, x)

    x = torch.tensor([[257.0, 1.0], [3.0, 1025.0]])
    with torch.autocast("cpu"):
        assert compiled(function)(x).equal(function(x))


@pytest.mark.parametrize("factor", [1.05, 2.0, 2.1])
def test_nearest_interpolation_on_the_back_end(factor):
    def function(x):
        return functional.interpolate(x * 2, scale_factor=factor)

    x = torch.arange(28.0).view(1, 1, 4, 7)
    assert compiled(function)(x).equal(function(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [(), (4,), (115,), (130,)])
def test_our_own_nearest_interpolation_picks_pytorch_s_pixels(rows, dtype):
    factors = [{"scale_factor": each} for each in (0.7, 1.01, 1.05, 1.1, 1.3, 2.05, 2.1, 3)]
    sizes = [{"size": (*rows, each)} for each in (7, 22, 46, 82)]
    for columns, options in itertools.product((2, 4, 7, 14, 26, 30), factors + sizes):
        x = np.arange(math.prod(rows) * columns, dtype=dtype).reshape(1, 1, *rows, columns)
        expected = functional.interpolate(torch.tensor(x), **options)
        np.testing.assert_array_equal(hg.interpolate(x, **options).numpy(), expected, str(options))
