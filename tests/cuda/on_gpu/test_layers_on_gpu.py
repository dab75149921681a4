"""Attention, convolution, pooling and the fused loss, beside the CPU's."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from gpu_arrays import assert_as_on_cpu, assert_within, each_float, normal, sized
from test_general_kernels import with_gradients

import hotgrad as hg
from hotgrad.kernels.cuda.kernels import linear_loss
from hotgrad.ops.nn.linear_loss import FEWEST_CLASSES
from hotgrad.ops.nn.recurrent import Inputs, recur


@pytest.fixture(autouse=True)
def own_kernels(configure):
    configure(cudnn="never")


def check(function, shapes, dtype):
    """Values and gradients are within a few roundings of the CPU's in float64."""
    arrays = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    expected = with_gradients(function)(*(hg.tensor(x, "float64") for x in arrays))
    with hg.device("cuda"):
        actual = with_gradients(function)(*map(hg.tensor, arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.device == "cuda"
        assert_within(ours, theirs.numpy(), 4 * np.abs(theirs.numpy()).max(initial=1), dtype)


@each_float
@pytest.mark.parametrize("kind", ["plain", "causal", "offset", "masked", "dropout"])
@pytest.mark.parametrize(
    "sizes",
    sized(
        [(2, 1, 18, 19, 3, 2), (1, 1, 5, 9, 8, 4)],
        [(4, 2, 130, 201, 40, 72), (2, 2, 67, 67, 33, 66), (1, 1, 1, 70, 130, 5)],
    ),
    ids=str,
)
def test_attention(sizes, kind, dtype):
    heads, key_heads, queries, keys, features, width = sizes
    mask = normal((queries, keys)) > 0.3
    mask[0] = False
    options = {
        "causal": {"causal": True},
        "offset": {"causal": True, "query_offset": -2 if queries > 1 else 65},
        "masked": {"mask": mask},
        "dropout": {"dropout": 0.25},
    }.get(kind, {})

    def attend(q, k, v):
        hg.random.seed(3)
        return hg.attention(q, k, v, **options)

    shapes = (heads, queries, features), (key_heads, keys, features), (key_heads, keys, width)
    check(attend, shapes, dtype)


def test_a_hidden_key_counts_for_nothing_even_if_it_is_nan():
    q, k, v = (normal((1, 5, 3), seed=seed) for seed in range(3))
    k[0, 3], v[0, 3], v[0, 4, 0] = np.nan, np.inf, np.nan
    mask = np.arange(5) < 3
    for attend in (
        partial(hg.attention, mask=mask),
        lambda *inputs: hg.attention(*inputs, causal=True)[:, :3],
    ):
        assert_as_on_cpu(with_gradients(attend), q, k, v)


@each_float
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    sized(
        [
            ((1, 2, 5, 4), (3, 2, 3, 3), {"padding": 1}),
            ((2, 4, 5, 3), (2, 2, 2, 1), {"stride": 2, "dilation": (2, 1), "groups": 2}),
            ((2, 3, 4, 5), (3, 1, 3, 2), {"stride": (1, 2), "padding": 1, "groups": 3}),
            ((2, 4, 5, 6), (16, 4, 2, 2), {}),
            ((1, 8, 3, 4), (8, 4, 2, 2), {"groups": 2}),
            ((2, 3, 2, 2), (5, 3, 1, 1), {}),
            ((1, 2, 4, 4), (3, 2, 1, 1), {"stride": 2}),
            ((1, 4, 5, 9), (4, 1, 2, 6), {"stride": (3, 2), "padding": (1, 2), "groups": 4}),
        ],
        [
            ((5, 33, 29, 31), (70, 33, 3, 3), {"padding": 1}),
            ((4, 3, 64, 64), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
            ((4, 40, 33, 33), (40, 1, 5, 5), {"padding": 2, "stride": 2, "groups": 40}),
            ((3, 12, 19, 41), (12, 1, 3, 7), {"stride": (2, 3), "dilation": (3, 2), "groups": 12}),
            ((2, 133, 9, 20), (133, 1, 3, 3), {"padding": 4, "dilation": 2, "groups": 133}),
            ((9, 12, 47, 45), (176, 12, 3, 3), {"padding": 2, "dilation": 2}),
            ((3, 24, 17, 15), (40, 12, 3, 2), {"padding": 1, "stride": (2, 3), "groups": 2}),
            ((3, 96, 14, 15), (240, 32, 3, 3), {"padding": 1, "stride": 2, "groups": 3}),
            ((2, 12, 20, 19), (20, 3, 3, 3), {"groups": 4}),
            ((600, 1, 3, 1), (5, 1, 3, 1), {}),
        ],
    ),
    ids=str,
)
def test_convolution(image, weight, options, dtype):
    check(partial(hg.conv2d, **options), (image, weight, weight[:1]), dtype)


def test_depthwise_padding_times_a_weight_that_is_not_finite_is_nan():
    weight = normal((3, 1, 3, 3))
    weight[0, 0, 0, 1], weight[1, 0, 1, 0] = np.inf, np.nan
    assert_as_on_cpu(partial(hg.conv2d, padding=1, groups=3), normal((1, 3, 2, 3)), weight)


@pytest.mark.parametrize("pool", [hg.max_pool2d, hg.avg_pool2d])
@pytest.mark.parametrize(
    "shape", sized([(1, 2, 6, 5), (1, 8, 3, 10)], [(8, 33, 28, 29), (3, 20, 15, 37)])
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_pooling(pool, shape, channels_last):
    def pooled(x):
        images = hg.moveaxis(x, 3, 1) if channels_last else x
        return pool(images, 3, stride=2, padding=1, ceil_mode=True)

    check(pooled, [(shape[0], *shape[2:], shape[1]) if channels_last else shape], "float32")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 1), (2, 3)])
def test_long_lines_are_pooled_as_they_lie(size, stride, driver_calls):
    pool = partial(hg.max_pool2d, size=size, stride=stride)
    check(pool, [(1, 5, 3, 411)], "float32")
    (out, pull_back), count = launches_of(
        partial(hg.vjp, pool, hg.tensor(normal((1, 5, 3, 411)), device="cuda")), driver_calls
    )
    assert (count, launches_of(partial(pull_back, out), driver_calls)[1]) == (1, 1)


@each_float
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("sizes", sized([(3, 3, 2, 2)], [(37, 9, 21, 68)]), ids=str)
def test_recurrent_layers(sizes, padded, kind, dtype):
    batch, length, features, units = sizes
    lengths = np.arange(batch) * 2 % (length + 1) if padded else None

    def run(x, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh):
        inputs = Inputs(
            *(x, weight_ih / features, weight_hh / units, bias_ih, bias_hh, hidden),
            *(cell if kind == "LSTM" else None, lengths if lengths is None else hg.tensor(lengths)),
        )
        results = [recur(kind, inputs, reverse) for reverse in (False, True)]
        return hg.concat(
            [each.reshape(-1) for out, state in results for each in (out, *state, cell)]
        )

    rows = (4 if kind == "LSTM" else 3) * units
    shapes = (batch, length, features), *[(batch, units)] * 2, (rows, features), (rows, units)
    check(run, (*shapes, (rows,), (rows,)), dtype)


def launches_of(function, driver_calls):
    driver_calls.clear()
    result = function()
    return result, [call[0] for call in driver_calls].count("cuLaunchKernel")


def test_the_launches_of_a_convolution_do_not_grow_with_its_groups(driver_calls):
    counts = []
    for groups in (1, 4):
        x, weight = (
            hg.ones((1, 8, 4, 4), device="cuda"),
            hg.ones((8, 8 // groups, 3, 3), device="cuda"),
        )
        both = with_gradients(partial(hg.conv2d, stride=2, padding=1, groups=groups))
        with hg.device("cuda"):
            counts.append(launches_of(partial(both, x, weight), driver_calls)[1])
    assert counts[0] == counts[1]


def test_a_recurrent_step_is_one_product_and_one_kernel_each_way(configure, driver_calls):
    configure(matmul="numba")
    layer, counts = hg.nn.LSTM(2, 2).to("cuda"), []
    for length in (3, 4):
        x = hg.ones((2, length, 2), device="cuda")
        both = partial(with_gradients(lambda x: layer(x)[0]), x)
        with hg.device("cuda"):
            counts.append(launches_of(both, driver_calls)[1])
    assert counts[1] - counts[0] == 4


@pytest.mark.parametrize("autocast", [False, True])
def test_the_products_of_a_recurrent_layer_and_a_fused_loss_follow_autocast(autocast, monkeypatch):
    from hotgrad.kernels.cuda.kernels import products

    seen = set()
    monkeypatch.setattr(products, "_uses_cublas", lambda: True)
    monkeypatch.setattr(products, "_by_cublas", lambda *arguments: seen.add(arguments[-1]))
    layer = hg.nn.GRU(3, 5).to("cuda")
    with hg.device("cuda"), hg.autocast() if autocast else nullcontext():
        with_gradients(lambda x: layer(x)[0])(hg.ones((2, 3, 3)))
        weight, labels = hg.ones((FEWEST_CLASSES, 3)), hg.zeros(2, "int64")
        with_gradients(lambda x: hg.linear_cross_entropy(x, weight, labels))(hg.ones((2, 3)))
    assert seen == {"bfloat16" if autocast else "float32"}


def test_a_batch_norm_takes_three_launches_each_way(driver_calls):
    x, weight = hg.tensor(normal((5, 4, 3)), device="cuda"), hg.ones(4, device="cuda")

    def normalized(x, weight, bias):
        return hg.batch_norm(x, None, None, weight, bias, training=True)

    (_, pull_back), count = launches_of(
        partial(hg.vjp, normalized, x, weight, weight), driver_calls
    )
    assert (count, launches_of(partial(pull_back, x), driver_calls)[1]) == (3, 3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_loss_goes_by_blocks(reduction, monkeypatch):
    monkeypatch.setattr("hotgrad.ops.nn.linear_loss.FEWEST_CLASSES", 2)
    classes = sized([9], [512])[-1]
    monkeypatch.setattr(linear_loss, "BLOCK_BYTES", 2 * 4 * classes)

    def loss(x, weight, bias, labels=(1, 8, -1, 0, 5)):
        return hg.linear_cross_entropy(
            x, weight, labels, bias, reduction=reduction, ignore_index=-1
        )

    shapes = (5, 3), (classes, 3), (classes,)
    check(loss, shapes, "float32")
    with pytest.raises(ValueError, match="linear_cross_entropy: label 999 in row 3"):
        loss(*(hg.ones(shape, device="cuda") for shape in shapes), (0, 0, 0, 999, 0)).numpy()


@pytest.mark.parametrize("count", sized([9], [100_000]))
def test_the_first_place_of_each_id(count):
    from hotgrad.kernels.cuda.planning import templates_of
    from hotgrad.kernels.cuda.runtime.gpu import gpu_at
    from hotgrad.kernels.launchers.indexing import first_places

    ids = np.random.default_rng(0).integers(-1, count // 2, count) << 20
    gpu, array, _ = hg.tensor(ids, device="cuda")._on_gpu()
    _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    with gpu_at(0):
        found = gpu.download(templates_of(gpu).run(first_places, (array,), ()))
    np.testing.assert_array_equal(found, firsts[inverse])
