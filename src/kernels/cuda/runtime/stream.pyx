"""A GPU's one stream, and what must stay alive or wait until the work on it is done."""
cimport cython
from libc.stdint cimport int64_t

from ...arrays.array cimport Array, address as host_address, byte_span

import threading
from collections import deque

from ...._forks import register_at_fork

# The legacy default stream. PyTorch and CuPy use it too, so their work and ours need no events.
STREAM = 1
NOT_READY = 600
cdef Handle ours = STREAM
cdef bint forked = False, started = False


def _note_fork():
    global forked
    forked = started


register_at_fork(after_in_child=_note_fork)


@cython.final
@cython.no_gc
cdef class Buffer:
    """Memory on the GPU. Its address goes back to its pool's list when it is dropped."""

    def __init__(self, Handle address, list free_list):
        self.address, self.free_list = address, free_list

    def __dealloc__(self):
        if self.free_list is not None:
            self.free_list.append(self.address)


class Borrowed:
    """Another library's memory, which `owner` keeps alive. `stream` is that library's, if known."""

    def __init__(self, address, owner, stream):
        self.address, self.owner, self.stream = address, owner, stream


cdef class CudaStream:
    """Use it inside `with`, which takes its lock and makes its context current.

    A subclass gives `give_memory(storage)`, `new_event()` and `order(first, then)`.
    """

    def __init__(self, driver, Handle context):
        global started
        self.driver, self.context, self.lock, started = driver, context, threading.RLock(), True
        self.held, self.spare_events, self.borrowed = deque(), [], []
        self.find_entries()

    def find_entries(self):
        """Look the driver's functions up, or again after its library was replaced."""
        cdef size_t* addresses = <size_t*>&self.entries
        for place, name in enumerate([
            "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel", "cuGraphLaunch",
            "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemsetD16Async", "cuEventRecord",
            "cuEventQuery",
        ]):
            addresses[place] = self.driver.address_of(name)

    cdef int check_status(self, str name, int status) except -1:
        if status:
            raise self.driver.error(name, status)
        return 0

    cdef int enter(self) except -1:
        if forked:
            raise RuntimeError("a forked process cannot use its parent's GPU; start it by 'spawn'")
        self.lock.acquire()
        cdef int status = self.entries.push_context(self.context)
        if status:
            self.lock.release()
        return self.check_status("cuCtxPushCurrent_v2", status)

    cdef int leave(self) except -1:
        cdef Handle popped
        cdef int status
        try:
            if self.borrowed:
                self.hand_back()
        finally:
            status = self.entries.pop_context(&popped)
            self.lock.release()
        return self.check_status("cuCtxPopCurrent_v2", status)

    def __enter__(self):
        self.enter()
        return self

    def __exit__(self, *exception):
        self.leave()

    cdef int hand_back(self) except -1:
        """Keep other libraries from changing or freeing what the queued work has yet to read."""
        used, self.borrowed = self.borrowed, []
        for stream in {each.stream for each in used} - {None}:
            self.order(STREAM, stream)
        self.hold(used)
        return 0

    cpdef Handle address(self, Array array) except? 0:
        """Of an array's first element. Planned storage gets its memory now."""
        if array is None:
            return 0
        if array.storage.buffer is None:
            if not array.storage.planned:
                raise RuntimeError("an array on the host has no address on the GPU; upload it")
            self.give_memory(array.storage)
        buffer = array.storage.buffer
        if self.touched is not None:
            self.touched.add(buffer.address)
        if type(buffer) is Buffer:
            return (<Buffer>buffer).address + array.offset
        self.borrowed.append(buffer)
        return <Handle>buffer.address + array.offset

    cpdef hold(self, owner):
        """Keep an object alive until the work that has been queued so far is done."""
        self.let_go()
        event = self.spare_events.pop() if self.spare_events else self.new_event()
        self.check_status("cuEventRecord", self.entries.record_event(event, ours))
        self.held.append((event, owner))

    cpdef let_go(self):
        """Drop what is held for work that is done. This does not wait."""
        cdef int status
        while self.held:
            status = self.entries.query_event(self.held[0][0])
            if status == NOT_READY:
                return
            self.check_status("cuEventQuery", status)
            event, _owner = self.held.popleft()
            self.spare_events.append(event)

    cpdef write(self, Handle target, Array source):
        """Queue a copy of the bytes that a host array spans, with its first element at `target`.

        From pinned memory, the driver reads them only when the copy's turn comes.
        """
        cdef int64_t low, high
        cdef int status
        byte_span(&source.layout, &low, &high)
        cdef const char* start = host_address(source) + low
        if high:
            with nogil:
                status = self.entries.copy_from_host(target + low, start, high - low, ours)
            self.check_status("cuMemcpyHtoDAsync_v2", status)
            self.hold(source)

    cdef int copy_within(self, Handle target, Handle source, size_t nbytes) except -1:
        cdef int status = 0
        if nbytes:
            with nogil:
                status = self.entries.copy_within(target, source, nbytes, ours)
        return self.check_status("cuMemcpyDtoDAsync_v2", status)

    cdef int launch_graph(self, Handle graph) except -1:
        cdef int status
        with nogil:
            status = self.entries.launch_graph(graph, ours)
        return self.check_status("cuGraphLaunch", status)
