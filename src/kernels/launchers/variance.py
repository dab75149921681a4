"""Variances, standard deviations and norms of arrays, however large or small the elements are."""

import math
from typing import NamedTuple

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import Formula
from .reductions import squares, total
from .views import reshape, subscript

_FINISH = Kernel("variance", "finish")
_NEGATIVE, _MULTIPLY_ADD = Formula("negative", 1), Formula("multiply_add", 3)
_DIVIDE, _DIVIDE_SAFELY = Formula("divide", 2), Formula("div_no_nan", 2)
_CENTERED_PRODUCT = Formula("var_grad", 3, "centered_product")


class Scaling(NamedTuple):
    """An element is standardised by `(x * zoom - center - residual) / deviation`.

    The zoom is a power of two, and the residual is the rounding error of the center. They are one
    and zero unless the elements are extreme. Ops pass the four on as the rows of one array.
    """

    zoom: Array
    center: Array
    residual: Array
    deviation: Array


def scaling_from(rows: Array) -> Scaling:
    return Scaling(*[subscript(rows, (row,)) for row in range(len(Scaling._fields))])


def _bits(axes: tuple[int, ...]) -> int:
    return sum(1 << axis for axis in axes)


def norm(x: Array, axes: tuple[int, ...], keepdims: bool, shrink: float) -> Array:
    """The Euclidean norm, times a power of two."""
    quick = squares(x, None, axes, keepdims, shrink**-2)
    out = empty(quick.shape, x.dtype)
    _FINISH(
        out,
        None,
        x,
        quick,
        None,
        axes=_bits(axes),
        takes_root=True,
        divisor=shrink**-2,
        eps=0,
        op_name="norm",
    )
    return out


def spread(
    x: Array, axes: tuple[int, ...], keepdims: bool, divisor: float, root: bool, eps: float = 0
) -> tuple[Array, Array]:
    """The variance or its root, and the rows of a Scaling, whose deviation includes `eps`."""
    shape = x.shape
    mean = total(x, axes, False, math.prod([shape[axis] for axis in axes]))
    quick = squares(x, mean, axes, keepdims, divisor)
    out, rows = empty(quick.shape, x.dtype), empty((len(Scaling._fields), quick.size), x.dtype)
    operands = out, rows, x, quick, mean
    _FINISH(*operands, axes=_bits(axes), takes_root=root, divisor=divisor, eps=eps, op_name="var")
    return out, rows


def spread_grad(g: Array, x: Array, rows: Array, axes: tuple[int, ...], root: bool) -> Array:
    """`g` times each distance from the mean, which with `root` is in standard deviations."""
    shape = tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    zoom, center, residual, deviation = [reshape(row, shape) for row in scaling_from(rows)]
    g = reshape(g, shape)
    distances = _MULTIPLY_ADD(x, zoom, _NEGATIVE(center))
    factor = _DIVIDE_SAFELY(g, deviation) if root else _DIVIDE(g, zoom)
    return _CENTERED_PRODUCT(distances, residual, factor, out=distances)
