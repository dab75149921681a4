"""Copies, casts and formulas whose operands mix float32 and bfloat16, alone and in chains."""

from itertools import product

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hotgrad as hg
from hotgrad.core.dispatch import peek
from hotgrad.core.tensor import wrap
from hotgrad.graph.lowering import Lowered
from hotgrad.kernels.arrays.array import empty
from hotgrad.kernels.arrays.planning import Planning, planned_like
from hotgrad.kernels.launchers.elementwise import Formula, add_bias, copy
from hotgrad.kernels.launchers.random import dropout
from hotgrad.tracing.replay import Plan

DTYPES = np.dtype(np.float32), np.dtype(bfloat16)
ADD, MULTIPLY = Formula("add", 2), Formula("multiply", 2)
SHAPES = (3, 5), (70, 9), (130, 33), (5, 2500), (300, 256)
VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.copy().T,
    "every second": lambda x: x.repeat(2, 1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "padded rows": lambda x: np.tile(x, 2)[:, : x.shape[1]],
    "one row": lambda x: x[:1],
    "one column": lambda x: x[:, :1],
    "one value": lambda x: x[:1, :1],
}


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def array(values):
    return peek(hg.asarray(values))


def wide(values):
    return values.astype(np.float32)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(wide(actual.numpy()), wide(expected))


@pytest.mark.parametrize("view", VIEWS)
def test_copies_and_casts(view):
    for shape, source, target in product(SHAPES, DTYPES, DTYPES):
        x = VIEWS[view](normal(shape, source))
        expected = np.broadcast_to(x, shape).astype(target)
        assert_same(copy(array(x), empty(shape, target)), expected)
        with_gaps = empty((shape[0], 2 * shape[1]), target).view(shape, (2 * shape[1], 2))
        assert_same(copy(array(x), with_gaps), expected)


@pytest.mark.parametrize("view", VIEWS)
def test_a_formula_rounds_only_its_result(view):
    for shape, first, second, result in product(SHAPES, DTYPES, DTYPES, DTYPES):
        a, b = normal(shape, first), VIEWS[view](normal(shape, second, 1))
        assert_same(MULTIPLY(array(a), array(b), dtype=result), (wide(a) * wide(b)).astype(result))


def test_a_float32_bias_is_added_to_bfloat16():
    x, bias = normal((3, 20, 50), bfloat16), normal(20, np.float32, 1)
    expected = (wide(x) + bias[:, None]).astype(bfloat16)
    assert_same(add_bias(array(x), array(bias), 1, dtype=bfloat16), expected)


@pytest.mark.parametrize("draws", [[5, 1], [[5, 1], [5, 2], [5, 3]]])
def test_dropout_keeps_the_same_elements_in_either_dtype(draws):
    draw = array(np.array(draws))
    is_kept = dropout(array(np.ones((3, 4999), np.float32)), draw, 0.5).numpy() > 0
    for source, result in product(DTYPES, DTYPES):
        x = normal(is_kept.shape, source)
        assert_same(dropout(array(x), draw, 0.5, result), (2 * wide(x) * is_kept).astype(result))


def run_planned(launches, *values):
    """The results, and the names of the plan's steps."""
    arguments = [planned_like(array(x)) for x in values]
    with Planning() as steps:
        results = launches(*arguments)
    plan = Plan(Lowered(steps, arguments, results=results))
    return plan.run([wrap(array(x)) for x in values]), [call.op_name for call in plan.calls]


@pytest.mark.parametrize("view", ["dense", "padded rows", "one row", "one column", "one value"])
def test_a_chain_rounds_only_what_it_stores(view):
    for shape, first, second, result in product(SHAPES[2:], DTYPES, DTYPES, DTYPES):
        a, b = normal(shape, first), VIEWS[view](normal(shape, second, 1))

        def launches(a, b, result=result):
            stored = ADD(MULTIPLY(a, b, dtype=bfloat16), b, dtype=bfloat16)
            return [stored, copy(MULTIPLY(stored, a, dtype=result))]

        (stored, last), names = run_planned(launches, a, b)
        assert names == ["multiply+add+multiply+copy"]
        expected = (wide(a) * wide(b) + wide(b)).astype(bfloat16)
        assert_same(stored, expected)
        assert_same(last, (wide(expected) * wide(a)).astype(result))


def test_a_trace_still_rounds_each_cast_and_each_op_on_bfloat16_tensors():
    def rounding(x):
        y = (x * x).astype(bfloat16)
        return (y * y * y).astype("float32") + x

    x, traced = normal((40, 64), np.float32), hg.function(rounding)
    for _ in range(2):
        assert_same(traced(hg.tensor(x)), rounding(x))
