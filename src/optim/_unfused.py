"""An optimiser's step in ordinary ops, for a device that has no kernel for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from ..core.tensor import Tensor
from ..ops.nn.embedding import RowSparse


def _stepped(
    rule: str, options: Tensor, count: Tensor, weight: Tensor, grad: Tensor, moments: list[Any]
) -> list[Any]:
    """The new weight, and its three moments, of which any may be None."""

    def rate(value: Tensor) -> Tensor:
        return value.astype(weight.dtype)

    def blend(moment: Tensor, keep: Tensor, value: Tensor, take: Tensor | None = None) -> Tensor:
        return moment * rate(keep) + value * rate(1 - keep if take is None else take)

    # SGD has its dampening in place of `square_rate`. The extra moment is AMSGrad's largest mean
    # square, or a centered RMSprop's mean gradient.
    lr, decay, momentum_rate, square_rate, eps = options
    momentum, mean_square, extra = moments
    if rule == "adamw":
        weight = weight * rate(1 - lr * decay)
    else:
        grad = ops.where(decay == 0, grad, grad + weight * rate(decay))
    move = grad
    if mean_square is not None:
        square = mean_square = blend(mean_square, square_rate, grad * grad)
    if rule in ("adam", "adamw"):
        momentum = blend(momentum, momentum_rate, grad)
        if extra is not None:
            square = extra = ops.maximum(extra, mean_square)
        move = momentum / (ops.sqrt(square) * rate(ops.rsqrt(1 - square_rate**count)) + rate(eps))
        return [weight - move * rate(lr / (1 - momentum_rate**count)), momentum, mean_square, extra]
    if rule == "rmsprop":
        if extra is not None:
            extra = blend(extra, square_rate, grad)
            square = ops.maximum(square - extra * extra, 0)
        move = grad / (ops.sqrt(square) + rate(eps))
    if momentum is not None:
        dampened = (count > 1) & (rule != "rmsprop")
        move = momentum = blend(
            momentum, momentum_rate, move, ops.where(dampened, 1 - square_rate, 1)
        )
        move = move * rate(momentum_rate) + grad if rule == "nesterov" else move
    return [weight - move * rate(lr), momentum, mean_square, extra]


def step_in_ops(variables: Sequence[Tensor], inputs: Sequence[Tensor], groups: Any) -> list[Tensor]:
    """The new values of the Variables that `optimizer_step` changes."""
    held, given = iter(variables[1:]), iter(inputs[1:])
    ticks = np.zeros(variables[0].size, np.int64)
    ticks[[0, *(index for _, _, members in groups for index, _ in members)]] = 1
    counts = variables[0] + ticks
    results = [counts]
    for group, (rule, names, members) in enumerate(groups):
        for index, sparse in members:
            weight, grad = next(held), next(given)
            old = [weight, *(name and next(held) for name in names)]
            if sparse:
                ids = next(given)
                grad = RowSparse(weight, ids, grad)._dense()
                touched = RowSparse(weight[:, :1], ids, ops.ones((ids.size, 1)))._dense() > 0
            new = _stepped(rule, inputs[0][group], counts[index], weight, grad, old[1:])
            for before, after in zip(old, new, strict=True):
                if before is not None:
                    results.append(ops.where(touched, after, before) if sparse else after)
    return results
