"""The kernels' slow, safe paths, on inputs that span many tiles, runs and threads."""

import numpy as np
import pytest
from test_extreme_values import assert_near, attention, draw, standardized, with_gradients

import hotgrad as hg


def same_on_any_threads(thread_counts, function, *arrays):
    runs = [[y.numpy() for y in function(*map(hg.asarray, arrays))] for _ in thread_counts]
    assert len({b"".join(y.tobytes() for y in run) for run in runs}) == 1
    return runs[0]


def some_extreme(count):
    return np.resize(np.float32([1, 2.0**100, 1, 2.0**-100, 2.0**125]), count)


@pytest.mark.parametrize("order", "CF")
def test_spreads_of_long_rows(thread_counts, order):
    unit, scales = draw(37, 2500) / 64, some_extreme(37)
    x = np.asarray(unit * scales[:, None], order=order)
    results = same_on_any_threads(thread_counts, lambda x: [hg.norm(x, 1), hg.std(x, 1)], x)
    assert_near(results[0] / scales, np.linalg.norm(unit.astype(np.float64), axis=1))
    assert_near(results[1] / scales, unit.std(1, np.float64))


@pytest.mark.parametrize("layer", [hg.layer_norm, hg.batch_norm])
@pytest.mark.parametrize("shape", [(37, 2500), (2500, 37)])
def test_normalization_of_long_rows(thread_counts, layer, shape):
    axis = int(layer is hg.layer_norm)
    unit, seed, weight = draw(*shape), draw(*shape, seed=1), draw(1, shape[1], seed=2)
    scales = np.expand_dims(some_extreme(shape[1 - axis]), axis)
    function = with_gradients(lambda x, weight: layer(x, weight=weight, eps=0))
    out, by_x, by_weight = same_on_any_threads(
        thread_counts, function, seed, unit * scales, weight[0]
    )
    distances = unit - unit.mean(axis, np.float64, keepdims=True)
    expected = standardized(distances, axis, seed, weight)
    for ours, theirs in zip((out, by_x * scales, by_weight), expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("dropout", [0, 0.25])
def test_attention_over_many_tiles(thread_counts, dropout):
    seed, q, k, v = (draw(2, 300, 19, seed=seed) / 2 for seed in range(4))
    kept = np.arange(300) % 7 != 3
    kept[120:260] = False

    def function(*tensors):
        hg.random.seed(0)
        return attention(mask=kept, causal=True, dropout=dropout)(*tensors)

    expected = function(*map(hg.tensor, (seed, q, k, v)))
    k[:, ~kept], v[:, ~kept] = np.inf, np.nan
    results = same_on_any_threads(thread_counts, function, seed, q, np.asfortranarray(k), v)
    for ours, theirs in zip(results, expected, strict=True):
        assert_near(ours, theirs.numpy())


@pytest.mark.parametrize("order", "CF")
def test_a_batch_s_variance_wherever_its_outlier_lies(order):
    """The one pass sums distances from a few samples' mean, which an outlier may drag away."""
    x = np.asarray(draw(600, 600) + 100 + 1e4 * np.eye(600), np.float32, order)
    mean, variance = hg.Variable(hg.zeros(600)), hg.Variable(hg.zeros(600))
    hg.batch_norm(x, mean, variance, training=True, momentum=1.0)
    np.testing.assert_allclose(mean.numpy(), x.mean(0, np.float64), 3e-7)
    np.testing.assert_allclose(variance.numpy(), x.var(0, np.float64, ddof=1), 1e-6)


@pytest.mark.parametrize("causal", [False, True])
def test_a_visible_key_of_no_weight_still_spreads_an_infinite_value(causal):
    """Its score is -inf because of the key itself, and not because anything hides it."""
    q, k, v = np.ones((3, 1, 1, 3, 1), np.float32)
    k[..., 1, :], v[..., 1, :] = -np.inf, np.inf
    expected = [1 if causal else np.nan, np.nan, np.nan]
    np.testing.assert_array_equal(hg.attention(q, k, v, causal=causal).numpy().ravel(), expected)
