"""Each tensor that a graph returns has eager PyTorch's place in autograd."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("error:hotgrad left"), pytest.mark.usefixtures("each_way")]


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
    "renamed in a list": lambda y: (used(y) + nn.functional.mse_loss(y, y.cos()), y),
    "the first piece": lambda y: (used((both := y.chunk(2, 1))[0] * both[1]), both[0]),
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


def test_each_result_has_a_backward_pass_of_its_own():
    first, second = (torch.ones(2, requires_grad=True) for _ in range(2))
    seen = []
    second.register_hook(seen.append)
    one, other = compiled(lambda x, y: (x.square().sum(), (y * y * y).sum()))(first, second)
    one.backward()
    assert first.grad.tolist() == [2, 2] and seen == []
    other.backward()
    assert [x.tolist() for x in seen] == [[3, 3]]


def test_a_graph_with_one_differentiable_result_is_one_step():
    def function(x):
        y = x.exp()
        return used(y) + used(x), y.detach() > 1

    x = torch.ones(3, requires_grad=True)
    loss, _ = compiled(function)(x)
    assert [step.variable is x for step, _ in loss.grad_fn.next_functions] == [True]
