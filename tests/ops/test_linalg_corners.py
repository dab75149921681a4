"""`hotgrad.linalg` on singular matrices, repeated values and NaN, and under NumPy's names."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from test_linalg import assert_near, definite, each_dtype, normal, parts

import hotgrad as hg
from hotgrad import linalg

WEIGHTS = normal(6, 6).astype("float32")  # drawn here, or a trace that drew them would not replay


def replayed(function):
    def call(x):
        traced = hg.function(function)
        traced(hg.tensor(normal(*x.shape) + 3 * np.eye(*x.shape), x.dtype))
        result = traced(x)
        assert traced.cache_info().hits == 1
        return result

    return call


each_way = pytest.mark.parametrize(
    "way",
    [lambda f: f, replayed, lambda f: lambda x: hg.vmap(f)(hg.stack([x, x]))[1]],
    ids=["plain", "traced", "mapped"],
)


def cofactors(x):
    size, x = len(x), x.astype(float)
    minors = [
        (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(x, i, 0), j, 1))
        for i, j in itertools.product(range(size), repeat=2)
    ]
    return np.reshape(minors, x.shape)


def with_a_repeated_row(size):
    x = np.linalg.qr(normal(size, size)).Q
    x[3] = x[size - 2]
    return x


SINGULAR = {
    "rank one of two": np.array([[1, 2], [2, 4]]),
    "a lone zero": np.zeros((1, 1)),
    "two zero pivots": np.array([[0, 1], [0, 0]]),
    "a column of zeros": np.array([[0, 1, 2], [0, 3, 5], [0, 7, 4]]),
    "singular but for rounding": np.arange(1, 10).reshape(3, 3),
    "rank one of three": np.ones((3, 3)),
    "in blocks": with_a_repeated_row(20),
    "a zero column, in blocks": np.linalg.qr(normal(21, 21)).Q * (np.arange(21) != 5),
    "underflow": np.array([[1, 2], [3, 4]]) * 1e-30,
    "overflow": np.array([[1, 2], [3, 4]]) * 1e30,
}


@each_way
@each_dtype
@pytest.mark.parametrize("name", SINGULAR)
def test_the_gradient_of_det_is_the_cofactors(name, dtype, way):
    x = SINGULAR[name].astype(dtype)
    assert_near(way(hg.grad(linalg.det))(hg.tensor(x)), cofactors(x), dtype)


@pytest.mark.parametrize("name", [name for name, x in SINGULAR.items() if len(x) in (2, 3)][:5])
def test_the_second_derivative_of_det_at_a_singular_matrix(name):
    """A cofactor is linear in each element, so a difference of any length is exact."""
    x = SINGULAR[name].astype(float)
    steps = np.eye(x.size).reshape(-1, *x.shape)
    expected = np.reshape([cofactors(x + step) - cofactors(x) for step in steps], x.shape * 2)
    assert_near(hg.hessian(linalg.det)(hg.tensor(x)), expected, "float64")


def test_the_third_derivative_of_det():
    direction = normal(3, 3)
    hg.check_gradients(lambda x: hg.jvp(hg.grad(linalg.det), [x], [direction])[1], [definite(3)])


def finite_differences(function, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + d) - function(x - d) for d in steps], x.shape) / (2 * step)


def leading_pair(m, x):
    u, values, vh = m.linalg.svd(x)
    return values[0] * (u[:, 0] @ WEIGHTS[: x.shape[0], : x.shape[1]] @ vh[0])


def leading_eigenvector(m, x):
    values, vectors = m.linalg.eigh((x + x.T) / 2)
    return values[-1] * (vectors[:, -1] @ WEIGHTS[0, : len(x)]) ** 2


@each_way
@each_dtype
@pytest.mark.parametrize(
    ("loss", "x"),
    [
        *((leading_pair, np.ones(shape)) for shape in [(5, 5), (6, 3), (3, 6)]),
        (leading_pair, np.diag([3.0, 1, 1, 0, 0])),
        (leading_pair, np.eye(4, 3) * [2, 0, 0]),
        (leading_eigenvector, np.ones((5, 5))),
        (leading_eigenvector, np.diag([1.0, 1, 1, 2])),
    ],
)
def test_repeated_values_that_are_never_read_do_not_matter(loss, x, dtype, way):
    expected, direction = finite_differences(lambda x: loss(np, x), x), normal(*x.shape)
    x, tolerance = hg.tensor(x, dtype), 1e-5 if dtype == "float32" else 1e-7
    np.testing.assert_allclose(way(hg.grad(lambda x: loss(hg, x)))(x), expected, atol=tolerance)
    slope = way(lambda x: hg.jvp(lambda x: loss(hg, x), [x], [direction.astype(dtype)])[1])(x)
    np.testing.assert_allclose(slope, (expected * direction).sum(), atol=5 * tolerance)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_singular_vectors_of_a_matrix_whose_squares_are_out_of_range(scale):
    expected = finite_differences(lambda x: leading_pair(np, x), x := definite(4)[:3])
    gradient = hg.grad(lambda x: leading_pair(hg, x))(hg.tensor(x * scale, "float32"))
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def through_eigh(function, x):
    values, vectors = linalg.eigh(x)
    return vectors * function(values) @ vectors.T


def through_svd(function, x):
    u, values, vh = linalg.svd((x + x.T) / 2)
    return u * function(values) @ vh


def rebuilt(x):
    u, values, vh = linalg.svd(x, full_matrices=False)
    return u * values @ vh


def rotated(values):
    q = np.linalg.qr(normal(len(values), len(values))).Q
    return q * values @ q.T


@each_way
@each_dtype
@pytest.mark.parametrize("through", [through_eigh, through_svd])
@pytest.mark.parametrize("x", [rotated([1, 1, 1, 1]), np.eye(4), rotated([1, 2, 2, 5])])
def test_a_root_at_repeated_values_has_no_gradient(x, through, dtype, way):
    gradient = hg.grad(lambda x: hg.sum(through(lambda v: hg.sqrt(abs(v)), x) * WEIGHTS[:4, :4]))
    with pytest.raises(ValueError, match=r"the gradient of (eigh|svd): .* values are equal"):
        way(gradient)(hg.tensor(x, dtype))


@pytest.mark.parametrize("through", [through_eigh, through_svd])
def test_nor_has_a_function_that_is_zero_there_or_a_tangent(through):
    with pytest.raises(ValueError, match="values are equal"):
        hg.grad(lambda x: through(hg.log, x).sum())(hg.eye(3))
    x = hg.tensor(rotated([1, 1, 1, 1]), "float32")
    assert np.isnan(hg.jvp(lambda x: through(hg.sqrt, x), [x], [hg.ones((4, 4))])[1]).all()


def in_a_branch(function):
    return lambda x: hg.cond(x[0, 0] > -1, function, function, x)


def in_a_scan(function):
    return lambda x: hg.scan(lambda c, _: (c, function(c)), x, None, length=1)[1]


def traced_beforehand(function):
    traced = hg.function(function)
    for dtype in "float32", "float64":
        traced(hg.eye(3, dtype=dtype))
    return traced


@each_way
@each_dtype
@pytest.mark.parametrize(
    ("loss", "x"),
    [
        (lambda x: through_eigh(hg.log, x)[0, 1], np.eye(3)),
        (lambda x: through_svd(hg.log, x)[2, 1], np.eye(3)),
        (lambda x: through_eigh(hg.sin, x)[0, 2], np.diag([0.0, 5, 0])),
        (lambda x: (y := rebuilt(x))[0, 1] - y[1, 0], np.zeros((3, 3))),
        (lambda x: rebuilt(x)[3, 2], np.eye(4, 3) * [2, 1, 0]),
        (lambda x: rebuilt(x)[2, 3], np.eye(3, 4) * [2, 1, 0, 0]),
    ],
)
def test_a_tie_does_not_look_unread_where_its_gradients_happen_to_be_zero(loss, x, dtype, way):
    """The true slopes are 1 or 1/2, but with LAPACK's vectors every upstream gradient is 0."""
    x = hg.tensor(x, dtype)
    with pytest.raises(ValueError, match="values are equal"):
        way(hg.grad(loss))(x)
    assert np.isnan(hg.jvp(loss, [x], [hg.tensor(normal(*x.shape), dtype)])[1])


@pytest.mark.parametrize("wrap", [in_a_branch, in_a_scan, traced_beforehand, hg.checkpoint])
def test_nor_does_one_that_is_read_outside_the_function_that_made_it(wrap):
    eigh = wrap(lambda x: tuple(linalg.eigh(x)))

    def logarithm(x):
        values, vectors = eigh(x)
        return (vectors * hg.log(values) @ vectors.mT)[..., 0, 1].sum()

    with pytest.raises(ValueError, match="values are equal"):
        hg.grad(logarithm)(hg.eye(3))


def test_ties_that_a_function_flattens_are_unread_and_only_derivatives_perturb_them():
    x = np.diag([-1.0, -1, 2])
    gradient = hg.grad(lambda x: through_eigh(hg.relu, x).sum())(hg.tensor(x))
    np.testing.assert_allclose(
        gradient, np.array([[0, 0, 2], [0, 0, 2], [2, 2, 3]]) / 3, atol=1e-14
    )
    np.testing.assert_array_equal(linalg.eigh(x).eigenvectors, np.eye(3))


@each_dtype
@pytest.mark.parametrize("through", [through_eigh, through_svd])
def test_as_values_draw_together_a_gradient_is_right_until_it_is_refused(through, dtype):
    weights, refused = normal(4, 4), []
    gradient = hg.grad(lambda x: hg.sum(through(hg.sqrt, x) * weights.astype(dtype)))
    for gap in 10.0 ** -np.arange(1, 17):
        x = rotated([1, 1 + gap, 2, 3])
        root = scipy.linalg.sqrtm(x)
        expected = scipy.linalg.solve_sylvester(root, root, (weights + weights.T) / 2)
        try:
            error = np.linalg.norm(gradient(hg.tensor(x, dtype)).numpy() - expected)
        except ValueError:
            refused.append(gap)
        else:
            assert error < np.finfo(dtype).eps ** (1 / 3) * np.linalg.norm(expected)
    assert 0 < max(refused) < np.finfo(dtype).eps ** 0.5


def test_a_large_matrix_s_nearest_values_are_not_refused():
    x = hg.tensor(definite(300), "float32")
    gradient = hg.grad(lambda x: hg.sum(through_eigh(hg.square, x) * normal(300, 300, dtype="f4")))(
        x
    )
    weights = (normal(300, 300) + normal(300, 300).T) / 2
    expected = weights @ x.numpy() + x.numpy() @ weights
    assert np.linalg.norm(gradient.numpy() - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("place", [(0, 0), (2, 0), (2, 2)])
@pytest.mark.parametrize("name", "eigh eigvalsh svd svdvals qr pinv".split())
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_batch(name, place, junk):
    function, x = getattr(linalg, name), definite(3, batch=(2,))
    expected = parts(function(x[1]))
    x[0][place] = junk
    for ours, theirs in zip(parts(function(x)), expected, strict=True):
        assert np.isnan(ours.numpy()[0]).all()
        np.testing.assert_array_equal(ours.numpy()[1], theirs)
    gradient = hg.grad(lambda x: sum(y.sum() for y in parts(function(x))))(hg.tensor(x)).numpy()
    assert np.isnan(gradient[0]).all()
    assert np.isfinite(gradient[1]).all()


def test_nan_in_eigenvalues_norms_and_ranks():
    x = [[np.nan, 1], [1, 2]]
    assert np.isnan(linalg.eigvalsh(x)).all()
    assert all(np.isnan(linalg.matrix_norm(x, ord=order)) for order in (2, -2, "nuc"))
    with pytest.raises(ValueError, match=r"matrix_rank: .* finite, not nan"):
        linalg.matrix_rank(x)
    assert linalg.matrix_rank(np.float32([[3e38, 3e38], [3e38, 2e38]])) == 2


@pytest.mark.parametrize("size", [2, 20])
def test_a_pivot_of_zero_hides_no_nan(size):
    for place in (0, 1), (1, 0), (0, size - 1), (size - 1, 0), (1, 1):
        x = np.diag(np.arange(size) * 1.0)
        x[place] = np.nan
        results = linalg.det(x), *linalg.slogdet(x), linalg.inv(x), linalg.solve(x, x[0])
        assert all(np.isnan(y).all() for y in (*results, hg.grad(linalg.det)(hg.tensor(x))))


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(np.linalg, name) for name in "det inv pinv svdvals trace diagonal".split()),
        *(np.linalg.matrix_norm, np.linalg.vector_norm, np.linalg.matrix_transpose),
        lambda x: np.linalg.solve(x, np.arange(3.0)),
        lambda x: np.linalg.solve(a=np.tri(3), b=x),
        lambda x: np.linalg.slogdet(x).logabsdet,
        lambda x: np.linalg.cholesky(x @ x.T, upper=True),
        lambda x: np.linalg.eigvalsh(x + x.T, "U"),
        lambda x: np.linalg.eigh(x + x.T).eigenvectors ** 2,
        lambda x: np.linalg.svd(x[:2], False).Vh ** 2,
        lambda x: np.linalg.svd(x, compute_uv=False),
        lambda x: np.linalg.qr(x, "r"),
        lambda x: np.linalg.pinv(x[:2], 1e-9),
        lambda x: np.linalg.matrix_power(x, -2) * np.linalg.matrix_rank(x),
        lambda x: (
            np.linalg.norm(x, 2) + np.linalg.norm(x, "nuc") + np.linalg.norm(x, 1, (1, 0), True)
        ),
        lambda x: np.linalg.cross(x, x[0]) + np.linalg.vecdot(x, x) + np.linalg.outer(x[0], x[1]),
        lambda x: np.linalg.matmul(x, x) + np.linalg.tensordot(x, x, axes=1),
    ],
)
def test_numpy_s_names_are_differentiated_and_traced(function):
    x = definite(3) + normal(3, 3) / 4
    hg.check_gradients(function, [x])
    traced = hg.function(lambda x: function(x))
    for scale in 1, 2, 3:
        assert_near(traced(hg.tensor(scale * x)), function(scale * x), "float64")
    assert traced.cache_info().hits


def test_numpy_still_does_what_is_not_followed_and_names_what_we_lack():
    x = hg.tensor(definite(3))
    assert type(np.linalg.inv(x)) is np.ndarray
    upper = hg.vjp(lambda x: np.linalg.eigvalsh(x, "U"), hg.triu(x))[0]
    assert_near(upper, np.linalg.eigvalsh(x.numpy()), "float64")
    with pytest.raises(TypeError, match=r"^numpy\.linalg\.eig would drop"):
        hg.vjp(np.linalg.eig, x)
