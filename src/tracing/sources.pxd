from cpython.object cimport PyObject


cdef extern from "Python.h":
    ctypedef struct Class "PyTypeObject":
        unsigned int tp_version_tag  # changes with any attribute of the class, unless it is 0
    ctypedef struct PyWeakReference:
        PyObject* wr_object  # None once it has died


cdef class Source:
    cpdef read(self, holder)
