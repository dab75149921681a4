"""The backend's elementwise ops, reductions and linear algebra, at their awkward points."""

import itertools
import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

from hotgrad.torch import explain  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("error:hotgrad left"),
    pytest.mark.usefixtures("each_way"),
]
POINTS = [-2.0, -1.0, 0.0, 0.5, 1.0, 3.0]


def check(function, *inputs):
    """hotgrad takes all the function's ops, and gives its results and each one's gradients."""
    assert not explain(function, *inputs).in_pytorch
    sources = [x for x in inputs if x.requires_grad]
    pairs = zip(compiled(function)(*inputs), function(*inputs), strict=True)
    for at, (ours, theirs) in enumerate(pairs):
        assert_same(ours, theirs, f"result {at}")
        assert ours.requires_grad == theirs.requires_grad
        if theirs.requires_grad:
            both = (
                torch.autograd.grad(y.sum(), sources, None, True, allow_unused=True)
                for y in (ours, theirs)
            )
            for found, expected in zip(*both, strict=True):
                assert_same(found, expected, f"gradient of result {at}")


def test_gradients_at_zeros_ties_and_outside_the_domain():
    def functions(a, b):
        return [
            *(op(a, b) for op in (torch.pow, torch.atan2, torch.hypot, torch.xlogy, torch.fmod)),
            *(op(a, b) for op in (torch.clamp_min, torch.clamp_max, torch.fmax, torch.remainder)),
            *(op(a) for op in (torch.acosh, torch.asin, torch.atanh, torch.logit)),
            a.clamp(b, -b),
            a.div(b, rounding_mode="trunc"),
        ]

    columns = zip(*itertools.product(POINTS, POINTS), strict=True)
    check(functions, *(torch.tensor(each, requires_grad=True) for each in columns))


def test_reductions_with_ties_and_nan():
    def reductions(x):
        return [
            *x.max(1),
            *x.min(0, True),
            x[0].max(),
            x.nansum(1),
            x.norm(math.inf),
            x.norm(1, 1),
            x.sign(),
        ]

    check(reductions, torch.tensor([[3, 3, -3], [1, math.nan, -3]], requires_grad=True))


def test_integers_are_divided_and_shifted_as_in_pytorch():
    def functions(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a << b, a >> b, a ^ b

    columns = zip(*itertools.product([-7, 0, 7, -(2**63) + 1], [-3, 1, 2, 70]), strict=True)
    check(functions, *map(torch.tensor, columns))


def test_building_a_mask_does_not_cut_the_graph():
    def attend(scores, ids):
        positions = (ids != 0).cumsum(-1) - 1
        steps = torch.arange(4)
        allowed = steps <= steps[:, None]
        allowed &= (steps // 2)[:, None] == steps // 2
        allowed |= ~allowed.any(-1, keepdim=True)
        bias = scores.new_zeros(4, 4).fill_(-9).triu_(1).masked_fill_(~allowed, -1e4)
        bias += torch.eye(4) * torch.linspace(0, 1, 4)
        hot = functional.one_hot(positions.clamp_(min=0) % 4, 4).repeat_interleave(2, 0)
        return [((scores * 2).pow_(2).clip_(max=3) + bias + hot).softmax(-1).atan()]

    scores = torch.linspace(-1, 1, 64).view(4, 4, 4).requires_grad_()
    check(attend, scores, torch.tensor([[5, 6, 7, 0], [0, 0, 3, 4]]))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    def padded(x):
        return [functional.pad(x, (2, 0, 1, 2), mode) * torch.arange(6)]

    check(padded, torch.linspace(0, 1, 24).view(1, 2, 3, 4).requires_grad_())


@pytest.mark.parametrize("matrix", [[[2.0, 1.0], [1.0, 3.0]], [[1.0, 2.0], [0.0, 0.0]]])
def test_a_singular_matrix_gives_what_it_does_in_pytorch(matrix):
    def functions(x):
        solution = torch.linalg.solve_triangular(x, x + 1, upper=True)
        return torch.linalg.det(x), torch.linalg.slogdet(x).logabsdet, solution

    check(functions, torch.tensor(matrix, requires_grad=True))


@pytest.mark.parametrize(
    ("function", "good", "bad", "says"),
    [
        (lambda x: 7 // x, [1, 2], [1, 0], "ZeroDivisionError"),
        (lambda x: functional.one_hot(x, 3), [1, 2], [1, 3], "smaller than num_classes"),
        (torch.linalg.inv, [[2.0]], [[0.0]], "singular"),
        (torch.linalg.cholesky, [[2.0]], [[-1.0]], "not positive-definite"),
    ],
)
def test_bad_values_raise_pytorch_s_errors(function, good, bad, says):
    check(lambda x: [function(x)], torch.tensor(good))
    with pytest.raises(RuntimeError, match=says):
        compiled(lambda x: function(x) + 1)(torch.tensor(bad))


@pytest.mark.filterwarnings("ignore:An output with one or more")  # of PyTorch's tracing
def test_an_in_place_op_cannot_enlarge_its_operand():
    with pytest.raises(RuntimeError, match="match the broadcast shape"):
        compiled(lambda a, b: (a + 1).atan2_(b) * 2)(torch.ones(3, 1), torch.ones(3, 3))


def test_an_op_without_a_gradient_in_pytorch_has_none_here():
    y = compiled(lambda x: (x + 1) // 2 * 3)(torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="not implemented"):
        y.sum().backward()
