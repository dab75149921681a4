"""Products with a sparse matrix, which is a list of edges from a source row to a target row.

A table is row-major (rows, heads, width), and an edge has one number for each head.
"""
from libc.stdint cimport int64_t, uint64_t

from ..._call cimport Call, thread_count
from ..._tuning cimport MANY_SHARES, SHARE_WORK
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from ..simd.vectors cimport *

# The operands, which are all dense. EDGES is (edges, heads).
cdef enum:
    TARGET_TABLE, SOURCE_TABLE, TARGETS, SOURCES, EDGES

cdef enum:
    LISTED = 1024  # edges that are sorted through at a time
    EDGES_AHEAD = 8  # the start of a source row is fetched so many edges early
    SHORT = 4  # elements in the narrowest vector


cdef int find_fault(Call* call, int operand, int table, int64_t lowest) noexcept nogil:
    cdef const int64_t* indices = <int64_t*>call.data[operand]
    cdef int64_t length = call.layouts[table].shape[0], count = call.layouts[operand].size, i
    cdef uint64_t faults = 0, span = length - lowest
    for i in range(count):
        faults |= <uint64_t>indices[i] - <uint64_t>lowest >= span
    for i in range(count if faults else 0):
        if not lowest <= indices[i] < length:
            call.fault[0], call.fault[1] = indices[i], length
            return 1
    return 0


cdef inline int find_faults(Call* call, int64_t lowest) noexcept nogil:
    return find_fault(call, SOURCES, SOURCE_TABLE, lowest) or find_fault(
        call, TARGETS, TARGET_TABLE, lowest
    )


cdef inline void add_scaled(real* out, const real* x, real scale, int64_t width) noexcept nogil:
    """No store is masked, since the next head's load would have to wait for it."""
    cdef real sums[SHORT]
    cdef int64_t at = 0, i
    while at + LANES <= width:
        store(out + at, load(out + at) + load(x + at) * splat(scale))
        at += LANES
    while at + SHORT <= width:
        for i in range(SHORT):
            sums[i] = out[at + i] + x[at + i] * scale
        for i in range(SHORT):
            out[at + i] = sums[i]
        at += SHORT
    for i in range(SHORT - 1):
        if at + i < width:
            out[at + i] += x[at + i] * scale


cdef inline void add_edges(
    const Call* call, const int64_t* edges, int64_t count, int64_t width
) noexcept nogil:
    cdef real* out = <real*>call.data[TARGET_TABLE]
    cdef const real* x = <real*>call.data[SOURCE_TABLE]
    cdef const real* scales = <real*>call.data[EDGES]
    cdef const int64_t* targets = <int64_t*>call.data[TARGETS]
    cdef const int64_t* sources = <int64_t*>call.data[SOURCES]
    cdef int64_t heads = call.layouts[TARGET_TABLE].shape[1], row = heads * width, i, head, edge
    cdef real* target
    cdef const real* source
    for i in range(count):
        prefetch(x + sources[edges[min(i + EDGES_AHEAD, count - 1)]] * row)
        edge = edges[i]
        target, source = out + targets[edge] * row, x + sources[edge] * row
        for head in range(heads):
            add_scaled(
                target + head * width, source + head * width,
                scales[edge * heads + head] if scales else 1, width,
            )


cdef void add_to_rows(const Call* call, int64_t low, int64_t high, char* scratch) noexcept nogil:
    """The edges into these rows are listed first, since a branch on each would be mispredicted."""
    cdef const int64_t* targets = <int64_t*>call.data[TARGETS]
    cdef const int64_t* sources = <int64_t*>call.data[SOURCES]
    cdef int64_t total = call.layouts[TARGETS].size, width = call.layouts[TARGET_TABLE].shape[2]
    cdef int64_t first = 0, count, edge
    cdef int64_t mine[LISTED]
    while first < total:
        count = 0
        for edge in range(first, min(first + LISTED, total)):
            mine[count] = edge
            count += (low <= targets[edge]) & (targets[edge] < high) & (sources[edge] >= 0)
        if width == SHORT:  # a width of one vector gets a loop of its own
            add_edges(call, mine, count, SHORT)
        elif SHORT != LANES == width:
            add_edges(call, mine, count, LANES)
        else:
            add_edges(call, mine, count, width)
        first += LISTED


cdef int sparse_product(Call* call) noexcept nogil:
    """Add each edge's source row, times its numbers if there are any, to its target row, in order.

    An edge with an index of -1 is left out. A bad index changes nothing.
    """
    cdef const int64_t* shape = call.layouts[TARGET_TABLE].shape
    cdef int64_t work = call.layouts[TARGETS].size * shape[1] * shape[2]
    if find_faults(call, -1):
        return 1
    count_path("sparse: scaled rows" if call.data[EDGES] else "sparse: plain rows")
    # Every task reads all the indices, so there is one for each thread.
    work = min(work, MANY_SHARES * SHARE_WORK * thread_count(call))
    for_shares(call, add_to_rows, shape[0], work)
    return 0


cdef void multiply_ends(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const int64_t* targets = <int64_t*>call.data[TARGETS]
    cdef const int64_t* sources = <int64_t*>call.data[SOURCES]
    cdef int64_t heads = call.layouts[TARGET_TABLE].shape[1], edge, head, at
    cdef int64_t width = call.layouts[TARGET_TABLE].shape[2]
    cdef real* out = <real*>call.data[EDGES]
    cdef const real* a
    cdef const real* b
    cdef vec total
    for edge in range(first, end):
        a = <real*>call.data[TARGET_TABLE] + targets[edge] * heads * width
        b = <real*>call.data[SOURCE_TABLE] + sources[edge] * heads * width
        for head in range(heads):
            if width == SHORT:
                out[edge * heads + head] = (a[0] * b[0] + a[2] * b[2]) + (a[1] * b[1] + a[3] * b[3])
            else:
                total, at = splat(0), 0
                while at < width:
                    total = fma(load_some(a + at, width - at), load_some(b + at, width - at), total)
                    at += LANES
                out[edge * heads + head] = sum_lanes(total)
            a, b = a + width, b + width


cdef int edge_dots(Call* call) noexcept nogil:
    """For each edge and head, the dot product of the rows at its two ends."""
    cdef int64_t work = call.layouts[EDGES].size * call.layouts[TARGET_TABLE].shape[2]
    if find_faults(call, 0):
        return 1
    for_shares(call, multiply_ends, call.layouts[TARGETS].size, work)
    return 0


KERNELS = {"sparse_product": <size_t>sparse_product, "edge_dots": <size_t>edge_dots}
