"""`hotgrad.kernels`, softmax and DLPack on a GPU's bfloat16, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import Foreign, OnlyDLPack, normal, sized

import hotgrad as hg
from hotgrad import kernels

BFLOAT16 = ml_dtypes.bfloat16


def drawn(shape, seed=0):
    """The values in float64, and as another library's array."""
    values = normal(shape, BFLOAT16, seed)
    return values.astype(float), OnlyDLPack(hg.tensor(values, device="cuda"))


def assert_rounded_once(result, expected):
    actual = hg.from_dlpack(OnlyDLPack(result)).numpy()
    assert actual.dtype == BFLOAT16
    np.testing.assert_allclose(actual.astype(float), expected, 2**-8, 1e-6)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def test_products_and_biases():
    (a, left), (b, right), (bias, offsets) = drawn((3, 4)), drawn((4, 8), 1), drawn(4, 2)
    assert_rounded_once(kernels.matmul(left, right), a @ b)
    assert_rounded_once(kernels.bias_add(left, offsets), a + bias)
    assert_rounded_once(kernels.broadcast_mul(left, 3), 3 * a)
    assert_rounded_once(kernels.bias_add_grad(left), a.sum(0))
    assert_rounded_once(kernels.bias_add_grad(drawn((0, 2))[1]), [0, 0])
    assert kernels.bias_add(left, np.float32(bias)).dtype == np.float32


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("shape", sized([(2, 21)], [(9, 1027), (9, 50257), (2, 200_003)]), ids=str)
def test_cross_entropy(shape, is_soft):
    (logits, given), labels = drawn(shape), np.arange(shape[0]) * (shape[1] - 1) % shape[1]
    wanted, logs = 1.0 * (labels[:, None] == np.arange(shape[1])), log_softmax(logits)
    loss, backprop = kernels.softmax_cross_entropy(given, wanted if is_soft else labels)
    assert_rounded_once(loss, -(wanted * logs).sum(1))
    assert_rounded_once(backprop, np.exp(logs) - wanted)


@pytest.mark.parametrize("shape", sized([(2, 12)], [(3, 2, 4099)]), ids=str)
def test_softmax_of_rows_that_are_not_aligned(shape):
    values, given = drawn(shape)
    logs, x = log_softmax(values[..., 1:]), given.tensor[..., 1:]
    assert_rounded_once(hg.softmax(x), np.exp(logs))
    assert_rounded_once(hg.log_softmax(x), logs)


def test_only_dlpack_can_describe_it():
    values, given = drawn((2, 3))
    result = kernels.broadcast_mul(given, 1)
    assert_rounded_once(hg.from_dlpack(result, device="cpu"), values)
    for exported in result, given.tensor:
        with pytest.raises(AttributeError, match="use DLPack"):
            _ = exported.__cuda_array_interface__
    with pytest.raises(TypeError, match="V2"):
        hg.asarray(Foreign(hg.ones(2, device="cuda"), typestr="<V2"))
