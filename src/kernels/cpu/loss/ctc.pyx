"""Connectionist temporal classification. `launchers/ctc.py` describes the arrays and the steps."""
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._call cimport Call, Layout
from ..sharing cimport for_shares
from ..simd.vectors cimport *

include "../simd/vector_math.pxi"

# Every kernel takes all the operands.
cdef enum:
    LOG_PROBS, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS, BLANK, SPANS, PATHS, LOSSES, UPSTREAM, GRAD

cdef enum:
    BAD_INPUT_LENGTH, BAD_TARGET_LENGTH, BAD_TOTAL, BAD_LABEL, BLANK_LABEL

cdef enum:
    MARGIN = 18  # after each row, which whole vectors may reach into
    STATE_ROWS = 4
    STATE_WORK = 16  # of a pair of states in one frame, in additions

cdef struct Sequence:
    const real* log_probs
    const int64_t* labels
    int64_t count  # of labels
    int64_t frames
    int64_t width  # of a row of `paths`
    real* paths


cdef inline int64_t* integers(const Call* call, int operand) noexcept nogil:
    return <int64_t*>call.data[operand]


cdef int refuse(Call* call, int kind, int64_t value, int64_t bound) noexcept nogil:
    call.fault[0], call.fault[1], call.fault[2] = kind, value, bound
    return 1


cdef int check_alignments(Call* call) noexcept nogil:
    cdef const int64_t* shape = call.layouts[LOG_PROBS].shape
    cdef const Layout* targets = call.layouts[TARGETS]
    cdef int64_t room = targets.shape[targets.ndim - 1], start = 0, item, count, frames, i, label
    cdef int64_t* spans = integers(call, SPANS)
    for item in range(shape[0]):
        frames, count = integers(call, INPUT_LENGTHS)[item], integers(call, TARGET_LENGTHS)[item]
        if not 0 <= frames <= shape[1]:
            return refuse(call, BAD_INPUT_LENGTH, frames, shape[1])
        if not 0 <= count <= room:
            return refuse(call, BAD_TARGET_LENGTH, count, room)
        spans[3 * item], spans[3 * item + 1], spans[3 * item + 2] = start, count, frames
        start += room if targets.ndim == 2 else count
    if start != targets.size:
        return refuse(call, BAD_TOTAL, start, room)
    for item in range(shape[0]):
        for i in range(spans[3 * item + 1]):
            label = integers(call, TARGETS)[spans[3 * item] + i]
            if not 0 <= label < shape[2]:
                return refuse(call, BAD_LABEL, label, shape[2])
            if label == integers(call, BLANK)[0]:
                return refuse(call, BLANK_LABEL, label, shape[2])
    return 0


cdef inline Sequence sequence_of(const Call* call, int64_t item, bint backward) noexcept nogil:
    cdef const int64_t* span = integers(call, SPANS) + 3 * item
    cdef const int64_t* shape = call.layouts[PATHS].shape
    return Sequence(
        <real*>call.data[LOG_PROBS] + item * call.layouts[LOG_PROBS].strides[0],
        integers(call, TARGETS) + span[0], span[1], span[2], span[1] + MARGIN,
        <real*>call.data[PATHS] + (backward * shape[1] + span[0] + item * MARGIN) * shape[2],
    )


cdef inline vec add_logs(vec a, vec b) noexcept nogil:
    cdef vec top = larger(a, b), exponent
    # Beyond 40 the smaller adds nothing. The limit also replaces the NaN of two minus infinities.
    cdef vec ratio = vexp_nonpositive(larger(smaller(a, b) - top, splat(-40)))
    cdef vec fraction = split_exponent(splat(1) + ratio, &exponent)
    return top + log_of_parts(exponent, fraction, splat(0))


cdef double sweep(const Call* call, int64_t item, bint backward) noexcept nogil:
    """The loss of one sequence. Going backward is going forward with frames and labels reversed."""
    cdef Sequence own = sequence_of(call, item, backward)
    cdef const int64_t* strides = call.layouts[LOG_PROBS].strides
    cdef int64_t count = own.count, width = own.width, step = -1 if backward else 1, i, turn, frame
    if count > own.frames:
        return INFINITY
    cdef const int64_t* order = own.labels + (count - 1 if backward and count else 0)
    cdef int64_t blank = integers(call, BLANK)[0] * strides[2]
    cdef real* blanks = own.paths
    cdef real* labels = own.paths + width + 1  # so that the first has one before it
    cdef real* emitted = own.paths + 2 * width
    cdef real* repeats = own.paths + 3 * width
    cdef real* kept
    cdef const real* row
    for i in range(STATE_ROWS * width):
        own.paths[i] = -INFINITY
    for i in range(1, count):
        repeats[i] = order[i * step] == order[(i - 1) * step]
    blanks[0] = 0
    cdef double taken_off = 0
    cdef real top = 0
    cdef bint spoiled = False
    cdef vec stay, to_blank, to_label, at_blank, at_label, best
    for turn in range(own.frames):
        frame = own.frames - 1 - turn if backward else turn
        row, best = own.log_probs + frame * strides[1], splat(-INFINITY)
        for i in range(count):
            emitted[i] = row[order[i * step] * strides[2]]
        spoiled |= not row[blank] < INFINITY
        i = count - count % LANES
        while i >= 0:  # downwards, since a state reads the old value of the one before it
            stay = load(blanks + i)
            to_blank = add_logs(stay, load(labels + i - 1))
            to_label = select(equal(load(repeats + i), splat(1)), stay, to_blank)
            to_label = add_logs(load(labels + i), to_label) - splat(top)
            to_blank = to_blank - splat(top)
            at_blank, at_label = to_blank + splat(row[blank]), to_label + load(emitted + i)
            spoiled |= not all_lanes(less(load(emitted + i), splat(INFINITY)))
            store(blanks + i, at_blank)
            store(labels + i, at_label)
            if call.data[GRAD] != NULL:
                kept = own.paths + (STATE_ROWS + 2 * frame) * width + i
                store(kept, to_blank if backward else at_blank)
                store(kept + width, to_label if backward else at_label)
            best = larger(best, larger(at_blank, at_label))
            i -= LANES
        taken_off += top
        top = max_lanes(best)
        top = top if top > -INFINITY else 0
    if spoiled:
        return NAN
    return 0 - (taken_off + lane(add_logs(splat(blanks[count]), splat(labels[count - 1])), 0))


cdef void sweep_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t directions = call.layouts[PATHS].shape[0], unit
    cdef double loss
    for unit in range(first, end):
        loss = sweep(call, unit // directions, unit % directions)
        if not unit % directions:
            (<real*>call.data[LOSSES])[unit // directions] = <real>loss


cdef inline int64_t path_work(const Call* call) noexcept nogil:
    cdef const int64_t* shape = call.layouts[PATHS].shape
    return STATE_WORK * shape[0] * shape[1] * call.layouts[LOG_PROBS].shape[1]


cdef int sum_alignments(Call* call) noexcept nogil:
    cdef int64_t units = call.layouts[LOSSES].size * call.layouts[PATHS].shape[0]
    for_shares(call, sweep_share, units, path_work(call))
    return 0


cdef inline vec join(real* ahead, const real* behind, int64_t count) noexcept nogil:
    """Add the reversed row to the other, and fill its last vector. Gives each lane's largest."""
    cdef int64_t i
    cdef vec best = splat(-INFINITY)
    for i in range(count):
        ahead[i] += behind[count - 1 - i]
    store(ahead + count, best)
    i = 0
    while i < count:
        best, i = larger(best, load(ahead + i)), i + LANES
    return best


cdef inline real exponentiate(real* row, int64_t count, real top) noexcept nogil:
    """Replace logarithms by values, relative to `top`, and give their sum."""
    cdef int64_t i = 0
    cdef vec total = splat(0), value
    while i < count:
        value = vexp_nonpositive(load(row + i) - splat(top))
        store(row + i, value)
        total, i = total + value, i + LANES
    return sum_lanes(total)


cdef void collect(const Call* call, int64_t item, int64_t frame, real* out) noexcept nogil:
    """A frame's gradient is minus the share of the alignments that emit each class there."""
    cdef Sequence own = sequence_of(call, item, False)
    cdef int64_t classes = call.layouts[GRAD].shape[2], count = own.count, i
    cdef real upstream = (<real*>call.data[UPSTREAM])[item]
    memset(out, 0, classes * sizeof(real))
    if frame >= own.frames or upstream == 0:
        return
    if not -INFINITY < (<real*>call.data[LOSSES])[item] < INFINITY:
        for i in range(classes):
            out[i] = NAN
        return
    cdef int64_t place = (STATE_ROWS + 2 * frame) * own.width
    cdef real* blanks = own.paths + place
    cdef real* labels = blanks + own.width
    cdef const real* behind = sequence_of(call, item, True).paths + place
    cdef real top = max_lanes(
        larger(join(blanks, behind, count + 1), join(labels, behind + own.width, count))
    )
    cdef real of_blanks = exponentiate(blanks, count + 1, top)
    # In double, since a product that is subnormal is slow.
    cdef double factor = -upstream / (of_blanks + exponentiate(labels, count, top))
    out[integers(call, BLANK)[0]] = <real>(factor * of_blanks)
    for i in range(count):
        out[own.labels[i]] += <real>(factor * labels[i])


cdef void collect_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const int64_t* shape = call.layouts[GRAD].shape
    cdef int64_t unit
    for unit in range(first, end):
        collect(call, unit // shape[1], unit % shape[1], <real*>call.data[GRAD] + unit * shape[2])


cdef int share_alignments(Call* call) noexcept nogil:
    cdef const Layout* grad = call.layouts[GRAD]
    for_shares(call, collect_share, grad.shape[0] * grad.shape[1], grad.size + path_work(call) // 2)
    return 0


KERNELS = {
    "check_alignments": <size_t>check_alignments,
    "sum_alignments": <size_t>sum_alignments,
    "share_alignments": <size_t>share_alignments,
}
