"""Locks on Variables, which kernels change in place while the GIL is released.

A writer holds a claim on its Variables. Another thread that wants one of them queues behind it, so
no update is lost, and no snapshot shares memory that is still being written.
"""
cimport cython
from cpython.object cimport PyObject

from ..kernels.system.platform cimport lock_module, unlock_module
from .context cimport context
from .tensor cimport Variable

import time

from .._forks import register_at_fork

cdef double POLL_SECONDS = 2e-5
cdef list queue = []  # the open claims, the oldest first
claims_open = 0


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Claim:
    """A `with` block in which only this thread uses the given Variables."""

    def __init__(self, variables):
        self.variables = variables

    def __enter__(self):
        self.take()

    def __exit__(self, *exception):
        self.give_up()

    cdef int take(self) except -1:
        global claims_open
        self.owner = context()
        lock_module()
        queue.append(self)
        self.queued, claims_open = True, len(queue)
        cdef bint alone = claims_open == 1
        unlock_module()
        try:
            while not alone and self.must_wait():
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.give_up()
            raise
        return 0

    cdef int give_up(self) except -1:
        global claims_open
        lock_module()
        if self.queued:
            queue.remove(self)
        self.queued, claims_open = False, len(queue)
        unlock_module()
        return 0

    cdef bint must_wait(self) except -1:
        """Whether an older claim of another thread names one of these Variables."""
        cdef set wanted = None
        cdef Claim older
        for older in list(queue):
            # Later claims may be waiting for one of this thread's, so waiting for them deadlocks.
            if older.owner is self.owner:
                return False
            if wanted is None:
                wanted = {<size_t><PyObject*>variable for variable in self.variables}
            for variable in older.variables:
                if <size_t><PyObject*>variable in wanted:
                    return True
        return False


cdef Claim claim(object variables):
    """Acquire a claim, which the caller must release."""
    cdef Claim taken = Claim.__new__(Claim)
    taken.variables = variables
    taken.take()
    return taken


cdef int wait_for_writers(object tensors) except -1:
    """Return once no other thread is changing any Variable among these."""
    cdef list variables = [tensor for tensor in tensors if isinstance(tensor, Variable)]
    return claim(variables).give_up() if variables else 0


def _drop_other_threads():
    global claims_open
    cdef Claim each
    queue[:] = [each for each in queue if each.owner is context()]
    claims_open = len(queue)


register_at_fork(after_in_child=_drop_other_threads)
