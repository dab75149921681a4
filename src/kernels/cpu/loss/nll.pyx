"""The negative log-likelihood of integer labels. `launchers/nll.py` describes the arrays."""
from libc.stdint cimport int64_t, uint64_t

from ..._call cimport Call, Layout, relaxed_store
from ..sharing cimport for_shares
from ..simd.vectors cimport *

cdef enum:
    LOSSES, PLACES, KEPT, LOG_PROBS, LABELS, IGNORED

cdef enum:
    ROW_WORK = 8  # in additions, since each row is read from a cache line of its own


cdef inline bint is_ignored(const Call* call, int64_t label) noexcept nogil:
    return call.data[IGNORED] != NULL and label == (<int64_t*>call.data[IGNORED])[0]


cdef void pick_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const Layout* layout = call.layouts[LOG_PROBS]
    cdef int64_t inner = layout.shape[1], classes = layout.shape[2], row, label, start, stop
    cdef int64_t by_row = layout.strides[1], by_class = layout.strides[2], outer = first // inner
    cdef const int64_t* labels = <int64_t*>call.data[LABELS]
    cdef int64_t* places = <int64_t*>call.data[PLACES]
    cdef real* losses = <real*>call.data[LOSSES]
    cdef real* kept = <real*>call.data[KEPT]
    cdef const real* matrix
    while first < end:
        matrix, start = <real*>call.data[LOG_PROBS] + outer * layout.strides[0], outer * inner
        stop = min(start + inner, end)
        for row in range(first, stop):
            label = labels[row]
            if <uint64_t>label < <uint64_t>classes and not is_ignored(call, label):
                losses[row] = 0 - matrix[(row - start) * by_row + label * by_class]
                places[row], kept[row] = label, 1
            else:
                losses[row], places[row], kept[row] = 0, -1, 0
                if not is_ignored(call, label):
                    relaxed_store(&(<Call*>call).fault[0], 1)
        first, outer = stop, outer + 1


cdef int pick_labels(Call* call) noexcept nogil:
    cdef int64_t rows = call.layouts[LABELS].size, row, label
    call.fault[0] = 0
    for_shares(call, pick_rows, rows, ROW_WORK * rows)
    # The first bad label is looked for on one thread, so that it is always the one named.
    for row in range(rows if call.fault[0] else 0):
        label = (<int64_t*>call.data[LABELS])[row]
        if (<int64_t*>call.data[PLACES])[row] < 0 and not is_ignored(call, label):
            call.fault[0], call.fault[1] = label, call.layouts[LOG_PROBS].shape[2]
            return 1
    return 0


KERNELS = {"pick_labels": <size_t>pick_labels}
