"""What cuBLAS is asked to do."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import assert_within, each_float, normal, on_gpu

import hotgrad as hg
from hotgrad import kernels
from hotgrad.kernels.cuda.kernels import products


@pytest.fixture
def calls(library):
    if library is None:
        pytest.skip("only the stand-in lists its calls")
    return library.calls


@each_float
@pytest.mark.parametrize(
    ("left", "right"),
    [
        *[((m, k), (k, n)) for m, k, n in itertools.product((1, 3), (1, 4), (1, 5))],
        ((2, 3, 4), (2, 4, 5)),
        ((2, 3, 4), (4, 5)),
        ((2, 1, 3, 4), (3, 4, 5)),
    ],
    ids=str,
)
def test_every_transpose_and_batch(left, right, dtype, calls):
    a, b = normal(left, dtype, 1), normal(right, dtype, 2)
    for layouts in itertools.product(["plain", "transposed"], repeat=2):
        calls.clear()
        result = kernels.matmul(*map(on_gpu, (a, b), layouts))
        assert_within(result, a.astype(float) @ b, np.abs(a) @ np.abs(b), dtype)
        assert calls or left[-1] == 1  # an outer product is elementwise


def test_layouts_that_it_cannot_take_go_to_the_numba_kernel(calls):
    a = normal((3, 4))
    assert_within(kernels.matmul(on_gpu(a, "reversed"), a.T), a @ a.T, 10, "float32")
    assert not calls


def test_gradients_accumulate_in_its_result(library):
    def gradient(device):
        x, w = (hg.tensor(normal((3, 3), seed=seed), device=device) for seed in (1, 2))
        return hg.grad(lambda w: hg.sum(hg.square(x @ w @ w @ w)))(w)

    assert_within(gradient("cuda"), gradient("cpu").numpy(), 1e3, "float32")


def test_tf32_is_opt_in_and_a_setting_selects_the_numba_kernel(calls, configure):
    x = on_gpu(normal((2, 2)))
    for settings in ({}, {"tf32": True}, {"matmul": "numba"}):
        configure(**settings)
        kernels.matmul(x, x)
    assert [call.precision for call in calls] == ["float32", "tf32"]


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(float)


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
def test_autocast_gives_it_bfloat16_factors(wrap, calls):
    x, w = normal((3, 4), seed=1), normal((4, 5), seed=2)
    gradient = wrap(hg.grad(lambda w, x: hg.sum(hg.square(x @ w))))
    operands = [hg.tensor(each, device="cuda") for each in (w, x)]
    expected = rounded(x).T @ rounded(2 * rounded(x) @ rounded(w))
    with hg.autocast():
        for _ in range(3):
            assert_within(gradient(*operands), expected, 1e2, "float32")
    assert {call.precision for call in calls} == {"bfloat16"}


def test_autocast_rounds_nothing_on_a_gpu_without_bfloat16(library, monkeypatch):
    x = hg.tensor(normal((3, 3)), device="cuda")
    monkeypatch.setattr(x.device._gpu, "has_bfloat16", False)
    with hg.autocast():
        assert_within(x @ x, x.numpy() @ x.numpy(), 10, "float32")


@pytest.mark.parametrize("choice", ["cublas", "numba"])
@pytest.mark.parametrize("narrow", ["x", "x weight", "x weight bias", "weight bias"])
def test_a_linear_layer_in_bfloat16_rounds_once(narrow, choice, library, configure):
    configure(matmul=choice)
    given = {"x": normal((2, 3, 8)), "weight": normal((4, 8), seed=1), "bias": normal(4, seed=2)}
    given |= {name: given[name].astype(ml_dtypes.bfloat16) for name in narrow.split()}
    actual = hg.linear(*(hg.tensor(x, device="cuda") for x in given.values())).numpy()
    x, weight, bias = (x.astype(float) for x in given.values())
    expected = (x @ weight.T + bias).astype(actual.dtype)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "sizes", [(9, 8, 8), (8, 11, 8), pytest.param((17, 9, 10), marks=pytest.mark.slow)], ids=str
)
def test_odd_sizes_leave_an_aligned_body(sizes, dtype, library, monkeypatch):
    monkeypatch.setattr(products, "repays_aligning", lambda *_: True)
    rows, depth, columns = sizes
    shapes = (rows, depth), (columns, depth), (columns,), (rows, columns)
    x, weight, bias, g = (rounded(normal(shape, seed=at)) for at, shape in enumerate(shapes))
    *inputs, upstream = (hg.tensor(a.astype(dtype), device="cuda") for a in (x, weight, bias, g))
    with hg.autocast():
        out, pull_back = hg.vjp(hg.linear, *inputs)
        results = out, *pull_back(upstream)[:2]
    for actual, exact in zip(results, (x @ weight.T + bias, g @ weight, g.T @ x), strict=True):
        wanted = exact.astype(dtype).astype(float)
        np.testing.assert_allclose(actual.numpy().astype(float), wanted, atol=1e-5)
    if library:
        assert [call.is_aligned for call in library.calls if min(call.sizes) >= 8] == [True] * 3
