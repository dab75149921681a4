"""Matrix products, and the two hot kernels that go with them."""

from __future__ import annotations

import math
from typing import Any

from ...kernels import _products
from ...kernels._array import normalize_axis
from ...kernels._elementwise import add_bias
from .._coerce import Promoting, promote, promote_floats, promote_optional
from .._dispatch import PASS, Op, Partial, Via
from .._tensor import Tensor
from ._basic import RESHAPE, elementwise
from .reductions import SUM


def _rows(x: Tensor) -> Tensor:
    """A batch of matrices as one tall one."""
    return x if x.ndim == 2 else RESHAPE(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _gradient(like: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Partial | Tensor:
    """A product that lies in memory as `like` does, and adds itself into place if it can."""
    attrs = flip_a, flip_b, like._by_columns, False
    if like.ndim == a.ndim == b.ndim == 2 or (
        like.shape[:-2] == a.shape[:-2] and b.shape[:-2] in ((), like.shape[:-2])
    ):
        return Partial(PRODUCT, a, b, None, *attrs)
    return PRODUCT(None, a, b, None, *attrs)


def _right_gradient(like: Tensor, a: Tensor, g: Tensor) -> Partial | Tensor:
    if like.ndim == 2:
        a, g = _rows(a), _rows(g)
    return _gradient(like, a, g, True, False)


def _unfused(
    addend: Tensor | None, a: Tensor, b: Tensor, mask: None, flip_a: bool, flip_b: bool, *_: bool
) -> Tensor:
    """Only a trace's plan uses the mask and relu, and nothing differentiates that."""
    product = MATMUL(a.mT if flip_a else a, b.mT if flip_b else b)
    return product if addend is None else addend + product


def _bias_gradient(g: Tensor, _out: Tensor, _x: Tensor, _bias: Tensor, axis: int) -> Tensor:
    return SUM(g, (*range(axis), *range(axis + 1, g.ndim)), False, 1)


# The operands of these have at least two axes.
PRODUCT = Op("matmul", _products.fused_product, 4, decomposition=_unfused, overwrites=True)
MATMUL = Op(
    "matmul",
    _products.matmul,
    2,
    vjp=[
        lambda g, _out, _a, b: _gradient(_a, g, b, False, True),
        lambda g, _out, a, _b: _right_gradient(_b, a, g),
    ],
    jvp="multilinear",
)
LINEAR = Op(
    "linear",
    _products.linear,
    3,
    vjp=[
        lambda g, _out, _x, weight, _bias: _gradient(_x, g, weight, False, False),
        lambda g, _out, x, _weight, _bias: _right_gradient(_weight, g, x),
        PASS,
    ],
)
BIAS_ADD = Op("bias_add", add_bias, 2, vjp=[PASS, _bias_gradient], overwrites=True)
BROADCAST_MUL = elementwise("broadcast_mul", Via(None, 2), Via(None, 1), formula="multiply")
_multiplying = Promoting(BROADCAST_MUL, "int64")


def matmul(a: Any, b: Any) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and batches."""
    a, b = promote("matmul", a, b)
    if a.ndim > 1 and b.ndim > 1 and a.dtype.kind == "f":
        return MATMUL(a, b)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[max(b.ndim - 2, 0)]):
        raise ValueError(f"matmul: cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    # Integers stay exact, at the price of a tensor of all the terms.
    return (a[..., None] * b[..., None, :, :]).sum(-2).astype(a.dtype)


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`x @ weight.T + bias`, in one pass."""
    if weight is None:
        raise TypeError("linear: the weight is None")
    x, weight, bias = promote_optional("linear", x, weight, bias)
    if x.ndim == 0:
        raise ValueError(f"linear: shape () does not fit a weight of shape {weight.shape}")
    return LINEAR(x, weight, bias) if x.ndim > 1 else LINEAR(x[None], weight, bias)[0]


def bias_add(x: Any, bias: Any, axis: int = -1) -> Tensor:
    """Add a 1-D `bias` along one axis of `x`. For NCHW images that is `axis=1`."""
    x, bias = promote_floats("bias_add", x, bias)
    return BIAS_ADD(x, bias, normalize_axis("bias_add", axis, x.ndim))


def broadcast_mul(a: Any, b: Any) -> Tensor:
    """The elementwise product, with broadcasting."""
    return _multiplying(a, b)
