"""Matrix products, and the two hot kernels that go with them."""
from ...kernels.arrays.array cimport normalize_axis, numpy_dtype
from ...kernels._call cimport BFLOAT16, FLOAT32, Layout, is_float
from ...core.context cimport context
from ...core.dispatch cimport Op, Partial, apply, apply_pair
from ...core.tensor cimport Tensor

import math

from ...kernels.arrays.array import FLOAT_NAMES, promote_types
from ...kernels.launchers import products as _products
from ...kernels.launchers.elementwise import add_bias
from ...core.batching import by_broadcasting, by_rows
from ...core.promotion import ASTYPE, Promoting, promote, promote_floats, promote_optional
from ...core.op import BY_DECOMPOSITION, PASS, Dtypes, with_activations
from ..nn.activations import RELU, RELU_GRAD
from ..basic import PRODUCT_RULE, RESHAPE, elementwise
from ..math.reductions import SUM

__all__ = ["bias_add", "broadcast_mul", "linear", "matmul"]

MOST_TERMS = 1 << 18  # of an integer product that a device holds at once: 2 MB of int64
cdef tuple EXACT = (False,)  # the attributes of a product that may not round


cdef inline bint are_alike_floats(object a, object b) noexcept:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and (
        (<Tensor>a).array.layout.dtype == (<Tensor>b).array.layout.dtype
        and is_float((<Tensor>a).array.layout.dtype)
    )


cdef inline bint has_dtype(object x, int dtype) noexcept:
    return isinstance(x, Tensor) and (<Tensor>x).array.layout.dtype == dtype


cdef inline bint are_mixed(object a, object b) noexcept:
    """Whether one is float32 and the other bfloat16, which a product reads without a cast."""
    return (has_dtype(b, BFLOAT16) and has_dtype(a, FLOAT32)) or (
        has_dtype(a, BFLOAT16) and has_dtype(b, FLOAT32)
    )


cdef object as_float32(object x):
    return ASTYPE(x, numpy_dtype(FLOAT32)) if has_dtype(x, BFLOAT16) else x


cdef tuple autocast_for(object a, object b):
    """The attributes of MATMUL or LINEAR.

    Two bfloat16 factors, and their result's gradient, lose nothing by being rounded.
    """
    if context().autocast or (has_dtype(a, BFLOAT16) and has_dtype(b, BFLOAT16)):
        return (True,)
    return EXACT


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


cdef object gradient(
    Tensor like, Tensor a, Tensor b, bint autocast, bint transpose_a, bint transpose_b
):
    """A product with the layout of `like`. If it can, it adds itself to the total so far."""
    cdef const Layout* wanted = &like.array.layout
    cdef bint by_columns = 1 == wanted.strides[wanted.ndim - 2] < wanted.strides[wanted.ndim - 1]
    cdef Partial partial = Partial.__new__(Partial)
    partial.op, partial.inputs = PRODUCT, (a, b, None)
    partial.attrs = transpose_a, transpose_b, by_columns, False, autocast, None
    # The sums are float32. For a bfloat16 `like`, the tape must round them before it adds them.
    if wanted.dtype != BFLOAT16 and has_batch_of(&a.array.layout, wanted) and (
        rank(b) == 2 or has_batch_of(&b.array.layout, wanted)
    ):
        return partial
    return partial.alone()


def _matmul_left(g, abstract_a, b, autocast):
    return gradient(abstract_a, g, b, autocast, transpose_a=False, transpose_b=True)


def _matmul_right(g, a, abstract_b, autocast):
    if rank(abstract_b) == 2:
        a, g = rows(a), rows(g)
    return gradient(abstract_b, a, g, autocast, transpose_a=True, transpose_b=False)


def _linear_input(g, abstract_x, weight, autocast):
    return gradient(abstract_x, g, weight, autocast, transpose_a=False, transpose_b=False)


def _linear_weight(g, x, abstract_weight, autocast):
    g, x = rows(g), rows(x)
    return gradient(abstract_weight, g, x, autocast, transpose_a=True, transpose_b=False)


def _bias_gradient(g, int axis):
    if axis == rank(g) - 1:
        return g  # the tape sums a broadcast operand's gradient
    return SUM(g, (*range(axis), *range(axis + 1, rank(g))))


def _product_in_ops(
    addend, a, b, mask, transpose_a, transpose_b, by_columns, relu, autocast, dtype
):
    if has_dtype(a, BFLOAT16) and has_dtype(b, BFLOAT16):
        a = as_float32(a)  # so that the sums are not rounded before the epilogue
    out = MATMUL(a.mT if transpose_a else a, b.mT if transpose_b else b, autocast)
    out = out if addend is None else addend + out
    out = RELU(out) if relu else out
    out = out if mask is None else RELU_GRAD(out, mask)
    return out if dtype is None or dtype == out.dtype else ASTYPE(out, dtype)


def _linear_in_ops(x, weight, bias, autocast):
    dtype = promote_types(x.dtype, weight.dtype)
    return _product_in_ops(bias, x, weight, None, False, True, False, False, autocast, dtype)


def _matmul_in_batch(batch, op, inputs, attrs):
    a, b = inputs
    if not batch.owns(a) and a.ndim == b.ndim == 2 and b.shape == (a.shape[1], 1):
        return op(b.value[..., 0], a.mT, **attrs)[..., None]  # one product, not one for each vector
    return by_broadcasting(batch, op, inputs, attrs)


def _integer_matmul_in_ops(a, b):
    """A few terms of each sum at a time, since a device's `matmul` need only take floats."""
    total = (a[..., :0, None] * b[..., None, :0, :]).sum(-2)
    step = max(MOST_TERMS // max(total.size, 1), 1)
    for start in range(0, a.shape[rank(a) - 1] if total.size else 0, step):
        part = slice(start, start + step)
        total = total + (a[..., part, None] * b[..., None, part, :]).sum(-2)
    return total.astype(a.dtype)


# Any operand of a float32 product may be bfloat16, and so may its result. The sums are float32.
_FLOATS = Dtypes((frozenset(FLOAT_NAMES),), frozenset(FLOAT_NAMES), mixes=True)
# The factors of these have at least two axes. With `autocast` they may be rounded to bfloat16.
# PRODUCT is `addend + a @ b`, through relu if asked, and zero where `mask <= 0`. With `by_columns`
# its result is column-major. That has the `dtype` given, or else the dtype of the sums.
PRODUCT = Op(
    "fused_product", _products.fused_product, "addend a b mask",
    "transpose_a transpose_b by_columns relu autocast dtype", label="matmul",
    defaults=dict.fromkeys(["transpose_a", "transpose_b", "by_columns", "relu", "autocast"], False)
    | {"dtype": None},
    vjp=BY_DECOMPOSITION, decomposition=_product_in_ops, overwrites=True,
    dtypes=with_activations("addend a b mask", factors="a b", base=_FLOATS, dtype=[0]),
)
MATMUL = Op(
    "matmul", _products.matmul, "a b", "autocast", defaults={"autocast": False},
    vjp=[_matmul_left, _matmul_right], jvp="multilinear", primitive="matmul", dtypes=_FLOATS,
    batch=_matmul_in_batch,
)
INTEGER_MATMUL = Op(
    "integer_matmul", _products.integer_matmul, "a b", label="matmul",
    decomposition=_integer_matmul_in_ops, batch=by_broadcasting,
)
LINEAR = Op(
    "linear", _products.linear, "x weight bias", "autocast", defaults={"autocast": False},
    vjp=[_linear_input, _linear_weight, PASS], decomposition=_linear_in_ops, dtypes=_FLOATS,
    batch=by_rows,
)
BIAS_ADD = Op(
    "bias_add", add_bias, "x bias", "axis", vjp=[PASS, _bias_gradient], overwrites=True,
    dtypes=with_activations("x", dtype=[0]),
    decomposition=lambda x, bias, axis: x + RESHAPE(bias, (bias.size, *[1] * (x.ndim - axis - 1))),
)
BROADCAST_MUL = elementwise("broadcast_mul", "a b", PRODUCT_RULE, formula="multiply")
cdef object multiplying = Promoting(BROADCAST_MUL, "int64")


def matmul(a, b):
    """The matrix product, with NumPy's rules for vectors and batches."""
    if not (are_alike_floats(a, b) or are_mixed(a, b)):
        a, b = promote("matmul", a, b)
    if rank(a) > 1 and rank(b) > 1 and is_float((<Tensor>a).array.layout.dtype):
        return apply_pair(MATMUL, a, b, autocast_for(a, b))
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
    if not (are_mixed(x, weight) and (
        bias is None or has_dtype(bias, BFLOAT16) or has_dtype(bias, FLOAT32)
    )):
        x, weight, bias = promote_optional("linear", x, weight, bias)
    if rank(x) == 0:
        raise ValueError(f"linear: shape () does not fit a weight of shape {weight.shape}")
    if rank(x) == 1:
        return apply(LINEAR, (x[None], weight, bias), autocast_for(x, weight))[0]
    return apply(LINEAR, (x, weight, bias), autocast_for(x, weight))


def bias_add(x, bias, axis=-1):
    """Add a 1-D `bias` along one axis of `x`. For NCHW images that is `axis=1`."""
    if not are_alike_floats(x, bias):
        x, bias = promote_floats("bias_add", x, bias)
    return apply_pair(BIAS_ADD, x, bias, (normalize_axis("bias_add", axis, rank(x)),))


def broadcast_mul(a, b):
    """The elementwise product, with broadcasting."""
    return multiplying(a, b)
