"""Reductions of integers, and running sums: plain loops, vectorised by the compiler."""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from .._call cimport FLOAT32, FLOAT64, INT32, INT64, Call, ceil_div, item_size
from .reducing cimport *
from .sharing cimport for_shares

ctypedef fused integer:
    uint8_t
    int32_t
    int64_t

ctypedef fused floating:
    float
    double

cdef enum:
    COLUMNS = 512

# Some columns of one matrix of the input.
cdef struct Piece:
    int64_t length
    int64_t columns
    int64_t step


cdef inline integer merge(int kind, integer total, integer value) noexcept nogil:
    if kind == MAX or kind == MIN:
        return max(total, value) if kind == MAX else min(total, value)
    if kind == PROD:
        return <integer>(<uint64_t>total * <uint64_t>value)
    return <integer>(<uint64_t>total + <uint64_t>value)


cdef inline void fold(int kind, integer* out, const integer* x, Piece piece) noexcept nogil:
    cdef integer total = x[0]
    cdef int64_t row, c
    if piece.step == 1:
        for row in range(1, piece.length):
            total = merge(kind, total, x[row])
        out[0] = total
        return
    for c in range(piece.columns):
        out[c] = x[c]
    for row in range(1, piece.length):
        for c in range(piece.columns):
            out[c] = merge(kind, out[c], x[row * piece.step + c])


cdef inline void find(int kind, int64_t* out, const integer* x, Piece piece) noexcept nogil:
    cdef integer best[COLUMNS]
    cdef int64_t row, c
    for c in range(piece.columns):
        best[c], out[c] = x[c], 0
    for row in range(1, piece.length):
        x += piece.step
        for c in range(piece.columns):
            if x[c] > best[c] if kind == ARGMAX else x[c] < best[c]:
                best[c], out[c] = x[c], row


cdef inline void reduce_whole(int kind, void* out, const integer* x, Piece piece) noexcept nogil:
    cdef int64_t row, c
    cdef integer* sums = <integer*>out
    if kind == SUM:
        fold(SUM, sums, x, piece)
    elif kind == MAX:
        fold(MAX, sums, x, piece)
    elif kind == MIN:
        fold(MIN, sums, x, piece)
    elif kind == PROD:
        fold(PROD, sums, x, piece)
    elif kind == RUNNING_SUM:
        for row in range(piece.length):
            for c in range(row * piece.step, row * piece.step + piece.columns):
                sums[c] = merge(SUM, sums[c - piece.step], x[c]) if row else x[c]
    else:
        find(kind, <int64_t*>out, x, piece)


cdef inline void running_sum(floating* out, const floating* x, Piece piece) noexcept nogil:
    cdef double totals[COLUMNS]
    cdef double total = 0, first, both
    cdef int64_t row = 0, c
    if piece.step == 1:
        while row + 2 <= piece.length:  # two at a time halves the wait for each addition
            first = x[row]
            both = first + x[row + 1]
            out[row], out[row + 1] = total + first, total + both
            total += both
            row += 2
        if row < piece.length:
            out[row] = total + x[row]
        return
    for c in range(piece.columns):
        totals[c] = 0
    for row in range(piece.length):
        for c in range(piece.columns):
            totals[c] += x[row * piece.step + c]
            out[row * piece.step + c] = totals[c]


cdef void reduce_pieces(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int kind = call.settings.ints[0], dtype = call.layouts[1].dtype
    cdef Piece piece = Piece(call.layouts[1].shape[1], 0, call.layouts[1].shape[2])
    cdef int64_t blocks = ceil_div(piece.step, COLUMNS), unit, column, start, out_start
    for unit in range(first, end):
        column = unit % blocks * COLUMNS
        piece.columns = min(COLUMNS, piece.step - column)
        start = unit // blocks * piece.length * piece.step + column
        out_start = start if kind == RUNNING_SUM else unit // blocks * piece.step + column
        x = call.data[1] + start * item_size(dtype)
        out = call.data[0] + out_start * item_size(call.layouts[0].dtype)
        if dtype == FLOAT32:
            running_sum(<float*>out, <float*>x, piece)
        elif dtype == FLOAT64:
            running_sum(<double*>out, <double*>x, piece)
        elif dtype == INT64:
            reduce_whole(kind, out, <int64_t*>x, piece)
        elif dtype == INT32:
            reduce_whole(kind, out, <int32_t*>x, piece)
        else:
            reduce_whole(kind, out, <uint8_t*>x, piece)


cdef int reduce(Call* call) noexcept nogil:
    """Operands, row-major: the output, and an input (outer, length, inner). Setting: the kind."""
    cdef int64_t units = call.layouts[1].shape[0] * ceil_div(call.layouts[1].shape[2], COLUMNS)
    if call.layouts[1].size:
        for_shares(call, reduce_pieces, units, call.layouts[1].size)
    return 0


KERNELS = {"reduce": <size_t>reduce}
