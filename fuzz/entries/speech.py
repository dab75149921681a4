"""The CTC loss and spectrograms."""

import numpy as np
import torch

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, real


def ctc_in_torch(log_probs, targets, frames, counts, blank, reduction):
    """PyTorch's own has no second derivative. Here -1e4 stands for minus infinity."""
    states = torch.full((len(targets), 2 * targets.shape[1] + 1), blank)
    states[:, 1::2] = targets

    def shifted(x, by, filler):
        return torch.nn.functional.pad(x, (by, 0), value=filler)[:, : x.shape[1]]

    now = torch.full(states.shape, -1e4, dtype=log_probs.dtype)
    now[:, 0] = 0
    for frame, row in enumerate(log_probs.unbind(1)):
        skipping = torch.where(states != shifted(states, 2, -1), shifted(now, 2, -1e4), -1e4)
        arriving = torch.stack([now, shifted(now, 1, -1e4), skipping]).logsumexp(0)
        now = torch.where(frame < frames[:, None], arriving + row.gather(1, states), now)
    endings = torch.stack([now, shifted(now, 1, -1e4)]).logsumexp(0)
    losses = -endings.gather(1, 2 * counts[:, None])[:, 0]
    if reduction == "mean":
        return (losses / counts.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses


@entry("ctc_loss nn.CTCLoss")
def ctc_loss(draw, name):
    def integers(make):
        return Operand(make, differentiable=False)

    def layer(*operands, **options):
        return hg.nn.CTCLoss(**options)(*operands)

    batch, classes, longest = draw.integer(1, 4), draw.integer(2, 9), draw.pick(1, 2, 3, 5, 17)
    length, blank = 2 * longest + draw.integer(0, 4), draw.integer(0, classes - 1)
    labels = np.delete(np.arange(classes), blank)
    operands = [
        real((batch, length, classes), -3, 0),
        integers(lambda rng: rng.choice(labels, (batch, longest))),
        integers(lambda rng: rng.integers(2 * longest, length + 1, batch)),
        integers(lambda rng: rng.integers(0, longest + 1, batch)),
    ]
    options = {"blank": blank, "reduction": draw.pick("none", "sum", "mean")}
    return Case(hg.ctc_loss if name == "ctc_loss" else layer, ctc_in_torch, operands, options)


@entry("spectrogram")
def spectrogram(draw, name):
    def ours(x, window, **options):
        return hg.spectrogram(x, size, hop, window=window, **options)

    def theirs(x, window, center, power):
        window = torch.hann_window(size, dtype=x.dtype) if window is None else window
        rows = x.reshape(-1, x.shape[-1])
        spectrum = torch.stft(rows, size, hop, window=window, center=center, return_complex=True)
        found = torch.view_as_real(spectrum).square().sum(-1) ** (power / 2)
        return found.reshape(*x.shape[:-1], *found.shape[1:])

    size, hop = draw.integer(2, 40), draw.pick(1, 2, draw.integer(1, 50))
    shape = *[draw.integer(1, 3) for _ in range(draw.integer(0, 2))], size + draw.integer(0, 60)
    options = {"center": draw.chance(), "power": draw.pick(2.0, 2.0, 4.0)}
    operands = [real(shape, -(size**-0.5), size**-0.5), draw.maybe(real((size,)))]
    return Case(ours, theirs, operands, options)
