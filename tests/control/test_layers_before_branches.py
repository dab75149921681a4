"""Around a vmap, an example that skips a branch gets no NaN from the layers before that branch."""

import numpy as np
import pytest
from assertions import assert_close

import hotgrad as hg
from hotgrad import linalg, nn
from hotgrad.autodiff.conditional import TAKES_CONDITIONALS
from hotgrad.autodiff.element_flags import ITEMS, is_linear
from hotgrad.core.op import all_ops


def image(x):
    return x.reshape((1, 1, 4, 4))


def matrix(x):
    return x @ x.mT + hg.eye(4, dtype=x.dtype)


@hg.custom_gradient
def product(x, w):
    return x @ w, lambda g: (g @ w.mT, x.mT @ g)


def scanned(x, w, steps=4, **options):
    def step(h, row):
        h = hg.tanh(h @ w + hg.sqrt(row * row))
        return h, h * row

    last, rows = hg.scan(step, x[0], hg.tile(x, (steps // 4, 1)), **options)
    return rows[-4:] + last


def swapping(x, w):
    return hg.scan(lambda pair, _: ((pair[1] * w, hg.sin(pair[0])), ()), (x, w), length=3)[0][0]


def shared_branch(x, w):
    return hg.cond(w[0, 0] > 0, lambda: hg.sin(x @ w), lambda: x * 2)


def in_a_scan(layer):
    return lambda x, w: hg.scan(lambda h, _: (hg.tanh(layer(h, w)), ()), x, length=2)[0]


def lookup(x, w):
    """It could fail, so vmap scans over the examples."""
    ids = (x[1] > 1).astype("int64")
    return hg.cond(x[1, 1] > 0, lambda: hg.embedding(ids, x * w).sum(), lambda: x.sum())


def recurrent(kind):
    hg.random.seed(0)
    layer = kind(4, 4).to("float64")

    def run(x, w):
        made = layer(x * w)
        return made[0] if isinstance(made, tuple) else made

    return run


# Each takes an example and a weight, both of shape (4, 4).
LAYERS = {
    "linear": lambda x, w: hg.linear(x, w, w[0]),
    "matmul": lambda x, w: w @ x @ w,
    "bias_add": lambda x, w: hg.bias_add(x, w[0]),
    "layer_norm": lambda x, w: hg.layer_norm(x, w[0], w[1]),
    "rms_norm": lambda x, w: hg.rms_norm(x, w[0]),
    "group_norm": lambda x, w: hg.group_norm(x[None], 2, w[0], w[1]),
    "softmax": lambda x, w: hg.softmax(x * w, 0),
    "logsumexp": lambda x, w: hg.logsumexp(x * w, -1),
    "cross_entropy": lambda x, w: hg.softmax_cross_entropy(x * w, [0, 2, 1, 3]),
    "nll_loss": lambda x, w: hg.nll_loss(x * w, [0, 2, -100, 3], ignore_index=-100),
    "probabilities": lambda x, w: hg.softmax_cross_entropy(x, hg.softmax(w)),
    "reductions": lambda x, w: (x * w).max(0) + x.min() + x.prod(1) + hg.norm(x) + x.std(0),
    "cumprod": lambda x, w: hg.cumprod(x * w, 1),
    "segment_max": lambda x, w: hg.segment_max(x * w, [0, 1, 1, 0], 2),
    "embedding_bag": lambda x, w: hg.embedding_bag([[0, 2], [2, 3]], hg.hstack([x * w, x])),
    "split": lambda x, w: hg.split(x * w, 2)[0] * hg.split(x, 2)[1],
    "pad": lambda x, w: hg.pad(x * w, 1, constant_values=2.0),
    "sort": lambda x, w: hg.sort(x * w),
    "embedding": lambda x, w: hg.embedding([0, 2, 2], x * w),
    "conv2d": lambda x, w: hg.conv2d(image(x), image(w), w[0, :1], padding=2),
    "max_pool2d": lambda x, w: hg.max_pool2d(image(x * w), 2),
    "attention": lambda x, w: hg.attention(image(x), image(x * w), image(x), causal=True),
    "solve": lambda x, w: linalg.solve(matrix(x), w) + linalg.solve(matrix(w), x),
    "inv": lambda x, w: linalg.inv(matrix(x * w)) + linalg.det(matrix(x)),
    "eigh": lambda x, w: linalg.eigh(matrix(x * w)).eigenvectors ** 2,
    "rope": lambda x, w: hg.rope(image(x * w), hg.arange(4)),
    "linear_cross_entropy": lambda x, w: hg.linear_cross_entropy(x, w, [0, 1, 2, 3]),
    "custom_gradient": product,
    "scan": scanned,
    "long_scan": lambda x, w: scanned(x, w, 16, reverse=True),
    "scan_of_captured": lambda x, w: hg.scan(lambda h, row: (h * row + x, ()), w, w)[0],
    "swapping_scan": swapping,
    "shared_branch": shared_branch,
    "branch_in_scan": in_a_scan(shared_branch),
    "scan_in_branch": lambda x, w: hg.cond(w[0, 0] > 0, lambda: scanned(x, w), lambda: w),
    "custom_gradient_in_scan": in_a_scan(product),
    "branch_by_example": lookup,
    "ctc_loss": lambda x, w: hg.ctc_loss(hg.log_softmax(x * w)[None], [[1, 2]], [4], [2]),
    "spectrogram": lambda x, w: hg.spectrogram((x * w).flatten(), 8),
    "glu": lambda x, w: nn.GLU()(x * w),
    "statistics": lambda x, w: hg.cumsum(x * w, 1) + hg.median(x, 0) + hg.nan_to_num(x),
    "adaptive_pool": lambda x, w: nn.AdaptiveAvgPool1d(3)(x * w),
    "interpolate": lambda x, w: hg.interpolate(image(x * w), 6, mode="bilinear"),
    "pos_weight": lambda x, w: hg.sigmoid_cross_entropy(x, hg.sigmoid(w), pos_weight=w[0] ** 2),
    **{
        kind.__name__: recurrent(kind)
        for kind in (nn.RNN, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell)
    },
    "network": lambda x, w: hg.linear(hg.layer_norm(hg.gelu(hg.linear(x, w)), w[0]), w),
}
WEIGHT = np.random.default_rng(0).normal(size=(4, 4))


def losses(layer, steep):
    """The same sum over examples, by vmap and by Python."""

    def example(x, w, cond):
        y = layer(steep(x), w)
        return cond(x[0, 0] > 0, lambda: hg.sin(y).sum(), lambda: (x * w).sum())

    def batched(xs, w):
        return hg.vmap(lambda x: example(x, w, hg.cond))(xs).sum()

    def looped(xs, w):
        return sum(example(x, w, lambda p, a, b: a() if p else b()) for x in xs)

    return batched, looped


def examples(skipped):
    xs = np.random.default_rng(1).uniform(0.5, 2, (3, 4, 4))
    xs[1, 0, 0] = skipped
    return hg.tensor(xs)


@pytest.mark.parametrize(("steep", "skipped"), [(hg.sqrt, 0), (hg.sqrt, -1), (hg.log, 0)])
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_is_that_of_a_python_loop(name, steep, skipped):
    batched, looped = (hg.grad(f, (0, 1)) for f in losses(LAYERS[name], steep))
    inputs, traced = (examples(skipped), hg.tensor(WEIGHT)), hg.function(batched)
    wanted = looped(*inputs)
    assert all(np.isfinite(x.numpy()).all() for x in wanted)
    for f in (batched, traced, traced):
        for found, right in zip(f(*inputs), wanted, strict=True):
            assert_close(found, right, 1e-10)


@pytest.mark.parametrize("name", LAYERS)
def test_so_is_the_second_derivative(name):
    def second(f):
        def penalty(xs, w):
            return sum((x**2).sum() for x in hg.grad(f, (0, 1))(xs, w))

        return hg.grad(penalty, (0, 1))(examples(0), hg.tensor(WEIGHT))

    for found, right in zip(*map(second, losses(LAYERS[name], hg.sqrt)), strict=True):
        assert np.isfinite(right.numpy()).all()
        assert_close(found, right, 1e-9)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_under_two_vmaps(name, shared):
    batched, looped = losses(LAYERS[name], hg.sqrt)
    xs, ws = hg.stack([examples(0), hg.roll(examples(-1), 1, 0)]), hg.tensor([WEIGHT, WEIGHT.T])
    both = hg.vmap(batched, (0, None if shared else 0))
    found = hg.grad(lambda xs, ws: both(xs, ws[0] if shared else ws).sum(), (0, 1))(xs, ws)
    wanted = hg.grad(lambda xs, ws: sum(map(looped, xs, ws[[0, 0]] if shared else ws)), (0, 1))(
        xs, ws
    )
    for ours, right in zip(found, wanted, strict=True):
        assert np.isfinite(right.numpy()).all()
        assert_close(ours, right, 1e-10)


@pytest.mark.parametrize("steps", [2, 16])
@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_and_the_branch_may_be_in_a_scan(name, steps):
    def example(x, w, cond, scan):
        y = hg.sqrt(x)

        def step(total, _):
            made = LAYERS[name](y, w)
            return cond(x[0, 0] > 0, lambda: hg.sin(made + total).mean(), lambda: total + 1), ()

        return scan(step, w[0, 0], length=steps)[0]

    def in_python(step, total, length):
        for _ in range(length):
            total = step(total, ())[0]
        return total, ()

    def batched(xs, w):
        return hg.vmap(lambda x: example(x, w, hg.cond, hg.scan))(xs).sum()

    def looped(xs, w):
        return sum(example(x, w, lambda p, a, b: a() if p else b(), in_python) for x in xs)

    each = (hg.grad(f, (0, 1))(examples(0), hg.tensor(WEIGHT)) for f in (batched, looped))
    for found, right in zip(*each, strict=True):
        assert np.isfinite(right.numpy()).all()
        assert_close(found, right, 1e-9)


@pytest.mark.parametrize("name", ["linear", "matmul", "layer_norm", "conv2d", "scan"])
def test_a_nan_in_an_example_that_takes_the_branch_still_spreads(name):
    xs = examples(0).at[0, 1, 1].set(-1)
    by_weight = hg.grad(losses(LAYERS[name], hg.sqrt)[0], 1)(xs, hg.tensor(WEIGHT))
    assert np.isnan(by_weight.numpy()).any()


def test_a_custom_rule_is_not_taken_for_the_op_of_its_name():
    @hg.custom_gradient
    def softmax(x):
        return x[::-1], lambda g: g[::-1]

    def loss(xs):
        return hg.vmap(lambda y: hg.cond(y[0] > 0, hg.square, hg.zeros_like, y))(softmax(xs)).sum()

    assert hg.grad(loss)(hg.tensor([[1.0, 2], [-1, 3]])).tolist() == [[2, 4], [0, 0]]


def test_the_table_names_real_ops():
    assert set(ITEMS) <= {op.name for op in all_ops()}


def test_every_op_that_takes_a_batch_keeps_the_flags():
    """Other ops run in parts or for one example at a time, and those parts keep them."""
    for name in dir(hg):  # some ops are defined on first use
        getattr(hg, name)
    lacking = [
        op.name
        for op in all_ops()
        if op.batch is not None
        and (op.backward is not None or op.vjp is not None)
        and not (op.jvp == "elementwise" or is_linear(op) or op in TAKES_CONDITIONALS)
        and op.name not in ITEMS
    ]
    assert not lacking, "add these to ITEMS in autodiff/element_flags.py"
