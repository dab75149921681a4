"""Products with bfloat16 factors, and the tile under autocast, against float64."""

import threading
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hotgrad as hg
from hotgrad.core.dispatch import read
from hotgrad.kernels.launchers import convolution
from hotgrad.kernels.launchers.microkernels import available, force, rounding
from hotgrad.ops.linalg.matrix_products import PRODUCT
from hotgrad.ops.nn.windows import slides_of

# Rows, depth and columns: every edge of a tile, and several blocks along each axis.
SIZES = [
    *[(1, 2, 1), (3, 0, 5), (1, 67, 35), (2, 300, 131), (3, 33, 4200), (4, 1100, 18), (5, 2, 16)],
    *[(6, 32, 64), (13, 65, 47), (49, 97, 113), (50, 1100, 33), (7, 1024, 300), (97, 40, 96)],
]
LAYOUTS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, -1)[..., ::2],
    lambda x: np.flip(np.flip(x).copy()),
]


@pytest.fixture(params=available())
def forced(request):
    force(request.param)
    yield request.param
    force(None)


def drawn(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def rounded(x):
    return np.asarray(x).astype(bfloat16).astype(np.float64)


def assert_summed_in_float32(actual, expected, depth):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=3e-7 * depth)


@pytest.mark.parametrize("depth", [3, 33, 50])
def test_factors_that_repeat_along_the_depth_are_padded_with_zeros(depth, forced):
    a = hg.broadcast_to(hg.tensor(drawn(140, 1))[::2], (70, depth))
    b = hg.broadcast_to(hg.tensor(drawn(1, 200))[:, ::2], (depth, 100))
    with hg.autocast():
        product = a @ b
    assert_summed_in_float32(product, rounded(a) @ rounded(b), depth)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_the_tile_rounds_both_factors(rows, depth, columns, forced):
    for first, second in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 3), (3, 2)]:
        for left, right in [
            (np.float32, np.float32),
            (bfloat16, np.float32),
            (np.float32, bfloat16),
        ]:
            a = LAYOUTS[first](drawn(rows, depth, dtype=left))
            b = LAYOUTS[second](drawn(depth, columns, dtype=right))
            with hg.autocast():
                product = hg.asarray(a) @ hg.asarray(b)
            assert_summed_in_float32(product, rounded(a) @ rounded(b), depth)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_bfloat16_weights_leave_float32_inputs_whole(rows, depth, columns):
    for first in LAYOUTS[:3]:
        for second in LAYOUTS:
            x = hg.asarray(first(drawn(rows, depth)))
            weight = hg.asarray(second(drawn(depth, columns, dtype=bfloat16)))
            expected = x.numpy().astype(float) @ rounded(weight)
            assert_summed_in_float32(x @ weight, expected, depth)
            assert_summed_in_float32(weight.T @ x.T, expected.T, depth)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [2, 14])
def test_batches_addends_relu_and_masks(rows, autocast, forced):
    a, b = drawn(2, 1, rows, 1030, dtype=bfloat16), drawn(3, 1030, 80, dtype=bfloat16)
    mask = drawn(2, 3, rows, 80)
    for addend in (drawn(80), drawn(3, rows, 1), np.asfortranarray(drawn(2, 3, rows, 80))):
        expected = rounded(a) @ rounded(b) + addend
        for left, right in [(a, b.astype(np.float32)), (a.astype(np.float32), b)]:
            operands = list(map(hg.asarray, (addend, left, right)))
            plain = PRODUCT(*operands, None, autocast=autocast)
            assert_summed_in_float32(plain, expected, 1030)
            gated = PRODUCT(*operands, hg.asarray(mask), relu=True, autocast=autocast)
            assert_summed_in_float32(gated, np.maximum(expected, 0) * (mask > 0), 1030)


@pytest.mark.hardware
@pytest.mark.parametrize(
    "pair", [("avx512_bf16", "dot_pairs model"), ("amx", "amx model"), ("amx_model", "amx model")]
)
@pytest.mark.parametrize("exponents", [(-2, 2), (-70, -58), (-135, -120), (55, 66), (-140, 127)])
def test_the_model_gives_the_bits_of_the_instruction(exponents, pair):
    if pair[0] not in available():
        pytest.skip(f"needs {pair[0]} to compare with")
    rng = np.random.default_rng(0)
    for depth in (2, 3, 64):
        a, b = (
            np.ldexp(rng.uniform(-1, 1, shape), rng.integers(*exponents, shape)).astype(np.float32)
            for shape in ((200, depth), (depth, 200))
        )
        if exponents[1] == -120:  # so that subnormal factors would give normal products
            b = np.ldexp(b, 140)
        a[0, 0], a[1, 1], b[0, 2] = np.nan, np.inf, 0
        results = []
        try:
            for name in pair:
                force(name)
                with hg.autocast():
                    results.append(hg.matmul(a, b).numpy())
        finally:
            force(None)
        np.testing.assert_array_equal(*results)


def test_the_same_bits_at_any_thread_count(thread_counts):
    def products():
        with hg.autocast():
            for rows, depth, columns in [(800, 200, 70), (100, 1100, 700), (2, 900, 900)]:
                yield hg.matmul(drawn(rows, depth), drawn(depth, columns))
            y, pull_back = hg.vjp(hg.conv2d, drawn(4, 9, 30, 30), drawn(70, 9, 3, 3))
            yield from (y, *pull_back(y))
            y, pull_back = hg.vjp(hg.attention, *drawn(3, 1, 1, 200, 32))
            yield from (y, *pull_back(y))
        for rows in (1, 30):
            for layout in LAYOUTS[:2]:
                yield hg.matmul(
                    drawn(rows, 700), hg.asarray(layout(drawn(700, 900, dtype=bfloat16)))
                )

    assert len({b"".join(x.numpy().tobytes() for x in products()) for _ in thread_counts}) == 1


def test_only_what_is_faster_is_rounded():
    small, large = drawn(8, 8), drawn(256, 256)
    with hg.autocast():
        inside = [hg.matmul(x, x).numpy() for x in (small, large, large.astype(float))]
    assert np.array_equal(inside[0], hg.matmul(small, small))
    assert np.array_equal(inside[1], hg.matmul(large, large)) == (rounding() is None)
    assert np.array_equal(inside[2], hg.matmul(*[large.astype(float)] * 2))


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function, hg.checkpoint])
def test_gradients_follow_their_op_and_not_the_block_around_them(wrap, forced):
    x, weight, g = hg.Variable(drawn(9, 20)), hg.Variable(drawn(7, 20)), drawn(9, 7)

    def gradients(forward, backward):
        with hg.GradientTape() as tape, hg.autocast(forward):
            y = (hg.checkpoint(hg.linear) if wrap is hg.checkpoint else hg.linear)(x, weight)
        with hg.autocast(backward):
            return [y, *tape.gradient(y, [x, weight], output_gradients=g)]

    run = gradients if wrap is hg.checkpoint else wrap(gradients)
    for forward in (True, False, True, False):
        a, b, c = (rounded(t) if forward else np.asarray(t, float) for t in (x, weight, g))
        for ours, exact in zip(run(forward, not forward), [a @ b.T, c @ b, c.T @ a], strict=True):
            assert_summed_in_float32(ours, exact, 20)


def test_a_trace_is_keyed_on_autocast_and_a_thread_has_its_own(forced):
    x, square = drawn(20, 20), hg.function(lambda x: hg.relu(x @ x))
    exact, narrow = (np.maximum(y @ y, 0) for y in (x.astype(float), rounded(x)))
    for _ in range(3):
        assert_summed_in_float32(square(x), exact, 20)
        with hg.autocast():
            assert_summed_in_float32(square(x), narrow, 20)
    assert square.cache_info().hits == 4
    results = []
    with hg.autocast():
        thread = threading.Thread(target=lambda: results.append(square(x)))
        thread.start()
        thread.join()
    assert_summed_in_float32(results[0], exact, 20)
    with pytest.raises(TypeError, match="autocast: enabled must be True or False"):
        hg.autocast("cpu")


def test_the_gradients_of_a_mixed_product():
    x, g = hg.Variable(drawn(2, 5, 20)), drawn(2, 5, 7)
    weight, bias = (hg.Variable(drawn(*shape, dtype=bfloat16)) for shape in ((7, 20), (7,)))
    with hg.GradientTape() as tape:
        y = hg.linear(x, weight, bias) + x @ weight.T
    by_x, by_weight, by_bias = tape.gradient(y, [x, weight, bias], output_gradients=g)
    assert_summed_in_float32(by_x, 2 * g @ rounded(weight), 20)
    exact = 2 * np.einsum("bij,bik->jk", g, x.numpy(), dtype=float), g.sum((0, 1), float)
    for ours, theirs in zip((by_weight, by_bias), exact, strict=True):
        assert ours.dtype == bfloat16
        np.testing.assert_allclose(ours.astype(float), theirs, rtol=2**-8, atol=1e-5)


def test_the_kernel_on_numpy_arrays():
    for rows in (3, 130):
        a, b = drawn(rows, 140, dtype=bfloat16), drawn(140, 70, dtype=bfloat16)
        for out in (None, np.empty((70, rows), bfloat16).T):
            product = hg.kernels.matmul(a, b, out=out)
            assert product.dtype == bfloat16
            np.testing.assert_allclose(rounded(product), rounded(a) @ rounded(b), 2**-8, 1e-4)


def test_digits_are_learnt_as_well_under_autocast(forced):
    images, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order]

    def accuracy(autocast):
        hg.random.seed(0)
        model = hg.nn.Sequential(hg.nn.Linear(64, 64), hg.nn.ReLU(), hg.nn.Linear(64, 10))
        optimizer = hg.optim.Adam(model.parameters(), lr=1e-2)
        for start in list(range(0, 1344, 48)) * 8:
            rows = slice(start, start + 48)
            with hg.GradientTape() as tape, hg.autocast(autocast):
                loss = hg.softmax_cross_entropy(model(images[rows]), labels[rows])
            optimizer.step(tape.gradient(loss, optimizer.params))
        return np.mean(model(images[1344:]).argmax(1).numpy() == labels[1344:])

    narrow, wide = accuracy(True), accuracy(False)
    assert wide > 0.95
    assert abs(narrow - wide) <= 0.01


def assert_as_if_rounded(run):
    """Each result is near float32's, by bfloat16's measure, and some are not float32's."""
    exact = run()
    with hg.autocast():
        narrow = run()
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(narrow, exact, strict=True)]
    assert 2**-14 < max(errors) < 2**-6


@pytest.mark.parametrize("layer", [hg.nn.LSTM, hg.nn.GRU])
@pytest.mark.parametrize(("batch", "units"), [(4, 5), (13, 83), (6, 343)])
def test_recurrent_layers_under_autocast(layer, batch, units, forced):
    hg.random.seed(0)
    model, x = layer(9, units, batch_first=True), drawn(batch, 4, 9)

    def run():
        with hg.GradientTape() as tape:
            y = model(x, lengths=np.arange(batch) % 4 + 1)[0]
        return [y, *tape.gradient(y, list(model.parameters()), output_gradients=drawn(*y.shape))]

    assert_as_if_rounded(run)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy_under_autocast(reduction, forced):
    x, weight = hg.Variable(drawn(37, 21) / 4), hg.Variable(drawn(700, 21))

    def run():
        with hg.GradientTape() as tape:
            loss = hg.linear_cross_entropy(x, weight, np.arange(37), reduction=reduction).sum()
        return [loss, *tape.gradient(loss, [x, weight])]

    assert_as_if_rounded(run)


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
@pytest.mark.parametrize(
    ("image", "weight", "stride"),
    [
        ((2, 5, 9, 8), (7, 5, 3, 3), 1),
        ((1, 70, 7, 7), (66, 70, 3, 3), 2),
        ((3, 3, 37, 30), (5, 3, 2, 3), 1),
        ((2, 9, 5, 5), (6, 9, 1, 1), 1),
    ],
)
def test_a_convolution_rounds_both_factors_of_each_pass(image, weight, stride, wrap, forced):
    x, w = drawn(*image), drawn(*weight)
    convolve = partial(hg.conv2d, stride=stride, padding=weight[2] // 2)
    g = drawn(*convolve(x, w).shape)

    def passes(x, w, g):
        y, pull_back = hg.vjp(convolve, x, w)
        return y, *pull_back(g)

    expected, run = passes(*map(rounded, (x, w, g))), wrap(passes)
    for _ in range(2):
        with hg.autocast():
            found = run(x, w, g)
        for ours, exact in zip(found, expected, strict=True):
            assert_summed_in_float32(ours, exact, 700)


def test_only_amx_replaces_the_transform(forced):
    x, w = drawn(1, 16, 8, 8), drawn(16, 16, 3, 3)
    with hg.autocast():
        inside = hg.conv2d(x, w, padding=1)
    if forced.startswith("amx"):
        assert_summed_in_float32(inside, hg.conv2d(rounded(x), rounded(w), padding=1), 144)
    else:
        np.testing.assert_array_equal(inside, hg.conv2d(x, w, padding=1))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "features"), [(5, 3, 7), (70, 150, 33)])
def test_attention_under_autocast(queries, keys, features, causal, forced):
    q, (k, v) = drawn(1, 2, queries, features), drawn(2, 1, 1, keys, features)

    def run():
        y, pull_back = hg.vjp(partial(hg.attention, causal=causal), q, k, v)
        return [y, *pull_back(np.flip(q).copy())]

    assert_as_if_rounded(run)


def test_a_trace_leaves_a_large_bfloat16_layer_apart_from_its_loss():
    x, weight = hg.tensor(drawn(1100, 4)), hg.tensor(drawn(4000, 4, dtype=bfloat16))

    def loss(x, weight):
        return hg.softmax_cross_entropy(hg.linear(x, weight), hg.arange(1100))

    traced = hg.function(loss)
    for _ in range(2):
        assert traced(x, weight).item() == pytest.approx(loss(x, weight).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("image", "weight", "stride", "groups"),
    [
        ((2, 5, 9, 8), (7, 5, 3, 3), 1, 1),
        ((5, 64, 9, 9), (40, 64, 3, 3), 1, 1),
        ((9, 140, 16, 15), (66, 70, 3, 3), 2, 2),
        ((40, 3, 8, 8), (17, 3, 1, 1), 2, 1),
        ((2, 9, 5, 1), (6, 9, 1, 1), 1, 1),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_convolutions_read_and_write_bfloat16(image, weight, stride, groups, autocast, forced):
    options = {"stride": stride, "padding": weight[2] // 2, "groups": groups}
    x, w = rounded(drawn(*image)), rounded(drawn(*weight))
    y, pull_back = hg.vjp(partial(hg.conv2d, **options), x, w)
    g = rounded(drawn(*y.shape))
    slides = slides_of(x.shape, 2, weight[2:], stride, weight[2] // 2, 1, False)
    narrow_x, narrow_g = (read(hg.tensor(each, bfloat16), "") for each in (x, g))
    wide_w, rest = read(hg.tensor(w, np.float32), ""), (slides, groups)
    for dtype, bound in [(np.dtype(bfloat16), 2**-8), (np.dtype(np.float32), 1e-5)]:
        found = (
            convolution.convolve(narrow_x, wide_w, None, *rest, False, autocast, dtype=dtype),
            convolution.convolve_input_grad(narrow_g, wide_w, image, *rest, autocast, dtype=dtype),
            convolution.convolve_weight_grad(narrow_x, narrow_g, *rest, autocast),
        )
        assert [each.dtype for each in found] == [dtype, dtype, np.float32]
        for ours, exact in zip(found, (y, *pull_back(g)), strict=True):
            np.testing.assert_allclose(ours.numpy().astype(float), exact, bound, 2e-4)
