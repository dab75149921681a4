"""Noticing when a closure or global variable that a function names is rebound."""
from cpython.object cimport PyObject

import functools
from types import CodeType


cdef extern from "Python.h":
    PyObject* PyCell_GET(object cell)

cdef object UNBOUND = object()


cdef list names_in(object code):
    cdef list names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
    return names


cdef list functions_behind(object fn):
    """The Python functions behind a callable: through partials, methods and decorators."""
    cdef list found = []
    for _ in range(100):
        if hasattr(fn, "__code__"):
            found.append(fn)
        fn = fn.func if isinstance(fn, functools.partial) else getattr(fn, "__wrapped__", None)
        if fn is None:
            break
    return found


cdef class Bindings:
    """`version` goes up whenever one of the variables is found to have a new value."""

    cdef list names, homes, values  # a home is a cell, or a dict of globals
    cdef int count
    cdef readonly str changed

    def __init__(self, fn):
        self.names, self.homes, self.changed = [], [], ""
        for each in functions_behind(fn):
            free = list(zip(each.__code__.co_freevars, each.__closure__ or ()))
            for name, home in free + [(x, each.__globals__) for x in set(names_in(each.__code__))]:
                self.names.append(name)
                self.homes.append(home)
        self.settle()

    cdef inline object present(self, Py_ssize_t index):
        home = self.homes[index]
        if isinstance(home, dict):
            return (<dict>home).get(self.names[index], UNBOUND)
        return UNBOUND if PyCell_GET(home) == NULL else <object>PyCell_GET(home)

    def settle(self):
        """Accept what the function itself has rebound."""
        self.values = [self.present(index) for index in range(len(self.names))]

    @property
    def version(self):
        cdef Py_ssize_t index
        for index in range(len(self.names)):
            old, new = self.values[index], self.present(index)
            if old is not new:
                self.values[index] = new
                plain = type(old) is type(new) and type(new) in (int, float, str)
                if not (plain and repr(old) == repr(new)):
                    self.count, self.changed = self.count + 1, self.names[index]
        return self.count
