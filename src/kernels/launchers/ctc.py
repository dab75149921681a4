"""The CTC loss and its gradient on arrays.

An alignment of `n` labels goes through `n + 1` blanks, with the labels between them. Each of these
is a state. There are three kernels, which all take the same operands:

1. `check_alignments` checks the lengths and the labels. It gives each sequence a span: where its
   labels start in the targets, how many there are, and its number of frames.
2. `sum_alignments` walks through the frames, with the log-probability of being in each state. The
   largest is taken off at every frame, so that float32 stays accurate in a long sequence. For the
   gradient it also walks backward, and keeps the states of every frame.
3. `share_alignments` joins the two walks, frame by frame, into the gradient.

In each direction, a sequence has its own rows of `paths`, of `n + MARGIN` elements. The first
`STATE_ROWS` are for the walk itself. Then each frame has one for blanks and one for labels.
"""

import numpy as np

from ..arrays.array import Array, empty, scalar
from ..arrays.launch import Kernel
from .elementwise import cast, contiguous

MARGIN, STATE_ROWS = 18, 4
BAD_INPUT_LENGTH, BAD_TARGET_LENGTH, BAD_TOTAL, BAD_LABEL, BLANK_LABEL = range(5)
_NAME = "ctc_loss"


def _explain(name: str, kind: int, value: int, bound: int, _: int) -> Exception:
    reasons = (
        f"an input length must be from 0 to {bound}, not {value}",
        f"a target length must be from 0 to {bound}, not {value}",
        f"the target lengths add up to {value}, but there are {bound} labels",
        f"label {value} is out of range for {bound} classes",
        f"a target has the label {value}, which is the blank",
    )
    return (IndexError if kind == BAD_LABEL else ValueError)(f"{name}: {reasons[kind]}")


_CHECK = Kernel("ctc", "check_alignments", explain=_explain)
_SUM, _SHARE = Kernel("ctc", "sum_alignments"), Kernel("ctc", "share_alignments")


def _run(
    log_probs: Array,
    integers: tuple[Array, Array, Array],
    blank: int,
    upstream: Array | None = None,
    grad: Array | None = None,
) -> Array:
    (batch, frames, _), dtype, labels = log_probs.shape, log_probs.dtype, integers[0].size
    losses = empty((batch,), dtype)
    if not batch:
        if labels:
            raise _explain(_NAME, BAD_TOTAL, 0, labels, 0)
        return losses
    directions, rows = (1, STATE_ROWS) if grad is None else (2, STATE_ROWS + 2 * frames)
    spans = empty((batch, 3), np.int64)
    paths = empty((directions, labels + batch * MARGIN, rows), dtype)
    given = [contiguous(cast(x, np.int64)) for x in integers]
    operands = log_probs, *given, scalar(blank, np.int64), spans, paths, losses, upstream, grad
    for kernel in (_CHECK, _SUM) if grad is None else (_CHECK, _SUM, _SHARE):
        kernel(*operands, op_name=_NAME)
    return losses


def ctc(
    log_probs: Array, targets: Array, input_lengths: Array, target_lengths: Array, blank: int
) -> Array:
    """Each sequence's loss. It is NaN if a log-probability that counts is NaN or plus infinity."""
    return _run(log_probs, (targets, input_lengths, target_lengths), blank)


def ctc_grad(
    g: Array,
    log_probs: Array,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    blank: int,
) -> Array:
    """The frames of a loss that is not finite get NaN, unless its `g` is zero."""
    grad = empty(log_probs.shape, log_probs.dtype)
    if grad.size:
        _run(log_probs, (targets, input_lengths, target_lengths), blank, contiguous(g), grad)
    return grad
