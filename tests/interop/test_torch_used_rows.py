"""The back end computes only the row that a model selects, and gives eager PyTorch's results."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")


def block(x, weight):
    """The end of an encoder's layer, whose input has two readers."""
    hidden = functional.layer_norm(x * 2, (6,), weight[0], weight[1])
    return hidden + functional.gelu(functional.linear(hidden, weight, weight[2]))


def with_another_reader(x, weight):
    hidden = block(x, weight)
    return hidden.tanh()[:, 0] + hidden.sum(1)


def with_two_rows(x, weight):
    hidden = block(x, weight)
    return hidden[:, 0] * hidden[:, 1]


def as_its_own_weight(x, weight):
    square = weight.tanh()
    return functional.linear(square, square)[1] + x


FUNCTIONS = {
    "the first": lambda x, w: block(x, w)[:, 0],
    "the last": lambda x, w: block(x, w)[:, -1, :],
    "the last but one": lambda x, w: block(x, w).select(-2, -2),
    "of the batch": lambda x, w: block(x, w)[1],
    "a column": lambda x, w: block(x, w)[..., 2],
    "a row of a row": lambda x, w: block(x, w)[1].sin()[1],
    "broadcast operands": lambda x, w: (x[:, :1].exp() * x[0].sin() + w[0].cos())[:, 1],
    "broadcast over the batch": lambda x, w: (x * x[0].sin())[2],
    "a mask": lambda x, w: torch.where(x[..., :1] > 0, block(x, w), 0.5)[:, 1],
    "another reader": with_another_reader,
    "two rows": with_two_rows,
    "its own weight": as_its_own_weight,
}


def operands(length):
    generator = torch.Generator().manual_seed(length)
    shapes = (3, length, 6), (6, 6)
    return [torch.randn(shape, generator=generator).double().requires_grad_() for shape in shapes]


def results(function, inputs):
    output = function(*inputs)
    return output, *torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    ours = compiled(FUNCTIONS[name])
    for length in (4, 2):
        found, expected = (results(each, operands(length)) for each in (ours, FUNCTIONS[name]))
        for mine, theirs in zip(found, expected, strict=True):
            assert_same(mine, theirs)


def test_the_other_rows_are_not_read():
    x, weight = operands(4)
    expected = results(FUNCTIONS["the first"], [x, weight])
    x.detach()[:, 1:] = torch.nan
    found = results(compiled(FUNCTIONS["the first"]), [x, weight])
    for mine, theirs in zip(found, expected, strict=True):
        assert_same(mine, theirs)
