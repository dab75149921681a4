"""The rules for linear algebra. For a singular matrix, PyTorch gives its own result or error."""

import functools
import math
from typing import Any

from .... import linalg, ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ..aten_rules import require, require_range, rule
from .elementwise import scaled

rule("vdot")(ops.matmul)
rule("trace", takes="numbers")(ops.trace)
rule("linalg_cross", "result")(lambda a, b, axis: linalg.cross(a, b, axis=axis))


def _added_to(x: Tensor, product: Tensor, beta: float, alpha: float) -> Any:
    require(beta != 0 and alpha != 0, "a factor of zero")  # which hides that side's NaNs
    return scaled(product, alpha) + scaled(x, beta)


rule("addmv")(lambda x, matrix, vector, *factors: _added_to(x, matrix @ vector, *factors))
rule("addr")(lambda x, a, b, *factors: _added_to(x, ops.outer(a, b), *factors))


_factorizing = functools.partial(rule, bfloat16=False)
_factorizing("linalg_inv inverse")(linalg.inv)
_factorizing("linalg_cholesky")(lambda x, upper: linalg.cholesky(x, upper=upper))


@_factorizing("linalg_matrix_power matrix_power")
def _matrix_power(x: Tensor, power: int) -> Tensor:
    require(power != 0, "the power 0")  # whose gradient is zero, and not missing
    return linalg.matrix_power(x, power)


@_factorizing("linalg_slogdet slogdet")
def _slogdet(x: Tensor) -> list[Tensor]:
    sign, logarithm = linalg.slogdet(x)
    if is_differentiated(x):
        require_range(ops.all(ops.isfinite(logarithm)), 1, 1)
        linalg.inv(x.mT)  # the gradient needs this, and must not be the first to fail
    # In PyTorch the sign too requires a gradient, which is zero.
    return [ops.where(True, ops.stop_gradient(sign), logarithm), logarithm]


@_factorizing("linalg_det det")
def _det(x: Tensor) -> Tensor:
    """As in PyTorch, the gradient is the determinant times that of its logarithm."""
    determinant = linalg.det(ops.stop_gradient(x))
    if not is_differentiated(x):
        return determinant
    _, logarithm = _slogdet(x)
    return determinant * ops.exp(logarithm - ops.stop_gradient(logarithm))


@_factorizing("logdet")
def _logdet(x: Tensor) -> Tensor:
    sign, logarithm = _slogdet(x)
    return ops.where(sign == -1, math.nan, logarithm)


@_factorizing("linalg_solve")
def _solve(a: Tensor, b: Tensor, left: bool) -> Tensor:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        require(left, "vectors on the left")
        return linalg.solve(a, b[..., None])[..., 0]
    return linalg.solve(a, b) if left else linalg.solve(a.mT, b.mT).mT


@_factorizing("linalg_solve_triangular")
def _solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, has_ones: bool) -> Tensor:
    require(b.ndim > 1, "a vector")
    a = ops.where(ops.eye(a.shape[-1], dtype=bool), 1, a) if has_ones else a
    if left:
        return linalg.solve_triangular(a, b, lower=not upper)
    return linalg.solve_triangular(a.mT, b.mT, lower=upper).mT
