"""grad, vjp, jvp, jacobian, hessian and hvp."""

import collections

import numpy as np
import pytest
from assertions import assert_close
from scipy import optimize

import hotgrad as hg

X = np.array([0.3, -1.2, 0.8, 2.0])
V = np.array([1.0, -2.0, 0.5, 3.0])
M = np.arange(12.0).reshape(3, 4) / 10


def rosenbrock(x):
    return hg.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_rosenbrock_against_scipy():
    value, gradient = hg.value_and_grad(rosenbrock)(X)
    assert_close(value, optimize.rosen(X), 1e-12)
    assert_close(gradient, optimize.rosen_der(X), 1e-12)
    assert_close(hg.hessian(rosenbrock)(X), optimize.rosen_hess(X), 1e-12)
    assert_close(hg.hvp(rosenbrock, X, V), optimize.rosen_hess_prod(X, V), 1e-12)


def test_any_order():
    function = hg.sin
    for order in range(1, 7):
        function = hg.grad(function)
        assert_close(function(np.float64(0.4)), np.sin(0.4 + order * np.pi / 2), 1e-12)


def test_argnums_keywords_and_aux():
    def f(a, label, b, *, scale):
        return scale * a * b * b, {"label": label}

    (da, db), aux = hg.grad(f, argnums=(0, 2), has_aux=True)(2.0, "kept", 3.0, scale=10)
    assert (da.item(), db.item(), aux) == (90, 120, {"label": "kept"})
    (value, aux), db = hg.value_and_grad(f, -1, has_aux=True)(2.0, "kept", 3.0, scale=1)
    assert (value.item(), db.item(), aux) == (18, 12, {"label": "kept"})


def test_structures_are_kept_and_unused_leaves_get_zeros():
    Pair = collections.namedtuple("Pair", "weight bias")
    params = {"layers": [Pair(X, np.float64(2))], "unused": (V, None)}
    found = hg.grad(lambda p: hg.sum(p["layers"][0].weight * p["layers"][0].bias))(params)
    assert_close(found["layers"][0].weight, np.full(4, 2))
    assert_close(found["layers"][0].bias, X.sum())
    assert_close(found["unused"][0], np.zeros(4))
    assert found["unused"][1] is None


@pytest.mark.parametrize("make", [hg.tensor, hg.Variable])
def test_an_argument_is_distinct_from_the_same_tensor_elsewhere(make):
    x = make(3.0)
    assert_close(hg.grad(lambda a: a * x)(x), 3)
    assert_close(hg.grad(lambda a, b: a * b * b)(x, x), 9)
    assert_close(hg.jvp(lambda a: a * x, [x], [1.0])[1], 3)


def _forward(f):
    return lambda x: hg.jvp(f, [x], [1.0])[1]


@pytest.mark.parametrize("outer", [hg.grad, _forward])
@pytest.mark.parametrize("inner", [hg.grad, _forward])
def test_nested_derivatives_are_not_confused(outer, inner):
    assert_close(outer(lambda x: x * inner(lambda y: x + y)(1.0))(1.0), 1)
    assert_close(outer(lambda x: x * inner(lambda y: x * y * y)(x))(2.0), 24)


def test_a_tape_differentiates_through_grad():
    w = hg.Variable(2.0)
    with hg.GradientTape() as tape:
        slope = hg.grad(lambda x: w * w * x * x)(3.0)
    assert_close(tape.gradient(slope, w), 24)


def test_vjp_can_be_pulled_back_again():
    result, pull = hg.vjp(lambda x, s: {"y": M @ x * s}, X, np.float64(2))
    assert_close(result["y"], 2 * M @ X)
    for seed in (V[:3], X[:3]):
        dx, ds = pull({"y": seed})
        assert_close(dx, 2 * seed @ M)
        assert_close(ds, seed @ M @ X)


def test_jvp_of_structures():
    primals, tangents = ({"x": X}, np.float64(2)), ({"x": V}, 1.0)
    _, (moved, still) = hg.jvp(lambda p, s: (p["x"] * s, hg.ones(2)), primals, tangents)
    assert_close(moved, 2 * V + X)
    assert_close(still, [0, 0])


def test_jacobian_and_hessian_of_structures():
    found = hg.jacobian(lambda x, s: {"y": M @ x * s, "none": x[:0]}, (0, 1))(X, np.float64(2))
    assert_close(found["y"][0], 2 * M)
    assert_close(found["y"][1], M @ X)
    assert_close(found["none"][0], np.zeros((0, 4)))
    second = hg.hessian(lambda p: p["a"] @ M @ p["b"])({"a": X[:3], "b": V})
    assert_close(second["a"]["b"], M)
    assert_close(second["b"]["a"], M.T)
    assert_close(second["a"]["a"], np.zeros((3, 3)))


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: hg.grad(hg.exp)(X), TypeError, r"grad.*scalar.*\(4,\)"),
        (lambda: hg.grad(lambda x: (x, x))(1.0), TypeError, "grad.*scalar"),
        (lambda: hg.grad(lambda x: x > 0)(1.0), TypeError, "grad.*bool"),
        (lambda: hg.grad(hg.exp)(1), TypeError, "grad.*int64"),
        (lambda: hg.grad(hg.exp, 1)(1.0), ValueError, "grad.*argnums"),
        (lambda: hg.grad(hg.multiply, (0, -2))(1.0, 1.0), ValueError, "grad.*argnums"),
        (lambda: hg.grad(hg.exp, has_aux=True)(1.0), TypeError, "grad.*has_aux"),
        (lambda: hg.jvp(hg.exp, [X], [V[:2]]), ValueError, r"jvp.*\(2,\).*\(4,\)"),
        (lambda: hg.jvp(hg.exp, X, V), TypeError, "jvp.*tuple"),
        (lambda: hg.jvp(hg.exp, [X], [V, V]), ValueError, "jvp.*structure"),
        (lambda: hg.vjp(hg.exp, X)[1](V[:2]), ValueError, r"vjp.*\(2,\).*\(4,\)"),
        (lambda: hg.hvp(rosenbrock, X, {"v": V}), ValueError, "hvp.*structure"),
    ],
)
def test_misuse(call, error, says):
    with pytest.raises(error, match=says):
        call()
    assert_close(hg.grad(hg.square)(3.0), 6)


def test_add_n_sums_nested_gradients_and_skips_none():
    total = hg.add_n([{"a": X, "b": [None, None]}, None, {"a": V, "b": [X, None]}])
    assert_close(total["a"], X + V)
    assert_close(total["b"][0], X)
    assert total["b"][1] is None
    with pytest.raises(ValueError, match=r"add_n.*structure"):
        hg.add_n([{"a": X}, {"b": X}])
