"""Our float32 errors against float64 are at most twice PyTorch's."""

import numpy as np
import pytest

from hotgrad import kernels

torch = pytest.importorskip("torch")


def error(result, exact):
    return np.sqrt(np.mean((np.asarray(result, np.float64) - np.asarray(exact)) ** 2))


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "shape",
    [(64, 64, 64), (256, 2048, 256), (16, 50_000, 16), (1, 4096, 900), (900, 4096, 3)],
    ids=str,
)
def test_matmul(shape):
    a, b = normal(*shape[:2]), normal(*shape[1:]) + 0.1
    exact = a.astype(np.float64) @ b
    assert error(kernels.matmul(a, b), exact) <= 2 * error(torch.tensor(a) @ torch.tensor(b), exact)


@pytest.mark.parametrize(
    ("shape", "axis"), [((50_000, 64), 1), ((64, 50_000), 0), ((256, 1024), 1)]
)
def test_sums(shape, axis):
    x = normal(*shape) + 0.5
    exact = x.sum(1 - axis, np.float64)
    theirs = torch.tensor(x).sum(1 - axis)
    assert error(kernels.bias_add_grad(x, axis=axis), exact) <= 2 * error(theirs, exact)


@pytest.mark.parametrize("shape", [(4096, 10), (256, 1000), (32, 50_257), (16, 100_000)], ids=str)
def test_cross_entropy(shape):
    logits, labels = 3 * normal(*shape), np.arange(shape[0]) % 10

    def in_pytorch(dtype):
        x = torch.tensor(logits, dtype=dtype, requires_grad=True)
        loss = torch.nn.functional.cross_entropy(x, torch.tensor(labels), reduction="none")
        return loss.detach(), torch.autograd.grad(loss.sum(), x)[0]

    results = kernels.softmax_cross_entropy(logits, labels), in_pytorch(torch.float32)
    for ours, theirs, exact in zip(*results, in_pytorch(torch.float64), strict=True):
        assert error(ours, exact) <= 2 * error(theirs, exact)
