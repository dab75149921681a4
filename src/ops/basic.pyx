"""The ops that the tape itself needs, and that other ops' rules are written in."""
from libc.stdint cimport int64_t

from ..kernels.arrays.array cimport normalize_axis
from ..core.context cimport context
from ..core.dispatch cimport Op, Partial, Via, apply
from ..core.tensor cimport Tensor

from ..kernels.launchers import reductions as _reductions, views as _views
from ..kernels.arrays.array import Array
from ..kernels.launchers.elementwise import Formula, full
from ..core.dispatch import PASS, VARIADIC
from ..core.placement import IDENTITY  # no-cython-lint (other modules take it from here)
from ..core.placement import made_on


def elementwise(name, *rules, formula=None):
    """An op of one formula, with a rule for each input."""
    return Op(name, Formula(name, len(rules), formula), len(rules), vjp=rules, jvp="elementwise")


def linear(name, cpu, rule):
    return Op(name, cpu, vjp=[rule], jvp="linear")


cpdef filled_like(Tensor tensor, value):
    if tensor.array.device is None and context().device is None:
        return apply(FULL, (), (tensor.shape, value, tensor.dtype))
    return made_on(tensor.device, FULL, tensor.shape, value, tensor.dtype)


cpdef check_part_count(str name, count):
    if count > 2**31:
        raise MemoryError(f"{name}: cannot make {count} tensors")


def split_evenly(Tensor x not None, count, axis):
    cdef int place = normalize_axis("split", axis, x.array.layout.ndim)
    cdef int64_t length = x.shape[place], size, part
    if count < 1 or length % count:
        raise ValueError(f"split: {length} elements do not make {count} equal parts")
    check_part_count("split", count)
    size = length // count
    bounds = tuple([(part * size, (part + 1) * size) for part in range(count)])
    return list(apply(SPLIT, (x,), (place, bounds)))


cdef inline bint is_bound(object bound) noexcept:
    return bound is None or type(bound) is int


def is_basic(tuple key):
    """Whether a subscript is made of Python's own ints, slices, None and ellipsis alone."""
    for part in key:
        if type(part) is slice:
            if not (is_bound(part.start) and is_bound(part.stop) and is_bound(part.step)):
                return False
        elif not (is_bound(part) or part is Ellipsis):
            return False
    return True


def _unpermute(g, _out, _x, tuple axes):
    return PERMUTE(g, tuple([axes.index(axis) for axis in range(len(axes))]))


def _join_parts(needs, list g, tuple _out, _x, axis, bounds):
    parts = [filled_like(y, 0) if part is None else part for part, y in zip(g, _out)]
    return [apply(CONCAT, tuple(parts), (axis,))]


def _split_whole(needs, g, _out, _inputs, int axis):
    cdef list bounds = []
    start = 0
    for x in _inputs:
        end = start + x.shape[axis]
        bounds.append((start, end))
        start = end
    return SPLIT(g, axis, tuple(bounds))


FULL = Op("full", full, 0)
RESHAPE = linear("reshape", _views.reshape, lambda g, _out, _x, shape: RESHAPE(g, _x.shape))
PERMUTE = linear("permute_dims", _views.permute, _unpermute)
BROADCAST = linear("broadcast_to", Array.broadcast_to, PASS)
SUM_TO = linear("sum", _reductions.sum_to, lambda g, _out, _x, shape: BROADCAST(g, _x.shape))
SUBSCRIPT = linear(
    "index", _views.subscript, lambda g, _out, _x, key: Partial(ADD_TO_SUBSCRIPT, g, _x.shape, key)
)
ADD_TO_SUBSCRIPT = Op(
    "index_add",
    _views.add_to_subscript,
    2,
    vjp=[PASS, lambda g, _out, _base, _values, shape, key: SUBSCRIPT(g, key)],
    jvp="linear",
    overwrites=True,
)
# The bounds of the parts follow each other, and cover the axis.
SPLIT = Op("split", _views.split, backward=_join_parts, jvp="linear")
CONCAT = Op(
    "concat", _views.concatenate, VARIADIC, attributes=1, backward=_split_whole, jvp="linear"
)

ADD = elementwise("add", PASS, PASS)
NEGATIVE = elementwise("negative", Via(None))
SUBTRACT = elementwise("subtract", PASS, Via(NEGATIVE))
MULTIPLY = elementwise("multiply", Via(None, 2), Via(None, 1))
