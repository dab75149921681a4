"""`linear_cross_entropy` beyond the op table: its blocks, its memory, and its use by a trace."""

import numpy as np
import pytest
from scipy import special

import hotgrad as hg
from hotgrad.graph import linear_losses

ROWS, FEATURES, CLASSES = 1100, 7, 1030  # three blocks of rows, and chunks of unequal sizes


def problem(rows=ROWS, features=FEATURES, classes=CLASSES, dtype="float64"):
    rng = np.random.default_rng(0)
    x, weight, bias = (
        rng.normal(size=shape).astype(dtype)
        for shape in [(rows, features), (classes, features), (classes,)]
    )
    return x, weight, bias, rng.integers(classes, size=rows)


def expected(x, weight, bias, labels, smoothing=0.0):
    """The mean loss and its three gradients, in NumPy."""
    logs = special.log_softmax(x @ weight.T + bias, axis=1)
    targets = (1 - smoothing) * (labels[:, None] == np.arange(len(bias))) + smoothing / len(bias)
    slopes = (np.exp(logs) - targets) / len(x)
    loss = -np.sum(targets * np.where(targets > 0, logs, 0)) / len(x)
    return loss, slopes @ weight, slopes.T @ x, slopes.sum(0)


def fused(x, weight, bias, labels, **options):
    return hg.linear_cross_entropy(x, weight, labels, bias, **options)


def unfused(x, weight, bias, labels, **options):
    return hg.softmax_cross_entropy(hg.linear(x, weight, bias), labels, **options)


def with_gradients(loss, *arguments, **options):
    *sources, labels = map(hg.asarray, arguments)
    with hg.GradientTape() as tape:
        tape.watch(sources)
        value = loss(*sources, labels, **options)
    return value, *tape.gradient(value, sources)


def assert_all_close(ours, theirs):
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(our.numpy(), their, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
def test_blocks_add_up_to_the_whole(smoothing):
    arrays = problem()
    assert_all_close(
        with_gradients(fused, *arrays, label_smoothing=smoothing), expected(*arrays, smoothing)
    )


@pytest.mark.parametrize("classes", [5, CLASSES])
def test_ignored_rows_count_for_nothing_even_if_they_hold_nan(classes):
    x, weight, bias, labels = problem(classes=classes)
    kept = np.arange(ROWS) % 3 > 0
    loss, by_kept, *others = expected(x[kept], weight, bias, labels[kept])
    by_x = np.zeros_like(x)
    by_x[kept], x[~kept], labels[~kept] = by_kept, np.nan, -100
    ours = with_gradients(fused, x, weight, bias, labels, ignore_index=-100)
    assert_all_close(ours, (loss, by_x, *others))


def test_whole_chunks_of_classes_can_be_masked_by_the_bias():
    x, weight, bias, labels = problem(rows=20)
    bias[:600], labels = -np.inf, 600 + labels % 400
    assert_all_close(
        with_gradients(fused, x, weight, bias, labels), expected(x, weight, bias, labels)
    )


def test_a_persistent_tape_scales_the_same_gradients_again():
    *sources, labels = map(hg.asarray, arrays := problem(rows=20))
    with hg.GradientTape(persistent=True) as tape:
        tape.watch(sources)
        loss = fused(*sources, labels)
    for _ in range(2):
        assert_all_close(tape.gradient(loss, sources), expected(*arrays)[1:])


def test_a_function_traced_without_a_tape_is_differentiated_under_one():
    arrays, traced = problem(rows=20), hg.function(fused)
    traced(*map(hg.asarray, arrays))
    assert_all_close(with_gradients(traced, *arrays), expected(*arrays))


def test_a_traced_gradient_is_differentiated_under_a_tape():
    def curvature(loss):
        gradients = hg.function(lambda *arguments: with_gradients(loss, *arguments)[1:])
        gradients(*map(hg.asarray, arrays))
        return with_gradients(lambda *a: sum(hg.sum(g * g) for g in gradients(*a)), *arrays)

    arrays = problem(rows=20)
    assert_all_close(curvature(fused), [x.numpy() for x in curvature(unfused)])


def test_the_weight_s_gradient_is_scaled_where_it_lies():
    x, weight, _, labels = problem(rows=40, features=400, classes=3000, dtype="float32")
    weight = hg.Variable(weight)
    with hg.GradientTape() as tape:
        loss = 0.5 * hg.linear_cross_entropy(x, weight, labels)
    hg.empty_cache()
    gradient = tape.gradient(loss, weight)
    # Had it been copied, the first one's buffer would now be in the cache.
    assert hg.memory_stats()["cached"] < gradient.numpy().nbytes / 2


@pytest.fixture
def small_logits_count(monkeypatch):
    monkeypatch.setattr(linear_losses, "LARGE_LOGITS_BYTES", 0)


def tied(x, weight, bias, labels):
    """The weight has two more uses, so the head's gradient is added to another."""
    loss = unfused(hg.tanh(x + weight[: len(x)]), weight, bias, labels)
    return loss + hg.mean(weight * weight)


def in_sequences(x, weight, bias, labels):
    logits = hg.linear(x.reshape(4, -1, FEATURES), weight, bias)
    return hg.softmax_cross_entropy(logits.reshape(-1, CLASSES), labels, label_smoothing=0.1)


def weighted(x, weight, bias, labels):
    return hg.sum(unfused(x, weight, bias, labels, reduction="none") * hg.tanh(x[:, 0]))


def with_a_penalty_on_the_logits(x, weight, bias, labels):
    logits = hg.linear(x, weight, bias)
    return hg.softmax_cross_entropy(logits, labels) + hg.mean(hg.logsumexp(logits, axis=-1))


@pytest.mark.usefixtures("small_logits_count")
@pytest.mark.parametrize(
    ("loss", "fuses"),
    [
        (unfused, True),
        (lambda *a: unfused(*a[:3], hg.where(a[3] < 500, -1, a[3]), ignore_index=-1), True),
        (lambda *a: unfused(*a) + unfused(2 * a[0], *a[1:]), True),
        (tied, True),
        (in_sequences, True),
        (weighted, True),
        (lambda *a: hg.exp(unfused(*a) / 10), False),  # the upstream gradient needs the loss
        (with_a_penalty_on_the_logits, False),
    ],
)
def test_a_trace_fuses_only_logits_that_nothing_else_reads(loss, fuses):
    arrays = problem(rows=40)
    tensors, traced = (
        list(map(hg.asarray, arrays)),
        hg.function(lambda *a: with_gradients(loss, *a)),
    )
    traced(*map(hg.zeros_like, tensors))
    assert_all_close(traced(*tensors), [x.numpy() for x in with_gradients(loss, *arrays)])
    assert (f"[40, {CLASSES}]" not in str(traced.graph(*tensors))) == fuses


@pytest.mark.usefixtures("small_logits_count")
def test_a_traced_loss_without_gradients_is_fused_and_still_names_a_bad_label():
    *sources, labels = map(hg.asarray, arrays := problem(rows=40))
    traced = hg.function(unfused)
    for _ in range(2):
        assert_all_close([traced(*sources, labels)], expected(*arrays)[:1])
    assert "linear_cross_entropy" in str(traced.graph(*sources, labels))
    with pytest.raises(ValueError, match="softmax_cross_entropy: label -1 in row 0"):
        traced(*sources, labels * 0 - 1)
