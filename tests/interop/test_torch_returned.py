"""A tensor that a graph both returns and uses has eager PyTorch's place in autograd."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")


def used(y):
    return y.sin().sum()


CASES = {
    "itself": lambda y: (used(y), y),
    "through a view": lambda y: (used(y.T[1:]), y),
    "a whole view": lambda y: (used(view := y.T) + y.prod(), view),
    "a row": lambda y: (used(row := y[1]) + used(y), row),
    "a piece": lambda y: (used(piece := y.chunk(2, 1)[1]) + used(y), piece),
    "a view and its base": lambda y: (used(view := y[1:]) + used(y * 2), view, y),
    "a view of a view": lambda y: (used(inner := (view := y[1:]).T), view, inner),
    "renamed after its use": lambda y: (used(y), y.float().contiguous()),
    "renamed before its use": lambda y: (used(y.to(torch.float32)), y),
    "changed in place": lambda y: (used(z := (y - 0.1).relu_()), z),
    "one of two results": lambda y: (used(top := y.max(1).values), top),
    "used for two results": lambda y: (used(y.max(1).values), y),
    "a chain": lambda y: (used(last := (z := y.exp()) * y), y, z, last),
}


def gradients(function):
    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    loss, *returned = function(x)
    asked = torch.autograd.grad(loss, returned, retain_graph=True)
    for each in returned:
        each.register_hook(lambda gradient: 3 * gradient)
        each.retain_grad()
    loss.backward()
    return [*asked, *(each.grad for each in returned), x.grad]


@pytest.mark.parametrize("name", CASES)
def test_hooks_and_grad_see_the_uses_inside_the_graph(name):
    def function(x):
        return CASES[name](x.tanh())

    for found, expected in zip(gradients(compiled(function)), gradients(function), strict=True):
        assert_same(found, expected)


def test_the_gradient_of_features_that_a_forward_hook_keeps():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    images, kept = torch.randn(2, 1, 4, 4), []
    model[1].register_forward_hook(lambda _, x, y: kept.append(y))
    found = [torch.autograd.grad(f(images)[0, 1], kept.pop())[0] for f in (compiled(model), model)]
    assert_same(*found)


def test_a_use_that_has_no_gradient_does_not_cut_the_graph():
    def function(x):
        y = x.exp()
        return y, y > 1, x.sin()

    first, _, last = compiled(function)(torch.ones(3, requires_grad=True))
    assert first.grad_fn is last.grad_fn
