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


def window_magnitudes(x, weight, g):
    """For each result, the sum of its terms' magnitudes.

    A weight's gradient may have few terms, so it also gets the product of its two largest factors.
    """
    out, by_x, by_weight = reference(*map(np.abs, (x, weight, g)))
    for i, j in np.ndindex(3, 3):
        rows, columns = ([np.s_[:-1], np.s_[:], np.s_[1:]][at] for at in (i, j))
        met_x = np.abs(x[..., rows, columns]).max((0, 2, 3))
        met_g = np.abs(g[..., ::-1, ::-1][..., rows, columns]).max((0, 2, 3))
        by_weight[..., i, j] += np.outer(met_g, met_x)
    return out, by_x, by_weight


def assert_each_is_right_for_its_own_window(*arrays):
    expected = list(zip(reference(*arrays), window_magnitudes(*arrays), strict=True))
    traced = hg.function(with_gradients)
    for function in with_gradients, traced, traced:
        for found, (right, size) in zip(found_by("auto", arrays, function), expected, strict=True):
            assert (np.abs(found - right) <= 2e-5 * size).all()


def test_a_sparse_mask_is_counted_exactly():
    mask = np.zeros((1, 16, 16, 16), np.float32)
    mask[..., 3, 4] = mask[..., 10, 9] = 1
    counts = hg.conv2d(mask, np.ones((16, 16, 3, 3), np.float32), padding=1).numpy()
    assert (np.sum(counts == 16), np.sum(counts == 0)) == (288, counts.size - 288)


def test_whole_numbers_give_exact_sums():
    x, weight, g = (np.round(3 * each) for each in operands(*SHAPES[2]))
    weight[weight == 0] = 5
    np.testing.assert_equal(found_by("auto", (x, weight, g))[:2], reference(x, weight, g)[:2])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("share", [0.02, 0.3])
def test_windows_of_zeros_give_zero(shape, share):
    x, weight, g = operands(*shape)
    rng = np.random.default_rng(1)
    x, g = (each * (rng.random((shape[0], 1, *shape[3])) < share) for each in (x + 0.1, g))
    assert_each_is_right_for_its_own_window(x, weight, g)


@pytest.mark.parametrize("shape", SHAPES[:3])
@pytest.mark.parametrize("pixel", [(0, 0), (0, 5), (3, 4), (5, 2), (-1, -1)])
@pytest.mark.parametrize("channels", [3, -1, slice(None)])
@pytest.mark.parametrize("size", [1e5, 1e9])
def test_a_huge_pixel_ruins_nothing_outside_its_windows(shape, pixel, channels, size):
    for operand in 0, 2:
        arrays = operands(*shape)
        arrays[operand][-1, channels, *pixel] = size
        assert_each_is_right_for_its_own_window(*arrays)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("operand", [0, 2])
def test_a_channel_with_one_pixel_gives_no_gradient_to_taps_that_miss_it(shape, operand):
    arrays = operands(*shape)
    arrays[operand][:, -1] = 0
    arrays[operand][0, -1, 0, 0] = 1
    assert_each_is_right_for_its_own_window(*arrays)


def test_a_huge_pixel_that_the_loss_ignores_leaves_the_weight_s_gradient_alone():
    x, weight, g = operands(*SHAPES[2])
    x[4, 7, 5, 5], g[4, :, 4:7, 4:7] = 1e9, 0
    found, right = found_by("auto", (x, weight, g))[2], reference(x, weight, g)[2]
    np.testing.assert_allclose(found, right, 0, 1e-3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "filters", [np.s_[:, :], np.s_[-1:, :], np.s_[:, -1:]], ids=["all", "an output", "an input"]
)
def test_a_zero_tap_leaks_nothing(shape, filters):
    x, weight, g = operands(*shape)
    weight[filters][..., 2, :] = 0
    changed = x.copy()
    changed[:, filters[1], 3:] += 1
    before, after = (found_by("auto", (each, weight, g))[0] for each in (x, changed))
    np.testing.assert_array_equal(before[:, filters[0], :3], after[:, filters[0], :3])


@pytest.mark.parametrize("padding", [0, 1, 2])
@pytest.mark.parametrize("side", [11, 12, 13, 14])
def test_redone_tiles_get_their_bias_and_keep_their_bits(padding, side, thread_counts):
    x, weight, _ = operands(6, 70, 70, (side + 8, side + 12))
    x[1::2, :, 2:9, 4:] = 0
    bias, results = np.linspace(-1, 1, 70, dtype=np.float32), {}
    for _ in thread_counts:
        out = hg.conv2d(x, weight, bias, padding=padding).numpy()
        results[out.tobytes()] = out
    hg.set_convolution("direct")
    direct = hg.conv2d(x, weight, bias, padding=padding).numpy()
    assert len(results) == 1 and not np.array_equal(out, direct)
    np.testing.assert_allclose(out, direct, 0, 2e-4)
    assert (out[1, :, 2 + padding : 7 + padding, 4 + padding :] == bias[:, None, None]).all()


def test_a_trace_follows_the_setting():
    arrays, traced = operands(*SHAPES[0]), hg.function(with_gradients)
    for method in ("auto", "auto", "direct", "auto"):
        np.testing.assert_equal(found_by(method, arrays, traced), found_by(method, arrays))
    with pytest.raises(ValueError, match="'auto' or 'direct', not 'fft'"):
        hg.set_convolution("fft")
