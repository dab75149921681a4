"""The dtypes that ops take and make on each device, and the fusion of bfloat16 graphs."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hotgrad as hg
from hotgrad.core.op import ANY_DTYPE, find_op
from hotgrad.devices import LoggingDevice
from hotgrad.graph.lowering import lower

SHAPES = (8, 6), (7, 6), (7,), (5, 7), (5,)


def mlp(x, first, first_bias, second, second_bias):
    return hg.linear(hg.relu(hg.linear(x, first, first_bias)), second, second_bias)


def mlp_of_operators(x, first, first_bias, second, second_bias):
    return hg.relu(x @ first.T + first_bias) @ second.T + second_bias


def gradients(x, *weights):
    return hg.grad(lambda each: hg.sum(hg.square(mlp(x, *each))))(weights)


def operands(x_dtype, weight_dtype):
    """Small integers, whose products and sums are exact in bfloat16."""
    rng = np.random.default_rng(0)
    dtypes = [x_dtype] + [weight_dtype] * 4
    return [hg.tensor(rng.integers(-1, 2, s), d) for s, d in zip(SHAPES, dtypes, strict=True)]


def planned(function, arguments):
    return hg.function(function).graph(*arguments)._graph


def launching_ops(function, arguments):
    """The ops of the plan that are more than views, each with its epilogue."""
    return [
        (node.op.name, node.attrs.relu, node.operands.addend is None, node.operands.mask is None)
        if node.op.name == "fused_product"
        else node.op.name
        for node in planned(function, arguments).nodes
        if node.op.name not in ("permute_dims", "broadcast_to", "reshape")
    ]


@pytest.mark.parametrize(
    ("function", "x_dtype"), [(mlp, "float32"), (mlp, bfloat16), (mlp_of_operators, bfloat16)]
)
def test_an_mlp_is_fused_alike_with_bfloat16_weights(function, x_dtype):
    wide, given = operands("float32", "float32"), operands(x_dtype, bfloat16)
    assert launching_ops(function, given) == launching_ops(function, wide)
    assert len(lower(planned(function, given), given).steps) == 2
    traced = hg.function(function)
    for _ in range(3):
        assert traced(*given).dtype == x_dtype
        np.testing.assert_array_equal(traced(*given).astype("float32"), function(*wide))


@pytest.mark.parametrize("x_dtype", ["float32", bfloat16])
def test_its_gradients_differ_only_by_casts_around_the_sums(x_dtype):
    wide, given = operands("float32", "float32"), operands(x_dtype, bfloat16)
    ops = launching_ops(gradients, given)
    assert Counter(x for x in ops if x != "astype") == Counter(launching_ops(gradients, wide))
    # Each bias's gradient is summed in float32 and rounded. Its terms may need widening first.
    assert ops.count("astype") == (2 if x_dtype == "float32" else 4)
    traced = hg.function(gradients)
    for _ in range(3):
        for actual, expected in zip(traced(*given), gradients(*wide), strict=True):
            assert actual.dtype == bfloat16
            np.testing.assert_array_equal(actual, expected.astype(bfloat16))


def test_a_device_says_which_ops_take_bfloat16_there():
    class Multiplying(LoggingDevice):
        def _dtypes(self, op):
            return op.dtypes if op.name == "matmul" else super()._dtypes(op)

    assert find_op("reshape").dtypes is ANY_DTYPE
    assert "bfloat16" not in find_op("softmax").dtypes.makes
    logs = []
    for device in (LoggingDevice(), Multiplying()):
        x = hg.ones((2, 2), bfloat16, device=device)
        device.log.clear()
        assert (x @ x).dtype == bfloat16
        logs.append(device.log)
    assert logs == [["astype", "astype", "matmul", "astype"], ["matmul"]]


def classifier(x, weight):
    return hg.sum(hg.softmax_cross_entropy(hg.linear(x, weight), np.arange(len(x))))


def lookup(table, weight):
    return hg.sum(hg.square(hg.linear(hg.embedding(np.arange(16) % 3, table), weight)))


def recurrence(x, weight):
    for _ in range(4):
        x = hg.tanh(x @ weight)
    return hg.sum(x)


@pytest.mark.parametrize("dtypes", [*product(["float32", "bfloat16"], repeat=2)], ids=str)
@pytest.mark.parametrize(
    ("loss", "shapes"),
    [
        (classifier, [(4, 3), (512, 3)]),
        (lookup, [(3, 32), (5, 32)]),
        (recurrence, [(3, 5), (5, 5)]),
    ],
)
def test_no_pass_gives_an_op_a_dtype_that_it_does_not_take(loss, shapes, dtypes, monkeypatch):
    monkeypatch.setattr("hotgrad.graph.linear_losses.LARGE_LOGITS_BYTES", 0)
    rng = np.random.default_rng(0)
    given = [hg.tensor(rng.normal(size=s), d) for s, d in zip(shapes, dtypes, strict=True)]
    eager = hg.grad(lambda pair: loss(*pair))
    traced = hg.function(eager)
    for _ in range(3):
        for actual, expected in zip(traced(given), eager(given), strict=True):
            assert actual.dtype == expected.dtype
            rounding = 2**-8 if expected.dtype == bfloat16 else 1e-5
            actual, expected = (x.astype("float32").numpy() for x in (actual, expected))
            np.testing.assert_allclose(actual, expected, 0, rounding * np.abs(expected).max())
