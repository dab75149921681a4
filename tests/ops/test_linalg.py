"""What the op table leaves out of `hotgrad.linalg`: failures, blocks, threads and the standard."""

import inspect
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import LinAlgError
from numpy_device import NumPyDevice
from op_table import TABLE
from op_table.checks import assert_rounded_once
from test_bad_arguments import outcome, quick, spoiled

import hotgrad as hg
from hotgrad import linalg

# Beside the size at which halving stops, and that of a task's block.
SIZES = [15, 16, 17, 33, 129, 290]
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def definite(size, dtype="float64", batch=()):
    x = normal(*batch, size, size)
    return (x @ x.mT / size + np.eye(size)).astype(dtype)


def assert_near(actual, expected, dtype):
    """For a well-conditioned problem: within a hundred roundings of the largest element."""
    assert actual.dtype == dtype
    bound = 100 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=bound)


def test_the_names_and_signatures_are_the_standard_s():
    standard = pytest.importorskip("array_api_strict").linalg

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    assert set(linalg.__all__) == {*standard.__all__, "solve_triangular"}
    for name in standard.__all__:
        assert parameters(getattr(linalg, name)) == parameters(getattr(standard, name)), name
    for name in "eigh", "qr", "slogdet", "svd":
        assert (
            getattr(linalg, name)(np.eye(2))._fields == getattr(np.linalg, name)(np.eye(2))._fields
        )


def test_every_function_has_a_row_and_a_fuzzer_entry():
    names = {f"linalg.{name}" for name in linalg.__all__}
    assert names <= set(map(str, TABLE))
    pytest.importorskip("torch")
    from fuzz.entries import ENTRIES

    assert names <= ENTRIES.keys()


def test_importing_hotgrad_loads_none_of_it():
    code = "import sys, hotgrad; print(*[x for x in sys.modules if x.startswith('hotgrad')])"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "hotgrad.ops" in loaded
    assert not any(
        word in loaded
        for word in (
            "hotgrad.linalg",
            "launchers.linalg",
            "cpu.linalg",
            "linear_systems",
            "factorizations",
        )
    )


@each_dtype
@pytest.mark.parametrize("size", SIZES)
def test_cholesky_and_its_gradient_in_blocks(size, dtype):
    x, g = definite(size, dtype), normal(size, size, dtype=dtype)
    factor, pull_back = hg.vjp(linalg.cholesky, hg.tensor(x))
    expected = scipy.linalg.cholesky(x.astype(float), lower=True)
    assert_near(factor, expected, dtype)
    assert not np.triu(factor.numpy(), 1).any()

    inverse, middle = scipy.linalg.inv(expected), np.tril(expected.T @ np.tril(g))
    (gradient,) = pull_back(hg.tensor(g))
    assert_near(gradient, inverse.T @ (middle + np.tril(middle, -1).T) @ inverse / 2, dtype)
    np.testing.assert_array_equal(gradient, gradient.mT)


@each_dtype
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("lower", [False, True])
def test_triangular_solves_and_their_gradients_in_blocks(size, lower, dtype):
    a, triangle = definite(size, dtype), np.tril if lower else np.triu
    for columns in 1, 7, 8, 150:
        b, g = normal(2, size, columns, dtype=dtype)
        x = scipy.linalg.solve_triangular(a.astype(float), b, lower=lower)
        by_b = scipy.linalg.solve_triangular(a.astype(float), g, "T", lower)
        ours, pull_back = hg.vjp(
            lambda a, b: linalg.solve_triangular(a, b, lower=lower), hg.tensor(a), hg.tensor(b)
        )
        expected = x, -triangle(by_b @ x.T), by_b
        for actual, wanted in zip((ours, *pull_back(hg.tensor(g))), expected, strict=True):
            assert_near(actual, wanted, dtype)


@each_dtype
@pytest.mark.parametrize("size", SIZES)
def test_lu_in_blocks_with_pivots_in_every_column(size, dtype):
    a = (np.linalg.qr(normal(size, size)).Q * np.linspace(1, 2, size)).astype(dtype)
    b, exact = normal(size, 9, dtype=dtype), a.astype(float)
    # LU's error grows with the size, so the measure is LAPACK's own residual in the same dtype.
    for ours, side in (linalg.solve(a, b), b), (linalg.inv(a), np.eye(size, dtype=dtype)):
        residuals = [
            np.linalg.norm(exact @ x - side) for x in (ours.numpy(), scipy.linalg.solve(a, side))
        ]
        assert residuals[0] < 2 * residuals[1]
    for ours, theirs in zip(linalg.slogdet(a), np.linalg.slogdet(exact), strict=True):
        assert_near(ours, theirs, dtype)


def test_a_large_matrix_that_repeats_along_the_batch():
    a, b = definite(20, batch=(2, 1)), normal(2, 3, 20, 2)
    repeated = hg.broadcast_to(a, (2, 3, 20, 20))
    assert_near(linalg.solve(repeated, b), np.linalg.solve(a, b), "float64")
    assert_near(linalg.det(repeated), np.linalg.det(repeated.numpy()), "float64")


@pytest.mark.parametrize("size", [4, 40])
def test_the_other_triangle_is_ignored(size):
    x, b = definite(size), normal(size, 2)
    spoiled = np.where(np.tri(size, dtype=bool), x, np.nan)
    for function in (
        linalg.cholesky,
        lambda x: linalg.cholesky(x.mT, upper=True),
        lambda x: linalg.solve_triangular(x, b, lower=True),
        lambda x: linalg.solve_triangular(x.mT, b),
        linalg.eigvalsh,
    ):
        expected = function(x).numpy()
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(function(spoiled), expected)


@pytest.mark.parametrize(("batch", "size"), [((), 300), ((3,), 140), ((50, 40), 4)])
def test_any_thread_count_gives_the_same_bits(batch, size):
    def everything(x, b):
        factor = linalg.cholesky(x)
        solutions = linalg.solve_triangular(factor, b, lower=True), linalg.solve(x, b)
        return hg.sum(solutions[0] * solutions[1]) + hg.sum(linalg.slogdet(x).logabsdet)

    x, b = definite(size, "float32", batch), normal(*batch, size, size, dtype="float32")
    usual, found = hg.get_num_threads(), set()
    try:
        for threads in 1, 2, 5:
            hg.set_num_threads(threads)
            value, gradient = hg.value_and_grad(everything)(hg.tensor(x), hg.tensor(b))
            assert np.isfinite(gradient.numpy()).all()
            found.add((value.item(), gradient.numpy().tobytes()))
    finally:
        hg.set_num_threads(usual)
    assert len(found) == 1


FAILING = {
    "cholesky": linalg.cholesky,
    "inv": linalg.inv,
    "solve": lambda x: linalg.solve(x, x),
    "solve_triangular": lambda x: linalg.solve_triangular(x, x),
    "the gradient of slogdet": hg.grad(lambda x: hg.sum(linalg.slogdet(x).logabsdet)),
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize(("count", "size"), [(2000, 3), (9, 50)])
def test_an_error_names_the_first_bad_matrix_in_a_replay_too(name, count, size):
    good = np.tile(np.eye(size), (count, 1, 1))
    bad = good.copy()
    bad[7, size - 2] = bad[-1] = 0
    traced = hg.function(FAILING[name])
    traced(hg.tensor(good))
    for function in FAILING[name], traced:
        says = f"^{name}: matrix 7 of the batch of {count} .* column {size - 2} is"
        with pytest.raises(LinAlgError, match=says):
            function(hg.tensor(bad))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", [row for row in TABLE if str(row).startswith("linalg.")], ids=str)
@quick
@given(data=st.data())
def test_a_junk_argument_gives_a_result_or_an_error_that_names_the_function(row, data):
    function, call = getattr(linalg, row.name), row.samples[0]
    ((args, kwargs),) = call.bind(lambda *a, **k: [(a, k)])(*map(hg.tensor, call.draw("float64")))
    _, _, args, kwargs = spoiled(data, function, args, kwargs)
    result = outcome(function, *args, **kwargs)
    assert isinstance(result, hg.Tensor | tuple) or str(result).startswith(f"{row.name}: ")


def test_a_traced_function_can_catch_the_error():
    @hg.function
    def factor(x):
        try:
            return linalg.cholesky(x)
        except LinAlgError:
            return linalg.cholesky(x + 5 * np.eye(2))

    np.testing.assert_array_equal(factor(hg.tensor(np.eye(2))), np.eye(2))
    np.testing.assert_array_equal(factor(hg.tensor(-np.eye(2))), 2 * np.eye(2))


@pytest.mark.parametrize(
    "x",
    [
        np.array([[1.0, 2.0], [2.0, 4.0]]),
        np.zeros((20, 20)),
        np.diag([1e300, -1e300, 1e-300, 1e-300, 3.0]),
        np.eye(40) * -1e30,
        np.eye(3) * 1e-300,
    ],
    ids=["singular", "zeros", "mixed scales", "overflow", "underflow"],
)
def test_determinants_at_the_ends_of_their_range(x):
    with np.errstate(all="ignore"):
        expected = np.linalg.det(x), *np.linalg.slogdet(x)
    np.testing.assert_allclose([linalg.det(x), *linalg.slogdet(x)], expected, rtol=1e-12)


@pytest.mark.parametrize("size", [3, 20])
def test_nan_spreads_and_raises_nothing(size):
    x = definite(size)
    x[1, 0] = np.nan
    for y in linalg.cholesky(x), linalg.inv(x), linalg.det(x), *linalg.slogdet(x):
        assert np.isnan(y.numpy().ravel()[-1])


ONE_MATRIX = "cholesky det eigh eigvalsh inv matrix_norm pinv qr slogdet svd svdvals trace".split()


def parts(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("name", ONE_MATRIX)
@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3), (0, 20, 20)])
def test_empty_matrices_and_batches(name, shape):
    function, x = getattr(linalg, name), hg.zeros(shape, "float64")
    expected = parts(getattr(np.linalg, name)(x.numpy()))
    for ours, theirs in zip(parts(function(x)), expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    assert hg.grad(lambda x: sum(map(hg.sum, parts(function(x)))))(x).shape == shape


@pytest.mark.parametrize("solve", [linalg.solve, linalg.solve_triangular])
@pytest.mark.parametrize(("a", "b"), [((0, 0), (0, 2)), ((3, 3), (3, 0)), ((3, 3), (0, 3, 2))])
def test_empty_solves(solve, a, b):
    a, b = hg.eye(*a), hg.ones(b)
    assert solve(a, b).shape == b.shape
    np.testing.assert_array_equal(hg.grad(lambda a: hg.sum(solve(a, b)))(a), np.zeros(a.shape))


@pytest.mark.parametrize("name", ONE_MATRIX)
def test_bfloat16_is_rounded_once_and_integers_become_floats(name):
    x, function = np.array([[4, 1, 2], [1, 5, 0], [2, 0, 7]]), getattr(linalg, name)
    expected = parts(getattr(np.linalg, name)(x.astype(float)))
    for ours, theirs in zip(parts(function(x.astype(hg.bfloat16))), expected, strict=True):
        assert ours.dtype == hg.bfloat16
        assert_rounded_once(ours.numpy(), np.asarray(theirs))
    for ours, theirs in zip(parts(function(x)), expected, strict=True):
        assert ours.dtype == ("int64" if name == "trace" else "float32")
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_integers_stay_exact_in_powers_and_traces():
    power = linalg.matrix_power(np.array([[1, 1], [1, 0]]), 90)
    assert power.numpy()[0, 1] == 2880067194370816120  # the 90th Fibonacci number
    total = linalg.trace(np.eye(2) * 1.75, dtype="int32")
    assert (total.item(), total.dtype) == (2, "int32")


def test_gradients_that_hold_where_values_repeat():
    identity = hg.eye(3, dtype="float64")
    for function, expected in [
        (lambda x: hg.sum(linalg.eigh(x).eigenvalues), np.eye(3)),
        (lambda x: linalg.matrix_norm(x, ord="nuc"), np.eye(3)),
        (lambda x: hg.sum(linalg.pinv(x)), -np.ones((3, 3))),
    ]:
        assert_near(hg.grad(function)(identity), expected, "float64")


def test_the_gradient_of_a_small_solve_takes_three_launches():
    def gradients(a, b, g):
        return hg.vjp(linalg.solve, a, b)[1](g)

    traced, operands = hg.function(gradients), [hg.tensor(definite(4)) for _ in range(3)]
    traced(*operands)
    with hg.profile() as profile:
        traced(*operands)
    assert {each.name: each.calls for each in profile.totals()} == {"matmul": 1, "solve": 2}


@pytest.mark.parametrize("name", ["cholesky", "svd"])
def test_a_device_leaves_it_to_the_host_with_one_warning(name):
    device, x = NumPyDevice(), definite(3)
    with warnings.catch_warnings(record=True, action="always") as seen:
        for _ in range(2):
            results = parts(getattr(linalg, name)(hg.tensor(x).to(device)))
    assert [(each.filename, str(each.message).split()[0]) for each in seen] == [(__file__, name)]
    for ours, theirs in zip(results, parts(getattr(np.linalg, name)(x)), strict=True):
        assert ours.device == device
        assert_near(ours, theirs, "float64")
