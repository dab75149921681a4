"""An optimiser's step in ordinary ops, for a device that has no kernel for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from ..core.tensor import Tensor
from ..ops.lookup import RowSparse


def _stepped(
    rule: str, options: Tensor, count: Tensor, weight: Tensor, grad: Tensor, moments: list[Any]
) -> list[Any]:
    """The new weight, and its three moments, of which any may be None."""

    def rate(value: Tensor) -> Tensor:
        return value.astype(weight.dtype)

    def blend(moment: Tensor, keep: Tensor, value: Tensor, take: Any) -> Tensor:
        return moment * rate(keep) + value * rate(1 - keep if take is None else take)

    (lr, decay, first_rate, second_rate, eps), (first, second, third) = options, moments
    if rule == "adamw":
        weight = weight * rate(1 - lr * decay)
    else:
        grad = ops.where(decay == 0, grad, grad + weight * rate(decay))
    move = grad
    if second is not None:
        square = second = blend(second, second_rate, grad * grad, None)
    if rule in ("adam", "adamw"):
        first = blend(first, first_rate, grad, None)
        if third is not None:
            square = third = ops.maximum(third, second)
        move = first / (ops.sqrt(square) * rate(ops.rsqrt(1 - second_rate**count)) + rate(eps))
        return [weight - move * rate(lr / (1 - first_rate**count)), first, second, third]
    if rule == "rmsprop":
        if third is not None:
            third = blend(third, second_rate, grad, None)
            square = ops.maximum(square - third * third, 0)
        move = grad / (ops.sqrt(square) + rate(eps))
    if first is not None:
        dampened = (count > 1) & (rule != "rmsprop")
        move = first = blend(first, first_rate, move, ops.where(dampened, 1 - second_rate, 1))
        move = move * rate(first_rate) + grad if rule == "nesterov" else move
    return [weight - move * rate(lr), first, second, third]


def step_in_ops(variables: Sequence[Tensor], inputs: Sequence[Tensor], groups: Any) -> list[Tensor]:
    """The new values of the Variables that `optimizer_step` changes."""
    held, given = iter(variables[1:]), iter(inputs[1:])
    ticks = np.zeros(variables[0].size, np.int64)
    ticks[[0, *(place for _, _, members in groups for place, _ in members)]] = 1
    counts = variables[0] + ticks
    results = [counts]
    for group, (rule, names, members) in enumerate(groups):
        for place, sparse in members:
            weight, grad = next(held), next(given)
            old = [weight, *(name and next(held) for name in names)]
            if sparse:
                ids = next(given)
                grad = RowSparse(weight, ids, grad)._dense()
                touched = RowSparse(weight[:, :1], ids, ops.ones((ids.size, 1)))._dense() > 0
            new = _stepped(rule, inputs[0][group], counts[place], weight, grad, old[1:])
            for before, after in zip(old, new, strict=True):
                if before is not None:
                    results.append(ops.where(touched, after, before) if sparse else after)
    return results
