"""The ops of basic indexing: a view by integers and slices, and adding into such a view."""
from ...core.dispatch cimport Op, Partial

import math

from ...core.op import ANY_DTYPE, PASS, Primitive
from ...kernels.arrays.planning import planned
from ...kernels.launchers import views as _views
from ..basic import BROADCAST, FULL, RESHAPE
from ..host import is_exporting
from .indexing import add_at
from .ranges import positions


cdef inline bint is_bound(object bound) noexcept:
    return bound is None or type(bound) is int


cdef inline bint keeps_whole_axis(object part) except -1:
    return type(part) is slice and part.start is part.stop is None and part.step in (1, -1, None)


def is_basic(tuple key):
    """Whether a subscript is made of Python's own ints, slices, None and ellipsis alone."""
    for part in key:
        if type(part) is slice:
            if not (is_bound(part.start) and is_bound(part.stop) and is_bound(part.step)):
                return False
        elif not (is_bound(part) or part is Ellipsis):
            return False
    return True


def _add_by_scatter(base, values, shape, key):
    size = math.prod(shape)
    places = SUBSCRIPT(RESHAPE(positions(size), shape), key)
    flat = FULL((size,), 0, values.dtype) if base is None else base.flatten()
    values = BROADCAST(values, places.shape).flatten()
    return RESHAPE(add_at(flat, places.flatten(), values, 0, "index_add"), shape)


def _subscript_rule(g, x_shape, key):
    if g.size == math.prod(x_shape) and not any([type(x) is slice and x.step for x in key]):
        return RESHAPE(g, x_shape)  # it only added axes of one element, or dropped them
    if all([keeps_whole_axis(x) for x in key]):
        return SUBSCRIPT(g, key)  # it only reversed axes
    return Partial(ADD_TO_SUBSCRIPT, g, x_shape, key)


def _subscript_rank(shape, key):
    return _views.subscript(planned(shape, bool), key).ndim


def _subscript_in_batch(batch, op, inputs, attrs):
    if not is_exporting():
        _subscript_rank(inputs[0].shape, attrs["key"])  # for the error, if it is bad
    return op(inputs[0].value, (slice(None), *attrs["key"]))


def update_in_batch(batch, op, inputs, attrs):
    """The rule for vmap of an op that writes values into a view of a base."""
    (base, values), changes = inputs, {"key": (slice(None), *attrs["key"])}
    rank = _subscript_rank(attrs["shape"] if base is None else base.shape, attrs["key"])
    if "shape" in attrs:
        changes["shape"] = (batch.size, *attrs["shape"])
    return op(batch.whole(base), batch.aligned(values, rank), **changes)


SUBSCRIPT = Op(
    "index", _views.subscript, "x", "key",
    vjp=[_subscript_rule], jvp="linear",
    primitive=Primitive("index", lambda x, key: {"key": key}), dtypes=ANY_DTYPE,
    batch=_subscript_in_batch,
)
ADD_TO_SUBSCRIPT = Op(
    "index_add", _views.add_to_subscript, "base values", "shape key",
    vjp=[PASS, lambda g, key: SUBSCRIPT(g, key)], jvp="linear", decomposition=_add_by_scatter,
    overwrites=True, dtypes=ANY_DTYPE, batch=update_in_batch,
)
