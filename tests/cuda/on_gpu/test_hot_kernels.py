"""`hotgrad.kernels` on CUDA arrays, beside NumPy in float64."""

import numpy as np
import pytest
from gpu_arrays import SIMULATED, Foreign, assert_within, each_float, normal, on_gpu, sized

import hotgrad as hg
from hotgrad import kernels
from hotgrad.kernels.cuda.kernels import products

PRODUCTS = sized(
    [
        ((5, 11), (11, 7), "plain", "plain"),
        ((33, 3), (3, 2), "transposed", "plain"),
        ((2, 9), (9, 34), "plain", "transposed"),
        ((2, 1, 3, 4), (2, 4, 2), "transposed", "transposed"),
        ((3, 4), (4,), "reversed", "stepped"),
        ((3, 0), (0, 2), "plain", "plain"),
    ],
    [
        ((2048, 1024), (1024, 2048), "plain", "plain"),
        ((1537, 511), (511, 2049), "transposed", "transposed"),
        ((16, 4, 65, 33), (16, 4, 33, 65), "plain", "transposed"),
        ((1, 4096), (4096, 1000), "plain", "stepped"),
    ],
)


def check_product(left, right, a_layout, b_layout, dtype):
    a, b = normal(left, dtype, 1), normal(right, dtype, 2)
    result = kernels.matmul(on_gpu(a, a_layout), on_gpu(b, b_layout))
    assert_within(result, a.astype(float) @ b, np.abs(a) @ np.abs(b), dtype)


@each_float
@pytest.mark.parametrize("case", PRODUCTS, ids=str)
def test_matmul(case, dtype, configure, mode):
    for choice in ["numba", "cublas"] if mode == "gpu" else ["numba"]:
        configure(matmul=choice)
        check_product(*case, dtype)


@pytest.mark.parametrize(
    ("tile", "layout"), [((128, 64, 8, 8), "plain"), ((64, 64, 4, 16), "transposed")]
)
def test_matmul_in_the_large_tiles(tile, layout, configure, monkeypatch):
    configure(matmul="numba")
    monkeypatch.setattr(products, "tiling_for", lambda *_: products.Tiling("float32", *tile))
    check_product((tile[0] - 1, 9), (9, tile[1] - 3), layout, layout, "float32")


SHAPES = sized([(3, 5), (2, 8), (2, 4, 3), (1, 11), (0, 3)], [(4096, 4096), (64, 33, 785)])


@each_float
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", ["plain", "transposed", "stepped"])
def test_bias_add_and_its_gradient(shape, layout, dtype):
    x, bias = normal(shape, dtype), normal(shape[1], dtype, 1)
    added = kernels.bias_add(on_gpu(x, layout), on_gpu(bias), axis=1)
    assert_within(added, x + bias.reshape(-1, *[1] * (x.ndim - 2)), 0, dtype)
    others = (0, *range(2, x.ndim))
    summed = kernels.bias_add_grad(on_gpu(x, layout), axis=1)
    assert_within(summed, x.sum(others, float), np.abs(x).sum(others), dtype)


@each_float
@pytest.mark.parametrize(
    "shapes",
    sized(
        [((3, 8), (3, 1)), ((13,), (13,)), ((2, 1, 4), (3, 4)), ((5, 3), (3,)), ((), (6,))],
        [((4096, 1000), (4096, 1)), ((64, 32, 28, 28), (32, 1, 1)), ((100000, 3), (3,))],
    ),
    ids=str,
)
def test_broadcast_mul(shapes, dtype):
    a, b = normal(shapes[0], dtype), normal(shapes[1], dtype, 1)
    assert_within(kernels.broadcast_mul(on_gpu(a), on_gpu(b)), a * b, 0, dtype)


def test_a_view_that_is_not_aligned_for_fours():
    x = normal(13)
    view = Foreign(hg.tensor(x, device="cuda")[1:])
    assert_within(kernels.broadcast_mul(view, 2.0), 2 * x[1:], 0, "float32")


def log_softmax(logits):
    shifted = logits.astype(float) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@each_float
@pytest.mark.parametrize("labelled", ["int64", "int32", "smoothed", "probabilities"])
@pytest.mark.parametrize(
    "shape",
    sized([(3, 37), (1, 1025), (2, 2051)], [(4096, 10), (64, 50257), (3, 200_003)]),
    ids=str,
)
def test_cross_entropy_in_one_launch_or_for_a_few_long_rows_two(
    shape, labelled, dtype, driver_calls
):
    logits, (rows, classes) = 3 * normal(shape, dtype), shape
    labels = np.random.default_rng(0).integers(classes, size=rows)
    wanted, options = 1.0 * (np.arange(classes) == labels[:, None]), {}
    if labelled == "smoothed":
        options, labels[1:2] = {"label_smoothing": 0.25, "ignore_index": -100}, -100
        wanted = (0.75 * wanted + 0.25 / classes) * (labels[:, None] >= 0)
    elif labelled == "probabilities":
        labels = wanted = np.exp(log_softmax(normal(shape, dtype, 1))).astype(dtype)
    operands = on_gpu(logits), on_gpu(labels.astype("int32") if labelled == "int32" else labels)
    loss, backprop = kernels.softmax_cross_entropy(*operands, **options)
    assert [call[0] for call in driver_calls].count("cuLaunchKernel") <= (
        2 if rows < 300 and classes > 1024 else 1
    )
    logs = log_softmax(logits)
    assert_within(loss, -(wanted * logs).sum(1), 20, dtype)
    assert_within(backprop, np.exp(logs) * wanted.sum(1, float)[:, None] - wanted, 1, dtype)


def test_cross_entropy_of_extreme_logits():
    logits = np.float32([[1e8, 1e8, -np.inf], [0, -np.inf, 0], [np.inf, 0, 0], [0, np.nan, 0]])
    loss, backprop = kernels.softmax_cross_entropy(on_gpu(logits), [0, 0, 0, 0])
    np.testing.assert_allclose(loss.copy_to_host(), [np.log(2)] * 2 + [np.nan] * 2, 1e-6)
    expected = [[-0.5, 0.5, 0], [-0.5, 0, 0.5], [np.nan] * 3, [np.nan] * 3]
    np.testing.assert_equal(backprop.copy_to_host(), expected)


@pytest.mark.parametrize("label", [3, -1, 2**32])
def test_a_bad_label_raises_the_cpu_s_error_at_the_next_read(label):
    logits, labels = np.zeros((3, 3), np.float32), np.array([0, label, 9])
    with pytest.raises(ValueError, match="row 1") as on_cpu:
        kernels.softmax_cross_entropy(logits, labels)
    loss, _ = kernels.softmax_cross_entropy(on_gpu(logits), on_gpu(labels))
    with pytest.raises(ValueError, match="row 1") as raised:
        loss.copy_to_host()
    assert str(raised.value) == str(on_cpu.value)


@pytest.mark.parametrize("size", sized([3, 9], [300]))
def test_out_may_be_an_operand(size):
    a = normal((size, size))
    shared = on_gpu(a)
    assert kernels.matmul(shared, shared, out=shared) is shared
    kernels.broadcast_mul(Foreign(shared.tensor.T), 2.0, out=shared)
    assert_within(shared.tensor, 2 * (a.astype(float) @ a).T, 2 * (abs(a) @ abs(a)).T, "float32")


def test_bad_input_changes_nothing():
    x, out = on_gpu(normal((2, 3))), on_gpu(np.zeros((2, 3), np.float32))
    read_only = Foreign(out.tensor, data=(out.__cuda_array_interface__["data"][0], True))
    overlapping = Foreign(out.tensor, strides=(0, 4))
    for error, says, call in [
        (ValueError, r"matmul.*\(2, 3\)", lambda: kernels.matmul(x, x, out=out)),
        (ValueError, r"bias_add.*\(2,\)", lambda: kernels.bias_add(x, [1.0, 2.0], out=out)),
        (ValueError, "read-only", lambda: kernels.broadcast_mul(x, x, out=read_only)),
        (ValueError, "overlap", lambda: kernels.broadcast_mul(x, x, out=overlapping)),
        (TypeError, "CUDA array too", lambda: kernels.broadcast_mul(x, x, out=np.ones((2, 3)))),
        (TypeError, "must be float64", lambda: kernels.broadcast_mul(x, np.ones(3), out=out)),
        (TypeError, "int64", lambda: kernels.bias_add_grad(on_gpu(np.ones(2, np.int64)))),
    ]:
        with pytest.raises(error, match=says):
            call()
    assert not out.tensor.numpy().any()


@pytest.mark.skipif(not SIMULATED, reason="a GPU would have cuBLAS")
def test_asking_for_a_missing_cublas(configure):
    configure(matmul="cublas")
    with pytest.raises(RuntimeError, match=r"cuBLAS cannot be loaded.*hotgrad\[cuda\]"):
        kernels.matmul(on_gpu(normal((2, 2))), normal((2, 2)))
