"""Convolution by Winograd's transform, beside sums in float64 and the direct kernel."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import hotgrad as hg


@pytest.fixture(autouse=True)
def automatic_afterwards():
    yield
    hg.set_convolution("auto")


def operands(batch, inputs, outputs, size):
    rng = np.random.default_rng(0)
    shapes = (batch, inputs, *size), (outputs, inputs, 3, 3), (batch, outputs, *size)
    x, weight, g = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return np.maximum(x, 0), weight, g


def reference(x, weight, g):
    def windows(image):
        padded = np.pad(image.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
        return sliding_window_view(padded, (3, 3), (2, 3))

    with np.errstate(invalid="ignore"):
        return [
            np.einsum("nchwij,ocij->nohw", windows(x), weight, optimize=True),
            np.einsum("nohwij,ocij->nchw", windows(g), weight[..., ::-1, ::-1], optimize=True),
            np.einsum("nchwij,nohw->ocij", windows(x), g, optimize=True),
        ]


def with_gradients(x, weight, g):
    out, pull_back = hg.vjp(lambda x, weight: hg.conv2d(x, weight, padding=1), x, weight)
    return [out, *pull_back(g)]


def found_by(method, arrays, function=with_gradients):
    hg.set_convolution(method)
    return [each.numpy() for each in function(*map(hg.asarray, arrays))]


SHAPES = [(2, 16, 16, (8, 8)), (1, 70, 130, (7, 15)), (9, 20, 33, (16, 32)), (8, 128, 64, (4, 4))]


@pytest.mark.parametrize("shape", SHAPES)
def test_its_error_is_within_four_times_the_direct_kernel_s(shape):
    arrays = operands(*shape)
    results = found_by("auto", arrays), found_by("direct", arrays), reference(*arrays)
    for transformed, direct, right in zip(*results, strict=True):
        assert not np.array_equal(transformed, direct)
        assert np.linalg.norm(direct - right) < 6e-7 * np.linalg.norm(right)
        assert np.linalg.norm(transformed - right) < 4 * np.linalg.norm(direct - right)


@pytest.mark.parametrize("shape", SHAPES[1:3])
def test_the_bits_do_not_depend_on_the_threads(shape, thread_counts):
    arrays = operands(*shape)
    assert len({b"".join(map(bytes, found_by("auto", arrays))) for _ in thread_counts}) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("spoiled", range(3))
def test_a_value_that_is_not_finite_reaches_only_what_it_would_directly(spoiled, value):
    arrays = operands(2, 17, 18, (8, 7))
    arrays[spoiled][1, 16, 1, 1] = value
    for found, right in zip(found_by("auto", arrays), reference(*arrays), strict=True):
        np.testing.assert_allclose(found, right, 0, 1e-3)


def test_a_sum_that_overflows_only_in_the_transform_is_right():
    x, weight = np.full((1, 16, 4, 4), 3e38, np.float32), np.zeros((16, 16, 3, 3), np.float32)
    weight[:, 0, 1, 1] = 1
    np.testing.assert_array_equal(hg.conv2d(x, weight, padding=1), x)


def test_a_trace_follows_the_setting():
    arrays, traced = operands(*SHAPES[0]), hg.function(with_gradients)
    for method in ("auto", "auto", "direct", "auto"):
        np.testing.assert_equal(found_by(method, arrays, traced), found_by(method, arrays))
    with pytest.raises(ValueError, match="'auto' or 'direct', not 'fft'"):
        hg.set_convolution("fft")
