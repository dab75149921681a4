"""Guards: the checks that all that a function read while it was traced is as it was.

A guard reads a value out of a holder, checks it, and puts it in the next slot, where later guards
find it as their holder. Slot 0 has the call itself. So guards keep no model alive, and a replay
finds this call's tensors and containers in the slots.
"""
cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memcmp

from ..autodiff._tensor cimport Tensor, Variable
from ..kernels._array cimport Array, outline_of, same_shape

import numpy as np

cnp.import_array()


cdef extern from "Python.h":
    PyObject* PyCell_GET(object cell)
    PyObject* PyFunction_GetClosure(object function)
    PyObject* PyFunction_GetCode(object function)
    ctypedef struct Class "PyTypeObject":
        unsigned int tp_version_tag  # changes with any attribute of the class, unless it is 0
    ctypedef struct PyWeakReference:
        PyObject* wr_object  # None once it has died


class _Absent:
    def __repr__(self):
        return "ABSENT"


ABSENT = _Absent()  # the value of a key, an attribute or a variable that is not there
cdef object absent = ABSENT


cdef class Source:
    """A way to read a value out of its holder, and for some to write it."""

    cpdef read(self, holder):
        raise NotImplementedError

    def write(self, holder, value):
        raise NotImplementedError


@cython.final
cdef class Root(Source):
    """A value that needs no holder, such as a module's globals."""

    cdef object value

    def __init__(self, value):
        self.value = value

    cpdef read(self, holder):
        return self.value


@cython.final
cdef class WeakRoot(Source):
    cdef object reference

    def __init__(self, reference):
        self.reference = reference

    cpdef read(self, holder):
        return self.reference()


cdef inline object lookup(object mapping, object key):
    cdef PyObject* found = PyDict_GetItemWithError(mapping, key)
    return absent if found == NULL else <object>found


@cython.final
cdef class Item(Source):
    """An item of a dict, which may be an object's `__dict__`."""

    cdef object key

    def __init__(self, key):
        self.key = key

    cpdef read(self, holder):
        return lookup(holder, self.key)

    def write(self, holder, value):
        if value is absent:
            holder.pop(self.key, None)
        else:
            holder[self.key] = value


@cython.final
cdef class Index(Source):
    """An item of a list or a tuple, whose length an earlier guard has checked."""

    cdef Py_ssize_t index

    def __init__(self, index):
        self.index = index

    cpdef read(self, holder):
        if isinstance(holder, tuple):
            return (<tuple>holder)[self.index]
        return (<list>holder)[self.index] if self.index < len(<list>holder) else absent


@cython.final
cdef class ClassAttribute(Source):
    """An attribute that a Python class defines itself."""

    cdef str name

    def __init__(self, name):
        self.name = name

    cpdef read(self, holder):
        return lookup(<object>(<PyTypeObject*>holder).tp_dict, self.name)

    def write(self, holder, value):
        if value is absent:
            delattr(holder, self.name)
        else:
            setattr(holder, self.name, value)


@cython.final
cdef class Slot(Source):
    """An attribute in `__slots__`."""

    cdef object descriptor

    def __init__(self, descriptor):
        self.descriptor = descriptor

    cpdef read(self, holder):
        try:
            return self.descriptor.__get__(holder)
        except AttributeError:
            return absent

    def write(self, holder, value):
        if value is not absent:
            self.descriptor.__set__(holder, value)
        elif self.read(holder) is not absent:
            self.descriptor.__delete__(holder)


@cython.final
cdef class Cell(Source):
    """A variable in a function's closure."""

    cdef Py_ssize_t index

    def __init__(self, index):
        self.index = index

    cpdef read(self, holder):
        cdef PyObject* found = PyCell_GET((<tuple>PyFunction_GetClosure(holder))[self.index])
        return absent if found == NULL else <object>found

    def write(self, holder, value):
        if value is absent:
            del holder.__closure__[self.index].cell_contents
        else:
            holder.__closure__[self.index].cell_contents = value


@cython.final
cdef class Code(Source):
    """A function's code, which reloading a notebook's modules replaces."""

    cpdef read(self, holder):
        return <object>PyFunction_GetCode(holder)


@cython.final
cdef class Trainable(Source):
    cpdef read(self, holder):
        return (<Variable?>holder)._trainable


@cython.final
cdef class Attribute(Source):
    """An attribute as Python finds it, which may be a property."""

    cdef str name

    def __init__(self, name):
        self.name = name

    cpdef read(self, holder):
        return getattr(holder, self.name, absent)


@cython.final
cdef class Computed(Source):
    """What a function makes of the holder, such as the tuple of a set's members."""

    cdef object function

    def __init__(self, function):
        self.function = function

    cpdef read(self, holder):
        try:
            return self.function(holder)
        except Exception:  # the plain call will meet the error, if it matters
            return absent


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
cdef class TensorLike(OfType):
    """A tensor of the same shape, dtype and device."""

    cdef Array outline

    def __init__(self, Tensor example not None):
        self.kind, self.outline = type(example), outline_of(example.array)

    cpdef bint holds(self, value, list slots) except -1:
        if type(value) is not self.kind:
            return False
        cdef Array array = (<Tensor>value).array
        return (
            array.layout.dtype == self.outline.layout.dtype and array.device is self.outline.device
            and same_shape(&array.layout, &self.outline.layout)
        )


@cython.final
cdef class Both(Check):
    cdef Check first, second

    def __init__(self, Check first not None, Check second not None):
        self.first, self.second = first, second

    cpdef bint holds(self, value, list slots) except -1:
        return self.first.holds(value, slots) and self.second.holds(value, slots)


@cython.final
cdef class ArrayLike(OfType):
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


@cython.final
cdef class Guard:
    """`path` says what it reads, as the user would write it."""

    cdef readonly Py_ssize_t holder
    cdef readonly Source source
    cdef public Check check
    cdef readonly str path

    def __init__(self, Py_ssize_t holder, Source source not None, Check check not None, str path):
        self.holder, self.source, self.check, self.path = holder, source, check, path


cdef enum:
    FEW_TENSORS = 12  # up to here, comparing every pair is quicker than a set


@cython.final
cdef class Guards:
    """Guard `i` fills slot `i + 1`. The tensors in `tensor_slots` must be distinct objects."""

    def __init__(self, guards, tensor_slots):
        self.guards, self.tensor_slots = tuple(guards), tuple(tensor_slots)

    cdef list values_until_failure(self, object call):
        cdef list slots = [call] * (len(self.guards) + 1)
        cdef Py_ssize_t count = len(self.guards), index
        for index in range(count):
            guard = <Guard>self.guards[index]
            value = guard.source.read(slots[guard.holder])
            if not guard.check.holds(value, slots):
                count = index
                break
            slots[index + 1] = value
        else:
            count = self.first_repeated_tensor(slots) - 1
        return slots if count == len(self.guards) else slots[:count + 1]

    cdef Py_ssize_t first_repeated_tensor(self, list slots) except -1:
        """The slot of a tensor that is in an earlier slot too, or else the count of slots."""
        cdef Py_ssize_t count = len(self.tensor_slots), later, earlier
        cdef set seen = set() if count > FEW_TENSORS else None
        for later in range(count):
            tensor = slots[<Py_ssize_t>self.tensor_slots[later]]
            if seen is None:
                for earlier in range(later):
                    if tensor is slots[<Py_ssize_t>self.tensor_slots[earlier]]:
                        return self.tensor_slots[later]
            else:
                seen.add(<size_t><PyObject*>tensor)
                if len(seen) <= later:
                    return self.tensor_slots[later]
        return len(slots)

    cpdef list read(self, object call):
        """The slots, or None if a guard fails."""
        cdef list slots = self.values_until_failure(call)
        return slots if len(slots) > len(self.guards) else None

    def count_holding(self, object call):
        """How many guards hold before the first that fails."""
        return len(self.values_until_failure(call)) - 1

    def first(self, Py_ssize_t count):
        """The first `count` guards alone."""
        return Guards(self.guards[:count], [slot for slot in self.tensor_slots if slot <= count])
