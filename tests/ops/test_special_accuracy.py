"""The inverse and special functions keep their digits over their whole domains, as do their slopes.

An error is counted in epsilons of the dtype, relative to the result.
"""

import numpy as np
import pytest
from numpy_device import NumPyDevice
from scipy import special

import hotgrad as hg

both_floats = pytest.mark.parametrize("dtype", ["float32", "float64"])
RNG = np.random.default_rng(0)


def sizes(dtype, low=None, high=None):
    """Every order of magnitude."""
    low, high = low or np.finfo(dtype).tiny, high or np.finfo(dtype).max / 4
    return np.exp(RNG.uniform(np.log(float(low)), np.log(float(high)), 4000))


def beside(point, dtype):
    gaps = sizes(dtype, np.finfo(dtype).eps, 0.4)
    return np.concatenate([point - gaps, point + gaps])


def positives(dtype):
    return np.concatenate(
        [sizes(dtype), RNG.uniform(0, 12, 9000), beside(1, dtype), beside(2, dtype)]
    )


def reals(dtype):
    return np.concatenate(
        [sizes(dtype), -sizes(dtype), RNG.uniform(-40, 40, 9000), RNG.normal(size=4000)]
    )


def chances(dtype):
    near_one = 1 - sizes(dtype, np.finfo(dtype).epsneg, 1)
    return np.concatenate([sizes(dtype, high=1), near_one, beside(0.5, dtype), RNG.random(9000)])


def cosines(dtype):
    return np.concatenate([chances(dtype), -chances(dtype)])


def exactly(name, *arguments):
    """By mpmath, for where SciPy's own float64 loses digits."""
    mpmath = pytest.importorskip("mpmath")
    with mpmath.workdps(40):
        function = getattr(mpmath, name) if isinstance(name, str) else lambda x: name(mpmath, x)
        return np.array([float(function(mpmath.mpf(x))) for x in arguments[0]])


def errors(actual, expected, scale=None):
    """Those of the results that the dtype holds as normal numbers."""
    info = np.finfo(actual.dtype)
    scale = np.abs(expected) if scale is None else scale
    held = (scale >= info.tiny) & (scale <= info.max)
    assert held.sum() > held.size / 8
    return np.abs(actual.numpy()[held] - expected[held]) / scale[held] / info.eps


FUNCTIONS = [
    (hg.asin, np.arcsin, cosines),
    (hg.acos, np.arccos, cosines),
    (hg.atan, np.arctan, reals),
    (hg.asinh, np.arcsinh, reals),
    (hg.acosh, np.arccosh, lambda dtype: 1 + positives(dtype)),
    (hg.atanh, np.arctanh, cosines),
    (hg.log2, np.log2, positives),
    (hg.log10, np.log10, positives),
    (hg.special.erfinv, lambda x: np.copysign(special.erfinv(x), x), cosines),  # for -0.0
    (hg.special.logit, special.logit, chances),
]
each_function = pytest.mark.parametrize(
    ("function", "reference", "domain"), FUNCTIONS, ids=[row[0].__name__ for row in FUNCTIONS]
)
loop_and_body = pytest.mark.parametrize("device", ["cpu", NumPyDevice()], ids=["loop", "body"])


@both_floats
@each_function
def test_against_numpy_and_scipy(function, reference, domain, dtype):
    x = domain(dtype).astype(dtype)
    with np.errstate(divide="ignore"):
        assert errors(function(x), reference(x.astype(float))).max() < 5


@both_floats
@loop_and_body
@each_function
def test_zeros_subnormals_and_the_ends_of_the_domain(function, reference, domain, device, dtype):
    info = np.finfo(dtype)
    x = [0, info.smallest_subnormal, info.tiny / 3, 0.5, 1, 1 + info.eps, 3, info.max, np.inf]
    x = np.array([*x, *np.negative(x), np.nan], dtype)
    with np.errstate(all="ignore"):
        actual = function(hg.tensor(x, device=device)).numpy()
        expected = reference(x.astype(float)).astype(dtype)
    np.testing.assert_allclose(actual, expected, 3 * info.eps, info.smallest_subnormal)
    numbers = ~np.isnan(expected)
    assert np.signbit(actual[numbers]).tolist() == np.signbit(expected[numbers]).tolist()


@pytest.mark.parametrize(
    "function", [*(row[0] for row in FUNCTIONS), hg.special.ndtr, hg.special.log_ndtr]
)
def test_each_is_one_op(function):
    x = hg.full(3, 0.5)
    with hg.profile() as profile:
        function(x)
    assert [(row.name, row.calls) for row in profile.totals()] == [(function.__name__, 1)]


@both_floats
@pytest.mark.parametrize(
    ("function", "reference", "exact", "domain"),
    [
        (hg.special.lgamma, special.gammaln, "loggamma", positives),
        (
            hg.special.digamma,
            special.digamma,
            "digamma",
            lambda dtype: np.concatenate([positives(dtype), beside(1.4616321449683623, dtype)]),
        ),
        (hg.special.erfc, special.erfc, lambda mp, x: mp.erfc(min(max(x, -50), 50)), reals),
        (hg.special.ndtr, special.ndtr, lambda mp, x: mp.ncdf(min(max(x, -50), 50)), reals),
        (
            hg.special.log_ndtr,
            special.log_ndtr,
            lambda mp, x: (
                mp.log1p(-mp.ncdf(-min(x, 50)))
                if x > 0
                else mp.log(mp.ncdf(x))
                if x > -1e20
                else -x * x / 2
            ),
            reals,
        ),
    ],
    ids=["lgamma", "digamma", "erfc", "ndtr", "log_ndtr"],
)
def test_tails_and_zeros(function, reference, exact, domain, dtype):
    x = domain(dtype).astype(dtype)
    if dtype == "float32":
        assert errors(function(x), reference(x.astype(float))).max() < 8
    else:
        np.testing.assert_allclose(function(x).numpy(), reference(x), rtol=1e-12, atol=1e-15)
        assert errors(function(x[::30]), exactly(exact, x[::30])).max() < 8


@both_floats
def test_the_gamma_functions_below_zero(dtype):
    """Near their zeros there, two terms cancel, so the error is relative to the terms."""
    x = np.concatenate([-sizes(dtype, high=1e6), RNG.uniform(-12, 0, 9000), beside(-3, dtype)])
    x = x.astype(dtype)[::30]
    x = x[x != np.round(x)]
    wide = x.astype(float)
    logarithm = exactly(lambda mp, x: mp.log(abs(mp.gamma(x))), wide)
    scale = 1 + np.abs(logarithm) + np.abs(special.gammaln(1 - wide))
    assert errors(hg.special.lgamma(x), logarithm, scale).max() < 5
    slope = exactly("digamma", wide)
    scale = 1 + np.abs(slope) + np.abs(special.digamma(1 - wide))
    assert errors(hg.special.digamma(x), slope, scale).max() < 5


def slopes(function, x):
    first = hg.grad(lambda x: function(x).sum())
    return first(hg.tensor(x)), hg.grad(lambda x: first(x).sum())(hg.tensor(x))


@both_floats
def test_the_slopes_of_digamma(dtype):
    x = np.concatenate([sizes(dtype, 1e-6, 1e9), RNG.uniform(0, 12, 4000)]).astype(dtype)
    for order, slope in enumerate(slopes(hg.special.digamma, x), 1):
        assert errors(slope, special.polygamma(order, x.astype(float))).max() < 8


@both_floats
def test_the_slopes_of_log_ndtr_far_below_zero(dtype):
    x = -sizes(dtype, 1e-3, 1e9).astype(dtype)[::30]

    def hazard(mp, x):
        with mp.workdps(80):
            return mp.npdf(x) / mp.ncdf(x)

    first, second = slopes(hg.special.log_ndtr, x)
    wide = x.astype(float)
    assert errors(first, exactly(hazard, wide)).max() < 8
    assert (
        errors(second, exactly(lambda mp, x: -hazard(mp, x) * (x + hazard(mp, x)), wide)).max() < 16
    )


@both_floats
@loop_and_body
def test_whole_powers_have_whole_logarithms(device, dtype):
    info = np.finfo(dtype)
    powers = np.arange(info.minexp - info.nmant, info.maxexp)
    x = hg.tensor(np.ldexp(1.0, powers), dtype, device=device)
    assert hg.log2(x).tolist() == powers.tolist()
    # Another device's result is only as exact as its `pow`.
    most = int(-np.log10(info.tiny))
    powers = range(-most, most + 2) if device == "cpu" else range(11)
    x = hg.tensor([float(f"1e{n}") for n in powers], dtype, device=device)
    assert hg.log10(x).tolist() == list(powers)


def test_values_and_slopes_at_the_ends():
    def slope(function, x):
        return hg.grad(function)(hg.tensor(x)).item()

    assert hg.special.lgamma([0.0, -3.0, np.inf, -np.inf, 1, 2]).tolist() == [*[np.inf] * 4, 0, 0]
    assert np.isnan(hg.special.lgamma(np.nan).item())
    assert [slope(hg.asin, 1.0), slope(hg.acos, -1.0), slope(hg.acosh, 1.0)] == [
        np.inf,
        -np.inf,
        np.inf,
    ]
    assert [slope(f, 0.0) for f in (hg.asin, hg.atan, hg.asinh, hg.atanh)] == [1, 1, 1, 1]
    assert slope(hg.atan, np.inf) == 0
    assert slope(hg.log2, 8.0) == pytest.approx(1 / (8 * np.log(2)))
    assert slope(lambda x: hg.special.xlogy(x, 3.0), 0.0) == pytest.approx(np.log(3))
    assert slope(lambda y: hg.special.xlogy(0.0, y), 0.0) == 0
    assert hg.grad(lambda x: hg.cumprod(x).sum())(hg.tensor([2.0, 0.0, 3.0])).tolist() == [1, 8, 0]
