"""The argument checks that nearly every call makes. Import them from `arguments`."""
from ..kernels.arrays.array cimport normalize_axis

import operator

import numpy as np

from ..core.ragged import SymbolicSize

cdef tuple SEQUENCES = (tuple, list, range)
cdef tuple REALS = (float, int, np.floating, np.integer)
cdef tuple WHOLE = (int, np.bool_, np.integer)


cpdef integer(what, value, least=None):
    if type(value) is int or isinstance(value, SymbolicSize):
        number = value
    elif isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    else:
        number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number


def integers(what, values, least=None):
    """One integer or a sequence of them, as a tuple."""
    if type(values) is int or not (isinstance(values, SEQUENCES) or getattr(values, "ndim", 0)):
        return (integer(what, values, least),)
    return tuple([integer(what, value, least) for value in values])


def real(what, value):
    if not isinstance(value, REALS):
        raise TypeError(f"{what} must be a number, not {value!r}")
    return float(value)


def flag(what, value):
    """A strict boolean, so that NumPy's `x.sum(0, dtype)` is not taken for `keepdims=True`.

    None counts as false, since it is NumPy's default for the arguments in those places.
    """
    if type(value) is bool:
        return value
    if value is None or (isinstance(value, WHOLE) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{what} must be True or False, not {value!r:.60}")


def distinct_axes(str name, axis, int ndim):
    """Axes counted from the front. None means all."""
    if axis is None:
        return tuple([place for place in range(ndim)])
    if not isinstance(axis, (tuple, list)):
        return (normalize_axis(name, axis, ndim),)
    axes = tuple([normalize_axis(name, each, ndim) for each in axis])
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: {axis} names an axis twice")
    return axes
