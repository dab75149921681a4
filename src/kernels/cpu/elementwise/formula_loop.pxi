# The loop that each vector formula is inlined into.
# Needs block.pxd and simd/vectors.pxd.
from ...system.debug cimport count_path, counting

cdef enum:
    LONG_ROW = 12  # vectors, before the last one

ctypedef vec (*Formula)(vec a, vec b, vec c) noexcept nogil


cdef inline vec evaluate(
    Formula formula, int arity, vec* values, const real** inputs, const int64_t* steps, int64_t at
) noexcept nogil:
    cdef int i
    for i in range(arity):
        values[i] = load(inputs[i] + at * steps[i])
    return formula(values[0], values[1], values[2])


cdef void count_row_paths(const Block* block) noexcept nogil:
    """Apart from `map_rows`, so that it is compiled once and not into every formula."""
    if block.columns < LANES:
        count_path("formula: row shorter than a vector")
    elif block.columns - LANES < LONG_ROW * LANES:
        count_path("formula: short row")
    elif block.streaming:
        count_path("formula: long row, stored past the cache")
    elif <size_t>block.data[0] % VECTOR_BYTES:
        count_path("formula: long row, unaligned")
    else:
        count_path("formula: long row")


cdef inline void map_rows(const Block* block, Formula formula, int arity) noexcept nogil:
    """Apply a formula of `arity` inputs. Tails run the same vector code, so they round alike."""
    cdef Block own = block[0]  # a copy that stores to the output cannot alias
    cdef real repeated[3][LANES]
    cdef const real* inputs[3]
    cdef int64_t steps[3]
    cdef vec values[3]
    cdef vec first = splat(0), one, other
    cdef real* out
    cdef int64_t row, at, head, last = own.columns - LANES
    cdef bint long_rows = last >= LONG_ROW * LANES
    cdef int i
    if counting:
        count_row_paths(block)
    for i in range(3):
        values[i] = splat(own.parameters[i - arity] if i >= arity else 0)
    for row in range(own.rows):
        out = <real*>(own.data[0] + row * own.row_bytes[0])
        for i in range(arity):
            inputs[i], steps[i] = <real*>(own.data[i + 1] + row * own.row_bytes[i + 1]), 1
            if own.repeats[i + 1]:
                store(repeated[i], splat(inputs[i][0]))
                inputs[i], steps[i] = repeated[i], 0
        if last < 0:
            for i in range(arity):
                values[i] = load_first(inputs[i], own.columns)
            store_first(out, formula(values[0], values[1], values[2]), own.columns)
            continue
        # A store that straddles two cache lines costs double, so long rows align the output.
        at = head = (-<size_t>out % VECTOR_BYTES) // sizeof(real) if long_rows else 0
        # The two ends overlap the body. Each is read before that is written, in case the output
        # is an input, but no earlier: a jump ahead upsets the processor's prefetching.
        if head:
            first = evaluate(formula, arity, values, inputs, steps, 0)
        while own.streaming and long_rows and at + LANES <= last:
            stream(out + at, evaluate(formula, arity, values, inputs, steps, at))
            at += LANES
        while at + 2 * LANES <= last:
            one = evaluate(formula, arity, values, inputs, steps, at)
            other = evaluate(formula, arity, values, inputs, steps, at + LANES)
            store(out + at, one)
            store(out + at + LANES, other)
            at += 2 * LANES
        other = evaluate(formula, arity, values, inputs, steps, last)
        while at < last:
            store(out + at, evaluate(formula, arity, values, inputs, steps, at))
            at += LANES
        store(out + last, other)
        if head:
            store(out, first)
    if own.streaming:
        finish_streaming()
