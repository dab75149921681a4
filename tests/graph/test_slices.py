"""A broadcast result is laid out so that the slices which are taken of it are dense."""

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.graph.lowering import lower
from hotgrad.graph.passes import simplify
from hotgrad.tracing.capture import Capture
from hotgrad.tracing.places import Call

ROW_MAJOR, TIME_FIRST = (0, 1, 2, 3), (2, 0, 1, 3)


def operands(width=8):
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, shape) for shape in [(3, 70, 20, 1), (70, 1, width)]]


def order_of_exp(function, arrays):
    """The axes of that op's result, from the outermost in memory."""
    tensors = [hg.tensor(x) for x in arrays]
    graph = Capture(Call(function, tuple(tensors), {}, None), lambda _: None).graph()
    (launch,) = [x for x in lower(simplify(graph), tensors).steps if x.op_name == "exp"]
    return tuple(np.argsort(launch.operands[0].strides)[::-1])


@pytest.mark.parametrize(
    ("use", "width", "order"),
    [
        (lambda f, x: x[:, :, 0::2] * x[:, :, 1::2], 8, TIME_FIRST),
        (lambda f, x: x[..., 3, :] - x[None, :, :, -1], 8, TIME_FIRST),
        (lambda f, x: x[:, :, 2:6] * x[:, :, ::-5], 8, TIME_FIRST),
        (lambda f, x: (y := f.moveaxis(x, 2, 0))[::2] + y[1::2], 8, TIME_FIRST),
        (lambda f, x: (y := f.moveaxis(x * x, 2, 1))[:, 0] + y[:, 1], 8, TIME_FIRST),
        (lambda f, x: x[:, :, 0] + f.sum(x, axis=2), 8, TIME_FIRST),
        (lambda f, x: x[:, :, 0] * x[:, :, 1], 128, ROW_MAJOR),
        (lambda f, x: x[:, :, 1:] * x[:, :, :-1], 8, ROW_MAJOR),
        (lambda f, x: x[..., 0] * x[..., 1], 8, ROW_MAJOR),
        (lambda f, x: x[0, :, 0] * x[1, :, 1], 8, ROW_MAJOR),
        (lambda f, x: x[:, :, 0] * x[0, :, 0], 8, ROW_MAJOR),
        (lambda f, x: f.sum(x[:, :, 0]) + x.reshape(-1), 8, ROW_MAJOR),
    ],
)
def test_the_axis_that_is_cut_into_short_runs_goes_first(use, width, order):
    def function(a, b, f=hg):
        return use(f, f.exp(a * b))

    arrays = operands(width)
    assert order_of_exp(function, arrays) == order
    traced = hg.function(function)
    for _ in range(3):
        found = traced(*map(hg.tensor, arrays))
        np.testing.assert_allclose(found.numpy(), function(*arrays, np), 1e-12, 1e-12)


def test_the_gradients_of_a_scan():
    def gradients(a, b):
        with hg.GradientTape() as tape:
            tape.watch([a, b])
            x = hg.exp(a * b)
            loss = hg.sum(x[:, :, 0::2] * x[:, :, 1::2])
        return tape.gradient(loss, [a, b])

    a, b = arrays = operands()
    assert order_of_exp(gradients, arrays) == TIME_FIRST
    x = np.exp(a * b)
    slopes = np.repeat(x[:, :, 0::2] * x[:, :, 1::2], 2, axis=2)
    expected = (slopes * b).sum(3, keepdims=True), (slopes * a).sum((0, 2))[:, None]
    traced = hg.function(gradients)
    for _ in range(3):
        for ours, theirs in zip(traced(*map(hg.tensor, arrays)), expected, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs, 1e-11, 1e-11)
