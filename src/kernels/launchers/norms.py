"""Layer and RMS normalisation on arrays."""

import math

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .reductions import total
from .views import reshape, subscript

_NORMALIZE = Kernel("norms", "normalize")
_NORMALIZE_GRAD = Kernel("norms", "normalize_grad")


def _dense_rows(x: Array) -> Array:
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return rows if rows.strides[1] == 1 else contiguous(rows)


def _partial_sums(x: Array, runs: int, count: int) -> Array:
    """Room for two sums of `count` from each chunk of the runs. The shape alone sets the chunks."""
    return empty(
        (max(1, min(runs // 8, x.size // 16384, max(64, runs // 1024))), 2, count), x.dtype
    )


def _joined(partial: Array) -> tuple[Array, Array]:
    sums = total(partial, (0,), False)
    return subscript(sums, (0,)), subscript(sums, (1,))


def normalize(
    x: Array, weight: Array | None, bias: Array | None, centered: bool, eps: float
) -> Array:
    """Over the last axis: layer normalisation, or RMS normalisation if not `centered`."""
    out = empty(x.shape, x.dtype)
    operands = _dense_rows(x), weight and contiguous(weight), bias and contiguous(bias)
    name = "layer_norm" if centered else "rms_norm"
    _NORMALIZE(_dense_rows(out), *operands, centered=centered, eps=eps, op_name=name)
    return out


def normalize_grad(
    g: Array, x: Array, weight: Array | None, centered: bool, eps: float
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias."""
    out, rows = empty(x.shape, x.dtype), _dense_rows(x)
    partial = _partial_sums(x, *rows.shape)
    operands = _dense_rows(out), partial, _dense_rows(g), rows, weight and contiguous(weight)
    name = "layer_norm_grad" if centered else "rms_norm_grad"
    _NORMALIZE_GRAD(*operands, centered=centered, eps=eps, op_name=name)
    return out, *_joined(partial)
