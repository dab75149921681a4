"""Cholesky, solves and determinants on arrays.

The caller has checked the matrices' shapes, and given all operands the same number of axes.
"""

from collections.abc import Sequence

import numpy as np

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .microkernels import plain

# Up to this size a matrix is factored by the launch that uses its factors, in scratch space.
_SMALL = 16


def _which(number: int, count: int) -> str:
    return "the matrix" if count == 1 else f"matrix {number} of the batch of {count}"


def _singular(name: str, number: int, pivot: int, count: int, _: int) -> Exception:
    return np.linalg.LinAlgError(
        f"{name}: {_which(number, count)} is singular, since the pivot of column {pivot} is zero"
    )


def _not_definite(name: str, number: int, pivot: int, count: int, _: int) -> Exception:
    return np.linalg.LinAlgError(
        f"{name}: {_which(number, count)} is not positive definite, since the pivot of column "
        f"{pivot} is not positive"
    )


_CHOLESKY = Kernel("linalg", "cholesky", explain=_not_definite)
_CHOLESKY_GRAD = Kernel("linalg", "cholesky_grad")
_SOLVE_LOWER = Kernel("linalg", "solve_lower", explain=_singular)
_SOLVE_UPPER = Kernel("linalg", "solve_upper", explain=_singular)
_FACTOR = Kernel("linalg", "factor")
_SOLVE = Kernel("linalg", "solve", explain=_singular)
_DETERMINANT = Kernel("linalg", "determinant")
_COFACTORS = Kernel("linalg", "cofactors")
_MINUS_PRODUCT = {
    part: Kernel("linalg", f"minus_{part}_product") for part in ("whole", "lower", "upper")
}


def _batch(a: Array, b: Array) -> Sequence[int]:
    ours, theirs = a.shape[:-2], b.shape[:-2]
    if len(ours) != len(theirs):
        raise ValueError(f"shapes {a.shape} and {b.shape} must have the same number of axes")
    return ours if ours == theirs else np.broadcast_shapes(ours, theirs)


def _launch(kernel: Kernel, name: str, out: Array, a: Array, b: Array | None) -> None:
    kernel(out, a, b, op_name=name, microkernel=plain(a.dtype).address)


def _run(kernel: Kernel, name: str, shape: Sequence[int], a: Array, b: Array | None) -> Array:
    out = empty(shape, a.dtype)
    if out.size:
        _launch(kernel, name, out, a, b)
    return out


def cholesky(x: Array) -> Array:
    return _run(_CHOLESKY, "cholesky", x.shape, x, None)


def cholesky_grad(g: Array, factor: Array) -> Array:
    return _run(_CHOLESKY_GRAD, "cholesky_grad", (*_batch(g, factor), *g.shape[-2:]), factor, g)


def solve_triangular(a: Array, b: Array, lower: bool) -> Array:
    kernel = _SOLVE_LOWER if lower else _SOLVE_UPPER
    return _run(kernel, "solve_triangular", (*_batch(a, b), *b.shape[-2:]), a, b)


def minus_product(a: Array, b: Array, part: str) -> Array:
    return _run(_MINUS_PRODUCT[part], "matmul", (*_batch(a, b), a.shape[-2], b.shape[-1]), a, b)


def _factored_if_large(a: Array, name: str) -> Array:
    """A matrix that is repeated along the batch is factored once."""
    size = a.shape[-1]
    if size <= _SMALL:
        return a
    steps = zip(a.shape[:-2], a.strides, strict=False)
    batch = [count if step else min(count, 1) for count, step in steps]
    distinct = a.view((*batch, size, size), a.strides)
    return _run(_FACTOR, name, (*batch, size + 1, size), distinct, None)


def solve(a: Array, b: Array) -> Array:
    return _run(_SOLVE, "solve", (*_batch(a, b), *b.shape[-2:]), _factored_if_large(a, "solve"), b)


def inverse(x: Array, name: str) -> Array:
    return _run(_SOLVE, name, x.shape, _factored_if_large(x, name), None)


def _as_matrices(numbers: Array) -> Array:
    return numbers.view((*numbers.shape, 1, 1), (*numbers.strides, 1, 1))


def determinant(x: Array) -> Array:
    out = empty(x.shape[:-2], x.dtype)
    if out.size:
        _launch(_DETERMINANT, "det", _as_matrices(out), _factored_if_large(x, "det"), None)
    return out


def cofactors(x: Array) -> Array:
    return _run(_COFACTORS, "det", x.shape, _factored_if_large(x, "det"), None)


def sign_and_log_determinant(x: Array) -> tuple[Array, Array]:
    sign, logarithm = empty(x.shape[:-2], x.dtype), empty(x.shape[:-2], x.dtype)
    if sign.size:
        factored = _factored_if_large(x, "slogdet")
        _launch(_DETERMINANT, "slogdet", _as_matrices(logarithm), factored, _as_matrices(sign))
    return sign, logarithm
