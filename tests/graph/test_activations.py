"""Which values a traced function keeps in bfloat16 under autocast, and what that does to it."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from sklearn.datasets import load_digits

import hotgrad as hg
from hotgrad import nn
from hotgrad.kernels.launchers import microkernels

ROWS, WIDTH = 96, 64
ULP = 2.0**-8  # the most that one rounding changes a value by, as a share of it


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    """With the processor's own microkernel if it has one, and else a software model."""
    monkeypatch.setattr("hotgrad.graph.activations.FEWEST_ELEMENTS", 1)
    microkernels.force(microkernels.available()[0])
    yield
    microkernels.force(None)


def normal(*shape, seed=0, scale=1.0):
    return hg.tensor(np.random.default_rng(seed).normal(0, scale, shape), "float32")


X = normal(ROWS, WIDTH)
WEIGHTS = [normal(WIDTH, WIDTH, seed=seed, scale=WIDTH**-0.5) for seed in (1, 2, 3)]


def kept(function, *arguments, autocast=True):
    """The ops whose results are kept in bfloat16."""
    with hg.autocast(autocast):
        graph = hg.function(function).graph(*arguments)._graph
    return [x.op.label for x in graph.nodes if not graph.in_bfloat16.isdisjoint(x.outputs)]


def replayed(function, *arguments):
    traced = hg.function(function)
    with hg.autocast():
        traced(*arguments)
        results = traced(*arguments)
    assert traced.cache_info().hits == 1
    return results


def eagerly(function, *arguments):
    with hg.autocast():
        return function(*arguments)


def assert_near(actual, expected, roundings):
    assert actual.dtype == np.float32
    error = np.linalg.norm(actual.numpy() - expected.numpy())
    assert error <= roundings**0.5 * ULP * np.linalg.norm(expected.numpy())


def gated(x, first, second, third):
    return (hg.gelu(x @ first) * (x @ second)) @ third


def test_the_path_between_two_products_is_kept_in_bfloat16():
    assert kept(gated, X, *WEIGHTS) == ["matmul", "gelu", "matmul", "multiply"]
    with hg.autocast():
        assert "bfloat16[96, 64] = gelu" in repr(hg.function(gated).graph(X, *WEIGHTS))
    assert_near(replayed(gated, X, *WEIGHTS), gated(X, *WEIGHTS), 8)


def test_it_is_rounded_where_the_listing_says():
    """Whole numbers, so that every sum is exact in any order."""
    rng = np.random.default_rng(0)
    x, first = rng.integers(-20, 20, (ROWS, WIDTH)), rng.integers(-20, 20, (WIDTH, WIDTH))
    second = rng.integers(-1, 2, (WIDTH, WIDTH))

    def rounded(values):
        return values.astype(bfloat16).astype(np.float32)

    arguments = [hg.tensor(each, "float32") for each in (x, first, second)]
    actual = replayed(lambda x, first, second: ((x @ first) * 3) @ second, *arguments)
    np.testing.assert_array_equal(actual, rounded(rounded(x @ first) * 3) @ second)


def test_nothing_changes_without_autocast_or_a_microkernel_that_rounds():
    assert kept(gated, X, *WEIGHTS, autocast=False) == []
    assert kept(gated, *[x.astype("float64") for x in (X, *WEIGHTS)]) == []
    microkernels.force(microkernels.plain("float32"))
    assert kept(gated, X, *WEIGHTS) == []


def test_nothing_changes_for_small_values(monkeypatch):
    monkeypatch.undo()
    assert kept(gated, X, *WEIGHTS) == []
    assert kept(gated, normal(4096, WIDTH), *WEIGHTS) != []


def test_nothing_changes_for_narrow_products():
    microkernels.force(None)
    assert kept(gated, normal(4096, 2), *[normal(2, 2)] * 3) == []


def test_a_factor_that_would_be_rounded_anyway_is_stored_so():
    def scaled(x, weight):
        return hg.reshape(x * 0.3, (2, -1, WIDTH)) @ weight

    assert kept(scaled, X, WEIGHTS[0]) == ["multiply", "reshape"]
    np.testing.assert_array_equal(replayed(scaled, X, WEIGHTS[0]), eagerly(scaled, X, WEIGHTS[0]))


def test_views_and_joins_pass_it_through():
    def shuffled(x, first, second):
        left, right = hg.split(x @ first, 2, axis=1)
        return hg.concat([right * 2, left[:, ::-1]], 1).T.T @ second

    names = kept(shuffled, X, *WEIGHTS[:2])
    assert {"matmul", "split", "multiply", "concat"} <= {*names}
    assert_near(replayed(shuffled, X, *WEIGHTS[:2]), shuffled(X, *WEIGHTS[:2]), 5)


def test_a_rotation_passes_it_through():
    def rotated(x, first, second):
        return hg.rope(x @ first, hg.arange(ROWS)) @ second

    assert kept(rotated, X, *WEIGHTS[:2]) == ["matmul", "rope"]
    assert_near(replayed(rotated, X, *WEIGHTS[:2]), rotated(X, *WEIGHTS[:2]), 5)


def test_dropout_passes_it_through_and_drops_the_same_elements():
    def dropped(x, first, second):
        hg.random.seed(1)
        return hg.dropout(x @ first, 0.3) @ second

    assert kept(dropped, X, *WEIGHTS[:2]) == ["matmul", "dropout"]
    assert_near(replayed(dropped, X, *WEIGHTS[:2]), dropped(X, *WEIGHTS[:2]), 5)


def without_autocast(x, weight):
    with hg.autocast(False):
        return x @ weight


@pytest.mark.parametrize(
    "after",
    [
        lambda y, weight: hg.silu(y) * 3,
        lambda y, weight: (y @ weight, y[:5]),
        lambda y, weight: hg.exp(y) @ weight,
        lambda y, weight: hg.softmax(y) @ weight,
        lambda y, weight: (y @ weight, y * 3),
        lambda y, weight: hg.mean(hg.tanh(y) * y),
        without_autocast,
    ],
    ids="no_product returned exp softmax side_result loss exact_product".split(),
)
def test_a_result_stays_float32_for_what_is_not_on_a_path_between_products(after):
    assert kept(lambda x, first, second: after(x @ first, second), X, *WEIGHTS[:2]) == []


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y * 0.5])
def test_a_float32_residual_stream_is_not_rounded(finish):
    def blocks(x, first, second):
        for _ in range(3):
            x = x + finish(hg.relu(x @ first) @ second)
        return x

    # The stream's changes are far below one part in 256 of it.
    arguments = X + 100, WEIGHTS[0], WEIGHTS[1] * 1e-4
    assert kept(blocks, *arguments) == ["matmul"] * 3
    np.testing.assert_allclose(replayed(blocks, *arguments), eagerly(blocks, *arguments), 1e-6)


def fragile(y):
    """Rounding the sum would lose nearly all of y."""
    return (y + 1000) * 1.5 - 1500


def with_a_loss_outside_the_block(weight):
    with hg.autocast():
        y = X @ weight
    return hg.mean(hg.square(fragile(y)))


def with_a_pause_in_the_block(weight):
    with hg.autocast():
        y = X @ weight
        with hg.autocast(False):
            y = fragile(y)
        return hg.mean(hg.square(hg.gelu(y) @ weight))


def in_a_loop(loss):
    return lambda w: hg.mean(hg.scan(lambda _, x: (None, loss(w * x)), None, hg.ones(2))[1])


@pytest.mark.parametrize("loss", [with_a_loss_outside_the_block, with_a_pause_in_the_block])
@pytest.mark.parametrize("wrap", [lambda x: x, hg.checkpoint, hg.function, in_a_loop])
@pytest.mark.parametrize("traces_the_tape", [True, False])
def test_what_runs_outside_autocast_is_not_rounded(loss, wrap, traces_the_tape):
    gradient = hg.grad(wrap(loss))
    gradient = hg.function(gradient) if traces_the_tape else gradient
    for _ in range(3):
        assert_near(gradient(WEIGHTS[0]), hg.grad(loss)(WEIGHTS[0].astype("float64")), 16)


def test_recomputed_ops_are_rounded_as_they_first_were():
    def loss(weights):
        with hg.autocast():
            return hg.mean(hg.square(hg.checkpoint(gated)(X, *weights)))

    assert kept(hg.grad(loss), WEIGHTS, autocast=False).count("gelu") == 2


def test_a_running_total_is_rounded_only_at_its_end():
    def summed(x, first, second):
        return sum([(x * n) @ first for n in range(2, 6)], x @ first) @ second

    with hg.autocast():
        graph = hg.function(summed).graph(X, *WEIGHTS[:2])._graph
    sums = [x for x in graph.nodes if getattr(x.operands, "addend", None) is not None]
    assert [x.output in graph.in_bfloat16 for x in sums] == [False, False, False, True]


def test_a_norm_of_the_stream_is_rounded_but_not_its_statistics():
    def normed(x, weight, mean, variance):
        y = hg.batch_norm(hg.rms_norm(x) @ weight, mean, variance, training=True, momentum=1.0)
        return y @ weight

    found, expected = ([hg.Variable(hg.zeros(WIDTH)) for _ in range(2)] for _ in range(2))
    assert kept(normed, X, WEIGHTS[0], *found) == ["rms_norm", "matmul", "batch_norm"]
    assert_near(replayed(normed, X, WEIGHTS[0], *found), normed(X, WEIGHTS[0], *expected), 6)
    assert has_all_its_bits(found[1])
    assert_near(found[1], expected[1], 1)


def squared_error(weights, x):
    return hg.mean(hg.square(gated(x, *weights) - x))


def has_all_its_bits(x):
    return np.mean(x.numpy().view(np.uint32) & 0xFFFF != 0) > 0.99


def test_gradients_are_near_float32s_and_a_weights_is_not_rounded():
    gradients = hg.grad(squared_error)
    assert "gelu_grad" in kept(gradients, WEIGHTS, X)
    for actual, expected in zip(
        replayed(gradients, WEIGHTS, X), gradients(WEIGHTS, X), strict=True
    ):
        assert_near(actual, expected, 16)
        assert has_all_its_bits(actual)


def test_norms_depthwise_filters_and_pooling_pass_it_through():
    def loss(weights, x):
        first, filters, scale, last = weights
        y = hg.silu(hg.batch_norm(hg.conv2d(x, first), weight=scale, training=True))
        y = hg.avg_pool2d(hg.conv2d(y, filters, padding=1, groups=24), 2)
        return hg.mean(hg.square(hg.conv2d(y, last)))

    shapes = (24, 8, 1, 1), (24, 1, 3, 3), (24,), (8, 24, 1, 1)
    arguments = [normal(*x, seed=at) for at, x in enumerate(shapes)], normal(4, 8, 16, 16, seed=9)
    gradients = hg.grad(loss)
    forward = ["conv2d", "batch_norm", "conv2d", "avg_pool2d"]
    assert kept(gradients, *arguments)[:4] == forward
    assert {"pool2d_grad", "batch_norm_grad"} <= set(kept(gradients, *arguments))
    for actual, expected in zip(
        replayed(gradients, *arguments), gradients(*arguments), strict=True
    ):
        assert_near(actual, expected, 16)


def test_a_step_that_is_added_to_a_weight_is_not_rounded():
    def adapted(weight, x):
        gradient = hg.grad(lambda weight: hg.sum(hg.exp(x @ weight)))(weight)
        weight = weight - 0.1 * gradient
        return x @ weight, weight

    assert "matmul" not in kept(adapted, WEIGHTS[0], X)
    np.testing.assert_array_equal(
        replayed(adapted, WEIGHTS[0], X)[1], eagerly(adapted, WEIGHTS[0], X)[1]
    )


def test_a_call_under_an_outer_tape_saves_bfloat16():
    traced = hg.function(gated)
    gradients = hg.grad(lambda weights: hg.mean(hg.square(traced(X, *weights) - X)))
    with hg.autocast():
        gradients(WEIGHTS)
        found = gradients(WEIGHTS)
    (trace,) = traced._traces
    saved = trace.program.passes.forward([X, *WEIGHTS]).saved
    assert sum(x.dtype == bfloat16 for x in saved) >= 3
    for actual, expected in zip(found, hg.grad(squared_error)(WEIGHTS, X), strict=True):
        assert_near(actual, expected, 16)


def test_the_bits_do_not_depend_on_the_thread_count(thread_counts):
    x = normal(700, WIDTH)
    found = [replayed(hg.grad(squared_error), WEIGHTS, x)[0].numpy() for _ in thread_counts]
    np.testing.assert_array_equal(found[1:], found[:-1])


def test_it_needs_no_ml_dtypes():
    code = """if True:
        import sys
        sys.modules["ml_dtypes"] = None
        import hotgrad as hg
        from hotgrad.kernels.launchers import microkernels
        microkernels.force(microkernels.available()[0])
        x, weight = hg.ones((4096, 64)), hg.ones((64, 64)) / 64
        traced = hg.function(lambda x, w: hg.concat([(x @ w * 3)[::2]] * 2) @ w)
        with hg.autocast():
            for _ in range(3):
                y, gradient = hg.value_and_grad(lambda w: traced(x, w).mean())(weight)
            print(y.item(), gradient.sum().item(), "bfloat16" in repr(traced.graph(x, weight)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3.0 384.0 True\n"


def small_transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.1, activation="gelu", norm_first=True)
    return nn.Sequential(nn.Linear(8, 32), layer, nn.Flatten(), nn.Linear(8 * 32, 4)), (8, 8)


class Residual(nn.Module):
    def __init__(self):
        self.convolution, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)

    def forward(self, x):
        return hg.relu(self.norm(self.convolution(x)) + x)


def small_resnet():
    stem = nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.ReLU()
    head = nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 16, 4)
    return nn.Sequential(*stem, Residual(), *head), (4, 4, 4)


@pytest.mark.parametrize("make", [small_transformer, small_resnet])
def test_a_model_trains_as_it_does_in_float32(make):
    def losses(autocast):
        hg.random.seed(0)
        model, shape = make()
        optimizer, x = hg.optim.SGD(model.parameters(), lr=0.03), normal(32, *shape)
        labels = hg.reshape(x, (32, -1))[:, :4].argmax(1)

        @hg.function
        def step():
            with hg.GradientTape() as tape, hg.autocast(autocast):
                loss = hg.softmax_cross_entropy(model(x), labels)
            optimizer.step(tape.gradient(loss, optimizer.params))
            return loss

        assert ("bfloat16" in repr(step.graph())) == autocast
        return [step().item() for _ in range(40)]

    narrow, wide = losses(True), losses(False)
    assert wide[-1] < wide[0] / 2
    np.testing.assert_allclose(narrow, wide, 0.02)


def test_digits_are_learnt_as_well_as_in_float32():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)

    def accuracy(autocast):
        hg.random.seed(0)
        hidden = nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32), nn.ReLU()
        model = nn.Sequential(*hidden, nn.Linear(32, 10))
        optimizer = hg.optim.Adam(model.parameters(), lr=1e-2)

        @hg.function
        def step(x, y):
            with hg.GradientTape() as tape, hg.autocast(autocast):
                loss = hg.softmax_cross_entropy(model(x), y)
            optimizer.step(tape.gradient(loss, optimizer.params))

        assert ("bfloat16" in repr(step.graph(images[:64], labels[:64]))) == autocast
        for rows in np.random.default_rng(0).integers(1300, size=(120, 64)):
            step(images[rows], labels[rows])
        return np.mean(model(images[1300:]).numpy().argmax(1) == labels[1300:])

    wide = accuracy(False)
    assert wide > 0.88
    assert accuracy(True) >= wide - 0.01
