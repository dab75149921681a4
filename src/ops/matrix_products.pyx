"""Matrix products, and the two hot kernels that go with them."""
from ..kernels.arrays.array cimport normalize_axis
from ..kernels._call cimport Layout, is_float
from ..core.dispatch cimport Op, Partial, Via, apply, apply_pair
from ..core.tensor cimport Tensor

import math

from ..kernels.launchers import products as _products
from ..kernels.launchers.elementwise import add_bias
from ..core.promotion import Promoting, promote, promote_floats, promote_optional
from ..core.dispatch import PASS
from .basic import RESHAPE, elementwise
from .reductions import SUM


cdef inline bint are_alike_floats(object a, object b) noexcept:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and (
        (<Tensor>a).array.layout.dtype == (<Tensor>b).array.layout.dtype
        and is_float((<Tensor>a).array.layout.dtype)
    )


cdef inline int rank(object tensor) noexcept:
    return (<Tensor>tensor).array.layout.ndim


cdef Tensor rows(Tensor x):
    """A batch of matrices as one tall one."""
    if rank(x) == 2:
        return x
    return apply(RESHAPE, (x,), ((math.prod(x.shape[:rank(x) - 1]), x.shape[rank(x) - 1]),))


cdef bint has_batch_of(const Layout* layout, const Layout* other) noexcept:
    cdef int axis
    for axis in range(layout.ndim - 2 if layout.ndim == other.ndim else 0):
        if layout.shape[axis] != other.shape[axis]:
            return False
    return layout.ndim == other.ndim


cdef object gradient(Tensor like, Tensor a, Tensor b, bint flip_a, bint flip_b):
    """A product that lies in memory as `like` does, and adds itself into place if it can."""
    cdef const Layout* wanted = &like.array.layout
    cdef bint by_columns = 1 == wanted.strides[wanted.ndim - 2] < wanted.strides[wanted.ndim - 1]
    cdef Partial partial = Partial.__new__(Partial)
    partial.op, partial.inputs = PRODUCT, (a, b, None)
    partial.attrs = flip_a, flip_b, by_columns, False
    if has_batch_of(&a.array.layout, wanted) and (
        rank(b) == 2 or has_batch_of(&b.array.layout, wanted)
    ):
        return partial
    return partial.alone()


def _matmul_left(g, _out, _a, b):
    return gradient(_a, g, b, False, True)


def _matmul_right(g, _out, a, _b):
    if rank(_b) == 2:
        a, g = rows(a), rows(g)
    return gradient(_b, a, g, True, False)


def _linear_input(g, _out, _x, weight, _bias):
    return gradient(_x, g, weight, False, False)


def _linear_weight(g, _out, x, _weight, _bias):
    return gradient(_weight, rows(g), rows(x), True, False)


def _unfused(addend, a, b, mask, flip_a, flip_b, flip_out, relu):
    """Only a trace's plan uses the mask and relu, and nothing differentiates that."""
    product = MATMUL(a.mT if flip_a else a, b.mT if flip_b else b)
    return product if addend is None else addend + product


def _bias_gradient(g, _out, _x, _bias, int axis):
    if axis == rank(g) - 1:
        return g  # the tape sums a broadcast operand's gradient
    return SUM(g, (*range(axis), *range(axis + 1, rank(g))), False, 1)


# The operands of these have at least two axes.
PRODUCT = Op("matmul", _products.fused_product, 4, decomposition=_unfused, overwrites=True)
MATMUL = Op("matmul", _products.matmul, 2, vjp=[_matmul_left, _matmul_right], jvp="multilinear")
INTEGER_MATMUL = Op("matmul", _products.integer_matmul, 2)
LINEAR = Op("linear", _products.linear, 3, vjp=[_linear_input, _linear_weight, PASS])

BIAS_ADD = Op("bias_add", add_bias, 2, vjp=[PASS, _bias_gradient], overwrites=True)
BROADCAST_MUL = elementwise("broadcast_mul", Via(None, 2), Via(None, 1), formula="multiply")
cdef object multiplying = Promoting(BROADCAST_MUL, "int64")


def matmul(a, b):
    """The matrix product, with NumPy's rules for vectors and batches."""
    if not are_alike_floats(a, b):
        a, b = promote("matmul", a, b)
    if rank(a) > 1 and rank(b) > 1 and are_alike_floats(a, b):
        return apply_pair(MATMUL, a, b, ())
    if not (rank(a) and rank(b) and a.shape[rank(a) - 1] == b.shape[max(rank(b) - 2, 0)]):
        raise ValueError(f"matmul: cannot multiply shapes {a.shape} and {b.shape}")
    if rank(b) == 1:
        return matmul(a, b[:, None])[..., 0]
    if rank(a) == 1:
        return matmul(a[None], b)[..., 0, :]
    return apply_pair(INTEGER_MATMUL, a, b, ())


def linear(x, weight, bias=None):
    """`x @ weight.T + bias`, in one pass."""
    if weight is None:
        raise TypeError("linear: the weight is None")
    x, weight, bias = promote_optional("linear", x, weight, bias)
    if rank(x) == 0:
        raise ValueError(f"linear: shape () does not fit a weight of shape {weight.shape}")
    return apply(LINEAR, (x, weight, bias), ()) if rank(x) > 1 else LINEAR(x[None], weight, bias)[0]


def bias_add(x, bias, axis=-1):
    """Add a 1-D `bias` along one axis of `x`. For NCHW images that is `axis=1`."""
    if not are_alike_floats(x, bias):
        x, bias = promote_floats("bias_add", x, bias)
    return apply_pair(BIAS_ADD, x, bias, (normalize_axis("bias_add", axis, rank(x)),))


def broadcast_mul(a, b):
    """The elementwise product, with broadcasting."""
    return multiplying(a, b)
