"""The ops behind `hotgrad.linalg` that have kernels: Cholesky, solves and inverses.

The inputs of each have the same number of axes, of which any number may be a batch.
"""

import math
from collections.abc import Sequence
from typing import Any

from ...core.batching import Attrs, Batch, with_leading_axis
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.tensor import Tensor
from ...kernels.launchers import linalg as _linalg
from ..basic import RESHAPE
from ..shape.diagonals import tril, triu
from ..shape.manipulation import moveaxis
from .matrix_products import MATMUL


def mirror_lower(x: Tensor) -> Tensor:
    """The symmetric matrix that has the lower triangle of `x`."""
    return tril(x) + tril(x, -1).mT


def _part_of(x: Tensor, part: str) -> Tensor:
    return tril(x) if part == "lower" else triu(x) if part == "upper" else x


def _with_equal_ranks(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """The rule for vmap of an op that broadcasts batches of matrices, but only of one rank."""
    rank = max(x.ndim for x in inputs)
    aligned = [batch.aligned(x, rank) for x in inputs]
    return op(*(x[(None,) * (rank + 1 - x.ndim)] for x in aligned), **attrs)


# The "whole" of the square matrix -(a @ b), or only its "lower" or "upper" triangle. The gradient
# of a solve by its matrix is one such launch.
MINUS_PRODUCT = Op(
    "minus_product",
    _linalg.minus_product,
    "a b",
    "part",
    label="matmul",
    vjp=[
        lambda g, b, part: -MATMUL(_part_of(g, part), b.mT),
        lambda g, a, part: -MATMUL(a.mT, _part_of(g, part)),
    ],
    jvp="multilinear",
    decomposition=lambda a, b, part: _part_of(-MATMUL(a, b), part),
    module=__name__,
    batch=_with_equal_ranks,
)


def _side_by_side(x: Tensor) -> Tensor:
    """The columns of all the matrices of a batch, as one matrix."""
    columns = math.prod(x.shape[:-2]) * x.shape[-1]
    return RESHAPE(moveaxis(x, -2, 0), (*[1] * (x.ndim - 2), x.shape[-2], columns))


def _matrix_gradient(a: Tensor, b_gradient: Tensor, solution: Tensor, part: str) -> Tensor:
    if math.prod(a.shape[:-2]) == 1 < math.prod(solution.shape[:-2]):
        # The product then sums over the batch, in place of making a matrix for each member.
        b_gradient, solution = _side_by_side(b_gradient), _side_by_side(solution)
    return MINUS_PRODUCT(b_gradient, solution.mT, part)


def _solve_triangular_backward(
    g: Tensor, needs: Sequence[bool], a: Tensor, out: Tensor, lower: bool
) -> list[Tensor | None]:
    by_b = SOLVE_TRIANGULAR(a.mT, g, not lower)
    part = "lower" if lower else "upper"
    return [_matrix_gradient(a, by_b, out, part) if needs[0] else None, by_b]


def _solve_backward(
    g: Tensor, needs: Sequence[bool], a: Tensor, out: Tensor
) -> list[Tensor | None]:
    by_b = SOLVE(a.mT, g)
    return [_matrix_gradient(a, by_b, out, "whole") if needs[0] else None, by_b]


SOLVE_TRIANGULAR: Op = Op(
    "solve_triangular",
    _linalg.solve_triangular,
    "a b",
    "lower",
    backward=_solve_triangular_backward,
    can_fail=True,
    module=__name__,
    batch=_with_equal_ranks,
)
SOLVE: Op = Op(
    "solve",
    _linalg.solve,
    "a b",
    backward=_solve_backward,
    can_fail=True,
    module=__name__,
    batch=_with_equal_ranks,
)
# `caller` is what its error names, since the gradients of determinants use it too.
INVERSE = Op(
    "inv",
    _linalg.inverse,
    "x",
    "caller",
    vjp=[lambda g, out: MINUS_PRODUCT(MATMUL(out.mT, g), out.mT, "whole")],
    can_fail=True,
    module=__name__,
    batch=with_leading_axis,
)


def _cholesky_grad_in_ops(g: Tensor, factor: Tensor) -> Tensor:
    upper = factor.mT
    middle = mirror_lower(MATMUL(upper, tril(g))) / 2
    return SOLVE_TRIANGULAR(upper, SOLVE_TRIANGULAR(upper, middle, False).mT, False)


# Its kernel skips the zeros of the triangles, and so does a sixth of its decomposition's work.
_CHOLESKY_GRAD = Op(
    "cholesky_grad",
    _linalg.cholesky_grad,
    "g factor",
    vjp=BY_DECOMPOSITION,
    decomposition=_cholesky_grad_in_ops,
    module=__name__,
    batch=with_leading_axis,
)
CHOLESKY = Op(
    "cholesky",
    _linalg.cholesky,
    vjp=[lambda g, out: _CHOLESKY_GRAD(g, out)],
    can_fail=True,
    module=__name__,
    batch=with_leading_axis,
)
