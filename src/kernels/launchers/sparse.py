"""Products over the edges of a graph, and over groups of rows. Indices are int64."""

import numpy as np

from ..arrays.array import Array, empty, scalar
from ..arrays.launch import Kernel, load_family
from . import microkernels
from .elementwise import contiguous


def _bad_end(name: str, end: int, start: int, length: int, *_: int) -> Exception:
    return ValueError(f"{name}: a group that starts at row {start} of {length} cannot end at {end}")


_GROUPED = Kernel("any_dtype_groups", "product", explain=_bad_end)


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
