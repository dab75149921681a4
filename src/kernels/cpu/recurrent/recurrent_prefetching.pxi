# Fetching a step's operands ahead of their use. Needs Job, and the places in it.


cdef inline void prefetch_bytes(const void* place, int64_t count) noexcept nogil:
    cdef int64_t line
    for line in range(ceil_div(count, LINE_BYTES)):
        prefetch(<char*>place + line * LINE_BYTES)


cdef inline void prefetch_units(
    const Job* job, int index, int64_t at, int64_t count
) noexcept nogil:
    if operand(job, index):
        prefetch_bytes(place_in(job, index, at, True), count * element_bytes(job, index))


cdef inline void prefetch_row(
    const Job* job, const Block* block, Sequence sequence, int64_t step
) noexcept nogil:
    """Ask for what the gates will touch, which then arrives during the multiplication."""
    cdef int64_t at = position(job, sequence.row, step), here = at * job.hidden + block.first, gate
    cdef int64_t in_state = sequence.row * job.hidden + block.first, units = block.units
    for gate in range(job.gates):
        prefetch_units(job, GATES, (at * job.gates + gate) * job.hidden + block.first, units)
    prefetch_units(job, HIDDEN_STATE, in_state, units)
    prefetch_units(job, CELL_STATE, in_state, units)
    for gate in range(job.gates if job.backward else 1):
        place = advanced(sequence.next, gate * job.hidden + block.first, job.factors.bf16)
        prefetch_bytes(place, units * item_bytes(job.factors))
    if job.backward:
        prefetch_units(job, PREVIOUS, here, units)
        prefetch_units(job, UPSTREAM, here, units)
        here += job.hidden if job.call.settings.recur.reverse else -job.hidden
    prefetch_units(job, MEMORY, here, units)
    prefetch_units(job, OUT, here, units)
