# What a microkernel gives the driver of matrix products, and what it is given.
#
# A product is rows by depth by columns, which the literature calls M, K and N. A *tile* is the MR
# by NR sums that a microkernel makes at once. A *strip* is MR rows of a, and a *panel* is NR
# columns of b.
from libc.stdint cimport int64_t

from ..simd.vectors cimport real
from .product cimport Matrix, Product

# b, packed into panels that follow each other. Only the microkernel knows the order inside a panel.
# But each KR steps of its depth lie together, so a panel can be entered at any multiple of KR.
cdef struct Packed:
    char* data  # NULL if there is none
    int64_t depth  # rounded up to KR
    int64_t columns  # rounded up to the microkernel's unit, so the last panel may be narrow
    int64_t nr
    int64_t item_bytes
    int64_t first_step  # the step of the depth that counts as zero

# Rows of a, packed. The caller gives `rows.data`, `depth` and `columns`, and `pack_a` the rest.
cdef struct PackedRows:
    Matrix rows  # the first strip
    int64_t strip_bytes  # from one strip to the next, or zero if `rows` simply goes on
    int64_t depth
    int64_t columns  # of the b that they will meet, which says how much packing may cost

# Where a block of b lies, whether it is packed or not. The steps are from one row to the next.
cdef struct Panels:
    const char* first
    int64_t step
    int64_t panel_bytes  # from one panel to the next
    const char* tail  # the columns after the last whole panel. Their last vector can be read whole
    int64_t tail_step

# Runs of memory that will be wanted next. Each tile asks for a few of their cache lines, which then
# arrive while it computes.
cdef struct Lookahead:
    const char* run
    int64_t runs
    int64_t run_bytes
    int64_t run_step  # in bytes
    int64_t at  # bytes into the run
    int64_t lines_per_tile

# One call of a microkernel: at most MR rows, by a block of b.
cdef struct Strip:
    Product p  # its output, addend and mask have dense rows, and `b` below stands for its b
    Panels b
    bint adding  # to the sums over earlier blocks of the depth, which are in the output
    # Only a microkernel that reads ANYTHING is given these. If `starts` is not NULL, it says where
    # each row of a begins. The depth is then `runs` dense runs of `p.depth`, at these offsets.
    const real** starts
    const int64_t* run_offsets
    int64_t runs

# What a microkernel can read where it lies, without packing.
cdef enum InPlace:
    NOTHING
    BFLOAT16_ROWS  # whole strips of a, if their rows are dense and their depth a multiple of KR
    ANYTHING  # a with any steps, and b with dense rows, as `real`. Its panels are plain rows

cdef enum:
    MOST_ROWS = 64

cdef struct Microkernel:
    int64_t mr  # at most MOST_ROWS, as is `row_block`
    int64_t nr  # a power of two, as are the next three. At most 256 bytes of sums
    int64_t kr
    int64_t row_unit  # a tile's rows cost as much as the next multiple of this
    int64_t column_unit  # the same for its columns. At least a vector
    int64_t item_bytes  # of a packed element. With 2, the factors are rounded to bfloat16
    int64_t fewest_rows  # a shorter strip would wait on its own sums, and is avoided
    int64_t row_block  # the rows of a that are packed at a time: a multiple of MR
    int64_t depth_block  # the most depth that one call sums (bits)
    double cycles  # for a multiply-add, at best
    InPlace in_place
    # Write a block to its place among the packed steps `k` on. That is a multiple of KR, and
    # `column` one of the vector's lanes. Zeros fill the depth up to KR.
    void (*pack_a)(
        PackedRows* target, int64_t k, const Matrix* block, int64_t rows, int64_t depth
    ) noexcept nogil
    void (*pack_b)(
        const Packed* target, int64_t k, int64_t column, const Matrix* block, int64_t depth,
        int64_t columns,
    ) noexcept nogil
    void (*multiply_strip)(const Strip* strip, Lookahead* ahead) noexcept nogil
    # These run on each thread before and after its strips. They may be NULL.
    void (*enter)() noexcept nogil
    void (*leave)() noexcept nogil
    # The driver puts itself here, for kernels that multiply inside their own tasks. It uses
    # PRODUCT_SCRATCH of the scratch space, and takes `b` in place of `p.b` unless that is NULL.
    void (*multiply)(
        const Microkernel* kernel, const Product* p, const Packed* b, char* scratch
    ) noexcept nogil


cdef inline int64_t padded(int64_t count, int64_t power_of_two) noexcept nogil:
    return count + power_of_two - 1 & -power_of_two


cdef inline Packed packed_at(
    const Microkernel* kernel, void* data, int64_t depth, int64_t columns
) noexcept nogil:
    return Packed(
        <char*>data, padded(depth, kernel.kr), padded(columns, kernel.column_unit), kernel.nr,
        kernel.item_bytes, 0,
    )


cdef inline int64_t packed_bytes(const Packed* b) noexcept nogil:
    return b.depth * b.columns * b.item_bytes


cdef inline Packed packed_from(Packed b, int64_t k, int64_t column) noexcept nogil:
    """What lies beyond a step of the depth and the start of a panel."""
    if b.data:
        b.data += column * b.depth * b.item_bytes
        b.columns -= column
        b.first_step += k
    return b


cdef inline int64_t panel_width(const Packed* b, int64_t column) noexcept nogil:
    """Of the panel that has this column."""
    return min(b.nr, b.columns - (column & -b.nr))


cdef inline char* panel_at(const Packed* b, int64_t k, int64_t column) noexcept nogil:
    """Where step `k` begins, in the panel that has this column."""
    return b.data + b.item_bytes * (
        (column & -b.nr) * b.depth + (b.first_step + k) * panel_width(b, column)
    )


cdef inline Panels panels_of(const Packed* b, int64_t k, int64_t columns) noexcept nogil:
    return Panels(
        panel_at(b, k, 0), b.nr, b.nr * b.depth * b.item_bytes, panel_at(b, k, columns),
        panel_width(b, columns),
    )


cdef inline int64_t strip_height(const Microkernel* kernel, int64_t rows_left) noexcept nogil:
    """The last two strips share their rows evenly, if the last would be too short."""
    if rows_left <= kernel.mr:
        return rows_left
    return (rows_left + 1) // 2 if rows_left < kernel.mr + kernel.fewest_rows else kernel.mr
