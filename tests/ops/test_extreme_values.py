"""Huge, tiny, infinite and hidden values: plain, traced, and on a device of primitives alone.

tests/cuda/on_gpu/test_extreme_values_on_gpu.py runs the same tests on the GPU.
"""

import math

import numpy as np
import pytest
from numpy_device import NumPyDevice
from op_table import checks

import hotgrad as hg

INF, NAN = math.inf, math.nan
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}
# Powers of two, so that the same problem at size one is an exact reference.
SCALES = [("float32", 2.0**power) for power in (66, 126, -80, -120)]
SCALES += [("float64", 2.0**power) for power in (1022, -900)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the NumPy device's


@pytest.fixture(params=["plain", "traced", "primitives"])
def way(request):
    return request.param


@pytest.fixture
def device(way):
    return NumPyDevice() if way == "primitives" else "cpu"


@pytest.fixture
def wrap(way, device):
    return checks.on(device, checks.replayed if way == "traced" else checks.plain)


@pytest.fixture(params=SCALES, ids=str)
def extreme(request):
    return request.param


@pytest.fixture
def dtype(extreme):
    return extreme[0]


@pytest.fixture
def scale(extreme):
    return extreme[1]


@pytest.fixture
def run(wrap):
    """Call a function from tensors to a list of tensors, on arrays."""
    return lambda function, *arrays: [y.numpy() for y in wrap(function)(*map(hg.asarray, arrays))]


def draw(*shape, dtype="float32", seed=0):
    """Values of either sign from 0.5 to 3.5, which every scale leaves exact."""
    rng = np.random.default_rng(seed)
    return (rng.integers(32, 224, shape) / 64 * rng.choice([-1, 1], shape)).astype(dtype)


def with_gradients(function):
    """The function of a seed and the operands that gives the result and then each gradient."""

    def both(seed, *operands):
        out, pull_back = hg.vjp(function, *operands)
        return [out, *pull_back(seed)]

    return both


def assert_near(actual, expected):
    tolerance, expected = TOLERANCE[actual.dtype.name], np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * size)


def test_the_norm_of_values_whose_squares_overflow(run):
    out, gradient = run(with_gradients(hg.norm), np.float32(1), np.float32([3e19, 4e19]))
    assert_near(out, 5e19)
    assert_near(gradient, [0.6, 0.8])


@pytest.mark.parametrize("order", [2, 3, 40, 1.5, -2])
def test_norms(run, dtype, scale, order):
    unit, seed = draw(3, 4, dtype=dtype) / 4, draw(4, dtype=dtype, seed=1) / 4
    scales = np.array([scale, 1, scale, 1], dtype)
    out, gradient = run(with_gradients(lambda x: hg.norm(x, 0, ord=order)), seed, unit * scales)
    expected = np.linalg.norm(unit.astype(np.float64), order, 0)
    assert_near(out / scales, expected)
    assert_near(gradient, seed * np.sign(unit) * (np.abs(unit) / expected) ** (order - 1))


@pytest.mark.parametrize("axis", [None, 0, (0, 2), -1])
def test_standard_deviations(run, dtype, scale, axis):
    unit = np.asfortranarray(draw(3, 2, 11, dtype=dtype))
    exact = unit.astype(np.float64)
    expected = exact.std(axis, ddof=1, keepdims=True)
    seed = draw(*expected.shape, dtype=dtype, seed=1)
    function = with_gradients(lambda x: hg.std(x, axis, True, ddof=1))
    out, gradient = run(function, seed, unit * scale)
    assert_near(out / scale, expected)
    freedom = unit.size / expected.size - 1
    assert_near(gradient, seed * (exact - exact.mean(axis, keepdims=True)) / expected / freedom)


def test_a_variance_that_fits_although_its_sum_does_not(run):
    x = np.float32([1, -1] * 20) * np.float32(1e19)
    out, gradient = run(with_gradients(hg.var), np.float32(1), x)
    assert_near(out, 1e38)
    assert_near(gradient, x / 20)


@pytest.mark.parametrize("function", [hg.norm, hg.std])
def test_forward_mode_and_second_derivatives_of_spreads(run, function):
    def derivatives(x, tangent):
        return [hg.jvp(f, [x], [tangent])[1] for f in (function, hg.grad(function))]

    unit, tangent = draw(5), draw(5, seed=1)
    slope, bend = derivatives(hg.tensor(unit, "float64"), hg.tensor(tangent, "float64"))
    for scale in (2.0**70, 2.0**-80):
        ours = run(derivatives, unit * scale, tangent)
        assert_near(ours[0], slope.numpy())
        assert_near(ours[1] * scale, bend.numpy())


def test_norms_of_zeros_subnormals_and_what_is_not_finite(run):
    x = np.float32([[0, 0], [3 * 2.0**-149, 4 * 2.0**-149], [INF, 1], [NAN, 1e30], [3e38, 3e38]])
    two, three = run(lambda x: [hg.norm(x, 1), hg.norm(x, 1, ord=3)], x)
    np.testing.assert_array_equal(two, [0, 5 * 2.0**-149, INF, NAN, INF])
    np.testing.assert_array_equal(three, [0, 4 * 2.0**-149, INF, NAN, INF])


@pytest.mark.parametrize("order", [0.5, 0.1, -1])
def test_a_zero_element_gets_no_gradient_from_a_norm_of_low_order(run, order):
    x = np.float32([[0, 1, -4], [0, 0, 0]])
    out, gradient = run(with_gradients(lambda x: hg.norm(x, 1, ord=order)), np.float32([1, 1]), x)
    size = (1 + 4**order) ** (1 / order) if order > 0 else 0
    assert_near(out, [size, 0])
    slopes = [0, size ** (1 - order), -((size / 4) ** (1 - order))]
    assert_near(gradient, [slopes, [0, 0, 0]])


def standardized(distances, axes, seed, weight, centered=True, eps=0.0):
    """The result, and the gradients of x and the weight, from float64 distances from the mean."""
    deviation = np.sqrt((distances**2).mean(axes, keepdims=True) + eps)
    unit, up = distances / deviation, seed * weight.astype(np.float64)
    by_x = up - unit * (up * unit).mean(axes, keepdims=True)
    by_x -= up.mean(axes, keepdims=True) * centered
    others = tuple(axis for axis, size in enumerate(weight.shape) if size == 1)
    return unit * weight, by_x / deviation, (seed * unit).sum(others)


# The function, the shape, the axes that it normalises, and the shape that its weight acts in.
LAYERS = {
    "layer": (hg.layer_norm, (3, 19), (1,), (1, 19)),
    "rms": (hg.rms_norm, (3, 19), (1,), (1, 19)),
    "batch": (hg.batch_norm, (19, 3), (0,), (1, 3)),
    "planes": (hg.batch_norm, (2, 3, 9), (0, 2), (1, 3, 1)),
}


def check_layer(run, name, unit, scale=1.0, offset=0.0, eps=0.0):
    """The layer on `unit * scale + offset` is the layer on `unit`."""
    layer, shape, axes, spread = LAYERS[name]
    seed, weight = draw(*shape, dtype=unit.dtype, seed=1), draw(*spread, dtype=unit.dtype, seed=2)
    function = with_gradients(lambda x, weight: layer(x, weight=weight, eps=eps))
    out, by_x, by_weight = run(function, seed, unit * scale + offset, weight.ravel())
    exact, centered = unit.astype(np.float64), name != "rms"
    distances = exact - exact.mean(axes, keepdims=True) * centered
    expected = standardized(distances, axes, seed, weight, centered, eps / scale / scale)
    for ours, theirs in zip((out, by_x * scale, by_weight), expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("name", LAYERS)
def test_normalization(run, name, dtype, scale):
    check_layer(run, name, draw(*LAYERS[name][1], dtype=dtype), scale, eps=1e-5 * (scale > 1))


def test_layer_norm_of_values_whose_squares_overflow(run):
    (out,) = run(lambda x: [hg.layer_norm(x)], np.float32([1e20, -1e20, 2e20, -2e20]))
    assert_near(out, np.array([1, -1, 2, -2]) / math.sqrt(2.5))


@pytest.mark.parametrize("name", ["layer", "batch", "planes"])
def test_normalization_far_from_zero(run, name):
    shape = LAYERS[name][1]
    for constant in (1.7e9, 3e38):
        check_layer(run, name, np.zeros(shape, np.float32), offset=constant, eps=1e-5)
    check_layer(run, name, np.round(draw(*shape)), 128.0, 1.7e9, eps=1e-5)  # a few last places


def test_a_large_constant_has_no_spread(run):
    def function(x):
        return [hg.batch_norm(x, training=True), hg.var(x), hg.std(x, 0)]

    for result in run(function, np.full((100, 1), 1.7e9, np.float32)):
        assert not result.any()


def test_running_statistics_of_extreme_channels(run, device):
    running = [hg.Variable(hg.zeros(3, device=device), trainable=False) for _ in range(2)]

    def statistics(x):
        hg.batch_norm(x, *running, training=True, momentum=1.0)
        return [+each for each in running]

    x = np.float32([[1.7e9, 1e19, 3e38], [1.7e9 + 128, -1e19, 3e38]] * 10)
    mean, variance = run(statistics, x)
    np.testing.assert_allclose(mean, x.mean(0, np.float64), 1e-7)
    np.testing.assert_allclose(variance, x.var(0, np.float64, ddof=1), 1e-6)


def clipping(limit):
    def clipped(*gradients):
        scaled, norm = hg.optim.clip_by_global_norm(list(gradients), limit)
        return [*scaled, norm]

    return clipped


def test_clipping(run, dtype, scale):
    first, second = np.array([0.75], dtype) * scale, np.array([[0, 1]], dtype) * scale
    results = run(clipping(scale / 4), first, second)
    for ours, theirs in zip(results, ([0.15], [[0, 0.2]], 1.25), strict=True):
        assert_near(ours / scale, theirs)


@pytest.fixture
def checked(way, device):
    def call(function, good, bad, says):
        """What the function gives for `good`. For `bad` it raises, also when that is a replay."""
        function = hg.function(function) if way == "traced" else function
        results = [y.numpy() for y in function(hg.tensor(good, device=device))]
        for values in bad:
            with pytest.raises(ValueError, match=says):
                function(hg.tensor(values, device=device))[0].numpy()
        return results

    return call


def test_clipping_to_a_tensor(checked):
    def clipped(limit):
        return clipping(limit)(hg.tensor([3.0, 4.0], device=limit.device))

    for limit, expected in (INF, [3, 4]), (6.0, [3, 4]), (1.0, [0.6, 0.8]):
        says = "clip_by_global_norm: the limit must be positive, not (-1|0|nan)"
        assert_near(checked(clipped, limit, [-1.0, 0.0, NAN], says)[0], expected)


def test_bernoulli_refuses_what_is_no_probability(checked):
    def flips(p):
        return [hg.random.bernoulli((3, 2), p=p)]

    bad = [[0.5, 2.0], [-1.0, 0.5], [NAN, 0.5]]
    (drawn,) = checked(flips, [0.0, 1.0], bad, "bernoulli: p must be .*, not (2|-1|nan)")
    assert drawn.tolist() == [[False, True]] * 3


def test_categorical_refuses_rows_without_probabilities(checked):
    def classes(logits):
        return [hg.random.categorical(logits)]

    good = [[-INF, 0, -INF], [0, 50, INF]]
    bad = [[good[0], row] for row in ([0, NAN, 50], [-INF] * 3, [INF, NAN, 0])]
    assert checked(classes, good, bad, "categorical: .* not (nan|-inf)")[0].tolist() == [1, 2]


@pytest.mark.parametrize("logit", [1e30, -3e38, INF])
def test_equal_logits_are_drawn_evenly(run, logit):
    hg.random.seed(0)
    logits = np.tile(np.float32([logit, -INF, logit]), (120, 1))
    (drawn,) = run(lambda logits: [hg.random.categorical(logits)], logits)
    assert set(drawn) == {0, 2}
    assert 38 < np.count_nonzero(drawn) < 82  # four standard deviations


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_sigmoid_cross_entropy_at_infinities(run, dtype):
    logits = np.array([-INF, INF, -INF, INF, INF, NAN], dtype)
    targets, seed = np.array([0, 0, 1, 1, 0.5, 0], dtype), np.array([1, 1, 1, 1, 0, 1], dtype)
    loss = with_gradients(lambda x, t: hg.sigmoid_cross_entropy(x, t, reduction="none"))
    out, by_logits, by_targets = run(loss, seed, logits, targets)
    np.testing.assert_array_equal(out, [0, INF, INF, 0, INF, NAN])
    np.testing.assert_array_equal(by_logits, [0, 1, -1, 0, 0, NAN])
    np.testing.assert_array_equal(by_targets, [INF, -INF, INF, -INF, 0, NAN])


def with_masked_class(x, filler):
    return np.insert(x, 1, filler, -1)


@pytest.mark.parametrize("weight", [None, [1, 0, 2, 3]])
def test_cross_entropy_s_tangent_beside_a_masked_class(run, weight):
    def tangent(weight):
        def loss(logits, labels):
            return hg.softmax_cross_entropy(logits, labels, weight=weight)

        return lambda x, p, dx, dp: [hg.jvp(loss, [x, p], [dx, dp])[1]]

    arrays = draw(2, 3), np.float32([[0.5, 0.25, 0.25]] * 2), draw(2, 3, seed=1), draw(2, 3, seed=2)
    (expected,) = tangent(weight and [1, 2, 3])(*(hg.tensor(x, "float64") for x in arrays))
    (ours,) = run(tangent(weight), *map(with_masked_class, arrays, (-INF, 0, 1, 0)))
    assert_near(ours, expected.numpy())


def test_the_derivative_by_a_masked_class_s_label_is_infinite_where_its_row_counts(run):
    loss = with_gradients(lambda x, p: hg.softmax_cross_entropy(x, p, reduction="none"))
    logits, labels = np.float32([[0, -INF]] * 2), np.float32([[1, 0]] * 2)
    by_labels = run(loss, np.float32([1, 0]), logits, labels)[2]
    np.testing.assert_array_equal(by_labels, [[0, INF], [0, 0]])


@pytest.mark.parametrize("chances", [hg.softmax, lambda x: hg.exp(hg.log_softmax(x))])
def test_the_gradient_by_masked_logits_that_made_the_labels(run, chances):
    loss = with_gradients(lambda x, teacher: hg.softmax_cross_entropy(x, chances(teacher)))
    arrays = draw(2, 3), draw(2, 3, seed=1)
    value, *expected = loss(*(hg.tensor(x, "float64") for x in (1.0, *arrays)))
    out, *gradients = run(loss, np.float32(1), *(with_masked_class(x, -INF) for x in arrays))
    assert_near(out, value.numpy())
    for ours, theirs in zip(gradients, expected, strict=True):
        assert_near(ours, with_masked_class(theirs.numpy(), 0))


@pytest.mark.parametrize(
    "name",
    """sign abs negative floor ceil round sqrt sin tanh expm1 log1p square cumulative_sum
    floor_divide remainder""".split(),
)
def test_zeros_have_numpy_s_signs(run, name):
    arrays = [np.float32([-0.0, 0.0, -0.25, 0.25, -2, 2])]
    if name in ("floor_divide", "remainder"):
        arrays.append(np.float32([[2], [-2], [INF], [-INF]]))
    (ours,), theirs = run(lambda *x: [getattr(hg, name)(*x)], *arrays), getattr(np, name)(*arrays)
    assert_near(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_integer_linspace_rounds_down(run, dtype):
    for arguments in (-2, 2, 10), (5, -5, 31), (-1.5, -0.5, 2), (-0.5, 3, 1), (0, 1, 0), (0, 1, 50):
        for end in (True, False):
            (ours,) = run(lambda a=arguments, e=end: [hg.linspace(*a, endpoint=e, dtype=dtype)])
            expected = np.linspace(*arguments, endpoint=end, dtype=dtype)
            np.testing.assert_array_equal(ours, expected, strict=True)


def attention(**options):
    return with_gradients(lambda q, k, v: hg.attention(q, k, v, **options))


def on_cpu_in_float64(function, *arrays):
    return [y.numpy() for y in function(*(hg.tensor(x, "float64") for x in arrays))]


@pytest.mark.parametrize("junk", [NAN, INF, 3e38])
@pytest.mark.parametrize("causal", [False, True])
def test_a_masked_position_is_as_if_absent(run, junk, causal):
    seed, q, k, v = (draw(2, 5, 3, seed=seed) / 2 for seed in range(4))
    kept = np.array([True, False, True, True, False])
    pairs = np.tri(5, dtype=bool) if causal else np.ones((5, 5), bool)
    expected = on_cpu_in_float64(attention(mask=pairs[:, kept]), seed, q, k[:, kept], v[:, kept])
    k[:, ~kept] = v[:, ~kept] = junk
    out, by_q, by_k, by_v = run(attention(mask=kept, causal=causal), seed, q, k, v)
    for ours, theirs in zip((out, by_q, by_k[:, kept], by_v[:, kept]), expected, strict=True):
        assert_near(ours, theirs)
    assert not by_k[:, ~kept].any()
    assert not by_v[:, ~kept].any()


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": np.tri(5, dtype=bool)}], ids=list)
@pytest.mark.parametrize("spoiled", ["k", "v", "qkv"])
def test_a_later_position_does_not_reach_earlier_ones(run, spoiled, options):
    arrays = dict(zip("sqkv", (draw(5, 3, seed=seed) / 2 for seed in range(4)), strict=True))
    expected = on_cpu_in_float64(attention(causal=True), *(x[:3] for x in arrays.values()))
    arrays["s"][3:] = 0
    for name in spoiled:
        arrays[name][3] = NAN
    out, *gradients = run(attention(**options), *arrays.values())
    assert_near(out[:3], expected[0])
    assert np.isnan(out[3:]).all()
    for ours, theirs in zip(gradients, expected[1:], strict=True):
        assert_near(ours, np.pad(theirs, [(0, 2), (0, 0)]))


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": np.tri(3, dtype=bool)}], ids=list)
def test_a_value_that_is_seen_still_shows(run, options):
    v = np.float32([[1, 1, 1, 1], [INF, -INF, NAN, 1], [-INF, 1, 1, 1]])
    (out,) = run(lambda q, v: [hg.attention(q, q, v, **options)], np.zeros((3, 2), np.float32), v)
    assert_near(out, [[1, 1, 1, 1], [INF, -INF, NAN, 1], [NAN, -INF, NAN, 1]])


def test_forward_mode_and_second_derivatives_beside_a_masked_position(run):
    def derivatives(mask):
        def loss(q, k, v):
            return hg.attention(q, k, v, mask=mask).sum() ** 2

        def both(*tensors):
            by_q = hg.grad(loss)
            tangents = [hg.jvp(f, tensors[:3], tensors[3:])[1] for f in (loss, by_q)]
            return [*tangents, hg.grad(lambda *x: by_q(*x).sum())(*tensors[:3])]

        return both

    arrays = [draw(3, 2, seed=seed) / 2 for seed in range(6)]
    expected = on_cpu_in_float64(derivatives(None), *arrays)
    arrays = [np.insert(x, 1, NAN, 0) if at % 3 else x for at, x in enumerate(arrays)]
    ours = run(derivatives(np.array([True, False, True, True])), *arrays)
    for mine, theirs in zip(ours, expected, strict=True):
        assert_near(mine, theirs)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("hider", ["padding", "pairs", "causal", "self"])
def test_multihead_attention_s_masks(run, device, hider, need_weights):
    hg.random.seed(0)
    layer = hg.nn.MultiheadAttention(4, 2)
    padding = np.array([[False, False, False, True]])
    hiding = {
        "pairs": {"attn_mask": padding.repeat(3, 0)},
        "causal": {"is_causal": True},
    }.get(hider, {"key_padding_mask": padding})

    def results(**options):
        def call(query, memory):
            with hg.GradientTape() as tape:
                tape.watch(memory)
                inputs = [memory] if hider == "self" else [query, memory]
                out = layer(*inputs, need_weights=need_weights, **options)[0][:, :3]
                loss = (out * out).sum()
            by_memory, *by_parameters = tape.gradient(loss, [memory, *layer.parameters()])
            return [out, by_memory[:, :3], *by_parameters]

        return call

    query, memory = draw(1, 3, 4) / 2, draw(1, 4, 4, seed=1) / 2
    expected = results(is_causal=hider == "causal")(hg.tensor(query), hg.tensor(memory[:, :3]))
    memory[:, 3] = NAN
    layer.to(device)
    for ours, theirs in zip(run(results(**hiding), query, memory), expected, strict=True):
        assert_near(ours, theirs.numpy())
