"""The CTC loss and spectrograms on the GPU give what they do on the CPU."""

import numpy as np
import pytest
from gpu_arrays import SIMULATED

import hotgrad as hg

LONGEST, FRAMES = (3, 6) if SIMULATED else (300, 700)


def assert_same(ours, expected):
    for x, y in zip(ours, expected, strict=True):
        assert x.device == "cuda"
        tolerance = 1e-3 if x.dtype == "float32" else 1e-9
        np.testing.assert_allclose(x.numpy(), y.numpy(), tolerance / 10, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_padded", [True, False])
def test_ctc_with_lengths_that_change_between_replays(dtype, is_padded):
    def plain(x, *integers):
        losses, pull_back = hg.vjp(lambda x: hg.ctc_loss(x.mT, *integers, reduction="none"), x)
        return losses, *pull_back(hg.arange(1, 5).astype(dtype) / 4)

    rng, step = np.random.default_rng(0), hg.function(plain)
    for turn in range(3):
        x = rng.normal(size=(4, 5, FRAMES)).astype(dtype)
        x[turn, 1, 2] = -np.inf
        counts = np.roll([LONGEST, 0, 2, LONGEST - 1], turn)
        frames = np.roll([FRAMES, turn, 1, FRAMES - 1], turn)
        targets = rng.integers(1, 5, (4, LONGEST) if is_padded else counts.sum())
        given = list(map(hg.tensor, (x, targets, frames, counts)))
        assert_same(step(*(each.to("cuda") for each in given)), plain(*given))
    assert step.cache_info().hits == 2
    with pytest.raises(IndexError, match="ctc_loss: label 9"):
        step(*(each.to("cuda") for each in (given[0], given[1] * 0 + 9, *given[2:])))[0].numpy()


def test_a_traced_spectrogram():
    size = 6 if SIMULATED else 400

    def plain(x):
        found, pull_back = hg.vjp(lambda x: hg.spectrogram(x, size, power=1), x)
        return found, *pull_back(hg.ones_like(found))

    rng, step = np.random.default_rng(0), hg.function(plain)
    for _ in range(3):
        x = hg.tensor(rng.normal(size=(2, 2 * size)))
        assert_same(step(x.to("cuda")), plain(x))
    assert step.cache_info().hits == 2
