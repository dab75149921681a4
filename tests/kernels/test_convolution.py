"""Convolutions whose sums are long, and so are shared among tasks."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import hotgrad as hg
from hotgrad.core.dispatch import peek
from hotgrad.kernels.system import debug


@pytest.fixture
def directly():
    hg.set_convolution("direct")
    yield
    hg.set_convolution("auto")


def whole_numbers(seed, *shape):
    """Their sums of products are exact, in any order and in either float type."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float64)


def test_what_an_earlier_product_left_behind_is_not_added():
    hg.ones((4, 4096)) @ hg.ones((4096, 512))
    out = hg.conv2d(hg.ones((1, 128, 2, 2)), hg.ones((128, 128, 3, 3)), padding=1)
    np.testing.assert_array_equal(out, np.full((1, 128, 2, 2), 512))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("image", "weight", "dilation"),
    [
        ((1, 128, 4, 4), (128, 128, 3, 3), 1),
        ((1, 160, 3, 5), (120, 160, 3, 3), 1),
        ((1, 512, 1, 4), (200, 512, 1, 2), 2),
        ((1, 512, 1, 2), (300, 512, 1, 1), 1),
        ((1, 600, 3, 3), (70, 600, 3, 3), 1),
        ((3, 1, 1, 500), (150, 1, 1, 3), 1),
        ((1, 2, 2, 512), (130, 2, 2, 1), 1),
        ((7, 2, 3, 1), (5, 2, 3, 1), 1),
    ],
)
def test_few_outputs_and_their_gradients(image, weight, dilation, dtype, thread_counts, directly):
    x, w = whole_numbers(0, *image), whole_numbers(1, *weight)
    reach = [(size - 1) * dilation + 1 for size in weight[2:]]
    windows = sliding_window_view(x, reach, (2, 3))[..., ::dilation, ::dilation]
    y = np.einsum("nchwij,ocij->nohw", windows, w, optimize=True)
    g = whole_numbers(2, *y.shape)
    by_w, by_x = np.einsum("nchwij,nohw->ocij", windows, g, optimize=True), np.zeros_like(x)
    for i, j in np.ndindex(weight[2:]):
        reached = by_x[..., i * dilation :, j * dilation :][..., : y.shape[2], : y.shape[3]]
        reached += np.einsum("nohw,oc->nchw", g, w[..., i, j], optimize=True)

    for _ in zip(range(3), thread_counts, strict=False):
        out, pull_back = hg.vjp(
            lambda x, w: hg.conv2d(x, w, dilation=dilation), x.astype(dtype), w.astype(dtype)
        )
        for ours, right in zip((out, *pull_back(g.astype(dtype))), (y, by_x, by_w), strict=True):
            np.testing.assert_array_equal(ours, right)


@pytest.mark.parametrize("channels", [2, 16], ids=["direct", "by transform"])
def test_a_grouped_weight_s_gradient_over_many_pixels(channels):
    x, g = whole_numbers(0, 1, 2 * channels, 70, 70), whole_numbers(1, 1, 2 * channels, 68, 68)
    windows = sliding_window_view(x.reshape(2, channels, 70, 70), (3, 3), (2, 3))
    right = np.einsum("gchwij,gohw->gocij", windows, g.reshape(2, channels, 68, 68), optimize=True)
    weight = np.ones((2 * channels, channels, 3, 3))
    (found,) = hg.vjp(lambda w: hg.conv2d(x, w, groups=2), weight)[1](g)
    np.testing.assert_allclose(found, right.reshape(weight.shape), rtol=0, atol=1e-9)


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
def test_a_cnn_gives_each_image_the_same_logits_alone_as_in_a_batch(wrap):
    hg.random.seed(0)
    layers = []
    for before, after in (1, 32), (32, 128), (128, 128):
        layers += [hg.nn.Conv2d(before, after, 3, padding=1), hg.nn.ReLU(), hg.nn.MaxPool2d(2)]
    model = wrap(hg.nn.Sequential(*layers, hg.nn.Flatten(), hg.nn.Linear(128, 10)).forward)
    images = hg.random.normal((6, 1, 12, 12))
    together = model(images).numpy()
    alone = np.concatenate([model(image[None]).numpy() for image in images])
    assert np.isfinite(together).all()
    np.testing.assert_allclose(alone, together, rtol=0, atol=1e-5 * np.abs(together).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("channels", "stride", "dilation"), [(3, 1, 1), (19, 2, 1), (19, 1, 2)])
def test_depthwise_padding_times_a_weight_that_is_not_finite_is_nan(
    channels, stride, dilation, dtype
):
    x, weight = whole_numbers(0, 2, channels, 7, 9) + 4, whole_numbers(1, channels, 1, 3, 3)
    weight[0, 0, 0, 1], weight[1, 0, 1, 0], weight[-1, 0, 2, 2] = np.inf, np.nan, -np.inf
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)])
    windows = sliding_window_view(padded, (2 * dilation + 1,) * 2, (2, 3))
    with np.errstate(invalid="ignore"):
        terms = windows[:, :, ::stride, ::stride, ::dilation, ::dilation] * weight[:, None]
    operands = hg.tensor(x.astype(dtype)), hg.tensor(weight.astype(dtype))
    out = hg.conv2d(*operands, stride=stride, padding=2, dilation=dilation, groups=channels)
    np.testing.assert_array_equal(out, terms.sum((4, 5)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((5, 20, 14, 14), (50, 20, 5, 5), {"padding": 2}),
        ((2, 130, 9, 40), (3, 130, 5, 4), {"padding": (0, 3), "dilation": (1, 2)}),
        ((3, 40, 31, 250), (2, 20, 2, 3), {"stride": (2, 1), "groups": 2}),
    ],
)
def test_few_outputs_go_by_the_window_s_columns(image, weight, options, dtype):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(shape).astype(dtype) for shape in (image, weight, weight[:1]))
    w[0, 0, 0, 0] = np.inf  # which makes NaN of the padding
    sides = np.broadcast_to(options.get("padding", 0), 2)
    padded = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in sides)])
    expected = torch.conv2d(
        *(torch.tensor(each).double() for each in (padded, w, bias)), **options | {"padding": 0}
    )
    debug.set_path_counting(True)
    try:
        found = hg.conv2d(x, w, bias, **options)
    finally:
        debug.set_path_counting(False)
    assert "direct: by the window's columns" in debug.take_path_counts() or weight[0] > 16
    # Each of n terms adds a rounding of a sum of size sqrt(n), and those errors add like noise.
    np.testing.assert_allclose(found, expected, 0, 4 * w[0].size * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("image", "weight", "options", "path"),
    [
        ((5, 20, 1, 1), (20, 7, 4, 3), {}, "one window"),
        ((5, 20, 1, 1), (20, 7, 4, 3), {"stride": 2}, "one window"),
        ((3, 20, 9, 7), (20, 3, 4, 4), {"stride": 2, "padding": 1}, "phases joined"),
        ((3, 5, 4, 6), (5, 8, 6, 2), {"stride": (3, 1), "padding": (4, 1)}, "phases joined"),
        ((2, 9, 5, 5), (9, 1, 2, 3), {"stride": (2, 3), "output_padding": (1, 2)}, "phases joined"),
    ],
)
def test_a_transposed_convolution_s_shortcuts(image, weight, options, path, dtype):
    torch = pytest.importorskip("torch")
    x, w = whole_numbers(0, *image).astype(dtype), whole_numbers(1, *weight).astype(dtype)
    debug.set_path_counting(True)
    try:
        found = hg.conv_transpose2d(x, w, **options)
    finally:
        debug.set_path_counting(False)
    assert f"convolution: {path}" in debug.take_path_counts()
    expected = torch.conv_transpose2d(torch.tensor(x), torch.tensor(w), **options)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_joined_and_padded_images_keep_their_channels_last(axis):
    first = whole_numbers(0, 2, 5, 3, 4)
    last = np.moveaxis(np.moveaxis(first + 1, 1, -1).copy(), -1, 1)
    images = hg.moveaxis(hg.tensor(np.moveaxis(last, 1, -1)), -1, 1)
    for found, expected, is_last in [
        (hg.concat([first, images], axis), np.concatenate([first, last], axis), True),
        (
            hg.concat([first, images, first], axis),
            np.concatenate([first, last, first], axis),
            False,
        ),
        (hg.pad(images, (axis, 1)), np.pad(last, (axis, 1)), True),
    ]:
        np.testing.assert_array_equal(found, expected)
        assert (peek(found).strides[1] == 1) == is_last
