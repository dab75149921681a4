cimport cython
from cpython.object cimport PyObject


cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1


@cython.final
cdef class CodeWatcher:
    cdef object listener
    cdef dict roles
    cdef object role  # of the frame that is running
    cdef size_t running  # its address
    cdef list callers  # the same two for each of its callers
    cdef set compiled
    cdef int paused
    cdef PyObject* silent_frame
    cdef Py_tracefunc debugger

    cdef int enter(self, object frame) except -1
    cdef int enter_compiled(self, object frame, object function) except -1
    cdef int enter_line(self, object frame) except -1
