cimport cython
from libc.stdint cimport int64_t


@cython.final
@cython.no_gc
cdef class Region:
    cdef unsigned char[::1] memory
    cdef void* allocation
    cdef size_t mapped_bytes
    cdef object owner


@cython.final
@cython.no_gc
cdef class Storage:
    cdef Region region  # None while it is only planned
    cdef readonly int64_t start
    cdef readonly int64_t nbytes
    cdef readonly int64_t holders
    cdef readonly int64_t exports  # NumPy views made of it so far, which others can write through
    cdef int size_class  # -1 for memory that is not ours to reuse or write
    cdef void* next_free
    cdef public object buffer  # what a GPU has put behind planned storage


cdef Storage allocate(int64_t nbytes)
cdef Storage planned_storage(int64_t nbytes)
cdef Storage foreign_storage(char* start, int64_t nbytes, object owner)
cdef void release(Storage storage) noexcept
