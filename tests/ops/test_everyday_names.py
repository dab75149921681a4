"""The dtypes' names, `flatten` and `to`, and the corners of `median` and `nan_to_num`."""

import numpy as np
import pytest
from numpy_device import NumPyDevice

import hotgrad as hg


@pytest.mark.parametrize("name", ["float32", "float64", "int32", "int64", "uint8", "bool"])
def test_a_dtype_by_its_name(name):
    dtype, x = getattr(hg, name), hg.tensor([0.0, 2.5])
    expected = np.array([0.0, 2.5]).astype(name)
    for found in x.to(dtype), x.to(name), x.to(dtype=dtype), x.to(dtype.type), x.to("cpu", dtype):
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def test_importing_everything_leaves_python_s_bool():
    names = {}
    exec("from hotgrad import *", names)
    assert "float32" in names and "bool" not in names


def test_to_keeps_the_device_and_passes_the_gradient():
    device, x = NumPyDevice(), hg.tensor([1.0, 2.0])
    assert x.to(device=device).to(hg.float64).device is device
    both = x.to(device, hg.float64)
    assert both.device is device and both.dtype == np.float64
    slope = hg.grad(lambda x: (x.to(hg.float64) ** 2).sum())(x)
    assert slope.dtype == np.float32 and slope.tolist() == [2, 4]
    with pytest.raises(TypeError, match="to: dtype float16"):
        x.to("float16")


def test_flatten_merges_a_range_of_axes():
    values = np.arange(120).reshape(2, 3, 4, 5).T
    x = hg.tensor(values)
    for axes, shape in ((), 120), ((1,), (5, 24)), ((0, -3), (20, 3, 2)), ((2, 2), values.shape):
        np.testing.assert_array_equal(x.flatten(*axes).numpy(), values.reshape(shape), strict=True)
    assert hg.ones((0, 2, 3)).flatten(start_axis=1).shape == (0, 6)
    assert hg.ones(()).flatten().shape == (1,)
    with pytest.raises(ValueError, match="flatten: axis 2 comes after 1"):
        x.flatten(2, 1)
    with pytest.raises(IndexError, match=r"flatten.*4"):
        x.flatten(4)


def test_ties_share_the_gradient_of_a_median():
    slope = hg.grad(hg.median)
    assert slope(hg.tensor([2.0, 9.0, 2.0])).tolist() == [0.5, 0, 0.5]
    assert slope(hg.tensor([1.0, 5.0, 1.0, 7.0])).tolist() == [0.25, 0.5, 0.25, 0]
    assert np.isnan(hg.median(hg.ones((2, 0)), 1).numpy()).tolist() == [True, True]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_to_num_gives_the_largest_numbers_and_no_gradient_for_them(dtype):
    values = np.array([2, np.nan, np.inf, -np.inf], dtype)
    found, pull_back = hg.vjp(hg.nan_to_num, hg.tensor(values))
    np.testing.assert_array_equal(found.numpy(), np.nan_to_num(values), strict=True)
    assert pull_back(hg.ones(4, dtype))[0].tolist() == [1, 0, 0, 0]
    assert hg.nan_to_num(values, nan=hg.tensor(7), posinf=1, neginf=0).tolist() == [2, 7, 1, 0]
