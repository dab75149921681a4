cimport cython
from cpython.object cimport PyObject


@cython.final
cdef class CodeWatcher:
    cdef object listener
    cdef dict roles
    cdef int paused
    cdef PyObject* silent_frame

    cdef int enter(self, object frame) except -1
    cdef int enter_builtin(self, object frame, object function) except -1
