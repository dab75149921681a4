"""Memory for arrays, and a bounded cache of it: fresh pages cost more than most kernels do."""
cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t

from .._call cimport HUGE_PAGE, round_up
from ..system.debug cimport poison
from ..system.operating_system cimport (
    allocate_aligned, ask_for_huge_pages, free_aligned, map_pages, unmap_pages,
)
from ..system.platform cimport count_up, leading_zeros, lock_module, unlock_module

import os


cdef enum:
    ALIGNMENT = 64
    SLAB_BYTES = 4096  # small buffers are cut from slabs, and share the slab's memoryview
    MAPPED_BYTES = 131072  # from here up, freeing returns the pages to the system
    CLASS_COUNT = 180
    SLACK_BYTES = 8388608

cdef:
    int64_t LARGEST = <int64_t>1 << 46
    void* free_lists[CLASS_COUNT]
    int64_t last_used[CLASS_COUNT]
    int64_t clock = 0, in_use = 0, peak = 0, cached = 0, cache_limit
    int64_t one_off_runs = 0  # under way, on any thread


@cython.final
@cython.no_gc
cdef class Region:
    """A run of bytes behind one flat typed memoryview, which is acquired once and kept."""

    def __dealloc__(self):
        if self.mapped_bytes:
            unmap_pages(self.allocation, self.mapped_bytes)
        else:
            free_aligned(self.allocation)


@cython.final
@cython.no_gc
cdef class Storage:
    """The part of a region that an array and its views hold."""

    @property
    def planned(self):
        return self.region is None


cdef Region new_region(int64_t nbytes):
    """Fresh aligned memory, or None if the system has none."""
    cdef Region region = Region.__new__(Region)
    cdef int64_t padding = HUGE_PAGE if nbytes >= HUGE_PAGE else 0
    cdef void* start = NULL
    if nbytes < MAPPED_BYTES or cache_limit == 0:
        start = allocate_aligned(max(nbytes, 1), ALIGNMENT)
        if start == NULL:
            return None
        region.allocation = start
    else:
        start = map_pages(nbytes + padding)
        if start == NULL:
            return None
        region.allocation, region.mapped_bytes = start, nbytes + padding
        if padding:
            start = <void*>round_up(<int64_t>start, HUGE_PAGE)
            ask_for_huge_pages(start, nbytes)
    region.memory = PyMemoryView_FromMemory(<char*>start, max(nbytes, 1), PyBUF_WRITE)
    return region


cdef inline Storage new_storage(Region region, int64_t start, int64_t nbytes, int size_class):
    cdef Storage storage = Storage.__new__(Storage)
    storage.region, storage.start, storage.nbytes = region, start, nbytes
    storage.size_class = size_class
    return storage


cdef inline int classify(int64_t nbytes, int64_t* rounded) noexcept:
    """Sizes come in four steps to each doubling, so that near sizes share buffers."""
    cdef int64_t lines = max(nbytes - 1, 0) // ALIGNMENT
    cdef int shift = max(61 - leading_zeros(lines | 1), 0)
    rounded[0] = (((lines >> shift) + 1) << shift) * ALIGNMENT
    return 4 * shift + (lines >> shift)


cdef inline void push(Storage storage) noexcept:
    global cached, clock
    Py_INCREF(storage)
    storage.next_free = free_lists[storage.size_class]
    free_lists[storage.size_class] = <void*>storage
    cached += storage.nbytes
    clock += 1
    last_used[storage.size_class] = clock


cdef inline Storage pop(int size_class):
    global cached
    cdef Storage storage = <Storage>free_lists[size_class]
    Py_DECREF(storage)
    free_lists[size_class] = storage.next_free
    cached -= storage.nbytes
    return storage


cdef int shrink_cache(int64_t limit) except -1:
    """Free buffers, those of the sizes that were used longest ago first."""
    cdef int size_class, oldest
    limit = max(limit, 0)
    lock_module()
    while cached > limit:
        oldest = -1
        for size_class in range(CLASS_COUNT):
            if free_lists[size_class] and (oldest < 0 or last_used[size_class] < last_used[oldest]):
                oldest = size_class
        while free_lists[oldest] and cached > limit:
            pop(oldest)
    unlock_module()
    return 0


cdef Storage pop_larger(int size_class):
    """A spare buffer of up to twice the size, or None."""
    cdef Storage found = None
    cdef int larger
    lock_module()
    for larger in range(size_class + 1, min(size_class + 5, CLASS_COUNT)):
        if found is None and free_lists[larger]:
            found = pop(larger)
    unlock_module()
    return found


cdef Storage allocate_fresh(int64_t nbytes, int size_class):
    # Spare buffers of other sizes may not raise the footprint far above the most ever in use.
    cdef int64_t most = max(peak, in_use + nbytes), piece
    cdef int64_t slack = SLACK_BYTES // 4 if one_off_runs else most // 4 + SLACK_BYTES
    cdef int64_t room = min(cache_limit, most + slack - in_use) - nbytes
    # A step with many sizes would otherwise free buffers that it needs again, every time.
    cdef Storage larger = pop_larger(size_class) if cached > room and nbytes >= HUGE_PAGE else None
    if larger is not None:
        return larger
    shrink_cache(room)
    cdef int64_t pieces = max(SLAB_BYTES // nbytes, 1) if cache_limit else 1
    cdef Region region = new_region(nbytes * pieces)
    if region is None:
        shrink_cache(0)
        region = new_region(nbytes * pieces)
        if region is None:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes")
    for piece in range(pieces - 1, 0, -1):
        spare = new_storage(region, piece * nbytes, nbytes, size_class)
        lock_module()
        push(spare)
        unlock_module()
    return new_storage(region, 0, nbytes, size_class)


cdef Storage allocate(int64_t nbytes):
    """Uninitialised, 64-byte aligned memory with no holder yet."""
    global peak
    if nbytes > LARGEST:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes")
    cdef int64_t rounded
    cdef int size_class = classify(nbytes, &rounded)
    cdef Storage storage = None
    lock_module()
    if free_lists[size_class]:
        storage = pop(size_class)
    unlock_module()
    if storage is None:
        # With the cache off, sizes are exact, so that a sanitizer sees any overrun.
        storage = allocate_fresh(rounded if cache_limit else max(nbytes, 1), size_class)
    storage.exports = 0
    peak = max(peak, count_up(&in_use, storage.nbytes))
    poison(&storage.region.memory[storage.start], storage.nbytes)
    return storage


cdef Storage planned_storage(int64_t nbytes):
    return new_storage(None, 0, nbytes, -1)


cdef Storage foreign_storage(char* start, int64_t nbytes, object owner):
    cdef Region region = Region.__new__(Region)
    region.owner = owner
    region.memory = PyMemoryView_FromMemory(start, max(nbytes, 1), PyBUF_WRITE)
    return new_storage(region, 0, nbytes, -1)


cdef void release(Storage storage) noexcept:
    """Drop one reference. The last one hands the memory to the cache, if that has room."""
    if count_up(&storage.holders, -1) or storage.size_class < 0:
        return
    count_up(&in_use, -storage.nbytes)
    lock_module()
    if cached + storage.nbytes <= cache_limit:
        push(storage)
    unlock_module()


def run_once(work):
    """Return `work()`, without caching its buffers, since it will not be repeated."""
    count_up(&one_off_runs, 1)
    try:
        return work()
    finally:
        count_up(&one_off_runs, -1)


def empty_cache() -> None:
    """Return the spare buffers that hotgrad keeps for reuse to the system."""
    shrink_cache(0)


def memory_stats() -> dict:
    """Bytes of CPU buffers: "in_use" now, their "peak", spare and "cached", and "cache_limit"."""
    return {"in_use": in_use, "peak": peak, "cached": cached, "cache_limit": cache_limit}


cdef int64_t configured_limit() except -1:
    megabytes = os.environ.get("HOTGRAD_CACHE_MB", "").strip() or "1024"
    if not megabytes.isdecimal():
        raise ValueError(f"HOTGRAD_CACHE_MB must be a whole number, not {megabytes!r}")
    return min(int(megabytes) << 20, int(LARGEST))


cache_limit = configured_limit()
