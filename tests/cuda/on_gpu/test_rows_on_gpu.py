"""Sums, norms and rotations of rows on the GPU, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import normal

import hotgrad as hg

BFLOAT16 = ml_dtypes.bfloat16
ROUNDING = {"float32": 1e-5, "float64": 1e-12, "bfloat16": 2**-8}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_rounds_to(actual, expected, dtype):
    assert (actual.dtype, actual.device) == (dtype, "cuda")
    tolerance = ROUNDING[np.dtype(dtype).name]
    floor = min(tolerance, 1e-5) * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.numpy().astype(float), expected, tolerance, floor)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 8), (0,)),
        slow((3000, 96), (0,)),
        slow((3000, 7), (0,)),
        slow((2, 160_000), (1,)),
        slow((0, 3), (0,)),
    ],
)
@pytest.mark.parametrize("dtype", [BFLOAT16, slow("float32")])
def test_sums_are_rounded_once_and_the_same_each_time(shape, axes, dtype):
    x = normal(shape, dtype)
    first, second = (hg.sum(hg.tensor(x, device="cuda"), axes) for _ in range(2))
    assert_rounds_to(first, x.astype(float).sum(axes), dtype)
    np.testing.assert_array_equal(first.numpy(), second.numpy())


def test_a_broadcast_bfloat16_tensor_gets_the_sum_of_its_gradients():
    x, bias = normal((2, 3, 4), BFLOAT16), normal((1, 4), BFLOAT16)
    with hg.device("cuda"):
        found = hg.grad(lambda bias: ((hg.tensor(x) + bias) * hg.tensor(x)).sum())(hg.tensor(bias))
    assert_rounds_to(found, x.astype(float).sum((0, 1))[None], BFLOAT16)


def norm_and_gradients(x, weight, bias, g, centered):
    x, weight, bias, g = (each.astype(float) for each in (x, weight, bias, g))
    x = x - centered * x.mean(-1, keepdims=True)
    deviation = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    unit, up = x / deviation, g * weight
    rest = up - centered * up.mean(-1, keepdims=True) - unit * (up * unit).mean(-1, keepdims=True)
    return unit * weight + centered * bias, rest / deviation, (g * unit).sum(0), g.sum(0)


def norm(x, weight, bias, centered):
    if centered:
        return hg.layer_norm(x, weight, bias, eps=1e-5)
    return hg.rms_norm(x, weight, eps=1e-5)


@pytest.mark.parametrize(
    ("shape", "centered", "scale"),
    [
        ((2, 8), True, 1),
        slow((37, 24), False, 1),
        slow((9, 301), True, 1),
        slow((9, 776), True, 1e25),
        slow((3, 2304), False, 1),
        slow((3, 2051), True, 1),  # too long to be held
        slow((2, 8200), False, 1),
    ],
)
def test_a_traced_norm_takes_in_the_sums_on_either_side(shape, centered, scale):
    x, branch, *gs = (normal(shape, seed=seed) for seed in range(6))
    x, branch, residual = x * np.float32(scale), branch * np.float32(scale), gs.pop() / scale
    weight, bias = normal(shape[1], seed=6), normal(shape[1], seed=7)

    def loss(inputs):
        x, branch, weight, bias = inputs
        out = norm(whole := x + branch, weight, bias, centered)
        return sum((out * hg.tensor(g)).sum() for g in gs) + (
            whole * hg.tensor(residual)
        ).sum(), out

    traced = hg.function(hg.value_and_grad(loss, has_aux=True))
    with hg.device("cuda"):
        for _ in range(3):
            (_, out), found = traced([hg.tensor(each) for each in (x, branch, weight, bias)])
    normed, by_x, by_weight, by_bias = norm_and_gradients(
        x + branch, weight, bias, sum(gs), centered
    )
    wanted = normed, by_x + residual, by_x + residual, by_weight, centered * by_bias
    for actual, expected in zip([out, *found], wanted, strict=True):
        assert_rounds_to(actual, expected, "float32")


@pytest.mark.parametrize("shape", [(2, 8), slow((21, 520)), slow((2, 8200))])
def test_a_norm_of_bfloat16_rounds_only_its_results(shape):
    x, g = normal(shape, BFLOAT16), normal(shape, BFLOAT16, 1)
    weight, bias = normal(shape[1], BFLOAT16, 2), normal(shape[1], BFLOAT16, 3)
    with hg.device("cuda"):
        out, back = hg.vjp(hg.layer_norm, *map(hg.tensor, (x, weight, bias)))
        found = out, *back(hg.tensor(g))
    for actual, expected in zip(found, norm_and_gradients(x, weight, bias, g, True), strict=True):
        assert_rounds_to(actual, expected, BFLOAT16)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("features", [8, slow(2), slow(12), slow(32)])
def test_rope_turns_each_pair_of_a_strided_array(features, interleaved):
    x = normal((2, 3, 2, features))
    found = hg.rope(
        hg.moveaxis(hg.tensor(x, device="cuda"), 1, 2),
        hg.arange(3, device="cuda"),
        interleaved=interleaved,
    )
    half, x = features // 2, np.moveaxis(x, 1, 2).astype(float)
    a, b = (
        (np.s_[..., ::2], np.s_[..., 1::2])
        if interleaved
        else np.s_[(..., slice(half)), (..., slice(half, None))]
    )
    turned = (x[a] + 1j * x[b]) * np.exp(1j * np.outer(range(3), 1e4 ** -(np.arange(half) / half)))
    x[a], x[b] = turned.real, turned.imag
    assert_rounds_to(found, x, "float32")


@pytest.mark.parametrize("name", ["argmax", slow("argmin")])
@pytest.mark.parametrize("count", [32, slow(45), slow(1500)])
def test_the_first_extreme_of_a_row_is_found_among_ties_and_nans(count, name):
    x = np.round(normal((5, count)))
    x[1], x[2], x[3, [count - 1, 9, 20]], x[4, -1] = -np.inf, np.inf, np.nan, 9
    found = getattr(hg, name)(hg.tensor(x, device="cuda"), axis=1)
    np.testing.assert_array_equal(found.numpy(), getattr(np, name)(x, 1), strict=True)


@pytest.mark.parametrize("dtype", ["float32", slow(BFLOAT16)])
@pytest.mark.parametrize("width", [slow(3), 256, slow(512)])
def test_long_rows_are_looked_up_and_get_their_gradients(width, dtype):
    table, g, ids = normal((4, width), dtype), normal((3, width), dtype, 1), [2, 0, 2]
    with hg.device("cuda"):
        rows, back = hg.vjp(lambda table: hg.embedding(hg.tensor(ids), table), hg.tensor(table))
        (found,) = back(hg.tensor(g))
    np.testing.assert_array_equal(rows.numpy(), table[ids], strict=True)
    assert_rounds_to(found, np.eye(4)[ids].T @ g.astype(float), dtype)


def test_the_gradients_of_overlapping_bfloat16_slices_are_added():
    x, wanted = normal((3, 8), BFLOAT16), np.zeros((3, 8))
    found = hg.grad(lambda x: x[:2].sum() + 2 * x[1:, ::2].sum())(hg.tensor(x, device="cuda"))
    wanted[:2] += 1
    wanted[1:, ::2] += 2
    assert_rounds_to(found, wanted, BFLOAT16)
