"""The loss of connectionist temporal classification."""

from __future__ import annotations

from math import inf, nan
from typing import Any

from ...core.batching import Attrs, Batch, merging_batches, one_by_one
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.promotion import as_float, as_indices
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.launchers import ctc as _ctc
from ..arguments import flag, integer, named
from ..host import refuse
from ..math.arithmetic import clip, log, maximum
from ..math.logic import isfinite, isnan, where
from ..math.reductions import cumulative_sum
from ..math.transcendental import exp
from ..precision import rounded_once
from ..shape.creation import arange, full, stop_gradient
from ..shape.indexing import scatter_add, take, take_along_axis
from ..shape.manipulation import broadcast_to, concat, flip, pad, stack, unstack
from .losses import reduced

__all__ = ["ctc_loss"]


def _base(top: Tensor) -> Tensor:
    """What to take off logarithms whose largest is `top`. It cancels, so it is a constant."""
    return stop_gradient(where(top > -inf, top, 0))


def _add_logs(terms: Tensor) -> Tensor:
    """`logsumexp` over the first axis, with zero derivatives where all are minus infinity."""
    base = _base(terms.max(0))
    total = exp(terms - base).sum(0)
    return where(total > 0, base + log(where(total > 0, total, 1)), -inf)


def _shifted(x: Tensor, by: int, filler: float) -> Tensor:
    return pad(x, ((0, 0), (by, 0)), constant_values=filler)[:, : x.shape[1]]


def _walk(
    emitted: Tensor, states: Tensor, live: Tensor, first: Tensor | int
) -> tuple[list[Tensor], Tensor]:
    """The log-probabilities of arriving in each state, at each frame and after the last.

    Each frame's are less a constant. The second result is the constant of those after the last.
    """
    may_skip = states != _shifted(states, 2, -1)

    def arriving(now: Tensor) -> Tensor:
        skipping = where(may_skip, _shifted(now, 2, -inf), -inf)
        return _add_logs(stack([now, _shifted(now, 1, -inf), skipping]))

    now = where(arange(states.shape[1]) == first, full(states.shape, 0, emitted.dtype), -inf)
    arrivals, taken_off = [arriving(now)], full((states.shape[0], 1), 0, emitted.dtype)
    for row, counts in zip(unstack(emitted, 1), unstack(live, 1), strict=True):
        now = where(counts, arrivals[-1] + row, now)
        base = _base(now.max(1, keepdims=True))
        now, taken_off = now - base, taken_off + base
        arrivals.append(arriving(now))
    return arrivals, taken_off


class _Alignments:
    """The loss and its gradient in simple ops. The states are blanks and labels by turns."""

    def __init__(
        self, log_probs: Tensor, targets: Tensor, frames: Tensor, counts: Tensor, blank: int
    ) -> None:
        batch, length, _ = self.shape = log_probs.shape
        targets, frames, counts = (x.astype("int64") for x in (targets, frames, counts))
        room = min(targets.shape[-1], length)  # more labels than frames cannot be aligned
        if targets.ndim == 1:
            places = (cumulative_sum(counts) - counts)[:, None] + arange(room)
            targets = take(targets, clip(places, 0, max(targets.size - 1, 0)), 0)
        labels = where(arange(room) < counts[:, None], targets[:, :room], blank)
        pairs = stack([full((batch, room), blank, "int64"), labels], 2).reshape((batch, 2 * room))
        self.states = pad(pairs, ((0, 0), (0, 1)), constant_values=blank)
        self.last = 2 * clip(counts, 0, room)[:, None]
        self.live = (arange(length) < frames[:, None])[..., None]
        self.classes = broadcast_to(self.states[:, None], (batch, length, 2 * room + 1))
        emitted = take_along_axis(log_probs, self.classes, 2)
        counted = self.live & (arange(2 * room + 1) <= self.last)[:, None]
        self.emitted = where(counted & isfinite(emitted), emitted, -inf)
        self.ahead, taken_off = _walk(self.emitted, self.states, self.live, 0)
        losses = 0 - (taken_off + take_along_axis(self.ahead[-1], self.last, 1))[:, 0]
        spoiled = (counted & ~(emitted < inf)).any((1, 2))
        self.losses = where(counts > frames, inf, where(spoiled, nan, losses))

    def gradient(self, g: Tensor) -> Tensor:
        zeros = full(self.shape, 0, g.dtype)
        if not zeros.size:
            return zeros
        reverse = flip(self.emitted, (1, 2)), flip(self.states, 1), flip(self.live, 1)
        behind, _ = _walk(*reverse, self.states.shape[1] - 1 - self.last)
        logs = stack(self.ahead[:-1], 1) + self.emitted + flip(stack(behind[:-1], 1), (1, 2))
        chances = exp(logs - _base(logs.max(2, keepdims=True)))
        total, g = chances.sum(2, keepdims=True), g[:, None, None]
        shares = scatter_add(zeros, self.classes, chances / where(total > 0, total, 1), 2)
        has_slope = self.live & isfinite(self.losses)[:, None, None]
        return where(has_slope, 0 - g * shares, where(self.live & (g != 0), nan, zeros))


def _ctc_in_ops(
    log_probs: Tensor, targets: Tensor, frames: Tensor, counts: Tensor, blank: int
) -> Tensor:
    labels, frames, counts = (x.astype("int64") for x in (targets, frames, counts))
    (_, length, classes), room = log_probs.shape, labels.shape[-1]
    bad_labels = (labels < 0) | (labels >= classes) | (labels == blank)
    faults = [(frames < 0) | (frames > length) | (counts < 0) | (counts > room)]
    if labels.ndim == 1:
        faults += [bad_labels, counts.sum(keepdims=True) != room]
    else:
        faults += [(bad_labels & (arange(room) < counts[:, None])).any(1)]
    refuse(concat(faults), _ctc.ctc, log_probs, labels, frames, counts, blank)
    return _Alignments(log_probs, labels, frames, counts, blank).losses


def _tangent(inputs: Any, tangents: Any, blank: int) -> list[Tensor]:
    """A log-probability that no alignment uses may have any tangent, even NaN."""
    log_probs = inputs[0]
    slopes = _CTC_GRAD(full(log_probs.shape[:1], 1, log_probs.dtype), *inputs, blank)
    used = slopes < 0
    terms = where(used, slopes, 0) * where(used, tangents[0], 0)
    return [where(isnan(slopes), nan, terms).sum((1, 2))]


def _batched(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """Concatenated targets are not merged, since each example's must add up by themselves."""
    rule = one_by_one if inputs[-3].ndim == 1 else merging_batches(len(inputs))
    return rule(batch, op, inputs, attrs)


_CTC_GRAD = Op(
    "ctc_loss_grad",
    _ctc.ctc_grad,
    "g log_probs targets input_lengths target_lengths",
    "blank",
    vjp=BY_DECOMPOSITION,
    decomposition=lambda g, *given: _Alignments(*given).gradient(g),
    batch=_batched,
    can_fail=True,
)
_CTC = Op(
    "ctc_loss",
    _ctc.ctc,
    "log_probs targets input_lengths target_lengths",
    "blank",
    vjp=[_CTC_GRAD, None, None, None],
    jvp=_tangent,
    decomposition=_ctc_in_ops,
    batch=_batched,
    can_fail=True,
)


@named
@rounded_once
def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of each target, summed over its alignments with the frames.

    `log_probs` is (batch, length, classes), or (length, classes) for one sequence. `targets` is
    (batch, longest), or all the labels in one vector. What lies beyond the lengths is ignored.
    The mean is that of each loss divided by its target's length.

    A target that cannot be aligned has an infinite loss and a gradient of NaN. With
    `zero_infinity`, both are zero.
    """
    name, zero_infinity = "ctc_loss", flag("zero_infinity", zero_infinity)
    log_probs = as_float(name, log_probs)
    labels, frames, counts = (as_indices(name, x) for x in (targets, input_lengths, target_lengths))
    if log_probs.ndim not in (2, 3):
        raise ValueError(f"expected (batch, length, classes), not shape {log_probs.shape}")
    if is_single := log_probs.ndim == 2:
        log_probs = log_probs[None]
        labels = labels[None] if labels.ndim == 1 else labels
        frames, counts = (x if x.ndim else x[None] for x in (frames, counts))
    batch, _, classes = log_probs.shape
    for what, lengths in ("input_lengths", frames), ("target_lengths", counts):
        if lengths.shape != (batch,):
            raise ValueError(
                f"{what} of shape {lengths.shape} do not fit log_probs of shape {log_probs.shape}, "
                "which is (batch, length, classes)"
            )
    if labels.ndim != 1 and labels.shape[:-1] != (batch,):
        raise ValueError(f"targets of shape {labels.shape} do not fit a batch of {batch}")
    if not 0 <= (blank := integer("blank", blank)) < classes:
        raise ValueError(f"blank {blank} is not one of {classes} classes")
    losses = _CTC(log_probs, labels, frames, counts, blank)
    if zero_infinity:
        losses = where(losses == inf, 0, losses)
    if reduction == "mean":
        losses = losses / maximum(counts, 1).astype(losses.dtype)
    return reduced(name, losses[0] if is_single else losses, reduction)
