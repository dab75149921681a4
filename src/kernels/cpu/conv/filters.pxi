# Packing blocks of filters from a weight, whose taps lie innermost. Needs images.pxi.
#
# A block is some inputs and some lines of the window. It becomes a matrix with a row for each tap
# and input, and a column for each output.

cdef struct FilterBlock:
    int64_t first_output, outputs
    int64_t first_input, inputs
    int64_t first_tap, taps  # counted along the window's lines

# Elements of a filter that lie within one vector of each other, and so move by one transposition.
cdef struct Span:
    int64_t offset  # in a filter
    int64_t length
    int rows[LANES]  # for each element, its row of the block, or -1 if it has none

# The next element of a block, in the order of memory.
cdef struct Cursor:
    int64_t input, tap, line, column


cdef inline Cursor first_element(const Filters* f, const FilterBlock* block) noexcept nogil:
    return Cursor(0, 0, block.first_tap // f.width, block.first_tap % f.width)


cdef inline void next_span(
    Span* span, Cursor* at, const Filters* f, const FilterBlock* block, int64_t input_rows,
    int64_t tap_rows,
) noexcept nogil:
    """The row of an element is `input * input_rows + tap * tap_rows`."""
    cdef int64_t offset, line = block.first_tap // f.width, column = block.first_tap % f.width
    span.offset = span.length = 0
    while at.input < block.inputs:
        offset = (
            (block.first_input + at.input) * f.input_step + at.line * f.line_step
            + at.column * f.tap_step
        )
        if span.length == 0:
            span.offset = offset
        if not span.length <= offset - span.offset < LANES:
            return
        while span.length < offset - span.offset:
            span.rows[span.length] = -1
            span.length += 1
        span.rows[span.length] = at.input * input_rows + at.tap * tap_rows
        span.length += 1
        at.tap, at.column = at.tap + 1, at.column + 1
        if at.column == f.width:
            at.column, at.line = 0, at.line + 1
        if at.tap == block.taps:
            at.input, at.tap, at.line, at.column = at.input + 1, 0, line, column


cdef inline void read_span(
    real* target, int64_t to, const Span* span, const real* source, int64_t step, int64_t ahead,
    int64_t outputs,
) noexcept nogil:
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        square[i] = load_first(source, span.length) if i < outputs else splat(0)
        prefetch(source + ahead)
        source += step
    transpose(square)
    for i in range(LANES):
        if i < span.length and span.rows[i] >= 0:
            store(target + span.rows[i] * to, square[i])


cdef inline Packed plain_rows(void* data) noexcept nogil:
    """Room for a block's rows, each of CHANNEL_BLOCK outputs."""
    return Packed(<char*>data, 0, CHANNEL_BLOCK, CHANNEL_BLOCK, sizeof(real), 0)


cdef void copy_filters(
    const Packed* rows, int64_t column, const Filters* f, const FilterBlock* block,
    int64_t input_rows, int64_t tap_rows,
) noexcept nogil:
    """Copy a block to panels of plain rows. The lanes past its outputs, in their vector, are 0."""
    cdef Cursor at = first_element(f, block)
    cdef int64_t output, step, left
    # A weight is seldom in any cache, and the processor cannot follow so many short runs.
    cdef int64_t ahead = 2 * max(f.input_step, LANES)
    cdef Span span
    while at.input < block.inputs:
        next_span(&span, &at, f, block, input_rows, tap_rows)
        output = 0
        while output < block.outputs:
            source = f.data + span.offset + (block.first_output + output) * f.output_step
            target = <real*>panel_at(rows, 0, column + output) + (column + output & rows.nr - 1)
            step, left = panel_width(rows, column + output), block.outputs - output
            if left >= LANES:
                read_span(target, step, &span, source, f.output_step, ahead, LANES)
            else:
                read_span(target, step, &span, source, f.output_step, ahead, left)
            output += LANES


cdef void pack_filters(
    const Packed* target, int64_t column, const Convolution* c, FilterBlock block, real* staging
) noexcept nogil:
    """The rows of one tap follow each other, as the channels of a pixel do."""
    cdef Packed rows = plain_rows(staging)
    cdef Matrix staged = matrix(staging, CHANNEL_BLOCK, 1)
    cdef int64_t first = block.first_output, outputs = block.outputs, done = 0
    if c.kernel.in_place == ANYTHING:
        copy_filters(target, column, &c.weight, &block, 1, block.inputs)
        return
    while done < outputs:
        block.first_output, block.outputs = first + done, min(outputs - done, CHANNEL_BLOCK)
        copy_filters(&rows, 0, &c.weight, &block, 1, block.inputs)
        c.kernel.pack_b(target, 0, column + done, &staged, block.taps * block.inputs, block.outputs)
        done += CHANNEL_BLOCK
