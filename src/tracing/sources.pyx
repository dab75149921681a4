"""How a guard reads a value out of its holder: an item, an attribute, a closure's cell."""
cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject, PyTypeObject

from ..core.tensor cimport Variable

from threading import local


cdef extern from "Python.h":
    object PyObject_GenericGetDict(object owner, void* context)
    PyObject* PyCell_GET(object cell)
    PyObject* PyFunction_GetClosure(object function)
    PyObject* PyFunction_GetCode(object function)


class _Absent:
    def __repr__(self):
        return "ABSENT"


ABSENT = _Absent()  # the value of a key, an attribute or a variable that is not there
cdef object absent = ABSENT
cdef type thread_local = local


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
cdef class NamedAttribute(Source):
    """An attribute as Python finds it, which may be a property."""

    cdef str name

    def __init__(self, name):
        self.name = name

    cpdef read(self, holder):
        return getattr(holder, self.name, absent)


@cython.final
cdef class OwnAttributes(Source):
    """An object's `__dict__`, found without running any of its Python code."""

    cpdef read(self, holder):
        try:
            if isinstance(holder, thread_local):  # it has one for each thread
                return thread_local.__getattribute__(holder, "__dict__")
            return PyObject_GenericGetDict(holder, NULL)
        except AttributeError:
            return absent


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
