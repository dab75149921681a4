"""Products over the edges of a graph, and over groups of rows. Indices are int64."""

import math

import numpy as np

from ..arrays.array import Array, empty, scalar
from ..arrays.launch import Kernel, load_family
from . import microkernels
from .elementwise import contiguous, full, writable
from .indexing import out_of_range
from .views import reshape


def _bad_end(name: str, end: int, start: int, length: int, *_: int) -> Exception:
    return ValueError(f"{name}: a group that starts at row {start} of {length} cannot end at {end}")


_SPARSE_PRODUCT = Kernel("sparse", "sparse_product", explain=out_of_range)
_EDGE_DOTS = Kernel("sparse", "edge_dots", explain=out_of_range)
_GROUPED = Kernel("any_dtype_groups", "product", explain=_bad_end)


def _table(x: Array, heads: int) -> Array:
    return reshape(contiguous(x), (x.shape[0], heads, math.prod(x.shape[1:]) // heads))


def sparse_product(
    base: Array | None,
    x: Array,
    targets: Array,
    sources: Array,
    scales: Array | None,
    rows: int,
    name: str,
) -> Array:
    """`base`, or so many rows of zeros, with `x[sources] * scales` added at `targets`.

    `scales` is (edges, heads), where the heads are equal parts of a row. Index -1 skips an edge.
    """
    out = full((rows, *x.shape[1:]), 0, x.dtype) if base is None else writable(base)
    heads = 1 if scales is None else scales.shape[1]
    edges = contiguous(targets), contiguous(sources), scales and contiguous(scales)
    _SPARSE_PRODUCT(_table(out, heads), _table(x, heads), *edges, op_name=name)
    return out


def edge_dots(a: Array, b: Array, a_rows: Array, b_rows: Array, heads: int) -> Array:
    """The sums of `a[a_rows] * b[b_rows]` over each of the `heads` equal parts of a row."""
    out = empty((a_rows.size, heads), a.dtype)
    ends = contiguous(a_rows), contiguous(b_rows)
    _EDGE_DOTS(_table(a, heads), _table(b, heads), *ends, out, op_name="edge_dots")
    return out


def grouped_product(a: Array, b: Array, ends: Array, autocast: bool) -> Array:
    """Each group of a's rows times its own matrix of `b`.

    If `b` is one matrix, the groups divide the depth instead, and each gives a matrix.
    """
    (rows, depth), columns, groups = a.shape, b.shape[-1], max(ends.size, 1)
    if b.ndim == 3:
        out, rows = empty((rows, columns), a.dtype), rows // groups
    else:
        out, depth = empty((ends.size, rows, columns), a.dtype), depth // groups
    kernel = microkernels.choose(a.dtype, autocast, rows, columns, depth)
    multiply = scalar(load_family("products", a.dtype.name).KERNELS["product"], np.int64)
    operands = out, a, b, contiguous(ends), multiply
    _GROUPED(*operands, relu=False, microkernel=kernel.address, op_name="grouped_matmul")
    return out
