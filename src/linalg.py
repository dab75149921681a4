"""Linear algebra on batches of matrices: the Array API's extension, and `solve_triangular`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from . import ops
from ._public import export_functions, publish
from .core.dispatch import IDENTITY, is_differentiated
from .core.promotion import as_dtype, as_float, as_tensor, promote, promote_floats
from .core.tensor import Tensor
from .core.typing import Axis, Shape, Sizes, TensorLike
from .kernels.arrays.array import normalize_axis
from .ops.arguments import integer, named
from .ops.basic import RESHAPE
from .ops.linalg.determinants import DET, SLOGDET
from .ops.linalg.factorizations import EIGH, EIGVALSH, PINV, QR, SVD, SVDVALS
from .ops.linalg.linear_systems import CHOLESKY, INVERSE, SOLVE, SOLVE_TRIANGULAR
from .ops.math.logic import CHECK_RANGE
from .ops.math.variance import zoomed
from .ops.precision import rounded_once
from .ops.remembering import remembered
from .ops.shape.diagonals import diagonal_of, matrices
from .ops.shape.manipulation import with_axes


class EighResult(NamedTuple):
    """Eigenvalues in ascending order, and an eigenvector in each column."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """Orthonormal columns, and an upper triangle."""

    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    """The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    """Left vectors in columns, singular values in descending order, and right vectors in rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _square(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"expected square matrices, not shape {x.shape}")
    return x


def _flag(what: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


@remembered
def _broadcasts(one: Sizes, other: Sizes) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(one[::-1], other[::-1], strict=False))


# Solves and determinants


def _system(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The two sides of `a @ x = b`, as matrices with the same number of axes."""
    columns = RESHAPE(b, (b.size, 1)) if b.ndim == 1 else b
    size, count = _square(a).shape[-1], max(a.ndim, b.ndim)
    if not b.ndim or columns.shape[-2] != size or not _broadcasts(a.shape[:-2], b.shape[:-2]):
        raise ValueError(f"matrices of shape {a.shape} do not fit a right side of shape {b.shape}")
    return with_axes(a, count), with_axes(columns, count)


@named
def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`. That is a vector only if it has exactly one axis."""
    a, b = promote_floats("solve", x1, x2)
    x = SOLVE(*_system(a, b))
    return RESHAPE(x, x.shape[:-1]) if b.ndim == 1 else x


@named
def solve_triangular(a: TensorLike, b: TensorLike, *, lower: bool = False) -> Tensor:
    """`solve`, for the upper or the lower triangle of `a`. The rest of `a` is ignored."""
    a, b = promote_floats("solve_triangular", a, b)
    x = SOLVE_TRIANGULAR(*_system(a, b), _flag("lower", lower))
    return RESHAPE(x, x.shape[:-1]) if b.ndim == 1 else x


@named
def inv(x: TensorLike, /) -> Tensor:
    """The inverse of each matrix."""
    return INVERSE(_square(as_float("inv", x)), "inv")


@named
def det(x: TensorLike, /) -> Tensor:
    """The determinant of each matrix."""
    return DET(_square(as_float("det", x)))


@named
def slogdet(x: TensorLike, /) -> SlogdetResult:
    """The `sign` of each determinant, and `logabsdet`, the logarithm of its absolute value."""
    return SlogdetResult(*SLOGDET(_square(as_float("slogdet", x))))


# Factorisations


@named
def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` for which `L @ L.mT` is `x`, or with `upper` its transpose.

    `x` is taken to be symmetric, so only that same triangle of it is read.
    """
    x = _square(as_float("cholesky", x))
    return CHOLESKY(x.mT).mT if _flag("upper", upper) else CHOLESKY(x)


@named
def eigh(x: TensorLike, /) -> EighResult:
    """The ascending `eigenvalues` of symmetric matrices, and their `eigenvectors` as columns.

    Only the lower triangle is read.
    """
    x = _square(as_float("eigh", x))
    return EighResult(*EIGH(x, is_differentiated(x)))


@named
def eigvalsh(x: TensorLike, /) -> Tensor:
    """The eigenvalues that `eigh` gives."""
    return EIGVALSH(_square(as_float("eigvalsh", x)))


@named
def qr(x: TensorLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Orthonormal columns `Q` and an upper triangle `R`, whose product is `x`."""
    if not isinstance(mode, str) or mode not in ("reduced", "complete"):
        raise ValueError(f"mode must be 'reduced' or 'complete', not {mode!r}")
    return QRResult(*QR(matrices(as_float("qr", x)), mode))


@named
def svd(x: TensorLike, /, *, full_matrices: bool = True) -> SVDResult:
    """`U`, the descending singular values `S`, and `Vh`. Unless full, `x` is `U * S @ Vh`."""
    x = matrices(as_float("svd", x))
    return SVDResult(*SVD(x, _flag("full_matrices", full_matrices), is_differentiated(x)))


@named
def svdvals(x: TensorLike, /) -> Tensor:
    """The singular values that `svd` gives."""
    return SVDVALS(matrices(as_float("svdvals", x)))


def _tolerances(x: Tensor, rtol: TensorLike | None) -> Tensor:
    """One for each matrix."""
    if rtol is None:
        rtol = max(x.shape[-2:]) * np.finfo(x.dtype).eps.item()
    given, batch = promote_floats("rtol", x, rtol)[1].astype(x.dtype), x.shape[:-2]
    if given.ndim > len(batch) or any(
        own not in (1, size) for own, size in zip(given.shape[::-1], batch[::-1], strict=False)
    ):
        raise ValueError(f"rtol of shape {given.shape} does not fit matrices of shape {x.shape}")
    return ops.broadcast_to(given, batch)


@named
@rounded_once
def pinv(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero.

    By default `rtol` is the dtype's epsilon times the longer side.
    """
    x = matrices(as_float("pinv", x))
    return PINV(x, _tolerances(x, rtol))


@named
@rounded_once
def matrix_rank(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest. Its default is that of `pinv`."""
    x = matrices(as_float("matrix_rank", x))
    tolerances, x = _tolerances(x, rtol), ops.stop_gradient(x)
    largest = np.finfo(x.dtype).max.item()
    CHECK_RANGE(x, -largest, largest, "matrix_rank", "the elements must be finite")
    values = SVDVALS(zoomed(x, (x.ndim - 2, x.ndim - 1), False).distances)
    return ops.sum(values > values[..., :1] * tolerances[..., None], -1)


# Products


@named
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product, as `hotgrad.matmul` gives it."""
    return ops.matmul(x1, x2)


@named
def tensordot(x1: TensorLike, x2: TensorLike, /, *, axes: int | Sequence[Shape] = 2) -> Tensor:
    """Sums of products over pairs of axes, as `hotgrad.tensordot` gives them."""
    return ops.tensordot(x1, x2, axes)


@named
def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix of the products of two vectors' elements."""
    a, b = promote("outer", x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"expected two vectors, not shapes {a.shape} and {b.shape}")
    return ops.outer(a, b)


def _vectors(x1: TensorLike, x2: TensorLike, axis: int) -> tuple[Tensor, Tensor]:
    """Both, with that axis moved to the end."""
    given = promote("vectors", x1, x2)
    a, b = (ops.moveaxis(x, normalize_axis("vectors", axis, x.ndim), -1) for x in given)
    if a.shape[-1] != b.shape[-1] or not _broadcasts(a.shape, b.shape):
        raise ValueError(f"shapes {given[0].shape} and {given[1].shape} do not fit on axis {axis}")
    return a, b


@named
def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The inner products of the vectors along an axis. The other axes broadcast."""
    a, b = _vectors(x1, x2, axis)
    return ops.matmul(a[..., None, :], b[..., None])[..., 0, 0]


@named
@rounded_once
def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three elements along an axis."""
    a, b = _vectors(x1, x2, axis)
    if a.shape[-1] != 3:
        raise ValueError(f"the vectors must have 3 elements, not {a.shape[-1]}")
    pairs = (1, 2), (2, 0), (0, 1)
    return ops.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], axis)


@named
@rounded_once
def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """The product of `n` copies of each matrix, or for a negative `n`, of its inverse."""
    x, n = _square(as_tensor("matrix_power", x)), integer("n", n)
    if n == 0:
        return ops.broadcast_to(ops.eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape)
    base = INVERSE(as_float("matrix_power", x), "matrix_power") if n < 0 else x
    power = IDENTITY(base)  # a value, even of a Variable
    for digit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if digit == "1" else power @ power
    return power


# Parts and norms


@named
def matrix_transpose(x: TensorLike, /) -> Tensor:
    """Swap the last two axes."""
    return matrices(as_tensor("matrix_transpose", x)).mT


@named
def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix that lies `offset` above the main one."""
    return diagonal_of(matrices(as_tensor("diagonal", x)), integer("offset", offset))


@named
def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of each matrix's `diagonal`, whose elements are first converted to any `dtype`."""
    elements = diagonal(x, offset=offset)
    if dtype is None:
        return ops.sum(elements, -1)
    dtype = as_dtype("trace", dtype)
    return ops.sum(elements.astype(dtype), -1).astype(dtype)


@named
def vector_norm(
    x: TensorLike, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The norm of the elements along the given axes, as `hotgrad.norm` gives it."""
    return ops.norm(x, axis, keepdims, ord=ord)


@named
@rounded_once
def matrix_norm(
    x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Tensor:
    """The norm of each matrix, of order "fro", "nuc", 1, -1, 2, -2, inf or -inf."""
    x, keepdims = matrices(as_float("matrix_norm", x)), _flag("keepdims", keepdims)
    orders = None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf
    if getattr(ord, "ndim", 0) or ord not in orders:
        raise ValueError(f"ord must be one of {orders}, not {ord!r}")
    if ord is None or ord == "fro" or 0 in x.shape[-2:]:
        norms = ops.norm(x, (-2, -1))
    elif ord == "nuc":
        norms = ops.sum(SVDVALS(x), -1)
    elif abs(ord) == 2:
        norms = SVDVALS(x)[..., 0 if ord > 0 else -1]
    else:
        sums = ops.sum(abs(x), -2 if abs(ord) == 1 else -1)
        norms = ops.max(sums, -1) if ord > 0 else ops.min(sums, -1)
    return RESHAPE(norms, (*norms.shape, 1, 1)) if keepdims else norms


export_functions(globals())
publish(globals())
