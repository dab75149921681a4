"""`hotgrad.kernels` inside `numba.njit`, against the same calls from Python."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import kernels
from hotgrad.kernels import bias_add, bias_add_grad, broadcast_mul, matmul, softmax_cross_entropy

numba = pytest.importorskip("numba")

X = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)
W = np.random.default_rng(1).standard_normal((4, 3)).astype(np.float32)
LABELS = np.array([0, 3, 1, 1, 2, 0])
# Floats that lie 5 bytes apart.
UNALIGNED = np.zeros(4, [("flag", "u1"), ("value", "f4")])["value"]
UNALIGNED[:] = X[0]


def frozen(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def written(x, bias, out):
    result = bias_add(x, bias, out=out, axis=0)
    result[0, 0] += 1
    return out, result


def changed_list(x, scales):
    scales[0] = 7.0
    return broadcast_mul(x, scales)


def optional(x, labels, ignores):
    return softmax_cross_entropy(x, labels, ignore_index=1 if ignores else None)


product = numba.njit(lambda a, b: kernels.matmul(a, b))
product_into = numba.njit(lambda a, b, out: matmul(a, b, out=out))
biased = numba.njit(lambda x, bias, axis: hg.kernels.bias_add(x, bias, axis=axis))
summed = numba.njit(lambda x, axis: bias_add_grad(axis=axis, grad=x))
scaled = numba.njit(lambda a, b: broadcast_mul(a, b))
losses = numba.njit(lambda x, labels: softmax_cross_entropy(x, labels))
smoothed = numba.njit(lambda x, labels, by: softmax_cross_entropy(x, labels, label_smoothing=by))
ignoring = numba.njit(optional)

VALID = {
    "matrices": (product, X, W),
    "empty": (product, X[:, :0].copy(), W[:0]),
    "no rows": (product, X[:0], W),
    "reversed and mixed": (product, X[::-1, ::2], W[::2].astype(np.float64)),
    "vectors": (product, X[0], frozen(X[1])),
    "batch": (product, X.reshape(2, 3, 4), W),
    "out is an operand": (numba.njit(lambda a: matmul(a, a, out=a)), X[:4]),
    "out is None": (product_into, X, W, None),
    "out is returned": (numba.njit(written), X, X[:, 0], np.zeros((4, 6), np.float32).T),
    "bias": (biased, X, X[0], -1),
    "transposed bias": (biased, X.T, X[0], 0),
    "bias gradient": (summed, X, 0),
    "gradient of a vector": (summed, X[0], -1),
    "number": (scaled, X, 0.1),
    "whole number": (scaled, 3, X),
    "NumPy's number": (scaled, np.float32(0.1), 3.0),
    "list": (numba.njit(changed_list), X, [1.0, 2.0, 3.0, 4.0]),
    "unaligned": (scaled, X, UNALIGNED),
    "classes": (losses, X, LABELS),
    "narrow classes": (losses, X.T.copy().T, LABELS.astype(np.int16)),
    "one row": (losses, X[0], 2),
    "probabilities": (smoothed, X, np.full((6, 4), 0.25), 0.1),
    "ignored": (ignoring, X, LABELS, True),
    "none ignored": (ignoring, X, LABELS, False),
}
INVALID = {
    "shapes": (product, X, X),
    "integers": (product, LABELS, LABELS),
    "rank": (scaled, np.ones((1,) * 17), 1.0),
    "out's shape": (product_into, X, W, X),
    "out's dtype": (product_into, X, W, np.zeros((6, 3))),
    "read-only out": (product_into, X, W, frozen(X[:, :3])),
    "out is a number": (product_into, X, W, 1.0),
    "axis": (biased, X, X[0], 2),
    "axis is a float": (summed, X, 0.5),
    "bias": (biased, X, X[0], 0),
    "label": (losses, X, LABELS + 1),
    "boolean labels": (losses, X, LABELS > 0),
    "smoothing": (smoothed, X, np.full((6, 4), 0.25), 2.0),
}


def copies(arguments):
    """Of what a call may change. A view that is not dense keeps its layout by staying itself."""
    return [
        x.copy("K") if isinstance(x, np.ndarray) and x.flags.writeable and x.flags.forc else x
        for x in arguments
    ]


@pytest.mark.parametrize("name", VALID)
@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")  # about lists
def test_results_are_those_of_python(name):
    function, *arguments = VALID[name]
    results = function(*copies(arguments)), function.py_func(*copies(arguments))
    for found, expected in zip(*(x if type(x) is tuple else [x] for x in results), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.flags.writeable


@pytest.mark.parametrize("name", INVALID)
def test_errors_are_those_of_python(name):
    function, *arguments = INVALID[name]
    with pytest.raises((TypeError, ValueError)) as expected:
        function.py_func(*arguments)
    with pytest.raises(expected.type) as found:
        function(*arguments)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: matmul(x, x, x), "matmul: too many positional arguments"),
        (lambda x: bias_add(x, x, dim=0), "bias_add: got an unexpected keyword argument 'dim'"),
        (lambda x: broadcast_mul(x, "2"), "broadcast_mul: expected an array"),
    ],
)
def test_a_call_that_cannot_be_compiled(function, message):
    with pytest.raises(numba.TypingError, match=message):
        numba.njit(function)(X)


def test_compiled_code_can_catch_an_error():
    @numba.njit
    def either_way(a, b):
        try:
            return matmul(a, b)
        except Exception:
            return matmul(a, b.T)

    np.testing.assert_allclose(either_way(X, X), X @ X.T, atol=1e-5)


def test_results_hold_their_memory_and_then_free_it():
    @numba.njit(nogil=True)
    def last_gradient(x, labels):
        for _ in range(100):
            x = bias_add(softmax_cross_entropy(x, labels)[1], x[0])
        return x.reshape(-1)  # which compiles only if the result is known to be contiguous

    last_gradient(X, LABELS)
    before, references = hg.memory_stats(), sys.getrefcount(X)
    found, expected = last_gradient(X, LABELS), last_gradient.py_func(X, LABELS)
    np.testing.assert_array_equal(found, expected)
    assert hg.memory_stats() != before
    del found, expected
    assert (hg.memory_stats(), sys.getrefcount(X)) == (before, references)


def run(tmp_path, script):
    path = tmp_path / "script.py"
    if not path.exists():
        path.write_text(f"import numba, numpy as np\nfrom hotgrad import kernels\n{script}")
    variables = os.environ | {"NUMBA_NUM_THREADS": "3", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "error", path]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


PARALLEL = """
@numba.njit(parallel=True, nogil=True, cache=True)
def losses(x, w, labels):
    out = np.zeros(labels.shape)
    for i in numba.prange(len(x)):
        out[i] = kernels.softmax_cross_entropy(kernels.matmul(x[i], w), labels[i])[0]
    return out

@numba.njit(cache=True)
def product(a, b):
    return kernels.matmul(a, b)

random = np.random.default_rng(0)
x, w, labels = random.random((300, 5, 4)), random.random((4, 3)), random.integers(3, size=(300, 5))
expected = np.log(np.exp(x @ w).sum(2)) - np.take_along_axis(x @ w, labels[..., None], 2)[..., 0]
np.testing.assert_allclose(losses(x, w, labels), expected, 1e-12)
try:
    product(w, w)
except ValueError as error:
    print(error)
print("hits:", len(losses.stats.cache_hits) + len(product.stats.cache_hits))

# Whichever thread meets a bad label, the error must be seen.
for row in 0, 299:
    wrong = labels.copy()
    wrong[row] = 1000 + row
    try:
        losses(x, w, wrong)
    except (ValueError, SystemError) as error:
        print(error.__cause__ or error)
"""


def test_prange_and_the_cache(tmp_path):
    for hits in 0, 2:
        done = run(tmp_path, PARALLEL)
        assert "matmul: " in done.stdout and f"hits: {hits}" in done.stdout
        assert all(f"label {x}" in done.stdout + done.stderr for x in (1000, 1299))


def test_importing_hotgrad_does_not_import_numba():
    script = "import sys, hotgrad.kernels; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
