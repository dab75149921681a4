# The loop that each vector formula is inlined into.

ctypedef vec (*Formula)(vec a, vec b, vec c) noexcept nogil


cdef inline vec part_of(const real* place, int64_t step, int64_t count) noexcept nogil:
    return load_first(place, count) if step else load(place)


cdef inline void map_rows(const Block* block, Formula formula, int arity) noexcept nogil:
    """Apply a formula of `arity` inputs. Tails run the same vector code, so they round alike."""
    cdef Block own = block[0]  # a copy that stores to the output cannot alias
    cdef real repeated[3][LANES]
    cdef const real* inputs[3]
    cdef int64_t steps[3]
    cdef vec values[3]
    cdef real* out
    cdef int64_t row, left, count
    cdef int i
    for i in range(3):
        values[i] = splat(own.parameters[i - arity] if i >= arity else 0)
    for row in range(own.rows):
        out = <real*>(own.data[0] + row * own.row_bytes[0])
        for i in range(arity):
            inputs[i], steps[i] = <real*>(own.data[i + 1] + row * own.row_bytes[i + 1]), 1
            if own.repeats[i + 1]:
                store(repeated[i], splat(inputs[i][0]))
                inputs[i], steps[i] = repeated[i], 0
        left = own.columns
        # A store that straddles two cache lines costs double, so long rows align the output.
        count = (-<size_t>out % VECTOR_BYTES) // sizeof(real) if left >= 8 * LANES else 0
        while True:
            if count:
                for i in range(arity):
                    values[i] = part_of(inputs[i], steps[i], count)
                    inputs[i] += steps[i] * count
                store_first(out, formula(values[0], values[1], values[2]), count)
                out += count
                left -= count
            if own.streaming and own.columns >= 8 * LANES:
                while left >= LANES:
                    for i in range(arity):
                        values[i] = load(inputs[i])
                        inputs[i] += steps[i] * LANES
                    stream(out, formula(values[0], values[1], values[2]))
                    out += LANES
                    left -= LANES
            while left >= LANES:
                for i in range(arity):
                    values[i] = load(inputs[i])
                    inputs[i] += steps[i] * LANES
                store(out, formula(values[0], values[1], values[2]))
                out += LANES
                left -= LANES
            if left == 0:
                break
            count = left
    if own.streaming:
        finish_streaming()
