# What every CPU kernel is given. A kernel writes only to its operands and its thread's scratch
# space, never allocates or raises, and keeps nothing, so a recorded call can be run again.
from libc.stdint cimport int64_t

include "_dtypes.pxi"
include "_settings.pxi"

cdef enum:
    MAX_RANK = 16
    HUGE_PAGE = 2097152
    SCRATCH_BYTES = 4194304  # per thread, 64-byte aligned; only the pages used become resident

cdef struct Layout:
    int dtype
    int ndim
    bint contiguous  # dense and row-major
    int64_t size
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]  # in elements; may be zero or negative

ctypedef void (*Task)(void* context, int64_t index, char* scratch) noexcept nogil

cdef struct Machine:
    void (*run_tasks)(Task task, void* context, int64_t count, char* scratch) noexcept nogil
    # Other threads change these two, so use `relaxed_load` and `relaxed_store`.
    int64_t threads
    int64_t jobs  # how many the pool has shared out
    int64_t l1_bytes
    int64_t l2_bytes
    int64_t l3_bytes

cdef struct Call:
    int count  # of operands
    char** data  # each operand's first element, or NULL for an absent one
    const Layout** layouts
    const Settings* settings
    const Machine* machine
    char* scratch  # the calling thread's
    int64_t fault[4]  # filled by a kernel that returns non-zero, to explain why

ctypedef int (*KernelFunction)(Call* call) noexcept nogil


cdef inline void run_tasks(
    const Call* call, Task task, void* context, int64_t count
) noexcept nogil:
    """Run task(context, i, scratch) for each i below count, in any order and on any thread.

    Neighbouring indices tend to stay on one thread, and on the same one from call to call.
    """
    if count == 1:
        task(context, 0, call.scratch)
    else:
        call.machine.run_tasks(task, context, count, call.scratch)


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int64_t round_up(int64_t a, int64_t multiple) noexcept nogil:
    return ceil_div(a, multiple) * multiple


cdef inline int64_t magnitude(int64_t a) noexcept nogil:
    return -a if a < 0 else a


cdef inline int64_t share_start(int64_t total, int64_t shares, int64_t index) noexcept nogil:
    """Where share `index` begins when `total` items are dealt into nearly equal runs.

    The longer runs are spread evenly. So kernels that cut one array in different units, or into
    different numbers of tasks, still give each thread nearly the same part of it.
    """
    return index * (total // shares) + ceil_div(index * (total % shares), shares)


cdef extern from * nogil:
    """
    #define hg_relaxed_load(p) __atomic_load_n(p, __ATOMIC_RELAXED)
    #define hg_relaxed_store(p, v) __atomic_store_n(p, v, __ATOMIC_RELAXED)
    """
    # For a shared value that only steers speed: whole, but in no order with other memory.
    int64_t relaxed_load "hg_relaxed_load"(const int64_t* place)
    void relaxed_store "hg_relaxed_store"(int64_t* place, int64_t value)


cdef inline int64_t thread_count(const Call* call) noexcept nogil:
    return relaxed_load(&call.machine.threads)


cdef inline int64_t even_tasks(const Call* call, int64_t wanted) noexcept nogil:
    """A count near `wanted` that is a multiple of the threads, unless it is under half of them.

    Each thread then gets the part of the data that it had in the job before.
    """
    cdef int64_t threads = thread_count(call)
    if wanted < 2 or 2 * wanted < threads:
        return max(wanted, 1)
    return max(wanted - wanted % threads, threads)
