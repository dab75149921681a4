"""Work for a GPU with its arguments packed, so that issuing it takes no Python.

An address may stand for a place in a numbered *slot*, whose memory is known only when the command
is issued. No real address has the bit that marks those.
"""
cimport cython
from libc.string cimport memcpy

from .stream cimport CudaStream, Handle

cdef enum:
    PARAMETER_WORDS = 512  # the most that every GPU takes

cdef enum:  # as in cuda.h
    BUFFER_POINTER = 1
    BUFFER_SIZE = 2


def slot_address(Handle number):
    return <Handle>1 << SLOT_MARK | number << OFFSET_BITS


cdef class Command:
    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        raise NotImplementedError


def issue(CudaStream gpu not None, list commands, Handle stream, bytes slots not None = b""):
    """`slots` has the packed address of each, if the commands have any."""
    issue_all(gpu, commands, stream, <const Handle*><const char*>slots if slots else NULL)


@cython.final
cdef class KernelCall(Command):
    """`pointers` has the place of each address among the packed bytes."""

    cdef Handle function
    cdef unsigned blocks, threads, shared_bytes
    cdef bytes packed
    cdef tuple pointers

    def __init__(self, function, blocks, threads, shared_bytes, bytes packed, tuple pointers):
        if len(packed) > PARAMETER_WORDS * sizeof(Handle):
            raise ValueError(f"a kernel cannot take {len(packed)} bytes of parameters")
        self.function, self.blocks, self.threads = function, blocks, threads
        self.shared_bytes, self.packed, self.pointers = shared_bytes, packed, pointers

    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        cdef Handle words[PARAMETER_WORDS]
        cdef size_t size = len(self.packed), place
        cdef size_t[5] extra = [BUFFER_POINTER, <size_t>words, BUFFER_SIZE, <size_t>&size, 0]
        cdef int status
        memcpy(words, <const char*>self.packed, size)
        for place in self.pointers if slots else ():
            words[place // 8] = resolved(words[place // 8], slots)
        with nogil:
            status = gpu.entries.launch_kernel(
                self.function, self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, stream,
                NULL, extra,
            )
        return gpu.check_status("cuLaunchKernel", status)


@cython.final
cdef class Fill(Command):
    """Sets `count` words of 16 bits."""

    cdef Handle address
    cdef unsigned short word
    cdef size_t count

    def __init__(self, address, word, count):
        self.address, self.word, self.count = address, word, count

    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        cdef int status = gpu.entries.fill(
            resolved(self.address, slots), self.word, self.count, stream
        )
        return gpu.check_status("cuMemsetD16Async", status)


@cython.final
cdef class LibraryCall(Command):
    """Calls `function(stream, *addresses)`, for a library that is reached through Python."""

    cdef object function
    cdef tuple addresses

    def __init__(self, function, tuple addresses):
        self.function, self.addresses = function, addresses

    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        self.function(stream, *[resolved(address, slots) for address in self.addresses])
        return 0
