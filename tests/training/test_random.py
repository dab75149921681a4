"""The random stream, its distributions, and dropout."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special, stats

import hotgrad as hg
from hotgrad import random

COUNT = 100_003


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def draws():
    shape = (COUNT,)
    tensors = [
        random.uniform(shape),
        random.normal(shape, dtype=np.float64),
        random.randint(shape, high=10**12),
        random.permutation(50),
        hg.dropout(hg.ones(shape), 0.5),
    ]
    return [each.numpy().tobytes() for each in tensors]


def test_a_seed_gives_one_stream_at_any_thread_count():
    threads, first = hg.get_num_threads(), draws()
    assert not set(first) & set(draws())
    try:
        for count in (1, 3):
            hg.set_num_threads(count)
            random.seed(0)
            assert draws() == first
    finally:
        hg.set_num_threads(threads)
    random.seed(2**32)
    assert not set(first) & set(draws())


def test_a_state_is_a_snapshot_to_return_to():
    random.uniform((3,))
    state = random.get_state()
    expected = draws()
    for _ in range(2):
        random.set_state(state)
        assert draws() == expected


def test_threads_never_share_a_draw():
    with ThreadPoolExecutor(4) as pool:
        together = set(pool.map(lambda _: random.uniform((5000,)).numpy().tobytes(), range(200)))
    random.seed(0)
    assert together == {random.uniform((5000,)).numpy().tobytes() for _ in range(200)}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_continuous_distributions(dtype):
    uniform = random.uniform((COUNT,), low=-2, high=3, dtype=dtype).numpy()
    normal = random.normal((COUNT,), mean=1, std=4, dtype=dtype).numpy()
    assert uniform.dtype == normal.dtype == dtype
    assert stats.kstest(uniform, stats.uniform(-2, 5).cdf).pvalue > 1e-3
    assert stats.kstest(normal, stats.norm(1, 4).cdf).pvalue > 1e-3
    for a, b in ((uniform, normal), (uniform[1:], uniform[:-1]), (normal[1:], normal[:-1])):
        assert stats.pearsonr(a, b).pvalue > 1e-3


def test_uniform_never_rounds_up_to_its_upper_bound():
    assert random.uniform((1000,), low=2**24, high=2**24 + 2).numpy().max() == 2**24


def test_discrete_distributions():
    integers = random.randint((COUNT,), low=-3, high=4).numpy()
    assert (integers.dtype, integers.min(), integers.max()) == (np.int64, -3, 3)
    assert stats.chisquare(np.bincount(integers + 3)).pvalue > 1e-3
    wide = random.randint((COUNT,), low=-(2**63), high=2**62).numpy()
    assert stats.kstest(wide / 2**62, stats.uniform(-2, 3).cdf).pvalue > 1e-3
    assert stats.chisquare(np.bincount(wide % 4)).pvalue > 1e-3
    flips = random.bernoulli((COUNT, 3), p=[0, 0.3, 1]).numpy()
    assert (flips.dtype, flips[:, 0].any(), flips[:, 2].all()) == (bool, False, True)
    assert stats.binomtest(int(flips[:, 1].sum()), COUNT, 0.3).pvalue > 1e-3


def test_permutations_are_equally_likely():
    orders = np.array([random.permutation(3).numpy() for _ in range(600)])
    assert np.all(np.sort(orders) == [0, 1, 2])
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-3
    rows = np.arange(40).reshape(20, 2).tolist()
    shuffled = random.permutation(rows).numpy().tolist()
    assert sorted(shuffled) == rows != shuffled


def test_categorical_follows_the_softmax():
    logits = np.array([0, -np.inf, 2, 1], np.float32) + 1e6
    counts = np.bincount(random.categorical(np.broadcast_to(logits, (COUNT, 4))).numpy())
    assert counts[1] == 0
    assert stats.chisquare(counts[[0, 2, 3]], COUNT * special.softmax([0, 2, 1])).pvalue > 1e-3


def test_shapes_and_default_dtypes():
    assert (random.normal(()).shape, random.normal(3).dtype) == ((), np.float32)
    assert (random.uniform((0, 2)).shape, random.uniform(3).dtype) == ((0, 2), np.float32)
    assert random.categorical(np.zeros((2, 3, 4))).shape == (2, 3)
    assert random.permutation(0).shape == (0,)


def test_a_normal_draw_is_differentiable_in_its_mean_and_deviation():
    noise = random.normal((5,)).numpy()
    random.seed(0)
    mean, std = hg.Variable(1.0), hg.Variable(2.0)
    with hg.GradientTape() as tape:
        total = hg.sum(random.normal((5,), mean=mean, std=std))
    assert [*map(float, tape.gradient(total, [mean, std]))] == pytest.approx([5, noise.sum()])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.seed(1.5), TypeError, "seed"),
        (lambda: random.seed(2**64), ValueError, "seed"),
        (lambda: random.set_state([1, 2, 3]), ValueError, "set_state"),
        (lambda: random.set_state([1.5, 2.0]), ValueError, "set_state"),
        (lambda: random.normal((-1,)), ValueError, r"normal.*-1"),
        (lambda: random.normal((2.5,)), TypeError, r"normal.*2\.5"),
        (lambda: random.normal((2,), std=-1), ValueError, "std"),
        (lambda: random.normal((2,), mean=np.ones((3, 2))), ValueError, r"mean.*\(3, 2\)"),
        (lambda: random.normal((2,), dtype=np.int32), TypeError, "int32"),
        (lambda: random.uniform((2,), low=2, high=1), ValueError, "uniform.*2.*1"),
        (lambda: random.randint((2,), high=0), ValueError, "randint"),
        (lambda: random.randint((2,), high=2.5), TypeError, "randint"),
        (lambda: random.bernoulli((2,), p=1.5), ValueError, "1.5"),
        (lambda: random.permutation(-1), ValueError, "permutation"),
        (lambda: random.categorical(np.zeros((2, 0))), ValueError, r"\(2, 0\)"),
        (lambda: hg.dropout(hg.ones((2,)), float("nan")), ValueError, "dropout.*nan"),
    ],
)
def test_a_refused_call_leaves_the_stream(call, error, message):
    before = random.get_state().numpy().tolist()
    with pytest.raises(error, match=message):
        call()
    assert random.get_state().numpy().tolist() == before


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dropout_keeps_the_mean_and_uses_one_mask_both_ways(dtype):
    x, seed = np.random.default_rng(0).uniform(1, 2, (2, 331, 307)).astype(dtype)
    y, backward = hg.vjp(lambda x: hg.dropout(x, 0.2), hg.tensor(x))
    kept = y.numpy() != 0
    assert stats.binomtest(int(kept.sum()), x.size, 0.8).pvalue > 1e-3
    np.testing.assert_allclose(y.numpy(), kept * x * 1.25, rtol=1e-6, strict=True)
    np.testing.assert_allclose(backward(seed)[0].numpy(), kept * seed * 1.25, rtol=1e-6)


def test_a_dropout_mask_depends_on_neither_layout_nor_dtype():
    masks = []
    for x in (hg.ones((9, 7)), hg.ones((7, 9)).T, hg.broadcast_to(np.float64(1), (9, 7))):
        random.seed(0)
        masks.append(hg.dropout(x, 0.5).numpy().tolist())
    assert masks[0] == masks[1] == masks[2]


def test_dropout_at_its_extremes():
    x = hg.tensor([1.0, np.inf, np.nan])
    assert hg.dropout(x, 1.0).numpy().tolist() == [0, 0, 0]
    for same in (hg.dropout(x, 0.0), hg.dropout(x, 0.9, training=False)):
        np.testing.assert_array_equal(same.numpy(), x.numpy())


def test_dropout_has_second_derivatives():
    def f(x):
        random.seed(1)
        return hg.dropout(x * x, 0.4) * x

    hg.check_gradients(f, [np.linspace(1, 2, 12).reshape(3, 4)], order=2)


def test_recomputation_repeats_the_mask():
    def run(wrap):
        random.seed(0)
        grad = hg.grad(lambda x: hg.sum(wrap(lambda x: hg.dropout(x, 0.5))(x)))(hg.ones((64,)))
        return grad.numpy().tolist(), random.uniform(()).item()

    assert run(hg.checkpoint) == run(lambda f: f)
