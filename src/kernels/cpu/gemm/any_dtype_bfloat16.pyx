"""Matrix products that involve bfloat16. Their sums, outputs, addends and masks are float32.

A rounded product takes factors of either dtype to the bfloat16 tile. A widening product reads a
bfloat16 b where it lies, and multiplies in float32.
"""
from libc.stdint cimport int64_t, uint16_t

from ..._bfloat16 cimport from_bfloat16
from ..._call cimport (
    BFLOAT16, SCRATCH_BYTES, Call, Layout, ceil_div, item_size, round_up, run_tasks, share_start,
    thread_count,
)
from ...system.debug cimport count_path
from .product cimport PRODUCT_SCRATCH, Multiply
from .rounding_tile cimport Packed, RoundingTile
from ..simd.vectors cimport *

from ...._imports import import_late

include "../simd/matrices.pxi"
include "bfloat16_packing.pxi"
include "bfloat16_tiles.pxi"

# The float32 products' module for the same instruction set.
cdef Multiply multiply_floats = <Multiply><size_t>import_late(
    __name__.replace("any_dtype_bfloat16", "products").removesuffix("_bf16") + "_f32"
).MULTIPLY

cdef enum:
    OUT = 0
    LEFT = 1
    RIGHT = 2
    ADDEND = 3
    MASK = 4

# All by hand. Those marked "bits" decide the order of sums.
cdef enum:
    TASK_WORK = 524288  # the multiply-adds that are worth a thread
    READING_WORK = 16  # what reading an element of b costs, in multiply-adds
    PACKING_WORK = 32  # and what packing an element of either factor does
    FEW_ROWS = 4  # up to so many, each element of b is widened in a register (bits)
    PASSES = 4  # over b, of that many rows each, before blocks are quicker (bits)
    PASS_BYTES = 262144  # of b, in each pass of inner products
    BYTES_AHEAD = 1024  # how far ahead inner products fetch b
    STREAMED_COLUMNS = 4096  # their sums stay in L1 or L2
    # More rows take blocks of b of this size, widened in scratch space (bits).
    WIDENED_DEPTH = 512
    WIDENED_COLUMNS = 128
    LINES_AHEAD = 8  # widening fetches the row or column so many further on

ctypedef void (*Method)(const Product* p, Factor a, Factor b, char* scratch) noexcept nogil

cdef struct Job:
    const Call* call
    Method method
    int64_t column_unit
    int64_t row_tasks
    int64_t column_tasks


cdef inline void dots_of(
    real* sums, Factor a, Factor b, int64_t depth, const int64_t* columns, int rows
) noexcept nogil:
    """Inner products of a few dense rows with four dense columns."""
    cdef vec totals[FEW_ROWS * 4]
    cdef vec line[FEW_ROWS]
    cdef const char* starts[4]
    cdef vec other
    cdef int64_t k = 0
    cdef int r, c
    for c in range(4):
        starts[c] = b.data + columns[c] * b.line_step
        for r in range(rows):
            totals[4 * r + c] = splat(0)
    while k + LANES <= depth:
        for r in range(rows):
            line[r] = load(<real*>(a.data + r * a.line_step) + k)
        for c in range(4):
            other = load_bfloat16(starts[c] + 2 * k)
            prefetch(starts[c] + 2 * k + <int>BYTES_AHEAD)
            for r in range(rows):
                totals[4 * r + c] = fma(line[r], other, totals[4 * r + c])
        k += LANES
    if k < depth:
        for r in range(rows):
            line[r] = load_first(<real*>(a.data + r * a.line_step) + k, depth - k)
        for c in range(4):
            other = read_any(starts[c] + 2 * k, 2, depth - k, True)
            for r in range(rows):
                totals[4 * r + c] = fma(line[r], other, totals[4 * r + c])
    for r in range(rows):
        for c in range(4):
            sums[r * STREAMED_COLUMNS + columns[c]] = sum_lanes(totals[4 * r + c])


cdef inline void stream_lines(
    real* sums, Factor a, Factor b, int64_t columns, int rows, int depth
) noexcept nogil:
    """Add the part of a few dense rows of b, each read from end to end."""
    cdef vec factors[FEW_ROWS * 4]
    cdef vec lines[4]
    cdef vec total
    cdef int64_t at = 0
    cdef int r, k
    for r in range(rows):
        for k in range(depth):
            factors[4 * r + k] = splat((<real*>(a.data + r * a.line_step))[k])
    while at < columns:
        for k in range(depth):
            place = b.data + k * b.depth_step + 2 * at
            prefetch(place + 4 * b.depth_step)
            lines[k] = (
                load_bfloat16(place) if at + LANES <= columns
                else read_any(place, 2, columns - at, True)
            )
        for r in range(rows):
            total = load(sums + r * STREAMED_COLUMNS + at)
            for k in range(depth):
                total = fma(factors[4 * r + k], lines[k], total)
            store(sums + r * STREAMED_COLUMNS + at, total)
        at += LANES


cdef inline void sum_few_rows(
    real* sums, Factor a, Factor b, int64_t depth, int64_t columns, int rows
) noexcept nogil:
    cdef int64_t quarter = ceil_div(columns, 4), i, r
    cdef int64_t picked[4]
    if is_dense(&b, b.depth_step):
        count_path("widening product: inner products")
        # A column from each quarter makes four long runs of memory, which the processor fetches
        # much faster than four short neighbours.
        for i in range(quarter):
            for r in range(4):
                picked[r] = min(i + r * quarter, columns - 1)
            dots_of(sums, a, b, depth, picked, rows)
        return
    count_path("widening product: streamed")
    for r in range(rows):
        for i in range(round_up(columns, LANES)):
            sums[r * STREAMED_COLUMNS + i] = 0
    for i in range(depth // 4):
        stream_lines(sums, from_place(a, 0, 4 * i), from_place(b, 0, 4 * i), columns, rows, 4)
    for i in range(depth // 4 * 4, depth):
        stream_lines(sums, from_place(a, 0, i), from_place(b, 0, i), columns, rows, 1)


cdef void multiply_few_rows(const Product* p, Factor a, Factor b, char* scratch) noexcept nogil:
    cdef real* sums = <real*>scratch
    cdef int64_t across, column
    cdef Product block
    cdef Factor part
    for across in range(ceil_div(p.columns, STREAMED_COLUMNS)):
        column = across * STREAMED_COLUMNS
        block = block_of(p, 0, p.rows, column, min(p.columns - column, STREAMED_COLUMNS))
        part = from_place(b, column, 0)
        if p.rows == 1:
            sum_few_rows(sums, a, part, p.depth, block.columns, 1)
        elif p.rows == 2:
            sum_few_rows(sums, a, part, p.depth, block.columns, 2)
        elif p.rows == 3:
            sum_few_rows(sums, a, part, p.depth, block.columns, 3)
        else:
            sum_few_rows(sums, a, part, p.depth, block.columns, 4)
        finish(&block, sums, STREAMED_COLUMNS)


cdef void multiply_in_passes(const Product* p, Factor a, Factor b, char* scratch) noexcept nogil:
    cdef int64_t width = p.columns, across, column, group, row
    cdef Product block
    if p.rows > FEW_ROWS and is_dense(&b, b.depth_step):  # so that later passes read from L2
        width = round_up(PASS_BYTES // (2 * p.depth + 1) + 1, LANES)
    for across in range(ceil_div(p.columns, width)):
        for group in range(ceil_div(p.rows, FEW_ROWS)):
            row, column = group * FEW_ROWS, across * width
            block = block_of(
                p, row, min(p.rows - row, FEW_ROWS), column, min(p.columns - column, width)
            )
            multiply_few_rows(&block, from_place(a, row, 0), from_place(b, column, 0), scratch)


cdef Matrix widened(real* target, Factor b, int64_t depth, int64_t columns) noexcept nogil:
    """A block of b in float32, lying the same way."""
    cdef bint along = is_dense(&b, b.depth_step)
    cdef int64_t length = depth if along else columns, vectors = ceil_div(length, LANES), line, i
    cdef int64_t step = (vectors + 2) * LANES  # lines a power of two apart would evict each other
    cdef int64_t line_step = b.line_step if along else b.depth_step
    cdef int64_t by = b.depth_step if along else b.line_step
    cdef int64_t whole = length // LANES if by == 2 else 0
    for line in range(columns if along else depth):
        source = b.data + line * line_step
        for i in range(whole):
            prefetch(source + <int>LINES_AHEAD * line_step + 2 * i * LANES)
            store(target + line * step + i * LANES, load_bfloat16(source + 2 * i * LANES))
        for i in range(whole, vectors):
            store(
                target + line * step + i * LANES,
                read_any(source + i * LANES * by, by, length - i * LANES, True),
            )
    return matrix(target, 1, step) if along else matrix(target, step, 1)


cdef void multiply_widened(const Product* whole, Factor a, Factor b, char* scratch) noexcept nogil:
    cdef real* space = <real*>(scratch + <int>PRODUCT_SCRATCH)
    cdef int64_t across, down, column, columns, k
    cdef Product p
    count_path("widening product: in blocks")
    for across in range(ceil_div(whole.columns, WIDENED_COLUMNS)):
        column = across * WIDENED_COLUMNS
        columns = min(whole.columns - column, WIDENED_COLUMNS)
        for down in range(max(ceil_div(whole.depth, WIDENED_DEPTH), 1)):
            k = down * WIDENED_DEPTH
            p = for_depth(whole, k, WIDENED_DEPTH)
            p = block_of(&p, 0, p.rows, column, columns)
            p.a = matrix(<real*>from_place(a, 0, k).data, a.line_step // 4, a.depth_step // 4)
            p.b = widened(space, from_place(b, column, k), p.depth, columns)
            multiply_floats(&p, scratch)


cdef Matrix matrix_in_batch(const Call* call, int operand, int64_t number) noexcept nogil:
    """An operand's part in one product of the batch. Its axes may be missing or broadcast."""
    cdef const Layout* layout = call.layouts[operand]
    cdef const Layout* out = call.layouts[OUT]
    cdef int64_t steps[2]
    cdef int64_t offset = 0, step
    cdef int axis, own
    if layout == NULL:
        return matrix(NULL, 0, 0)
    for axis in range(out.ndim - 1, -1, -1):
        own = axis - out.ndim + layout.ndim
        step = layout.strides[own] if own >= 0 and layout.shape[own] != 1 else 0
        if axis >= out.ndim - 2:
            steps[axis - out.ndim + 2] = step
        else:
            offset, number = offset + number % out.shape[axis] * step, number // out.shape[axis]
    return matrix(
        <real*>(call.data[operand] + offset * item_size(layout.dtype)), steps[0], steps[1]
    )


cdef Product product_in_batch(const Call* call, int64_t number) noexcept nogil:
    cdef const Layout* out = call.layouts[OUT]
    cdef const Layout* a = call.layouts[LEFT]
    cdef Product p = bare_product(
        out.shape[out.ndim - 2], out.shape[out.ndim - 1], a.shape[a.ndim - 1],
        matrix_in_batch(call, LEFT, number), matrix_in_batch(call, RIGHT, number),
        matrix_in_batch(call, OUT, number),
    )
    p.addend, p.mask = matrix_in_batch(call, ADDEND, number), matrix_in_batch(call, MASK, number)
    p.relu = call.settings.product.relu
    return p


cdef inline int64_t cut(int64_t total, int64_t unit, int64_t parts, int64_t index) noexcept nogil:
    return min(share_start(ceil_div(total, unit), parts, index) * unit, total)


cdef void product_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Product p = product_in_batch(job.call, index // (job.row_tasks * job.column_tasks))
    cdef int64_t down = index % job.row_tasks, across = index // job.row_tasks % job.column_tasks
    cdef int64_t row = cut(p.rows, TILE_ROWS, job.row_tasks, down)
    cdef int64_t column = cut(p.columns, job.column_unit, job.column_tasks, across)
    cdef Factor a = factor_of(p.a, job.call.layouts[LEFT].dtype == BFLOAT16)
    cdef Factor b = factor_of(transposed(p.b), job.call.layouts[RIGHT].dtype == BFLOAT16)
    p = block_of(
        &p, row, cut(p.rows, TILE_ROWS, job.row_tasks, down + 1) - row,
        column, cut(p.columns, job.column_unit, job.column_tasks, across + 1) - column,
    )
    job.method(&p, from_place(a, row, 0), from_place(b, column, 0), scratch)


cdef void choose_blocks(Job* job, const Product* p, int64_t wanted) noexcept nogil:
    """Cut the output into at most `wanted` blocks, of which the largest takes the least time."""
    cdef int64_t strips = ceil_div(p.rows, TILE_ROWS), panels = ceil_div(p.columns, PANEL)
    cdef int64_t down, across, rows, columns, work, least = 0
    for down in range(1, min(wanted, strips) + 1):
        across = min(wanted // down, panels)
        rows = min(ceil_div(strips, down) * TILE_ROWS, p.rows)
        columns = min(ceil_div(panels, across) * PANEL, p.columns)
        work = rows * columns + PACKING_WORK * (rows + columns)
        if down == 1 or work <= least:
            job.row_tasks, job.column_tasks, least = down, across, work
    if job.row_tasks > 1:
        count_path("bfloat16 product: split rows")


cdef int share_out(Call* call, Method method) noexcept nogil:
    """No task splits the depth, so the sums are the same at any thread count."""
    cdef Product p = product_in_batch(call, 0)
    cdef Job job = Job(call, method, WIDENED_COLUMNS if method == multiply_widened else PANEL, 1, 1)
    cdef int64_t matrices = call.layouts[OUT].size // (p.rows * p.columns), i
    cdef int64_t units = ceil_div(p.columns, job.column_unit)
    cdef double work = <double>matrices * (p.rows + READING_WORK) * p.columns * p.depth
    cdef int64_t threads = <int64_t>max(min(work / TASK_WORK, thread_count(call)), 1)
    cdef int64_t wanted = ceil_div(threads, matrices)
    if method == multiply_rounded:
        choose_blocks(&job, &p, wanted)
    else:
        job.column_tasks = min(wanted, units)
    cdef int64_t tasks = matrices * job.row_tasks * job.column_tasks
    if threads > 1:
        run_tasks(call, product_task, &job, tasks)
    else:
        for i in range(tasks):
            product_task(&job, i, call.scratch)
    return 0


cdef int rounded_product(Call* call) noexcept nogil:
    """Operands, as for float32: out, a, b, then an addend and a mask that may be absent."""
    return share_out(call, multiply_rounded) if call.layouts[OUT].size else 0


cdef int widening_product(Call* call) noexcept nogil:
    """The same operands, of which b alone is bfloat16."""
    if call.layouts[OUT].size == 0:
        return 0
    cdef Product p = product_in_batch(call, 0)
    cdef bint dense = p.a.column_step == 1 and 1 in (p.b.row_step, p.b.column_step)
    if dense and p.rows <= PASSES * FEW_ROWS:
        return share_out(call, multiply_in_passes)
    return share_out(call, multiply_widened)


cdef void multiply(const Product* p, char* scratch) noexcept nogil:
    if p.rows and p.columns:
        multiply_within(
            p, factor_of(p.a, False), factor_of(transposed(p.b), False), scratch, PRODUCT_SCRATCH
        )


cdef void pack_columns(Packed b, int64_t column, Matrix source, int64_t count) noexcept nogil:
    cdef real square[LANES * LANES]
    cdef int64_t start = column - column % PANEL, step = min(b.columns - start, PANEL), k, i, down
    cdef real* place = b.data + start * ceil_div(b.depth, 2) + (column - start)
    cdef Factor lines = factor_of(transposed(source), False)
    cdef Pairs packed = Pairs(&square[0], 1, LANES, 0)
    for down in range(ceil_div(b.depth, 2 * LANES)):
        k = down * 2 * LANES
        pack(packed, from_place(lines, 0, k), count, min(b.depth - k, 2 * LANES))
        for i in range(min(ceil_div(b.depth - k, 2), LANES)):
            store(place + (k // 2 + i) * step, load(square + i * LANES) if count else splat(0))


cdef void multiply_packed(
    real* sums, const real** rows, int64_t count, Packed b, int64_t first, int64_t end
) noexcept nogil:
    """At most TILE_DEPTH of the depth. A cut that would part a pair moves back by one."""
    cdef real strip[TILE_ROWS * STRIP_STEP]
    cdef int64_t k = first - first % 2, depth = (end if end == b.depth else end - end % 2) - k
    cdef int64_t column = 0, r
    cdef Lookahead nothing = look_ahead(NULL, 0, 0, 0)
    cdef Product p = bare_product(
        count, b.columns, ceil_div(depth, 2), matrix(strip, STRIP_STEP, 1),
        matrix(NULL, PANEL, 1), matrix(sums, b.columns, 1),
    )
    if first:
        p.addend = p.out
    for r in range(count):
        round_run(element(p.a, r, 0), <char*>(rows[r] + k), depth, 0, False)
    while column < b.columns:
        p.b.row_step = min(b.columns - column, PANEL)
        panel = b.data + column * ceil_div(b.depth, 2) + k // 2 * p.b.row_step
        any_tile(&p, 0, count, column, panel, &nothing)
        column += PANEL


cdef void round_runs(
    real* target, const real* source, const int64_t* offsets, int64_t runs, int64_t length
) noexcept nogil:
    cdef int64_t run
    for run in range(runs):
        round_run(
            <real*>(<uint16_t*>target + run * length), <char*>(source + offsets[run]), length, 0,
            False,
        )


cdef void pair_runs(
    real* target, const real* first, const real* second, int64_t length
) noexcept nogil:
    zip_runs(target, PANEL, <char*>first, <char*>second, length, 0, False)


cdef void multiply_pairs(const Product* p) noexcept nogil:
    cdef Lookahead nothing = look_ahead(NULL, 0, 0, 0)
    multiply_strips(p, PANEL, &nothing)


cdef RoundingTile serial_tile = RoundingTile(
    multiply, pack_columns, multiply_packed, round_runs, pair_runs, multiply_pairs
)

KERNELS = {"rounded_product": <size_t>rounded_product, "widening_product": <size_t>widening_product}
HAS_INSTRUCTION = bool(HAS_BFLOAT16)
IS_FAST = bfloat16_is_fast()
if not HAS_INSTRUCTION:  # so that tests can compare the model with the instruction
    KERNELS["modelled_product"] = <size_t>rounded_product
SERIAL_TILE = <size_t>&serial_tile
