"""Backward passes under `vmap` give eager PyTorch's gradients, with a plan and without."""

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad, functional, grad  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_steps import assert_same, compiled  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:hotgrad left")


def network(x):
    return (x[:, None] * x).tanh().softmax(1) @ x.exp()


def under_vmap(f, x, create_graph=False):
    y, rows = f(x), torch.arange(6.0 * len(x)).cos().reshape(2, len(x), 3).double()

    def pull(row):
        return grad(y, x, row, retain_graph=True, create_graph=create_graph)[0]

    return torch.vmap(torch.vmap(pull, in_dims=1))(rows)


def jacobian(f, x, create_graph=False):
    return functional.jacobian(f, x, vectorize=True, create_graph=create_graph)


USES = {
    "a Jacobian": jacobian,
    "a Hessian": lambda f, x: functional.hessian(lambda x: f(x).prod(), x, vectorize=True),
    "a Jacobian's gradient": lambda f, x: grad(jacobian(f, x, True).square().sum(), x)[0],
    "a checkpoint": lambda f, x: jacobian(lambda x: checkpoint(f, x, use_reentrant=False), x),
    "nested vmap": under_vmap,
    "vmap's gradient": lambda f, x: grad(under_vmap(f, x, True).square().sum(), x)[0],
}


@pytest.mark.parametrize("name", USES)
def test_against_eager_pytorch(name):
    ours = compiled(network)
    for size in 3, 4, 5:
        x = torch.linspace(-1, 2, size, dtype=torch.float64, requires_grad=True)
        assert_same(USES[name](ours, x), USES[name](network, x))


def test_each_row_has_the_forward_pass_s_dropout():
    ours = compiled(lambda x: torch.nn.functional.dropout(x))
    for size in 20, 21, 22:
        for create_graph in False, True:
            y = ours(x := torch.ones(size, requires_grad=True))
            (found,) = grad(y, x, torch.eye(size), create_graph=create_graph, is_grads_batched=True)
            assert_same(found, y.diag())


def test_an_upstream_gradient_s_tangent_is_not_silently_lost():
    y = compiled(network)(x := torch.ones(3, requires_grad=True))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="dual tensors"):
        grad(y, x, forward_ad.make_dual(torch.ones(3), torch.ones(3)))
