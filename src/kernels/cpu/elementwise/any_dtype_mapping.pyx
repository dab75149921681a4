"""The loop behind every elementwise op: it cuts operands of any layout into dense blocks.

A formula sees bfloat16 operands as float32: their blocks are widened on the way in, and rounded on
the way out. A copy or a cast between the two dtypes converts them directly.
"""
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove

from ..._call cimport (
    BFLOAT16, MAX_RANK, Call, Layout, ceil_div, even_tasks, item_size, relaxed_load, relaxed_store,
    run_tasks, share_start, thread_count,
)
from ...system.debug cimport count_path
from .block cimport MAP_OPERANDS, Block, BlockFunction
from ..simd.vectors cimport *

include "../simd/matrices.pxi"
include "conversions.pxi"
include "wide_transpose.pxi"

cdef enum:
    TILE = 1024  # elements staged at a time, so that all operands' tiles fit in L1
    DIRECT_BLOCK = 8192
    SHORT_ROW = 32
    SMALL_ROWS = 16  # of a matrix for which choosing blocks would take longer than the work
    FEWEST_FOLDED_ROWS = 4  # so rows of more than a quarter of a tile are left as they are
    FEWEST_FOLDS = 8  # so that staging a repeated row adds at most an eighth to the elements moved
    TASK_BYTES = 49152  # of output, for an addition. Less is not worth a thread

ctypedef fused item:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

# Axes run from the output's outermost to its innermost. The last two span a block.
cdef struct Walk:
    BlockFunction function
    Block block
    int operands
    int ndim
    int64_t shape[MAX_RANK + 2]
    int64_t strides[MAX_RANK + 2][MAP_OPERANDS]  # in bytes
    int64_t items[MAP_OPERANDS]
    bint widened[MAP_OPERANDS]  # from bfloat16, so that its tile holds float32
    bint staged[MAP_OPERANDS]  # copied through a dense tile
    int64_t fold  # how many rows the formula sees as one
    int64_t block_count
    int64_t tasks
    int64_t reversed_runs  # of tasks, each a thread's share; or 0

cdef int64_t last_reversed_job = -1


cdef inline void copy_items(
    item* target, const int64_t* to, const item* source, const int64_t* by,
    int64_t rows, int64_t columns,
) noexcept nogil:
    """Copy a block, given each side's steps between rows and between columns."""
    cdef int64_t row, column, _row
    cdef int64_t to_row = to[0], to_column = to[1], by_row = by[0], by_column = by[1]
    cdef item value
    if to_row == columns * to_column and by_row == columns * by_column:
        rows, columns = 1, rows * columns
    if columns < 8 and rows > columns:
        count_path("staging: narrow block")
        for column in range(columns):
            for row in range(rows):
                target[row * to_row + column * to_column] = source[
                    row * by_row + column * by_column
                ]
        return
    count_path(
        "staging: strided output" if to_column != 1
        else "staging: repeated value" if by_column == 0
        else "staging: every second element" if by_column == 2
        else "staging: reversed" if by_column == -1 else "staging: any step"
    )
    for _row in range(rows):
        if to_column == 1 and by_column == 0:
            value = source[0]
            for column in range(columns):
                target[column] = value
        elif to_column == 1 and by_column == 2:
            for column in range(columns):
                target[column] = source[2 * column]
        elif to_column == 1 and by_column == -1:
            for column in range(columns):
                target[column] = source[-column]
        else:
            for column in range(columns):
                target[column * to_column] = source[column * by_column]
        target += to_row
        source += by_row


cdef inline void repeat_along_rows(
    real* tile, const uint32_t* source, int64_t step, int64_t rows, int64_t columns
) noexcept nogil:
    """A row's last vector runs into the next row, or into the room that follows the tile."""
    cdef int64_t row, at
    if columns <= LANES:
        for row in range(rows):
            store(tile + row * columns, from_bits(splat_int(source[row * step])))
        return
    for row in range(rows):
        for at in range(ceil_div(columns, LANES)):
            store(tile + row * columns + at * LANES, from_bits(splat_int(source[row * step])))


cdef inline int64_t block_item(const Walk* walk, int operand) noexcept nogil:
    """The size of an element as the formula sees it."""
    return sizeof(float) if walk.widened[operand] else walk.items[operand]


cdef void stage(
    const Walk* walk, int operand, char* place, char* tile, int64_t rows, int64_t columns
) noexcept nogil:
    """Copy an input's block into its tile, or the output's tile into its block."""
    cdef int64_t size = walk.items[operand]
    cdef int64_t[2] dense = [columns, 1]
    cdef int64_t[2] strided = [
        walk.strides[walk.ndim - 2][operand] // size, walk.strides[walk.ndim - 1][operand] // size
    ]
    cdef char* target = tile if operand else place
    cdef char* source = place if operand else tile
    cdef int64_t* to = &dense[0] if operand else &strided[0]
    cdef int64_t* by = &strided[0] if operand else &dense[0]
    cdef Matrix across = matrix(<real*>source, by[0], by[1])
    if walk.widened[operand]:
        convert_tile(target, to, source, by, rows, columns, operand == 0)
    elif size == sizeof(real) and to[1] == 1 and by[0] == 1 and by[1] > 2:
        count_path("staging: transposed")
        copy_block(<real*>target, to[0], &across, rows, columns)
    elif size == 8 and to[1] == 1 and by[0] == 1 and by[1] > 2 and rows >= 8 and columns >= 2:
        count_path("staging: wide items transposed")
        transpose_wide(<uint64_t*>target, to[0], <uint64_t*>source, by[1], rows, columns)
    elif size == sizeof(real) == 4 and operand and by[1] == 0:
        count_path("staging: a value for each row")
        repeat_along_rows(<real*>target, <uint32_t*>source, by[0], rows, columns)
    elif size == 4:
        copy_items(<uint32_t*>target, to, <uint32_t*>source, by, rows, columns)
    elif size == 2:
        copy_items(<uint16_t*>target, to, <uint16_t*>source, by, rows, columns)
    elif size == 8:
        copy_items(<uint64_t*>target, to, <uint64_t*>source, by, rows, columns)
    else:
        copy_items(<uint8_t*>target, to, <uint8_t*>source, by, rows, columns)


cdef void stage_input(
    const Walk* walk, int operand, char* place, char* tile, int64_t rows, int64_t columns
) noexcept nogil:
    """A row that repeats is staged once, and then doubled until it fills the tile."""
    cdef int64_t distinct = rows if walk.strides[walk.ndim - 2][operand] else 1
    cdef int64_t row_bytes = columns * block_item(walk, operand), done = distinct * row_bytes
    stage(walk, operand, place, tile, distinct, columns)
    while done < rows * row_bytes:
        memcpy(tile + done, tile, min(done, rows * row_bytes - done))
        done *= 2


cdef void map_folded(const Walk* walk, Block* block, int64_t rows) noexcept nogil:
    """Give the formula `fold` rows as one, and then those that are left over as another."""
    cdef int64_t columns = walk.block.columns
    cdef int operand
    for operand in range(walk.operands):
        block.row_bytes[operand] = walk.fold * walk.block.row_bytes[operand]
    block.rows, block.columns = rows // walk.fold, walk.fold * columns
    if block.rows:
        walk.function(block)
    if rows % walk.fold:
        for operand in range(walk.operands):
            block.data[operand] += block.rows * block.row_bytes[operand]
        block.rows, block.columns = 1, rows % walk.fold * columns
        walk.function(block)


cdef void map_blocks(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Walk* walk = <Walk*>context
    cdef Block block = walk.block
    cdef int last = walk.ndim - 1, axis, operand
    cdef int64_t position[MAX_RANK + 2]
    cdef int64_t advance[MAX_RANK + 2]
    cdef char* places[MAP_OPERANDS]
    cdef char* in_tile[MAP_OPERANDS]
    if walk.reversed_runs:
        task += walk.reversed_runs - 1 - 2 * (task % walk.reversed_runs)
    cdef int64_t first = share_start(walk.block_count, walk.tasks, task), rest = first
    cdef int64_t rows, columns, staged_rows, tile_rows = 0, tile_columns = 0, steps, _index
    cdef bint flat
    for axis in range(last, -1, -1):
        advance[axis] = block.columns if axis == last else block.rows if axis == last - 1 else 1
        position[axis] = 0
        if rest:
            steps = ceil_div(walk.shape[axis], advance[axis])
            position[axis] = rest % steps * advance[axis]
            rest //= steps
    for _index in range(first, share_start(walk.block_count, walk.tasks, task + 1)):
        rows = min(advance[last - 1], walk.shape[last - 1] - position[last - 1])
        columns = min(advance[last], walk.shape[last] - position[last])
        flat, staged_rows = True, walk.fold if walk.fold > 1 else rows
        for operand in range(walk.operands):
            places[operand] = walk.block.data[operand]
            for axis in range(walk.ndim):
                places[operand] += position[axis] * walk.strides[axis][operand]
            block.data[operand] = places[operand]
            if walk.staged[operand]:
                block.data[operand] = scratch + operand * (TILE * 8 + 64)
                block.row_bytes[operand] = columns * block_item(walk, operand)
                # A broadcast input is often the same for block after block.
                if operand and (
                    staged_rows > tile_rows or columns != tile_columns
                    or in_tile[operand] != places[operand]
                ):
                    stage_input(
                        walk, operand, places[operand], block.data[operand], staged_rows, columns
                    )
                    in_tile[operand] = places[operand]
            flat &= block.row_bytes[operand] == (
                0 if block.repeats[operand] else columns * block_item(walk, operand)
            )
        tile_rows, tile_columns = staged_rows, columns
        if walk.fold > 1:
            map_folded(walk, &block, rows)
        else:
            block.rows = 1 if flat else rows
            block.columns = rows * columns if flat else columns
            walk.function(&block)
        if walk.staged[0]:
            stage(walk, 0, places[0], block.data[0], rows, columns)
        for axis in range(last, -1, -1):
            position[axis] += advance[axis]
            if position[axis] < walk.shape[axis]:
                break
            position[axis] = 0


cdef inline void swap_axes(Walk* walk, int a, int b) noexcept nogil:
    cdef int operand
    walk.shape[a], walk.shape[b] = walk.shape[b], walk.shape[a]
    for operand in range(walk.operands):
        walk.strides[a][operand], walk.strides[b][operand] = (
            walk.strides[b][operand], walk.strides[a][operand]
        )


cdef void order_axes(Walk* walk, const Call* call) noexcept nogil:
    """Broadcast the inputs, sort the axes by the output's strides, and merge contiguous ones."""
    cdef const Layout* out = call.layouts[0]
    cdef const Layout* layout
    cdef int count = 0, axis, own, operand, place
    cdef bint merges
    for axis in range(out.ndim):
        if out.shape[axis] == 1:
            continue
        walk.shape[count] = out.shape[axis]
        for operand in range(walk.operands):
            layout = call.layouts[operand]
            own = axis - out.ndim + layout.ndim
            walk.strides[count][operand] = (
                layout.strides[own] * walk.items[operand]
                if own >= 0 and layout.shape[own] != 1 else 0
            )
        place = count
        while place and magnitude(walk.strides[place - 1][0]) < magnitude(walk.strides[place][0]):
            swap_axes(walk, place - 1, place)
            place -= 1
        count += 1
    walk.ndim = min(count, 1)
    for axis in range(1, count):
        merges = True
        for operand in range(walk.operands):
            merges &= walk.strides[walk.ndim - 1][operand] == (
                walk.strides[axis][operand] * walk.shape[axis]
            )
        if merges:
            walk.shape[axis] *= walk.shape[walk.ndim - 1]
        else:
            walk.ndim += 1
        swap_axes(walk, walk.ndim - 1, axis)
    while walk.ndim < 2:
        walk.shape[walk.ndim] = 1
        for operand in range(walk.operands):
            walk.strides[walk.ndim][operand] = 0
        swap_axes(walk, 0, walk.ndim)
        walk.ndim += 1


cdef bint choose_rows(Walk* walk) noexcept nogil:
    """Pick the axis of a block's rows. True if an input is dense along it, not along columns."""
    cdef int last = walk.ndim - 1, axis, operand
    for operand in range(1, walk.operands):
        if magnitude(walk.strides[last][operand]) > 4 * walk.items[operand]:
            for axis in range(last):
                if magnitude(walk.strides[axis][operand]) == walk.items[operand]:
                    count_path("map: transposed input")
                    swap_axes(walk, axis, last - 1)
                    return True
    for axis in range(last - 2, -1, -1):
        if walk.shape[last] * walk.shape[last - 1] < 64 and walk.shape[axis] > walk.shape[last - 1]:
            count_path("map: a longer axis for the rows")
            swap_axes(walk, axis, last - 1)
    return False


cdef int64_t rows_to_fold(const Walk* walk) noexcept nogil:
    """How many rows to join, if some inputs repeat a row and the rest are contiguous. Or 1.

    Each repeating input is staged as that many copies of its row, which must be used several times.
    """
    cdef int last = walk.ndim - 1, operand
    cdef int64_t columns = walk.shape[last], whole = 1, step, row_step
    cdef int64_t fold = min(TILE // columns, walk.shape[last - 1] // FEWEST_FOLDS)
    for operand in range(walk.operands):
        step, row_step = walk.strides[last][operand], walk.strides[last - 1][operand]
        if (row_step or not operand) and (
            step != walk.items[operand] or row_step != columns * step or walk.widened[operand]
        ):
            return 1
    if fold < FEWEST_FOLDED_ROWS:
        return 1
    while whole * columns % 16:  # so that, if it can be, each joined row is whole vectors
        whole *= 2
    return fold - fold % whole if fold >= whole else fold


cdef void choose_folded_blocks(Walk* walk, bint takes_scalars) noexcept nogil:
    cdef int last = walk.ndim - 1, operand
    cdef int64_t columns = walk.shape[last]
    count_path("map: rows folded")
    for operand in range(walk.operands):
        walk.block.row_bytes[operand] = walk.strides[last - 1][operand]
        walk.block.repeats[operand] = (
            takes_scalars and walk.strides[last][operand] == 0 and not walk.widened[operand]
        )
        walk.staged[operand] = not (walk.block.repeats[operand] or walk.block.row_bytes[operand])
    walk.block.columns = columns
    walk.block.rows = DIRECT_BLOCK // (walk.fold * columns) * walk.fold


cdef void choose_blocks(Walk* walk, bint takes_scalars, bint transposed) noexcept nogil:
    cdef bint staging = False
    cdef int last = walk.ndim - 1, operand
    cdef int64_t columns = walk.shape[last], rows = walk.shape[last - 1], step, row_step, limit
    # Short rows are joined into one long one, when the output lets them be.
    cdef bint joined = (
        columns < SHORT_ROW and rows >= 64 and walk.strides[last - 1][0] == columns * walk.items[0]
    )
    for operand in range(walk.operands):
        step, row_step = walk.strides[last][operand], walk.strides[last - 1][operand]
        walk.block.row_bytes[operand] = row_step
        walk.block.repeats[operand] = (
            operand > 0 and step == 0 and takes_scalars
            and not (joined and row_step or walk.widened[operand])
        )
        walk.staged[operand] = not walk.block.repeats[operand] and (
            step != walk.items[operand] or (joined and row_step == 0) or walk.widened[operand]
        )
        staging |= walk.staged[operand]
    limit = TILE if staging else DIRECT_BLOCK
    walk.block.columns = min(columns, limit // min(rows, 16) if transposed else limit)
    walk.block.rows = min(rows, limit // walk.block.columns)
    count_path("map: staged blocks" if staging else "map: direct blocks")
    if walk.block.columns < columns:
        count_path("map: rows cut into blocks")
    if joined:
        count_path("map: short rows joined")
    if joined and walk.block.rows < rows:
        count_path("map: joined rows in several blocks")
        walk.block.rows -= walk.block.rows % 16  # so that every block starts on a whole vector
    walk.block.streaming &= not walk.staged[0] and not transposed


cdef void cut_into_blocks(Walk* walk, bint takes_scalars) noexcept nogil:
    cdef bint transposed = choose_rows(walk)
    cdef int last = walk.ndim - 1, axis
    if walk.function == copy_floats:
        count_path("map: bfloat16 converted directly")
        # Only widening can transpose in registers.
        walk.function = conversion(walk.widened[1] and not transposed, walk.widened[0])
        walk.widened[0], walk.widened[1] = False, walk.widened[1] and transposed
    walk.fold = rows_to_fold(walk)
    if walk.fold > 1:
        choose_folded_blocks(walk, takes_scalars)
    else:
        choose_blocks(walk, takes_scalars, transposed)
    walk.block_count = ceil_div(walk.shape[last], walk.block.columns)
    walk.block_count *= ceil_div(walk.shape[last - 1], walk.block.rows)
    for axis in range(last - 1):
        walk.block_count *= walk.shape[axis]


cdef inline bint is_small_block(Block* block, const Call* call) noexcept nogil:
    """Whether a small matrix has dense rows, as have its inputs. If so, describe it as a block."""
    cdef const Layout* layout = call.layouts[0]
    cdef int64_t step
    cdef int operand
    if layout.ndim != 2 or layout.shape[0] > SMALL_ROWS or layout.size > TILE:
        return False
    block.rows, block.columns = layout.shape[0], layout.shape[1]
    for operand in range(call.count):
        layout = call.layouts[operand]
        step = 0
        if layout.ndim and layout.shape[layout.ndim - 1] > 1:
            step = layout.strides[layout.ndim - 1]
        if layout.dtype == BFLOAT16 or layout.ndim > 2 or not (
            step == 1 or (step == 0 and operand and call.settings.map.takes_scalars)
        ):
            return False
        block.repeats[operand], block.row_bytes[operand] = step == 0, 0
        if layout.ndim == 2 and layout.shape[0] > 1:
            block.row_bytes[operand] = layout.strides[0] * item_size(layout.dtype)
    return True


cdef int map_elements(Call* call) noexcept nogil:
    """Operands: the output, then inputs that broadcast to it. An input may be the output."""
    cdef int64_t size = call.layouts[0].size, threads = thread_count(call), work, widest = 1
    cdef bint flat = True, takes_scalars = call.settings.map.takes_scalars
    cdef int operand
    cdef Walk walk
    if size == 0:
        return 0
    walk.function, walk.operands = <BlockFunction>call.settings.map.formula, call.count
    walk.block.parameters = call.settings.map.parameters
    walk.block.streaming = False
    for operand in range(call.count):
        walk.items[operand] = item_size(call.layouts[operand].dtype)
        walk.widened[operand] = call.layouts[operand].dtype == BFLOAT16
        flat &= not walk.widened[operand]
        widest = max(widest, block_item(&walk, operand))
        walk.block.data[operand], walk.block.row_bytes[operand] = call.data[operand], 0
        walk.block.repeats[operand] = call.layouts[operand].size != size
        if walk.block.repeats[operand]:
            flat &= call.layouts[operand].size == 1 and takes_scalars
        else:
            flat &= call.layouts[operand].contiguous
    work = size * widest // 64 * call.settings.map.cost // (TASK_BYTES // 64)
    if flat and work < 2:
        count_path("map: one flat block")
        walk.block.rows, walk.block.columns = 1, size
        walk.function(&walk.block)
        return 0
    if is_small_block(&walk.block, call):
        count_path("map: one small block")
        walk.function(&walk.block)
        return 0
    walk.block.streaming = size * walk.items[0] > call.machine.l3_bytes // 2
    for operand in range(1, call.count):
        walk.block.streaming &= call.data[operand] != call.data[0]
    order_axes(&walk, call)
    cut_into_blocks(&walk, takes_scalars)
    walk.tasks = min(even_tasks(call, min(work, 8 * threads)), walk.block_count)
    walk.reversed_runs = 0
    if walk.tasks > threads:
        walk.tasks -= walk.tasks % threads
        # The end of the previous job's data is still in L2, so walk in the opposite direction.
        if relaxed_load(&call.machine.jobs) != relaxed_load(&last_reversed_job):
            count_path("map: tasks in reverse")
            walk.reversed_runs = walk.tasks // threads
            relaxed_store(&last_reversed_job, relaxed_load(&call.machine.jobs) + 1)
    count_path("map: several tasks" if walk.tasks > 1 else "map: one task")
    run_tasks(call, map_blocks, &walk, walk.tasks)
    return 0


KERNELS = {"map": <size_t>map_elements}
