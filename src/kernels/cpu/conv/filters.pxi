# Moving blocks of filters between a weight, whose taps lie innermost, and rows of output channels.
#
# A block is some inputs and some lines of the window. Its row (tap, input) holds CHANNEL_BLOCK
# outputs, so the rows of one tap follow each other as the channels of a pixel do.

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
    real* target, const Span* span, const real* source, int64_t step, int64_t outputs
) noexcept nogil:
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        square[i] = load_first(source, span.length) if i < outputs else splat(0)
        source += step
    transpose(square)
    for i in range(LANES):
        if i < span.length and span.rows[i] >= 0:
            store(target + span.rows[i] * CHANNEL_BLOCK, square[i])


cdef void pack_filters(
    real* target, const Filters* f, const FilterBlock* block, int64_t input_rows, int64_t tap_rows
) noexcept nogil:
    """Copy a block to rows. The lanes past its outputs, in their vector, are zero."""
    cdef Cursor at = first_element(f, block)
    cdef const real* source
    cdef int64_t output
    cdef Span span
    while at.input < block.inputs:
        next_span(&span, &at, f, block, input_rows, tap_rows)
        output = 0
        while output < block.outputs:
            source = f.data + span.offset + (block.first_output + output) * f.output_step
            if block.outputs - output >= LANES:
                read_span(target + output, &span, source, f.output_step, LANES)
            else:
                read_span(target + output, &span, source, f.output_step, block.outputs - output)
            output += LANES


cdef void unpack_filters(
    const Filters* f, const FilterBlock* block, const real* source, int64_t input_rows,
    int64_t tap_rows,
) noexcept nogil:
    """The reverse, into a row-major weight, where a span has no gaps unless taps are left out."""
    cdef Cursor at = first_element(f, block)
    cdef FilterBlock part = block[0]
    cdef vec square[LANES]
    cdef real* target
    cdef int64_t output, input
    cdef Span span
    cdef int i
    if block.taps < f.height * f.width and block.inputs > 1:
        for input in range(block.inputs):
            part.first_input, part.inputs = block.first_input + input, 1
            unpack_filters(f, &part, source + input * input_rows * CHANNEL_BLOCK, 0, tap_rows)
        return
    while at.input < block.inputs:
        next_span(&span, &at, f, block, input_rows, tap_rows)
        output = 0
        while output < block.outputs:
            for i in range(LANES):
                square[i] = load(
                    source + span.rows[i if i < span.length else 0] * CHANNEL_BLOCK + output
                )
            transpose(square)
            target = f.data + span.offset + (block.first_output + output) * f.output_step
            for i in range(LANES):
                if output + i < block.outputs:
                    store_first(target + i * f.output_step, square[i], span.length)
            output += LANES
