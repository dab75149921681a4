"""The tests that a guard makes of a value: the same number, the same object, the same shape."""
cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memcmp

from ..core.tensor cimport Tensor
from ..kernels.arrays.array cimport Array, abstract_array, same_shape
from .sources cimport Class, PyWeakReference

import numpy as np

cnp.import_array()


cdef extern from "Python.h":
    ctypedef struct PyFunctionObject:
        PyObject* func_dict


cdef object example = type("Example", (), {})


def is_written_in_python(kind):
    """Whether a `class` statement made it. No flag tells, but all of those share one function."""
    return isinstance(kind, type) and (
        (<PyTypeObject*>kind).tp_traverse == (<PyTypeObject*>example).tp_traverse
    )


cpdef bint is_same(object a, object b) except -1:
    """Whether two values can stand for each other. 1 and 1.0 cannot, nor can 0.0 and -0.0."""
    cdef double x, y
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is float:
        x, y = a, b
        return memcmp(&x, &y, sizeof(double)) == 0
    if isinstance(a, tuple):
        return len(a) == len(b) and all([is_same(p, q) for p, q in zip(a, b)])
    if type(a) is int or type(a) is str:
        return a == b
    if isinstance(a, (float, complex, np.inexact)):
        return repr(a) == repr(b)
    return type(a).__hash__ is not None and not isinstance(a, Tensor) and bool(a == b)


cdef class Check:
    """A test of a value. This one lets anything pass."""

    cpdef bint holds(self, value, list slots) except -1:
        return True


@cython.final
cdef class Equal(Check):
    """The same number, string or other value that cannot change."""

    cdef object expected

    def __init__(self, expected):
        self.expected = expected

    cpdef bint holds(self, value, list slots) except -1:
        return value is self.expected or is_same(value, self.expected)


@cython.final
cdef class Identical(Check):
    cdef object expected

    def __init__(self, expected):
        self.expected = expected

    cpdef bint holds(self, value, list slots) except -1:
        return value is self.expected


@cython.final
cdef class WeaklyIdentical(Check):
    """The same object, which this does not keep alive."""

    cdef object reference

    def __init__(self, reference):
        self.reference = reference

    cpdef bint holds(self, value, list slots) except -1:
        return value is not None and (
            (<PyWeakReference*><PyObject*>self.reference).wr_object == <PyObject*>value
        )


@cython.final
cdef class SameAsSlot(Check):
    """The very value that an earlier guard read by another way."""

    cdef Py_ssize_t slot

    def __init__(self, slot):
        self.slot = slot

    cpdef bint holds(self, value, list slots) except -1:
        return value is slots[self.slot]


cdef class OfType(Check):
    cdef object kind

    def __init__(self, kind):
        self.kind = kind

    cpdef bint holds(self, value, list slots) except -1:
        return type(value) is self.kind


@cython.final
cdef class OfLength(OfType):
    cdef Py_ssize_t length

    def __init__(self, kind, length):
        self.kind, self.length = kind, length

    cpdef bint holds(self, value, list slots) except -1:
        return type(value) is self.kind and builtin_length(value) == self.length


cdef inline Py_ssize_t builtin_length(object container) except -1:
    if isinstance(container, tuple):
        return len(<tuple>container)
    return len(<list>container) if isinstance(container, list) else len(<dict>container)


cdef inline bint has_very_keys(object mapping, tuple keys) noexcept:
    cdef Py_ssize_t position = 0, index = 0
    cdef PyObject* key
    if len(<dict>mapping) != len(keys):
        return False
    while PyDict_Next(mapping, &position, &key, NULL):
        if <object>key is not keys[index]:
            return False
        index += 1
    return True


@cython.final
cdef class WithKeys(OfType):
    """A dict with the same keys in the same order."""

    cdef tuple keys

    def __init__(self, kind, tuple keys):
        self.kind, self.keys = kind, keys

    cpdef bint holds(self, value, list slots) except -1:
        if type(value) is not self.kind:
            return False
        return (
            (self.kind is dict and has_very_keys(value, self.keys))
            or is_same(tuple(value), self.keys)
        )


@cython.final
cdef class WithoutNames(Check):
    """A `__dict__`, or a class, that has gained none of `names`. None stands for every name."""

    cdef tuple keys
    cdef frozenset names, ignored
    cdef unsigned int checked_version

    def __init__(self, tuple keys, frozenset names, frozenset ignored):
        self.keys, self.names, self.ignored = keys, names, ignored

    cpdef bint holds(self, value, list slots) except -1:
        if not isinstance(value, type):
            return isinstance(value, dict) and self.has_none(value)
        cdef unsigned int version = (<Class*><PyObject*>value).tp_version_tag
        if version == 0 or version != self.checked_version:
            if not self.has_none(<object>(<PyTypeObject*>value).tp_dict):
                return False
            self.checked_version = version
        return True

    cdef bint has_none(self, value) except -1:
        if has_very_keys(value, self.keys):
            return True
        keys = tuple(value)
        gained = set(keys).difference(self.keys, self.ignored)
        if gained and (self.names is None or not gained.isdisjoint(self.names)):
            return False
        if set(keys).issuperset(self.keys):
            self.keys = keys  # so that the next check is quick again
        return True


@cython.final
cdef class WithoutAttributes(Check):
    """A function, as an earlier check has found, whose `__dict__` is empty."""

    cpdef bint holds(self, value, list slots) except -1:
        cdef PyObject* own = (<PyFunctionObject*><PyObject*>value).func_dict
        return own == NULL or len(<dict>own) == 0


@cython.final
cdef class SameTensorType(OfType):
    """A tensor of the same shape, dtype and device."""

    cdef Array example

    def __init__(self, Tensor example not None):
        self.kind, self.example = type(example), abstract_array(example.array)

    cpdef bint holds(self, value, list slots) except -1:
        if type(value) is not self.kind:
            return False
        cdef Array array = (<Tensor>value).array
        return (
            array.layout.dtype == self.example.layout.dtype and array.device is self.example.device
            and same_shape(&array.layout, &self.example.layout)
        )


@cython.final
cdef class Both(Check):
    cdef Check first, second

    def __init__(self, Check first not None, Check second not None):
        self.first, self.second = first, second

    cpdef bint holds(self, value, list slots) except -1:
        return self.first.holds(value, slots) and self.second.holds(value, slots)


@cython.final
cdef class SameArray(OfType):
    """A NumPy array of the same shape and dtype, and if `compares` with the same elements."""

    cdef object shape, dtype
    cdef cnp.ndarray elements

    def __init__(self, example, bint compares):
        self.kind, self.shape, self.dtype = type(example), example.shape, example.dtype
        self.elements = np.array(example, order="C") if compares else None

    cpdef bint holds(self, value, list slots) except -1:
        if type(value) is not self.kind or value.shape != self.shape or value.dtype != self.dtype:
            return False
        if self.elements is None:
            return True
        cdef cnp.ndarray dense = cnp.PyArray_GETCONTIGUOUS(value)
        return memcmp(
            cnp.PyArray_DATA(dense), cnp.PyArray_DATA(self.elements), cnp.PyArray_NBYTES(dense)
        ) == 0
