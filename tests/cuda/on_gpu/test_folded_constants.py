"""A trace works out small constants on the host, so whatever reads one must upload it first."""

import numpy as np
import pytest

import hotgrad as hg


def constant(x):
    return -hg.full(x.shape, 2.0, device=x.device)


def captured(x):
    own = constant(x)
    return hg.scan(lambda total, row: (total + row * own, None), x, hg.stack([x, x]))[0]


def captured_by_a_branch(x):
    own = constant(x)
    return hg.cond(x[0] > 0, lambda x: x * own, lambda x: own, x)


def condition(x):
    return hg.cond(constant(x)[0] < 0, hg.sin, hg.cos, x)


PROGRAMS = [
    captured,
    captured_by_a_branch,
    condition,
    lambda x: hg.scan(lambda total, row: (total + row, None), x, constant(x))[0],
    lambda x: hg.scan(lambda total, row: (total + row, None), constant(x), x)[0],
    lambda x: hg.scan(lambda total, row: (total, constant(total)), x, x)[1],
    lambda x: hg.scan(lambda total, row: (constant(total), total), x, x)[1],
    lambda x: hg.cond(x[0] > 0, constant, hg.sin, x),
]


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_in_loops_and_branches(program, graphs, configure):
    configure(graphs=graphs)
    traced = hg.function(program)
    for first in 1, -2, 3:
        x = np.float32([first, 2, 3])
        ours = traced(hg.tensor(x, device="cuda")).numpy()
        np.testing.assert_allclose(ours, program(hg.tensor(x)).numpy(), rtol=1e-6)


@pytest.mark.parametrize("gradient", [constant, hg.grad(lambda w: -2 * hg.sum(w))])
@pytest.mark.parametrize("shape", [(), (5,), (2, 4)])
def test_as_a_gradient(shape, gradient):
    w = hg.Variable(hg.zeros(shape, device="cuda"))
    opt = hg.optim.SGD([w], 1.0)
    step = hg.function(lambda: opt.step([gradient(w)]))
    for _ in range(4):
        step()
    np.testing.assert_array_equal(w.numpy(), np.full(shape, 8))
