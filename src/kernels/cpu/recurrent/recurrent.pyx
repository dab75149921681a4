"""One layer and direction of an LSTM or a GRU over whole sequences, and its backward pass.

The hidden weights are packed once, in blocks of units. At each step a strip of sequences is
multiplied by a block, and goes through the gates while its sums are in L1. Every sequence counts
its own steps, from its first or its last element, so short ones simply finish early.

Sequences are (batch, length, features) and states (batch, hidden). All but the weight are dense.
The weight and any sequence but the memory may be bfloat16.
"""
from libc.string cimport memset

from ..._call cimport BFLOAT16, Call, ceil_div, round_up, run_tasks, thread_count
from ...system.debug cimport count_path
from ..gemm.microkernel cimport *
from ..gemm.product cimport PRODUCT_SCRATCH

include "../simd/matrices.pxi"
include "../simd/vector_math.pxi"
include "recurrent_cells.pxi"

# The operands of both passes. Each of the cell state's is absent for a GRU.
cdef enum:
    GATES = 0  # the forward pass finds the input's projections here, and leaves the gates
    MEMORY = 1
    OUT = 2
    WEIGHT = 3
    LENGTHS = 4  # int64, or absent
    HIDDEN_STATE = 5  # updated in place, as is the next. In the backward pass, their gradients
    CELL_STATE = 6
    PACKED_WEIGHT = 7  # space for the weight, with the units rounded up to the microkernel's
    # (2, batch, room): space for the rows that this step and the next multiply, maybe in bfloat16.
    # A task's sequences that are still going lie together, from the place of its first one on.
    FACTORS = 8
    BIAS = 9  # the forward pass's last; may be absent
    UPSTREAM = 9  # the backward pass's, from here on; may be absent
    FIRST_HIDDEN = 10
    FIRST_CELL = 11
    SLOPES = 12  # the gradient of the input's projections. It may be GATES
    HIDDEN_SLOPES = 13  # that of the hidden state's; absent for an LSTM, where they are equal
    PREVIOUS = 14  # receives the hidden state that each step started from
    SLOPE_SUMS = 15  # (batch, gates * hidden): receives each sequence's sum of SLOPES
    HIDDEN_SLOPE_SUMS = 16  # the same for HIDDEN_SLOPES

cdef enum:
    BLOCK_VECTORS = 4  # of units. Their columns then fill whole tiles, for any number of gates
    # The tasks that pack a block, each of which then writes whole cache lines.
    PACKING_SHARES = BLOCK_VECTORS * VECTOR_BYTES // LINE_BYTES

cdef struct Job:
    const Call* call
    const Microkernel* kernel
    Matrix factors
    bint backward
    unsigned narrow  # a bit for each operand that is bfloat16, but for FACTORS
    int64_t gates
    int64_t batch
    int64_t length
    int64_t hidden
    int64_t blocks
    int64_t row_tasks
    int64_t block_tasks
    int64_t step

cdef struct Block:
    int64_t first  # unit
    int64_t units
    int64_t depth
    int64_t columns
    Packed weight

# A sequence that is still going, and its row of the next step's factors.
cdef struct Sequence:
    int64_t row
    real* next


cdef inline real* operand(const Job* job, int index) noexcept nogil:
    return <real*>job.call.data[index]


cdef inline bint is_narrow(const Job* job, int index, bint mixed) noexcept nogil:
    """Where `mixed` is a constant and false, a loop has no code for bfloat16."""
    return BITS == 32 and mixed and job.narrow >> index & 1


cdef inline int64_t element_bytes(const Job* job, int index) noexcept nogil:
    return 2 if is_narrow(job, index, True) else sizeof(real)


cdef inline real* place_in(const Job* job, int index, int64_t at, bint mixed) noexcept nogil:
    return advanced(operand(job, index), at, is_narrow(job, index, mixed))


cdef inline vec read_units(
    const Job* job, int index, int64_t at, int64_t lanes, bint mixed
) noexcept nogil:
    return load_any(place_in(job, index, at, mixed), lanes, is_narrow(job, index, mixed))


cdef inline void write_units(
    const Job* job, int index, int64_t at, vec values, int64_t lanes, bint mixed
) noexcept nogil:
    store_any(place_in(job, index, at, mixed), values, lanes, is_narrow(job, index, mixed))


cdef inline int64_t length_of(const Job* job, int64_t row) noexcept nogil:
    cdef const int64_t* lengths = <int64_t*>job.call.data[LENGTHS]
    return job.length if lengths == NULL else max(min(lengths[row], job.length), 0)


cdef inline int64_t position(const Job* job, int64_t row, int64_t step) noexcept nogil:
    """Which of all the batch's elements a sequence is at, at a step of this pass."""
    if job.backward != (job.call.settings.recur.reverse != 0):
        step = length_of(job, row) - 1 - step
    return row * job.length + step


cdef inline Matrix factors(const Job* job, int64_t slot, int64_t step) noexcept nogil:
    return submatrix(job.factors, (step & 1) * job.batch + slot, 0)


cdef inline bint is_going(const Job* job, int64_t row, int64_t step) noexcept nogil:
    """The backward pass takes one more step, for the gradient of the first state."""
    return step < length_of(job, row) + job.backward


cdef inline Block block_of(const Job* job, int64_t index) noexcept nogil:
    cdef int64_t unit = job.kernel.column_unit, units = ceil_div(job.hidden, unit)
    cdef int64_t across = 1 if job.backward else job.gates
    cdef Block block
    block.first = units * index // job.blocks * unit
    block.units = min(units * (index + 1) // job.blocks * unit, job.hidden) - block.first
    block.depth = job.hidden * (job.gates if job.backward else 1)
    block.columns = padded(block.units, LANES) * across
    block.weight = packed_at(job.kernel, operand(job, PACKED_WEIGHT), block.depth, block.columns)
    block.weight.data += block.first * across * block.weight.depth * job.kernel.item_bytes
    return block


cdef void pack_units(void* context, int64_t index, char* scratch) noexcept nogil:
    """A share of a block. For the forward pass, a vector of units has its gates side by side."""
    cdef const Job* job = <Job*>context
    cdef const int64_t* steps = job.call.layouts[WEIGHT].strides
    cdef bint bf16 = is_narrow(job, WEIGHT, True)
    cdef Matrix weight = Matrix(operand(job, WEIGHT), steps[0], steps[1], bf16), source
    cdef Block block = block_of(job, index // PACKING_SHARES)
    cdef int64_t vectors = ceil_div(block.units, LANES), share = index % PACKING_SHARES
    cdef int64_t unit = vectors * share // PACKING_SHARES * LANES, count, gate, column
    while unit < vectors * (share + 1) // PACKING_SHARES * LANES:
        count = min(block.units - unit, LANES)
        if job.backward:
            source = submatrix(weight, 0, block.first + unit)
            job.kernel.pack_b(&block.weight, 0, unit, &source, block.depth, count)
        for gate in range(0 if job.backward else job.gates):
            source = transposed(submatrix(weight, gate * job.hidden + block.first + unit, 0))
            column = unit * job.gates + gate * LANES
            job.kernel.pack_b(&block.weight, 0, column, &source, block.depth, count)
        unit += LANES


cdef inline Cell cell_at(
    const Job* job, int64_t at, int64_t unit, int64_t lanes, bint mixed
) noexcept nogil:
    return Cell(
        lanes, job.hidden, place_in(job, GATES, at * job.gates * job.hidden + unit, mixed),
        is_narrow(job, GATES, mixed), operand(job, MEMORY) + at * job.hidden + unit,
    )


cdef inline void store_factors(
    const Job* job, Sequence sequence, int64_t unit, const vec* values, int count, int64_t lanes
) noexcept nogil:
    cdef int gate
    if is_bfloat16(job.factors):
        for gate in range(count):
            place = advanced(sequence.next, gate * job.hidden + unit, True)
            store_bfloat16(place, values[gate], lanes)
    else:
        for gate in range(count):
            store_some(sequence.next + gate * job.hidden + unit, values[gate], lanes)


cdef inline void forward_lanes(
    const Job* job, Sequence sequence, int64_t at, int64_t unit, const real* sums,
    int64_t lanes, int gates, bint mixed,
) noexcept nogil:
    cdef Cell cell = cell_at(job, at, unit, lanes, mixed)
    cdef int64_t in_state = sequence.row * job.hidden + unit
    cdef real* state = operand(job, HIDDEN_STATE) + in_state
    cdef vec from_hidden[4]
    cdef vec out
    cdef int gate
    for gate in range(gates):
        from_hidden[gate] = load(sums + gate * LANES)
    for gate in range(gates if operand(job, BIAS) else 0):
        from_hidden[gate] += load_some(operand(job, BIAS) + gate * cell.hidden + unit, lanes)
    if gates == 4:
        out = lstm_forward(cell, from_hidden, operand(job, CELL_STATE) + in_state)
    else:
        out = gru_forward(cell, from_hidden, load_some(state, lanes))
    store_some(state, out, lanes)
    write_units(job, OUT, at * cell.hidden + unit, out, lanes, mixed)
    store_factors(job, sequence, unit, &out, 1, LANES)


cdef inline void backward_lanes(
    const Job* job, Sequence sequence, int64_t step, int64_t at, int64_t unit, const real* sums,
    int64_t lanes, int gates, bint mixed,
) noexcept nogil:
    cdef Cell cell = cell_at(job, at, unit, lanes, mixed)
    cdef int64_t row = sequence.row, in_state = row * job.hidden + unit
    cdef int64_t here = at * job.hidden + unit
    cdef int64_t before = here + (job.hidden if job.call.settings.recur.reverse else -job.hidden)
    cdef int64_t in_slopes = at * gates * job.hidden + unit, left = length_of(job, row) - step
    cdef int64_t in_sums = row * gates * job.hidden + unit
    cdef bint bf16 = is_narrow(job, SLOPES, mixed)
    cdef real* carried = operand(job, HIDDEN_STATE) + in_state
    cdef vec g = load_some(carried, lanes), previous, memory
    cdef vec slopes[4]
    cdef vec hidden_slopes[3]
    if step:
        g += load(sums)
    if left == 0:
        store_some(carried, g, lanes)
        return
    if operand(job, UPSTREAM):
        g += read_units(job, UPSTREAM, here, lanes, mixed)
    if left == 1:
        previous = load_some(operand(job, FIRST_HIDDEN) + in_state, lanes)
    else:
        previous = read_units(job, OUT, before, lanes, mixed)
    write_units(job, PREVIOUS, here, previous, lanes, mixed)
    if gates == 4:
        memory = load_some(
            operand(job, FIRST_CELL) + in_state if left == 1 else operand(job, MEMORY) + before,
            lanes,
        )
        lstm_backward(cell, g, memory, operand(job, CELL_STATE) + in_state, slopes)
        store_some(carried, splat(0), lanes)
        store_factors(job, sequence, unit, slopes, 4, lanes)
    else:
        store_some(carried, gru_backward(cell, g, previous, slopes, hidden_slopes), lanes)
        store_factors(job, sequence, unit, hidden_slopes, 3, lanes)
        store_gates(cell, place_in(job, HIDDEN_SLOPES, in_slopes, mixed), hidden_slopes, 3, bf16)
        add_to_gates(cell, operand(job, HIDDEN_SLOPE_SUMS) + in_sums, hidden_slopes, 3)
    store_gates(cell, place_in(job, SLOPES, in_slopes, mixed), slopes, gates, bf16)
    add_to_gates(cell, operand(job, SLOPE_SUMS) + in_sums, slopes, gates)


cdef inline void finish_units(
    const Job* job, const Block* block, Sequence sequence, int64_t step, const real* sums,
    bint backward, int gates, bint mixed,
) noexcept nogil:
    cdef int64_t at = position(job, sequence.row, step)
    cdef int64_t unit = block.first, end = unit + block.units
    while unit + LANES <= end:  # with no test of the lanes, the gates' polynomials overlap
        if backward:
            backward_lanes(job, sequence, step, at, unit, sums, LANES, gates, mixed)
        else:
            forward_lanes(job, sequence, at, unit, sums, LANES, gates, mixed)
        unit, sums = unit + LANES, sums + (LANES if backward else gates * LANES)
    if unit < end and backward:
        backward_lanes(job, sequence, step, at, unit, sums, end - unit, gates, mixed)
    elif unit < end:
        forward_lanes(job, sequence, at, unit, sums, end - unit, gates, mixed)


cdef inline void finish_row(
    const Job* job, const Block* block, Sequence sequence, int64_t step, const real* sums,
    bint mixed,
) noexcept nogil:
    """Take one sequence's sums through the gates. Constants make a loop for each case."""
    if job.backward and job.gates == 4:
        finish_units(job, block, sequence, step, sums, True, 4, mixed)
    elif job.backward:
        finish_units(job, block, sequence, step, sums, True, 3, mixed)
    elif job.gates == 4:
        finish_units(job, block, sequence, step, sums, False, 4, mixed)
    else:
        finish_units(job, block, sequence, step, sums, False, 3, mixed)


include "recurrent_prefetching.pxi"


cdef void step_group(
    const Job* job, const Block* block, const Sequence* sequences, int64_t count, int64_t slot,
    int64_t step, char* scratch,
) noexcept nogil:
    """One step of some sequences, for one block of units."""
    cdef Matrix sums = matrix(<real*>(scratch + <int>PRODUCT_SCRATCH), block.columns, 1)
    cdef Product p = bare_product(0, block.columns, block.depth, sums, matrix(NULL, 0, 0), sums)
    # A block that L2 cannot keep is read once for the whole group, and not for each strip.
    cdef bint at_once = 2 * packed_bytes(&block.weight) > job.call.machine.l2_bytes
    cdef int64_t r
    while count:
        p.rows = count if at_once else strip_height(job.kernel, count)
        p.a = factors(job, slot, step)
        for r in range(p.rows):
            prefetch_row(job, block, sequences[r], step)
        if step or not job.backward:
            job.kernel.multiply(job.kernel, &p, &block.weight, scratch)
        for r in range(p.rows):
            if BITS == 32 and job.narrow:
                finish_row(job, block, sequences[r], step, element(sums, r, 0), True)
            else:
                finish_row(job, block, sequences[r], step, element(sums, r, 0), False)
        sequences, count, slot = sequences + p.rows, count - p.rows, slot + p.rows


cdef inline int64_t first_row(const Job* job, int64_t down) noexcept nogil:
    return job.batch * down // job.row_tasks


cdef void step_share(const Job* job, int64_t task, int64_t step, char* scratch) noexcept nogil:
    """One step of a task's sequences and blocks."""
    cdef int64_t down = task % job.row_tasks, across = task // job.row_tasks
    cdef int64_t first = job.blocks * across // job.block_tasks
    cdef int64_t end = job.blocks * (across + 1) // job.block_tasks
    cdef int64_t start_row = first_row(job, down), end_row = first_row(job, down + 1)
    cdef int64_t index, row, count, slot, next_slot
    cdef Sequence sequences[2 * MOST_ROWS]
    cdef Block block
    for index in range(first, end):
        # Successive steps walk in opposite directions, to start on what is still in cache.
        block = block_of(job, first + end - 1 - index if step % 2 else index)
        count, slot, next_slot = 0, start_row, start_row
        for row in range(start_row, end_row):
            if is_going(job, row, step):
                # A sequence that ends here writes to the slot of a later one, before that does.
                sequences[count] = Sequence(row, factors(job, next_slot, step + 1).data)
                count, next_slot = count + 1, next_slot + is_going(job, row, step + 1)
            if row + 1 == end_row or (
                count >= job.kernel.row_block and end_row - row > job.kernel.mr
            ):
                step_group(job, &block, sequences, count, slot, step, scratch)
                count, slot = 0, slot + count


cdef void place_first_states(const Job* job) noexcept nogil:
    cdef int64_t down, row, slot, vector, unit
    cdef Sequence sequence
    cdef vec values
    for down in range(job.row_tasks):
        slot = first_row(job, down)
        for row in range(slot, first_row(job, down + 1)):
            sequence, slot = Sequence(row, factors(job, slot, 0).data), slot + is_going(job, row, 0)
            for vector in range(ceil_div(job.hidden, LANES)):
                unit = vector * LANES
                state = operand(job, HIDDEN_STATE) + row * job.hidden + unit
                values = load_some(state, job.hidden - unit)
                store_factors(job, sequence, unit, &values, 1, LANES)


cdef void one_step(void* context, int64_t task, char* scratch) noexcept nogil:
    step_share(<Job*>context, task, (<Job*>context).step, scratch)


cdef void all_steps(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t step
    for step in range(job.length + job.backward):
        step_share(job, task, step, scratch)


include "recurrent_sharing.pxi"


cdef void clear_padding(const Job* job, int index) noexcept nogil:
    cdef int64_t row, length, width, size = element_bytes(job, index)
    for row in range(job.batch if operand(job, index) and job.call.data[LENGTHS] else 0):
        length, width = length_of(job, row), job.call.layouts[index].shape[2] * size
        memset(
            job.call.data[index] + (row * job.length + length) * width, 0,
            (job.length - length) * width,
        )


cdef void run(const Call* call, bint backward) noexcept nogil:
    cdef const int64_t* shape = call.layouts[OUT].shape
    cdef Job job
    cdef int64_t row, index, longest = 0
    job.call, job.backward = call, backward
    job.kernel = <Microkernel*>call.settings.recur.microkernel
    job.factors = Matrix(
        operand(&job, FACTORS), call.layouts[FACTORS].shape[2], 1,
        call.layouts[FACTORS].dtype == BFLOAT16,
    )
    job.batch, job.length, job.hidden = shape[0], shape[1], shape[2]
    job.gates = call.layouts[WEIGHT].shape[0] // job.hidden
    job.narrow = 0
    for index in range(call.count):
        if call.data[index] and call.layouts[index].dtype == BFLOAT16 and index != FACTORS:
            count_path("recurrent: a bfloat16 operand")
            job.narrow |= 1 << index
    share_out(&job)
    for index in range(SLOPE_SUMS, call.count):
        if call.data[index]:
            memset(call.data[index], 0, call.layouts[index].size * sizeof(real))
    for index in range(3):
        clear_padding(&job, (SLOPES if backward else GATES) + index)
    for row in range(job.batch):
        longest = max(longest, length_of(&job, row))
    if not backward:
        place_first_states(&job)
    if call.layouts[WEIGHT].size > SHARED_PACKING:
        run_tasks(call, pack_units, &job, job.blocks * PACKING_SHARES)
    else:
        for index in range(job.blocks * PACKING_SHARES):
            pack_units(&job, index, NULL)
    if job.block_tasks == 1:
        count_path("recurrent: whole sequences to a task")
        run_tasks(call, all_steps, &job, job.row_tasks)
        return
    count_path("recurrent: blocks of units to a task")
    for index in range(longest + backward):
        job.step = index
        run_tasks(call, one_step, &job, job.row_tasks * job.block_tasks)


cdef int recur(Call* call) noexcept nogil:
    run(call, False)
    return 0


cdef int recur_grad(Call* call) noexcept nogil:
    run(call, True)
    return 0


KERNELS = {"recur": <size_t>recur, "recur_grad": <size_t>recur_grad}
