"""Keeping a product with odd sizes, such as a vocabulary of 50,257, on the tensor cores.

They need both the steps and the sizes in multiples of eight. An operand with other steps is copied,
and the product is cut into a large body with such sizes and a thin rest along each odd axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import DTypeLike

from ..arrays.array import Array, empty, matrix_transpose
from ..launchers.views import narrow
from .runtime.costs import Work, bytes_of
from .runtime.cublas import ALIGNED


def with_aligned_rows(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """A new array, with a gap after each row if its length is odd."""
    padded = empty((*shape[:-1], shape[-1] + -shape[-1] % ALIGNED), dtype)
    return narrow(padded, len(shape) - 1, 0, shape[-1])


def aligned_like(x: Array, dtype: DTypeLike) -> Array:
    if abs(x.strides[-2]) >= abs(x.strides[-1]):
        return with_aligned_rows(x.shape, dtype)
    return matrix_transpose(with_aligned_rows(matrix_transpose(x).shape, dtype))


def lies_aligned(x: Array) -> bool:
    steps = [step for size, step in zip(x.shape, x.strides, strict=True) if size > 1 and step != 1]
    return 1 in x.strides[-2:] and not (x.start % 16 or any(n % ALIGNED or n < 0 for n in steps))


def repays_aligning(out: Array, a: Array, b: Array) -> bool:
    """Whether the tensor cores save more time than the copies and the thin products take."""
    rows = out.size // max(out.shape[-1], 1) if b.ndim == 2 else out.shape[-2]
    sizes = rows, *b.shape[:-3:-1]
    if not out.size or min(sizes) < ALIGNED:
        return False
    # A thin product goes over the operand that lacks its axis.
    thin = [x for x, size in zip((b, a, out), sizes, strict=True) if size % ALIGNED]
    extra = [Work("thin", bytes_of(x) * (2 if x is out else 1)) for x in thin]
    extra += [Work("copy", 2 * bytes_of(x)) for x in (out, a, b) if not lies_aligned(x)]
    fast, slow = (
        Work("product", bytes_of(out, a, b), 2 * out.size * a.shape[-1], unit)
        for unit in ("product, bfloat16", "product, bfloat16, unaligned")
    )
    return bool(extra) and sum(work.seconds for work in (fast, *extra)) < slow.seconds


def cut(x: Array, axis: int) -> tuple[Array, Array]:
    """The aligned body and the rest, along an axis that is counted from the end."""
    size, axis = x.shape[axis], x.ndim + axis
    body = size - size % ALIGNED
    return narrow(x, axis, 0, body), narrow(x, axis, body, size)


def aligned_parts(
    out: Array, a: Array, b: Array, adding: bool
) -> list[tuple[Array, Array, Array, bool]]:
    """The products that make up this one, in order, each with the same four arguments."""
    (out, last_rows), (a, rest) = cut(out, -2), cut(a, -2)
    edges = [(last_rows, rest, b, adding)]
    (out, last_columns), (b, rest) = cut(out, -1), cut(b, -1)
    edges += [(last_columns, a, rest, adding)]
    (a, last_of_a), (b, last_of_b) = cut(a, -1), cut(b, -2)
    parts = (out, a, b, adding), (out, last_of_a, last_of_b, True), *edges
    return [part for part in parts if part[0].size and part[1].size]
