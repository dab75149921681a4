# The arithmetic of one step of an LSTM or a GRU, on one vector of units, forward and backward.
# Needs simd/vector_math.pxi.

# Where those units lie, for one sequence and one step.
cdef struct Cell:
    int64_t lanes  # how many of them there are, if fewer than a vector
    int64_t hidden  # the distance from one gate to the next
    real* gates
    bint bf16  # the gates are
    real* memory  # an LSTM's cell state, or what the hidden state gave a GRU's candidate


cdef inline vec vsigmoid(vec x) noexcept nogil:
    cdef vec decay = vexp_nonpositive(-vabs(x))
    return select(less(x, splat(0)), decay, splat(1)) / (splat(1) + decay)


cdef inline vec sigmoid_slope(vec out) noexcept nogil:
    return out * (splat(1) - out)


cdef inline vec tanh_slope(vec out) noexcept nogil:
    return fma(-out, out, splat(1))


cdef inline vec gate_of(Cell cell, int gate) noexcept nogil:
    return load_any(advanced(cell.gates, gate * cell.hidden, cell.bf16), cell.lanes, cell.bf16)


cdef inline vec saved_sigmoid(Cell cell, vec gate) noexcept nogil:
    """In bfloat16, a gate that is nearly open is saved as its distance below one.

    Rounding a forget gate of 0.999 would lose its slope, and the error would grow with each step.
    """
    if not cell.bf16:
        return gate
    return select(less(splat(0.5), gate) & less(gate, splat(1)), gate - splat(1), gate)


cdef inline vec sigmoid_of(Cell cell, int gate) noexcept nogil:
    cdef vec saved = gate_of(cell, gate)
    return select(less(saved, splat(0)), saved + splat(1), saved) if cell.bf16 else saved


cdef inline void store_gates(
    Cell cell, real* place, const vec* values, int count, bint bf16
) noexcept nogil:
    cdef int gate
    for gate in range(count):
        store_any(advanced(place, gate * cell.hidden, bf16), values[gate], cell.lanes, bf16)


cdef inline void add_to_gates(Cell cell, real* place, const vec* values, int count) noexcept nogil:
    cdef int gate
    for gate in range(count):
        store_some(place, load_some(place, cell.lanes) + values[gate], cell.lanes)
        place += cell.hidden


cdef inline vec lstm_forward(Cell cell, const vec* from_hidden, real* state) noexcept nogil:
    """Replace the input's projections by the gates, update the cell state, and give the output."""
    cdef vec admit = vsigmoid(gate_of(cell, 0) + from_hidden[0])
    cdef vec forget = vsigmoid(gate_of(cell, 1) + from_hidden[1])
    cdef vec candidate = vtanh(gate_of(cell, 2) + from_hidden[2])
    cdef vec emit = vsigmoid(gate_of(cell, 3) + from_hidden[3])
    cdef vec memory = fma(forget, load_some(state, cell.lanes), admit * candidate)
    cdef vec gates[4]
    gates[0], gates[1] = saved_sigmoid(cell, admit), saved_sigmoid(cell, forget)
    gates[2], gates[3] = candidate, saved_sigmoid(cell, emit)
    store_gates(cell, cell.gates, gates, 4, cell.bf16)
    store_some(cell.memory, memory, cell.lanes)
    store_some(state, memory, cell.lanes)
    return emit * vtanh(memory)


cdef inline vec gru_forward(Cell cell, const vec* from_hidden, vec previous) noexcept nogil:
    """Replace the input's projections by the gates, and give the output."""
    cdef vec reset = vsigmoid(gate_of(cell, 0) + from_hidden[0])
    cdef vec update = vsigmoid(gate_of(cell, 1) + from_hidden[1])
    cdef vec candidate = vtanh(fma(reset, from_hidden[2], gate_of(cell, 2)))
    cdef vec gates[3]
    gates[0], gates[1] = saved_sigmoid(cell, reset), saved_sigmoid(cell, update)
    gates[2] = candidate
    store_gates(cell, cell.gates, gates, 3, cell.bf16)
    store_some(cell.memory, from_hidden[2], cell.lanes)
    return fma(update, previous - candidate, candidate)


cdef inline void lstm_backward(
    Cell cell, vec g, vec previous_memory, real* state_grad, vec* slopes
) noexcept nogil:
    """Give the projections' gradients, and take the cell state's gradient one step back."""
    cdef vec admit = sigmoid_of(cell, 0), forget = sigmoid_of(cell, 1)
    cdef vec candidate = gate_of(cell, 2), emit = sigmoid_of(cell, 3)
    cdef vec squashed = vtanh(load_some(cell.memory, cell.lanes))
    cdef vec by_memory = fma(g * emit, tanh_slope(squashed), load_some(state_grad, cell.lanes))
    slopes[0] = by_memory * candidate * sigmoid_slope(admit)
    slopes[1] = by_memory * previous_memory * sigmoid_slope(forget)
    slopes[2] = by_memory * admit * tanh_slope(candidate)
    slopes[3] = g * squashed * sigmoid_slope(emit)
    store_some(state_grad, by_memory * forget, cell.lanes)


cdef inline vec gru_backward(
    Cell cell, vec g, vec previous, vec* slopes, vec* hidden_slopes
) noexcept nogil:
    """Give both projections' gradients. The result is what passes straight to the step before."""
    cdef vec reset = sigmoid_of(cell, 0), update = sigmoid_of(cell, 1)
    cdef vec candidate = gate_of(cell, 2)
    slopes[2] = g * (splat(1) - update) * tanh_slope(candidate)
    slopes[1] = g * (previous - candidate) * sigmoid_slope(update)
    slopes[0] = slopes[2] * load_some(cell.memory, cell.lanes) * sigmoid_slope(reset)
    hidden_slopes[0], hidden_slopes[1], hidden_slopes[2] = slopes[0], slopes[1], slopes[2] * reset
    return g * update
