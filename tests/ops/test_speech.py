"""The CTC loss and spectrograms, beside PyTorch's."""

import numpy as np
import pytest
from assertions import assert_close
from numpy_device import NumPyDevice

import hotgrad as hg

torch = pytest.importorskip("torch")
NUMPY = NumPyDevice()
kernel_and_decomposition = pytest.mark.parametrize("device", ["cpu", NUMPY], ids=["cpu", "ops"])


def assert_same(ours, theirs, tolerance=1e-10):
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else theirs
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=tolerance, atol=tolerance)


def their_ctc(log_probs, *integers, **options):
    given = map(torch.as_tensor, integers)
    return torch.nn.functional.ctc_loss(log_probs.transpose(0, 1), *given, **options)


def sequences():
    """Among them are empty targets, no frames, and targets that cannot be aligned."""
    rng = np.random.default_rng(0)
    frames, counts = np.array([40, 31, 9, 0, 0, 3, 3, 40]), np.array([20, 16, 0, 0, 1, 4, 3, 15])
    targets = rng.integers(1, 6, (8, 20))
    targets[6] = 2
    return rng.normal(size=(8, 40, 6)), targets, frames, counts


@kernel_and_decomposition
@pytest.mark.parametrize("is_padded", [True, False])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_through_a_log_softmax_is_pytorch_s(device, is_padded, zero_infinity):
    x, targets, frames, counts = sequences()
    targets = targets if is_padded else targets[np.arange(20) < counts[:, None]]
    for reduction in "none", "mean":
        options = {"reduction": reduction, "zero_infinity": zero_infinity}
        logits = torch.tensor(x, requires_grad=True)
        expected = their_ctc(logits.log_softmax(-1), targets, frames, counts, **options)
        expected.sum().backward()
        with hg.GradientTape() as tape:
            tape.watch(ours := hg.tensor(x).to(device))
            loss = hg.ctc_loss(hg.log_softmax(ours), targets, frames, counts, **options)
        assert_same(loss, expected)
        assert_same(tape.gradient(loss, ours), logits.grad)


@kernel_and_decomposition
def test_ctc_ignores_what_lies_beyond_the_lengths(device):
    x, targets, frames, counts = sequences()
    beyond = np.broadcast_to((np.arange(40) >= frames[:, None])[..., None], x.shape)

    def results(x, targets, tangent):
        def loss(x):
            return hg.ctc_loss(x, targets, frames, counts, zero_infinity=True)

        x, tangent = hg.tensor(x).to(device), hg.tensor(tangent).to(device)
        return *hg.jvp(loss, [x], [tangent]), *hg.jvp(hg.grad(loss), [x], [tangent])

    junk = np.where(beyond, np.resize([np.nan, np.inf, -np.inf, 1e300, 0], x.shape), x)
    dirty = results(junk, np.where(np.arange(20) < counts[:, None], targets, -(2**40)), junk)
    for ours, clean in zip(dirty, results(x, targets, x), strict=True):
        assert np.isfinite(ours.numpy()).all()
        assert_same(ours, clean.numpy(), 0)
    assert not dirty[2].numpy()[beyond].any()


@kernel_and_decomposition
def test_ctc_with_probabilities_of_zero(device):
    """Only "1 1 blank" and "blank 1 blank" are left, so the derivatives are known."""
    with np.errstate(divide="ignore"):
        x = hg.tensor(np.log([[[0.25, 0.75, 0], [0, 0.5, 0.5], [1, 0, 0]]])).to(device)

    def loss(x, label=1):
        return hg.ctc_loss(x, [[label]], [3], [1])

    assert loss(x).item() == pytest.approx(np.log(2))
    assert_same(hg.grad(loss)(x), -np.array([[[0.25, 0.75, 0], [0, 1, 0], [1, 0, 0]]]))
    curvature = hg.grad(lambda x: hg.grad(loss)(x)[0, 0, 0])(x)
    assert_same(curvature, np.array([[[-3 / 16, 3 / 16, 0], [0, 0, 0], [0, 0, 0]]]))
    assert hg.ctc_loss(x, [[2, 1]], [3], [2]).item() == np.inf


@kernel_and_decomposition
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_ctc_does_not_hide_a_nan(device, value):
    x = np.full((3, 4, 3), -1.0)
    x[0, 1, 0] = x[1, 2, 1] = x[2, 2, 2] = value
    x, given = hg.tensor(x).to(device), ([[1]] * 3, [4] * 3, [1] * 3)
    losses, pull_back = hg.vjp(
        lambda x: hg.ctc_loss(x, *given, reduction="none", zero_infinity=True), x
    )
    assert np.isnan(losses.numpy()).tolist() == [True, True, False]
    (grad,) = pull_back(hg.ones_like(losses))
    assert np.isnan(grad.numpy()).mean((1, 2)).tolist() == [1, 1, 0]


@kernel_and_decomposition
@pytest.mark.parametrize(("batch", "length", "room"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_ctc_of_nothing(device, batch, length, room):
    x = hg.full((batch, length, 3), -1.0).to(device)
    lengths = np.full(batch, length), np.zeros(batch, int)
    for targets in np.ones((batch, room), int), np.ones(0, int):
        loss, grad = hg.value_and_grad(hg.ctc_loss)(x, targets, *lengths)
        assert loss.item() == (length if batch else 0)
        assert_same(grad, np.broadcast_to([-1 / max(batch, 1), 0, 0], x.shape))


def test_ctc_of_empty_transcripts_in_lists():
    losses = hg.ctc_loss(hg.full((2, 3, 2), -1.0), [[], []], [3, 2], [0, 0], reduction="none")
    assert losses.tolist() == [3, 2]


def test_ctc_in_float32_stays_accurate_over_many_frames():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 2000, 20)).astype(np.float32)
    given = rng.integers(1, 20, (2, 300)), [2000, 1500], [300, 256]
    logits = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    their_ctc(logits.log_softmax(-1), *given, reduction="sum").backward()
    grad = hg.grad(lambda x: hg.ctc_loss(hg.log_softmax(x), *given, reduction="sum"))(hg.tensor(x))
    assert_same(grad, logits.grad, 5e-4)


@pytest.mark.parametrize("shape", [(3, 4), (6,)])
def test_one_trace_of_ctc_serves_any_lengths(shape):
    rng, plain = np.random.default_rng(0), hg.value_and_grad(hg.ctc_loss)
    step = hg.function(plain)
    for frames, counts in ([9, 9, 9], [2, 2, 2]), ([8, 3, 5], [4, 0, 2]), ([1, 9, 7], [1, 1, 4]):
        arrays = rng.normal(size=(3, 9, 5)), rng.integers(1, 5, shape), frames, counts
        given = list(map(hg.tensor, arrays))
        for ours, eager in zip(step(*given), plain(*given), strict=True):
            assert_close(ours, eager.numpy())
    assert step.cache_info().hits == 2
    with pytest.raises(ValueError, match="input length must be from 0 to 9, not 10"):
        step(*given[:2], hg.tensor([9, 10, 9]), given[3])


def their_spectrogram(x, size, hop=None, window=None, center=True, power=2.0):
    window = torch.hann_window(size, dtype=x.dtype) if window is None else window
    return abs(torch.stft(x, size, hop, window=window, center=center, return_complex=True)) ** power


@kernel_and_decomposition
@pytest.mark.parametrize("power", [1.0, 2.0, 3.0])
@pytest.mark.parametrize(("size", "hop"), [(16, None), (15, 4), (1, 1), (2, 7), (40, 2), (8, 999)])
def test_spectrogram_with_silence_is_pytorch_s(device, power, size, hop):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 130)) * (np.arange(130) < 70)
    for center, arrays in (True, [x]), (False, [x, rng.normal(size=size)]):
        options = {"center": center, "power": power}
        theirs = [torch.tensor(each, requires_grad=True) for each in arrays]
        expected = their_spectrogram(theirs[0], size, hop, *theirs[1:], **options)
        expected.backward(torch.tensor(seed := rng.normal(size=expected.shape)))
        with hg.GradientTape() as tape:
            for each in (ours := [hg.tensor(each).to(device) for each in arrays]):
                tape.watch(each)
            window = None if center else ours[1]
            found = hg.spectrogram(ours[0], size, hop, window=window, **options)
            total = hg.sum(found * seed)
        assert_same(found, expected)
        for grad, their in zip(tape.gradient(total, ours), theirs, strict=True):
            assert_same(grad, their.grad)


def test_spectrogram_of_silence_has_no_slope_at_any_power():
    grad = hg.grad(lambda x: hg.spectrogram(x, 8, power=0.3).sum())(hg.zeros(20))
    assert not grad.numpy().any()


def test_spectrogram_of_no_signals():
    found, pull_back = hg.vjp(lambda x: hg.spectrogram(x, 8), hg.zeros((0, 20)))
    assert (found.shape, pull_back(found)[0].shape) == ((0, 5, 11), (0, 20))


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_speech_model_trains_to_pytorch_s_losses(is_traced):
    def layers(nn):
        return nn.Sequential(nn.Linear(17, 12), nn.Tanh(), nn.Linear(12, 6))

    torch.manual_seed(0)
    rng, theirs, ours = np.random.default_rng(0), layers(torch.nn), layers(hg.nn)
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    criterion, opt = hg.nn.CTCLoss(5), hg.optim.Adam(ours.parameters(), lr=0.01)
    their_criterion, their_opt = torch.nn.CTCLoss(5), torch.optim.Adam(theirs.parameters(), lr=0.01)

    def step(audio, *integers):
        with hg.GradientTape() as tape:
            features = hg.log1p(hg.spectrogram(audio, 32, 12)).mT
            loss = criterion(hg.log_softmax(ours(features)), *integers)
        opt.step(tape.gradient(loss, ours.parameters()))
        return loss

    step = hg.function(step) if is_traced else step
    for _ in range(20):
        audio = rng.normal(size=(4, 300)).astype(np.float32)
        integers = rng.integers(0, 5, (4, 7)), rng.integers(14, 27, 4), rng.integers(0, 8, 4)
        features = their_spectrogram(torch.tensor(audio), 32, 12).log1p().permute(2, 0, 1)
        expected = their_criterion(theirs(features).log_softmax(-1), *map(torch.tensor, integers))
        their_opt.zero_grad()
        expected.backward()
        their_opt.step()
        assert_same(step(*map(hg.tensor, (audio, *integers))), expected, 1e-5)
    assert not is_traced or step.cache_info().hits >= 18
