"""The error of the vector functions, in units of the last place, beside wider arithmetic."""

import numpy as np
import pytest

import hotgrad as hg

WIDER = {"float32": np.float64, "float64": np.longdouble}


def spread_over_all_floats(dtype, count=60_000):
    bits = np.random.default_rng(0).bytes(count * np.dtype(dtype).itemsize)
    limits = np.finfo(dtype)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    return np.concatenate([np.frombuffer(bits, dtype), np.array(edges, dtype)])


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize(
    ("name", "limit"),
    [
        *[("exp", 2), ("log", 2), ("expm1", 3), ("log1p", 3)],
        *[("sin", 3), ("cos", 3), ("tan", 4), ("sinh", 4), ("cosh", 4), ("tanh", 4)],
    ],
)
def test_error_over_the_whole_range(name, limit, dtype):
    if np.finfo(WIDER[dtype]).eps == np.finfo(dtype).eps:
        pytest.xfail("this platform has no float wider than float64")
    lowest = np.log(np.finfo(dtype).smallest_subnormal) - 2
    evenly = [
        np.linspace(lowest, -lowest, 40_001, dtype=dtype),
        np.linspace(-2, 2, 40_001, dtype=dtype),
    ]
    x = np.concatenate([spread_over_all_floats(dtype), *evenly])
    ours = getattr(hg, name)(x).numpy()
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(WIDER[dtype]))
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        errors = np.abs(ours - exact)[finite] / np.spacing(np.abs(rounded[finite]))
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    assert errors.max() <= limit


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "gelu", "erf", "sin"])
def test_an_element_does_not_depend_on_its_lane(name):
    x = np.linspace(0.01, 9, 67, dtype=np.float32)
    together = getattr(hg, name)(x).tolist()
    assert [getattr(hg, name)(each).item() for each in x] == together


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_large_angles_beside_multiples_of_a_right_angle(name, dtype):
    """There the result is tiny, and shows any error in reducing the angle."""
    if np.finfo(WIDER[dtype]).eps == np.finfo(dtype).eps:
        pytest.xfail("this platform has no float wider than float64")
    turns = np.geomspace(1e4, 4 / np.finfo(dtype).eps, 50_000).round().astype(WIDER[dtype])
    right_angle = np.arccos(WIDER[dtype](0))
    x = (np.concatenate([turns, -turns, turns + 0.5]) * right_angle).astype(dtype)
    exact = getattr(np, name)(x.astype(WIDER[dtype]))
    errors = np.abs(getattr(hg, name)(x).numpy() - exact) / np.spacing(np.abs(exact.astype(dtype)))
    assert errors.max() <= 3


@pytest.mark.parametrize("dtype", WIDER)
def test_remainders_are_exact_beside_multiples_of_the_divisor(dtype):
    """There the rounded quotient is a whole number, and may be one too large."""
    rng = np.random.default_rng(0)
    quotients = np.geomspace(1, 8 / np.finfo(dtype).eps, 20_000).round()
    for scale in (1, np.finfo(dtype).tiny, np.finfo(dtype).max * np.finfo(dtype).eps / 64):
        b = (rng.uniform(-4, 4, quotients.size) * scale).astype(dtype)
        multiples = (quotients * b * rng.choice([-1, 1], b.size)).astype(dtype)
        for a in (multiples, np.nextafter(multiples, 0), np.nextafter(multiples, np.inf)):
            assert hg.remainder(a, b).numpy().tobytes() == np.remainder(a, b).tobytes()
            few = quotients < 1e6  # beyond, libraries round the quotient in different ways
            np.testing.assert_array_equal(hg.floor_divide(a, b).numpy()[few], (a // b)[few])
