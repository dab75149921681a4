"""The CTC loss and spectrograms."""

import numpy as np
from scipy import signal

from .losses import REDUCE
from .record import Bad, Call, Row, between, fixed, index, real


def _one_ctc_loss(log_probs, labels, blank):
    """The recursion of Graves and others (2006), in plain probabilities."""
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    moves = np.eye(len(states)) + np.eye(len(states), k=1)
    moves += np.eye(len(states), k=2) * (states[:, None] != states)
    chances = np.eye(len(states))[0]
    for row in np.exp(log_probs):
        chances = chances @ moves * row[states]
    return -np.log(chances[-2:].sum())


def ctc_loss(log_probs, targets, frames, counts, blank=0, reduction="mean", zero_infinity=False):
    if log_probs.ndim == 2:
        given = log_probs[None], targets[None], [frames], [counts]
        return ctc_loss(*given, blank, reduction, zero_infinity).reshape(())
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(counts)[:-1])
    sequences = zip(log_probs, rows, frames, counts, strict=True)
    losses = np.array([_one_ctc_loss(x[:t], y[:n], blank) for x, y, t, n in sequences])
    losses = np.where(np.isinf(losses) & zero_infinity, 0, losses)
    return REDUCE[reduction](losses / np.maximum(counts, 1) if reduction == "mean" else losses)


def spectrogram(x, n_fft, hop_length=None, window=None, center=True, power=2.0):
    window = signal.get_window("hann", n_fft) if window is None else window
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(center * (n_fft // 2),) * 2], "reflect")
    starts = range(0, x.shape[-1] - n_fft + 1, hop_length or n_fft // 4)
    waves = np.exp(-2j * np.pi * (np.outer(range(n_fft), range(n_fft // 2 + 1)) % n_fft) / n_fft)
    return np.stack([abs(x[..., at : at + n_fft] * window @ waves) for at in starts], -1) ** power


def whole(*values, dtype="int64"):
    return fixed(values, dtype)


logs = between(-2.5, -0.3)
TWO = whole([1, 2], [2, 1])
ROWS = [
    Row(
        "ctc_loss",
        ctc_loss,
        [
            Call(logs(2, 5, 4), whole([1, 1, 3], [2, -7, 99]), whole(5, 3), whole(3, 1)),
            Call(logs(3, 4, 3), whole(0, 1, 1), [4, 2, 3], [2, 0, 1], blank=2, reduction="none"),
            Call(
                logs(3, 3, 3),
                whole([1, 2], [2, 2], [1, 1], dtype="int32"),
                whole(3, 2, 0, dtype="uint8"),
                whole(2, 2, 0, dtype="int32"),
                reduction="sum",
                zero_infinity=True,
            ),
            Call(logs(4, 3), whole(0, 2, 1), 4, 2, blank=1, reduction="none"),
        ],
        [
            Bad(Call(logs(2, 4, 3), TWO, whole(4, 5), whole(2, 2)), says="input length.*5"),
            Bad(Call(logs(2, 4, 3), TWO, whole(4, -1), whole(2, 2)), says="input length.*-1"),
            Bad(Call(logs(2, 4, 3), TWO, whole(4, 4), whole(3, 2)), says="target length.*3"),
            Bad(Call(logs(2, 4, 3), TWO, whole(4, 4), whole(2, -1)), says="target length.*-1"),
            Bad(Call(logs(2, 4, 3), whole(1, 2, 1), [4, 4], [1, 1]), says="add up to 2"),
            Bad(Call(logs(2, 4, 3), whole(1, 2, 1), [4, 4], [2, 2]), says="add up to 4"),
            Bad(Call(logs(2, 4, 2), TWO, whole(4, 4), whole(2, 2)), IndexError, "label 2"),
            Bad(Call(logs(2, 4, 3), TWO, whole(4, 4), whole(2, 2), blank=1), says="1.*blank"),
            Bad(Call(logs(2, 4, 3), TWO, [4, 4], [2, 2], blank=3), says="blank 3"),
            Bad(Call(logs(4, 2, 3), TWO, [4, 4], [2, 2]), says="batch, length, classes"),
            Bad(Call(logs(3, 4, 3), TWO, [4] * 3, [2] * 3), says=r"\(2, 2\)"),
            Bad(Call(logs(4), TWO, [4], [2]), says=r"\(4,\)"),
            Bad(Call(logs(2, 4, 3), real(2, 2), [4, 4], [2, 2]), TypeError, "integers"),
            Bad(Call(logs(2, 4, 3), TWO, whole(4, 4), whole(2, 2), reduction="all"), says="all"),
        ],
        large=[
            Call(
                logs(6, 120, 9),
                index(9, 6, 50, low=1),
                whole(120, 97, 64, 120, 33, 110),
                whole(50, 16, 31, 32, 15, 47),
                reduction="none",
            )
        ],
    ),
    Row(
        "spectrogram",
        spectrogram,
        [
            Call(real(2, 21), 8),
            Call(real(2, 1, 17), 7, 3, window=real(7), power=1.0),
            Call(real(19), 6, 4, window=real(6), center=False),
            Call(real(2, 14), 4, 5, power=1.5),
            Call(real(22), 18, 1, center=False),
        ],
        [
            Bad(Call(real(4), 8), says="needs 5 samples"),
            Bad(Call(real(7), 8, center=False), says="needs 8 samples"),
            Bad(Call(real(), 1), says=r"shape \(\)"),
            Bad(Call(real(9), 0), says="n_fft.*0"),
            Bad(Call(real(9), 4.0), TypeError, "n_fft"),
            Bad(Call(real(9), 4, 0), says="hop_length.*0"),
            Bad(Call(real(9), 4, window=real(3)), says=r"\(3,\)"),
            Bad(Call(real(9), 4, power=-1), says="power.*-1"),
        ],
        large=[Call(real(3, 9000), 400, 160)],
        promotes=("int32",),
    ),
]
