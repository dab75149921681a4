"""Matrix products of integers, which wrap around as NumPy's do, and of booleans.

Blocks of both operands are copied so that they run along the depth, and the compiler vectorises
their inner products.
"""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from ..._call cimport BOOL, INT32, INT64, Call, Layout, ceil_div
from ...system.debug cimport count_path
from ..elements cimport integer
from ..sharing cimport for_shares

# What is multiplied. The low bits of a product need only the low bits of its factors.
ctypedef fused word:
    uint32_t
    uint64_t

cdef enum:
    OUT = 0
    A = 1
    B = 2  # transposed, so that both operands end in the depth

cdef enum:
    SIDE = 64  # of a block of the output
    DEPTH = 256  # of the copies


cdef inline void pack(
    word* target, const integer* source, const Layout* layout, int64_t lines, int64_t depth
) noexcept nogil:
    cdef int64_t line_step = layout.strides[layout.ndim - 2], step = layout.strides[layout.ndim - 1]
    cdef int64_t turned = lines - lines % 8 if line_step == 1 else 0, group, line, k
    for group in range(turned // 8):  # so that each cache line of a transposed source is read once
        for k in range(depth):
            for line in range(8):
                target[(8 * group + line) * depth + k] = <word>source[8 * group + line + k * step]
    for line in range(turned, lines):
        for k in range(depth):
            target[line * depth + k] = <word>source[line * line_step + k * step]


cdef inline void add_four_columns(
    uint64_t* sums, const word* a, const word* b, int64_t depth
) noexcept nogil:
    """They share each load of the row."""
    cdef word first = 0, second = 0, third = 0, fourth = 0
    cdef int64_t k
    for k in range(depth):
        first += a[k] * b[k]
        second += a[k] * b[depth + k]
        third += a[k] * b[2 * depth + k]
        fourth += a[k] * b[3 * depth + k]
    sums[0] += first
    sums[1] += second
    sums[2] += third
    sums[3] += fourth


cdef inline void add_products(
    uint64_t* sums, const word* a, const word* b, int64_t rows, int64_t columns, int64_t depth
) noexcept nogil:
    """A few columns stay in L1 while the rows pass."""
    cdef word total
    cdef int64_t column = 0, row, k
    while column + 4 <= columns:
        for row in range(rows):
            add_four_columns(sums + row * columns + column, a + row * depth, b, depth)
        column, b = column + 4, b + 4 * depth
    while column < columns:
        for row in range(rows):
            total = 0
            for k in range(depth):
                total += a[row * depth + k] * b[k]
            sums[row * columns + column] += total
        column, b = column + 1, b + depth


cdef inline int64_t offset_of(const Layout* layout, int64_t matrix, int64_t line) noexcept nogil:
    cdef int64_t offset = line * layout.strides[layout.ndim - 2]
    cdef int axis
    for axis in range(layout.ndim - 3, -1, -1):
        offset += matrix % layout.shape[axis] * layout.strides[axis]
        matrix //= layout.shape[axis]
    return offset


cdef void multiply_block(const Call* call, integer* out, int64_t block, word* space) noexcept nogil:
    cdef int last = call.layouts[OUT].ndim - 1
    cdef int64_t height = call.layouts[OUT].shape[last - 1], width = call.layouts[OUT].shape[last]
    cdef int64_t across = ceil_div(width, SIDE), down = ceil_div(height, SIDE)
    cdef int64_t matrix = block // across // down
    cdef int64_t top = block // across % down * SIDE, edge = block % across * SIDE
    cdef int64_t rows = min(SIDE, height - top), columns = min(SIDE, width - edge)
    cdef int64_t left = call.layouts[A].shape[last], depth, row, i
    cdef const integer* a = <integer*>call.data[A] + offset_of(call.layouts[A], matrix, top)
    cdef const integer* b = <integer*>call.data[B] + offset_of(call.layouts[B], matrix, edge)
    cdef word* packed_b = space + <int>SIDE * DEPTH
    cdef uint64_t* sums = <uint64_t*>(packed_b + <int>SIDE * DEPTH)
    for i in range(rows * columns):
        sums[i] = 0
    while left:
        depth = min(DEPTH, left)
        pack(space, a, call.layouts[A], rows, depth)
        pack(packed_b, b, call.layouts[B], columns, depth)
        add_products(sums, space, packed_b, rows, columns, depth)
        a += depth * call.layouts[A].strides[last]
        b += depth * call.layouts[B].strides[last]
        left -= depth
    for i in range(rows * columns if call.layouts[OUT].dtype == BOOL else 0):
        sums[i] = sums[i] != 0
    out += (matrix * height + top) * width + edge
    for row in range(rows):
        for i in range(columns):
            out[row * width + i] = <integer>sums[row * columns + i]


cdef void multiply_blocks(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    cdef int64_t block
    for block in range(first, end):
        if call.layouts[OUT].dtype == INT64:
            multiply_block(call, <int64_t*>call.data[OUT], block, <uint64_t*>scratch)
        elif call.layouts[OUT].dtype == INT32:
            multiply_block(call, <int32_t*>call.data[OUT], block, <uint32_t*>scratch)
        else:
            multiply_block(call, <uint8_t*>call.data[OUT], block, <uint32_t*>scratch)


cdef int product(Call* call) noexcept nogil:
    """The output is row-major, and the operands have been broadcast to its batch."""
    cdef const Layout* out = call.layouts[OUT]
    cdef int64_t height = out.shape[out.ndim - 2], width = out.shape[out.ndim - 1]
    if height > SIDE or width > SIDE:
        count_path("integer product: output in blocks")
    if call.layouts[A].shape[out.ndim - 1] > DEPTH:
        count_path("integer product: depth in blocks")
    if out.size > height * width:
        count_path("integer product: batch")
    if out.size:
        for_shares(
            call, multiply_blocks,
            out.size // (height * width) * ceil_div(height, SIDE) * ceil_div(width, SIDE),
            out.size * min(call.layouts[A].shape[out.ndim - 1] + 1, DEPTH * DEPTH),
        )
    return 0


KERNELS = {"product": <size_t>product}
