"""Matrix products over groups of rows, whose sizes are known only when the kernel runs."""
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._call cimport Call, KernelFunction, Layout, item_size

# The first six are the operands of one group's product, which has no addend, mask or packed b.
cdef enum:
    OUT = 0
    ENDS = 3
    MULTIPLY = 4  # holds the address of the kernel for one product
    PRODUCT_OPERANDS = 6


cdef char* part_of(
    const Call* call, int operand, Layout* part, int64_t group, int64_t start, int64_t stop
) noexcept nogil:
    """A group's matrix of an operand with three axes, or else its share of the rows or depth."""
    cdef const Layout* whole = call.layouts[operand]
    cdef int axis = operand == 1 and call.layouts[OUT].ndim == 3, i
    cdef int64_t offset = group * whole.strides[0]
    part.dtype, part.ndim, part.contiguous = whole.dtype, 2, False
    for i in range(2):
        part.shape[i] = whole.shape[whole.ndim - 2 + i]
        part.strides[i] = whole.strides[whole.ndim - 2 + i]
    if whole.ndim == 2:
        part.shape[axis], offset = stop - start, start * whole.strides[axis]
    part.size = part.shape[0] * part.shape[1]
    return call.data[operand] + offset * item_size(whole.dtype)


cdef int product(Call* call) noexcept nogil:
    """Operands: a row-major output, a, b, where each group ends, and MULTIPLY.

    If b has a matrix for each group, the groups are rows of a, and any later rows give zeros. If
    the output has one for each, they are runs of the depth.
    """
    cdef const Layout* out = call.layouts[OUT]
    cdef const int64_t* ends = <int64_t*>call.data[ENDS]
    cdef KernelFunction multiply = <KernelFunction>(<size_t*>call.data[MULTIPLY])[0]
    cdef int64_t length = call.layouts[1].shape[out.ndim - 2], start = 0, group
    cdef Layout parts[3]
    cdef const Layout* layouts[PRODUCT_OPERANDS]
    cdef char* data[PRODUCT_OPERANDS]
    cdef Call one = call[0]
    cdef int i
    for group in range(call.layouts[ENDS].size):
        if not start <= ends[group] <= length:
            call.fault[0], call.fault[1], call.fault[2] = ends[group], start, length
            return 1
        start = ends[group]
    if out.size == 0:
        return 0
    for i in range(PRODUCT_OPERANDS):
        data[i], layouts[i] = NULL, &parts[i] if i < 3 else NULL
    one.count, one.data, one.layouts, start = PRODUCT_OPERANDS, data, layouts, 0
    for group in range(call.layouts[ENDS].size):
        for i in range(3):
            data[i] = part_of(call, i, &parts[i], group, start, ends[group])
        multiply(&one)
        start = ends[group]
    if out.ndim == 2:
        data[OUT] = part_of(call, OUT, &parts[OUT], 0, start, length)
        memset(data[OUT], 0, parts[OUT].size * item_size(out.dtype))
    return 0


KERNELS = {"product": <size_t>product}
