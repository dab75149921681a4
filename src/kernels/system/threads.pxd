from .._call cimport Machine


cdef const Machine* this_machine() noexcept nogil
cdef char* thread_scratch() except NULL
