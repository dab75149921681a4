"""The losses of `nn`, beside PyTorch's."""

import pickle
from itertools import product

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import nn
from hotgrad.graph import linear_losses

torch = pytest.importorskip("torch")

CLASSES = 4
SHAPES = {"one": (4,), "rows": (9, 4), "sequences": (3, 4, 4), "images": (2, 4, 3, 7)}
WEIGHT = np.array([0.5, 2.0, 1.0, 3.0])
both_modes = pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])


def labels(rng, shape, ignored=-100):
    if len(shape) == 1:
        return np.array(2)
    chosen = rng.integers(0, CLASSES, (shape[0], *shape[2:]))
    chosen.flat[1::4] = ignored
    return chosen


def probabilities(rng, shape):
    chances = rng.random(shape)
    return chances / chances.sum(int(len(shape) > 1), keepdims=True)


def numbers(rng, shape):
    return rng.normal(size=shape)


LOSSES = {
    "labels": ("CrossEntropyLoss", {}, labels),
    "weighted labels": ("CrossEntropyLoss", {"weight": WEIGHT}, labels),
    "smoothed labels": (
        "CrossEntropyLoss",
        {"label_smoothing": 0.2, "ignore_index": 1},
        lambda rng, shape: labels(rng, shape, 1),
    ),
    "all of them": ("CrossEntropyLoss", {"weight": WEIGHT, "label_smoothing": 0.2}, labels),
    "probabilities": ("CrossEntropyLoss", {"label_smoothing": 0.1}, probabilities),
    "weighted probabilities": (
        "CrossEntropyLoss",
        {"weight": WEIGHT, "label_smoothing": 0.1},
        probabilities,
    ),
    "squares": ("MSELoss", {}, numbers),
    "Huber": ("HuberLoss", {"delta": 0.7}, numbers),
    **{f"beta {beta}": ("SmoothL1Loss", {"beta": beta}, numbers) for beta in (0, 0.4, 1)},
    "binary": ("BCELoss", {}, probabilities),
    "weighted binary": ("BCELoss", {"weight": WEIGHT}, probabilities),
    "logits": ("BCEWithLogitsLoss", {}, probabilities),
    "weighted logits": (
        "BCEWithLogitsLoss",
        {"weight": WEIGHT, "pos_weight": WEIGHT[::-1].copy()},
        probabilities,
    ),
}


def pair(case, shape, reduction="mean"):
    """Our loss, PyTorch's, and targets."""
    name, options, draw = LOSSES[case]
    ours, theirs = dict(options), dict(options)
    for key in options.keys() & {"weight", "pos_weight"}:
        if name != "CrossEntropyLoss":
            ours[key] = options[key].reshape(-1, *[1] * (len(shape) - 2))
        theirs[key] = torch.tensor(ours[key])
    return (
        getattr(nn, name)(reduction=reduction, **ours),
        getattr(torch.nn, name)(reduction=reduction, **theirs),
        draw(np.random.default_rng(1), shape),
    )


@both_modes
@pytest.mark.parametrize("case", LOSSES)
def test_twenty_steps(case, wrap):
    torch.manual_seed(0)
    ours, theirs, targets = pair(case, SHAPES["images"])
    last = "Sigmoid" if isinstance(ours, nn.BCELoss) else "Identity"
    model, reference = (
        each.Sequential(each.Conv2d(3, CLASSES, 1), getattr(each, last)())
        for each in (nn, torch.nn)
    )
    model.to("float64").load_state_dict(reference.double().state_dict())
    opt = hg.optim.SGD(model.parameters(), 0.3, momentum=0.5)
    their_opt = torch.optim.SGD(reference.parameters(), 0.3, momentum=0.5)
    x = numbers(np.random.default_rng(0), (2, 3, 3, 7))

    @wrap
    def step(x, targets):
        with hg.GradientTape() as tape:
            loss = ours(model(x), targets)
        opt.step(tape.gradient(loss, opt.params))
        return loss

    for _ in range(20):
        loss = theirs(reference(torch.tensor(x)), torch.tensor(targets))
        their_opt.zero_grad()
        loss.backward()
        their_opt.step()
        assert step(x, targets).item() == pytest.approx(loss.item(), abs=1e-10)
    assert wrap is not hg.function or step.cache_info().misses == 1


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("case", LOSSES)
def test_values_and_gradients_at_any_rank(case, shape):
    x = np.random.default_rng(0).uniform(0.05, 0.95, shape)
    for reduction in "mean", "sum", "none":
        ours, theirs, targets = pair(case, shape, reduction)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        ours, given = pickle.loads(pickle.dumps(ours)), torch.tensor(x, requires_grad=True)
        expected = theirs(given, torch.tensor(targets))
        expected.sin().sum().backward()
        np.testing.assert_allclose(ours(x, targets).numpy(), expected.detach().numpy(), strict=True)
        gradient = hg.grad(lambda x, f=ours, y=targets: hg.sum(hg.sin(f(x, y))))(hg.asarray(x))
        np.testing.assert_allclose(gradient, given.grad, atol=1e-12)


@pytest.mark.parametrize("name", sorted({name for name, *_ in LOSSES.values()}))
@pytest.mark.parametrize("shapes", [((4, 1), (4,)), ((4,), (4, 1)), ((4, 4), (4,))], ids=str)
def test_shapes_that_would_broadcast_are_refused(name, shapes):
    with pytest.raises(ValueError, match=r"\(4,\)"):
        getattr(nn, name)()(*(hg.full(shape, 0.5) for shape in shapes))


@pytest.mark.parametrize(
    ("name", "key"),
    [("BCELoss", "weight"), ("BCEWithLogitsLoss", "weight"), ("BCEWithLogitsLoss", "pos_weight")],
)
@pytest.mark.parametrize(("weight", "shape"), [((4,), (4, 1)), ((4, 1), (4,))], ids=str)
def test_a_weight_cannot_add_losses(name, key, weight, shape):
    with pytest.raises(ValueError, match=f"a {key} of shape .* does not fit"):
        getattr(nn, name)(**{key: hg.ones(weight)})(hg.full(shape, 0.5), hg.ones(shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.CrossEntropyLoss()(hg.ones((2, 5, 3)), [[0] * 5] * 2), r"\(2, 5, 3\).*axis 1"),
        (lambda: nn.CrossEntropyLoss()(hg.ones((2, 3)), [[0], [1]]), r"\(2, 1\)"),
        (lambda: nn.CrossEntropyLoss()(hg.ones((2, 3)), [0, 3]), "label 3"),
        (lambda: nn.CrossEntropyLoss([1, 2])(hg.ones((2, 3)), [0, 1]), r"weight.*\(2,\)"),
        (lambda: nn.CrossEntropyLoss(ignore_index=0)(hg.ones(3), hg.ones(3)), "ignore_index"),
        (lambda: nn.CrossEntropyLoss(label_smoothing=2), "label_smoothing"),
        (lambda: nn.BCELoss([1.0], reduction="all")([0.5], [1.0]), "all"),
        (lambda: nn.HuberLoss(delta=0), "delta"),
        (lambda: nn.SmoothL1Loss(beta=-1), "beta"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["NLLLoss", "CrossEntropyLoss"])
def test_whole_weights_and_byte_labels(name):
    x, chosen = np.float32([[-0.25, -1.5], [-0.75, -0.5]]), np.uint8([0, 1])
    theirs = getattr(torch.nn, name)(torch.tensor([1.0, 3.0]))
    expected = theirs(torch.tensor(x), torch.tensor(chosen).long()).numpy()
    ours = getattr(nn, name)([1, 3])(hg.asarray(x), chosen)
    np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("rows", [2, 40])
def test_ignored_rows_count_for_nothing_whatever_they_hold(rows):
    x, chosen = numbers(np.random.default_rng(0), (rows, CLASSES)), np.arange(rows) % CLASSES
    loss = hg.value_and_grad(nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1))
    expected, slopes = loss(hg.asarray(x[1:]), chosen[1:])
    x[0], chosen[0] = np.nan, -100
    value, gradient = loss(hg.asarray(x), chosen)
    np.testing.assert_allclose(value, expected)
    np.testing.assert_allclose(gradient, np.vstack([np.zeros(CLASSES), slopes]))


@pytest.mark.parametrize("weight", [None, np.float32([0.5, 2, 1])])
def test_nll_loss_never_reads_the_ignored_pixels_of_images(weight):
    rng = np.random.default_rng(0)
    x, chosen = np.float32(rng.normal(size=(2, 3, 4, 5))), rng.integers(0, 3, (2, 4, 5))
    x[1, :, 2], chosen[1, 2] = np.nan, -100
    given = torch.tensor(x, requires_grad=True)
    theirs = torch.nn.NLLLoss(None if weight is None else torch.tensor(weight))
    (expected := theirs(given, torch.tensor(chosen))).backward()
    value, gradient = hg.value_and_grad(nn.NLLLoss(weight))(hg.asarray(x), chosen)
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, given.grad.numpy(), rtol=1e-6)


def test_a_masked_class_of_no_probability_in_many_short_rows():
    x, chances = np.tile([0.0, -np.inf, 0.0], (40, 1)), np.tile([0.25, 0, 0.75], (40, 1))
    value, gradient = hg.value_and_grad(nn.CrossEntropyLoss())(hg.asarray(x), chances)
    assert value.item() == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient * 40, np.tile([0.25, 0, -0.25], (40, 1)))


def as_rows(x):
    """PyTorch's sums over many classes are more accurate in this layout."""
    return x.double().movedim(1, -1).reshape(-1, x.shape[1]).contiguous()


@both_modes
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("classes_last", [False, True])
@pytest.mark.parametrize("shape", [(3, 2, 5, 7), (1, 21, 16), (2, 150, 19, 23), (2, 1024, 70)])
def test_cross_entropy_of_images_in_either_layout(shape, classes_last, dtype, wrap):
    rng, classes = np.random.default_rng(0), shape[1]
    x, chances = 3 * numbers(rng, shape).astype(dtype), probabilities(rng, shape).astype(dtype)
    if classes_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    chosen = rng.integers(0, classes, (shape[0], *shape[2:]))
    chosen.flat[1::4] = -100
    scales, weight = rng.random(chosen.shape).astype(dtype), rng.random(classes).astype(dtype)
    spoiled = x.copy("K")
    np.moveaxis(spoiled, 1, -1)[chosen == -100] = np.nan  # an ignored pixel counts for nothing
    tolerance = 100 * np.finfo(dtype).eps
    for targets, weights, smoothing in product((chosen, chances), (None, weight), (0.0, 0.2)):
        options = {"reduction": "none", "label_smoothing": smoothing}
        ours, exact = nn.CrossEntropyLoss(weights, **options), torch.tensor(x).double()
        expected = torch.nn.functional.cross_entropy(
            as_rows(exact.requires_grad_()),
            torch.tensor(chosen).flatten() if targets is chosen else as_rows(torch.tensor(chances)),
            None if weights is None else torch.tensor(weights).double(),
            **options,
        ).reshape(chosen.shape)
        expected.backward(torch.tensor(scales).double())

        @wrap
        def both(x, targets, scales, ours=ours):
            with hg.GradientTape() as tape:
                tape.watch(x)
                losses = ours(x, targets)
                total = (losses * scales).sum()
            return losses, tape.gradient(total, x)

        given = [hg.asarray(y) for y in (spoiled if targets is chosen else x, targets, scales)]
        both(*given)
        for found, right in zip(both(*given), (expected.detach(), exact.grad), strict=True):
            np.testing.assert_allclose(found, right, tolerance, tolerance / 10)


@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "label_smoothing": 0.1}])
def test_a_bad_label_in_an_image_is_named(options):
    chosen = np.zeros((2, 5, 5), np.int64)
    chosen[1, 4, 3] = CLASSES
    with pytest.raises(ValueError, match="label 4 in row 48"):
        nn.CrossEntropyLoss(**options)(hg.ones((2, CLASSES, 5, 5)), chosen)


def test_pos_weight_at_large_logits():
    x, targets = hg.tensor([-np.inf, np.inf, -np.inf, np.inf, -200, 0]), [0, 0, 1, 1, 1, 1]
    loss = nn.BCEWithLogitsLoss(reduction="none", pos_weight=3)
    np.testing.assert_allclose(loss(x, targets), [0, np.inf, np.inf, 0, 600, np.log(8)], rtol=1e-6)
    assert hg.grad(lambda x: loss(x, targets).sum())(x).tolist() == [0, 1, -3, 0, -3, -1.5]
    assert hg.grad(hg.grad(lambda x: loss(x, 1.0)))(0.0).item() == 0.75


@pytest.mark.parametrize(
    "arranged",
    [
        lambda logits, chosen: (logits.reshape(-1, 600), chosen.reshape(-1)),
        lambda logits, chosen: (logits.swapaxes(1, 2), chosen),
    ],
    ids=["flattened", "classes first"],
)
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}])
def test_a_trace_fuses_the_loss_with_its_linear_layer(options, arranged, monkeypatch):
    monkeypatch.setattr(linear_losses, "LARGE_LOGITS_BYTES", 0)
    rng, loss = np.random.default_rng(0), nn.CrossEntropyLoss(**options)
    head = nn.Linear(5, 600).to("float64")
    x, chosen = hg.asarray(numbers(rng, (3, 8, 5))), hg.asarray(labels(rng, (3, 600, 8)))

    def step(x, chosen):
        with hg.GradientTape() as tape:
            tape.watch(x)
            value = loss(*arranged(head(x), chosen))
        return value, *tape.gradient(value, [x, *head.parameters()])

    traced = hg.function(step)
    traced(x * 0, chosen)
    for ours, expected in zip(traced(x, chosen), step(x, chosen), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-13)
    assert "linear_cross_entropy" in str(traced.graph(x, chosen))
