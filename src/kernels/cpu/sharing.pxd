# Sharing out units of work whose results do not depend on each other.
from libc.stdint cimport int64_t

from .._call cimport Call, even_tasks, run_tasks, share_start, thread_count
from .._tuning cimport MANY_SHARES, SHARE_WORK, SHARES_PER_THREAD
from ..system.debug cimport count_path

ctypedef void (*Share)(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil

cdef struct Sharing:
    const Call* call
    Share share
    int64_t units
    int64_t tasks


cdef inline void run_share(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Sharing* sharing = <Sharing*>context
    sharing.share(
        sharing.call, share_start(sharing.units, sharing.tasks, task),
        share_start(sharing.units, sharing.tasks, task + 1), scratch,
    )


cdef inline void for_shares(
    const Call* call, Share share, int64_t units, int64_t work
) noexcept nogil:
    """Call `share` on runs of units that cover them all, on as many threads as `work` repays."""
    cdef int64_t threads = thread_count(call)
    cdef int64_t wanted = even_tasks(call, min(work // SHARE_WORK, threads))
    cdef Sharing sharing = Sharing(call, share, units, min(units, wanted))
    if sharing.tasks <= 1:
        count_path("sharing: one thread")
        share(call, 0, units, call.scratch)
        return
    if work > MANY_SHARES * threads * SHARE_WORK:
        count_path("sharing: several tasks for each thread")
        sharing.tasks = min(units, SHARES_PER_THREAD * threads)
    else:
        count_path("sharing: one task for each thread")
    run_tasks(call, run_share, &sharing, sharing.tasks)
