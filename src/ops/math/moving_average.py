"""The formulas of `optim.EMA`, which uses Kahan's compensated summation."""

from __future__ import annotations

from ...core.tensor import Tensor
from ..formulas import formula, inlined
from .logic import where


@formula(cost=1, vjp=[None, None, None])
def SCALED_DIFFERENCE(a: Tensor, b: Tensor, factor: Tensor) -> Tensor:
    return (a - b) * factor


@inlined
def _with_residual(total: Tensor, residual: Tensor, step: Tensor) -> Tensor:
    """A residual large enough to change the total is stale: the total has been assigned to."""
    return step + where(total + residual == total, residual, 0)


@formula(cost=1, vjp=[None, None, None])
def COMPENSATED_SUM(total: Tensor, residual: Tensor, step: Tensor) -> Tensor:
    return total + _with_residual(total, residual, step)


@formula(cost=1, vjp=[None, None, None])
def COMPENSATED_RESIDUAL(total: Tensor, residual: Tensor, step: Tensor) -> Tensor:
    """The rounding error of `COMPENSATED_SUM` of the same operands."""
    whole = _with_residual(total, residual, step)
    return whole - (total + whole - total)
