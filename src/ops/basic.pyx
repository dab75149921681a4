"""The ops that the tape itself needs, and that other ops' rules are written in."""
from libc.stdint cimport int64_t

from ..core.context cimport context
from ..core.dispatch cimport Op, apply
from ..core.tensor cimport Tensor, wrap
from ..kernels.arrays.array cimport normalize_axis

from ..core.batching import with_leading_axis
from ..core.op import ANY_DTYPE, ANY_ONE_DTYPE, PASS, Primitive, in_place, with_activations
from ..core.operation import ELEMENTWISE_PRIMITIVES
from ..core.placement import made_on
from ..kernels.arrays.array import Array
from ..kernels.arrays.planning import planned
from ..kernels.launchers import reductions as _reductions
from ..kernels.launchers import views as _views
from ..kernels.launchers.elementwise import Formula, full
from .host import is_exporting


def elementwise(
    name, inputs, vjp=None, *, attributes="", formula=None, label=None, decomposition=None,
):
    """An op of one formula."""
    formula, label = formula or name, label or name
    return Op(
        name, Formula(label, len(inputs.split()), formula), inputs, attributes, label=label,
        vjp=vjp, jvp="elementwise", decomposition=decomposition,
        primitive=formula if formula in ELEMENTWISE_PRIMITIVES else None, dtypes=ANY_ONE_DTYPE,
    )


cpdef filled_like(Tensor tensor, value):
    if tensor.array.device is None and context().device is None:
        return apply(FULL, (), (tensor.shape, value, tensor.dtype))
    return made_on(tensor.device, FULL, tensor.shape, value, tensor.dtype)


cpdef check_part_count(str name, count):
    if count > 2**31:
        raise MemoryError(f"{name}: cannot make {count} tensors")


def split_evenly(Tensor x not None, count, axis):
    cdef int place = normalize_axis("split", axis, x.array.layout.ndim)
    cdef int64_t part
    length = x.shape[place]  # not a C integer, since an export may leave it free
    if count < 1 or length - length // count * count:
        raise ValueError(f"split: {length} elements do not make {count} equal parts")
    check_part_count("split", count)
    size = length // count
    bounds = tuple([(part * size, (part + 1) * size) for part in range(count)])
    return list(apply(SPLIT, (x,), (place, bounds)))


def _unpermute(g, tuple axes):
    return PERMUTE(g, tuple([axes.index(axis) for axis in range(len(axes))]))


def _join_parts(list g, tuple abstract_out, axis):
    parts = [filled_like(y, 0) if part is None else part for part, y in zip(g, abstract_out)]
    return [apply(CONCAT, tuple(parts), (axis,))]


def _split_whole(g, abstract_parts, int axis):
    cdef list bounds = []
    start = 0
    for part in abstract_parts:
        end = start + part.shape[axis]
        bounds.append((start, end))
        start = end
    return SPLIT(g, axis, tuple(bounds))


def _sum_to(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis in range(x.ndim) if padded[axis] != x.shape[axis]]
    return RESHAPE(x.sum(axes, keepdims=True), shape)


def _split_by_slices(x, axis, bounds):
    return [x[(slice(None),) * axis + (slice(*pair),)] for pair in bounds]


def _reshape_in_batch(batch, op, inputs, attrs):
    (x,) = inputs
    shape = attrs["shape"]
    shape = shape if is_exporting() else _views.reshape(planned(x.shape, bool), shape).shape
    return op(x.value, (batch.size, *shape))


def _permute_in_batch(batch, op, inputs, attrs):
    return op(inputs[0].value, (0, *(axis + 1 for axis in attrs["axes"])))


def _broadcast_in_batch(batch, op, inputs, attrs):
    if not is_exporting():
        planned(inputs[0].shape, bool).broadcast_to(attrs["shape"])  # for the error, if it is bad
    return op(batch.aligned(inputs[0], len(attrs["shape"])), (batch.size, *attrs["shape"]))


FULL = Op(
    "full", full, "", "shape value dtype",
    decomposition=lambda shape, value, dtype: BROADCAST(wrap(full((), value, dtype)), shape),
)
RESHAPE = Op(
    "reshape", _views.reshape, "x", "shape", dtypes=ANY_DTYPE,
    vjp=[lambda g, x_shape: RESHAPE(g, x_shape)], jvp="linear",
    primitive=Primitive(
        "reshape", lambda x, shape: {"shape": _views.reshape(planned(x.shape, bool), shape).shape}
    ),
    batch=_reshape_in_batch,
)
PERMUTE = Op(
    "permute_dims", _views.permute, "x", "axes", vjp=[_unpermute], jvp="linear",
    primitive=Primitive("permute_dims", lambda x, axes: {"axes": axes}), dtypes=ANY_DTYPE,
    batch=_permute_in_batch,
)
BROADCAST = Op(
    "broadcast_to", Array.broadcast_to, "x", "shape", vjp=[PASS], jvp="linear",
    primitive=Primitive("broadcast_to", lambda x, shape: {"shape": shape}), dtypes=ANY_DTYPE,
    batch=_broadcast_in_batch,
)
SUM_TO = Op(
    "sum_to", _reductions.sum_to, "x", "shape", label="sum",
    vjp=[lambda g, x_shape: BROADCAST(g, x_shape)], jvp="linear", decomposition=_sum_to,
    dtypes=with_activations("x", dtype=[0], base=ANY_ONE_DTYPE),
)
# The bounds of the parts follow each other, and cover the axis.
SPLIT = Op(
    "split", _views.split, "x", "axis bounds", backward=_join_parts, jvp="linear",
    decomposition=_split_by_slices, dtypes=ANY_DTYPE, batch=with_leading_axis,
)
CONCAT = Op(
    "concat", _views.concatenate, "*parts", "axis", backward=_split_whole, jvp="linear",
    primitive=Primitive("concat", lambda *arguments: {"axis": arguments[len(arguments) - 1]}),
    dtypes=ANY_DTYPE, batch=with_leading_axis,
)

PRODUCT_RULE = in_place(lambda g, b: g * b), in_place(lambda g, a: g * a)
ADD = elementwise("add", "a b", [PASS, PASS])
NEGATIVE = elementwise(
    "negative", "x", [in_place(lambda g: NEGATIVE(g))], decomposition=lambda x: x * -1
)
SUBTRACT = elementwise("subtract", "a b", [PASS, in_place(lambda g: NEGATIVE(g))])
MULTIPLY = elementwise("multiply", "a b", PRODUCT_RULE)
