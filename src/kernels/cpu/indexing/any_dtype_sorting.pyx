"""The two kinds of ordering that a general sort does slowly: a row's first few, and a shuffle."""
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ..._call cimport (
    FLOAT32, FLOAT64, INT32, INT64, SCRATCH_BYTES, Call, round_up, run_tasks, share_start,
    thread_count,
)
from ...system.debug cimport count_path
from ..elements cimport number
from ..sharing cimport for_shares

cdef enum:
    SIEVE = 64  # elements that are tested at once for whether any can be among the first
    PAIRS_PER_PLACE = 800  # that are compared in the time that a heap takes for each place
    KEYS = 8  # in the widest vector
    SHORT_ROW = 64  # comparing all pairs of so few is faster than a heap's mispredicted branches
    FEW = 8  # keeping so few in order takes fewer comparisons than keeping them in a heap


cdef inline bint precedes(number a, number b, bint descending) noexcept nogil:
    """Strictly, where NaN counts as the largest value."""
    if descending:
        return (not (a <= b)) & (b == b)
    return (not (a >= b)) & (a == a)


cdef inline bint comes_later(const number* x, int64_t i, int64_t j, bint descending) noexcept nogil:
    return precedes(x[j], x[i], descending) | ((i > j) & (not precedes(x[i], x[j], descending)))


cdef inline void sift_down(
    int64_t* heap, int64_t size, int64_t at, int64_t place, const number* x, bint descending
) noexcept nogil:
    """Put `place` at or below `at`, in a heap of places whose top comes last in the order."""
    cdef int64_t child = 2 * at + 1
    while child < size:
        child += child + 1 < size and comes_later(x, heap[child + 1], heap[child], descending)
        if not comes_later(x, heap[child], place, descending):
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = place


cdef inline bint any_precedes(const number* x, number last, bint descending) noexcept nogil:
    cdef int found = 0, i
    for i in range(SIEVE):
        found |= precedes(x[i], last, descending)
    return found


cdef inline void select_in_row(
    int64_t* heap, int64_t count, const number* x, int64_t length, bint descending
) noexcept nogil:
    cdef int64_t at = count, i, place
    for i in range(count - 1, -1, -1):
        sift_down(heap, count, i, i, x, descending)
    while at < length:
        if at + SIEVE > length or any_precedes(x + at, x[heap[0]], descending):
            for i in range(at, min(at + SIEVE, length)):
                if precedes(x[i], x[heap[0]], descending):
                    sift_down(heap, count, 0, i, x, descending)
        at += SIEVE
    for i in range(count - 1, 0, -1):
        place, heap[i] = heap[i], heap[0]
        sift_down(heap, i, 0, place, x, descending)


cdef inline void insert_in_order(
    int64_t* places, int64_t at, int64_t place, const number* x, bint descending
) noexcept nogil:
    """Put `place` at or before `at`, whose entry is dropped. It goes after any equal element."""
    cdef number value = x[place]
    while at and precedes(value, x[places[at - 1]], descending):
        places[at] = places[at - 1]
        at -= 1
    places[at] = place


cdef inline void select_by_insertion(
    int64_t* places, int64_t count, const number* x, int64_t length, bint descending
) noexcept nogil:
    cdef int64_t at = count, i
    for i in range(count):
        insert_in_order(places, i, i, x, descending)
    cdef number last = x[places[count - 1]]
    while at < length:
        if at + SIEVE > length or any_precedes(x + at, last, descending):
            for i in range(at, min(at + SIEVE, length)):
                if precedes(x[i], last, descending):
                    insert_in_order(places, count - 1, i, x, descending)
                    last = x[places[count - 1]]
        at += SIEVE


cdef inline int64_t key_of(number value) noexcept nogil:
    """An integer that sorts as the value does."""
    cdef double wide
    cdef int64_t bits
    if number is float or number is double:
        wide = value + 0.0  # which makes both zeros the same
        memcpy(&bits, &wide, sizeof(bits))
        return INT64_MAX if value != value else bits ^ (bits >> 63 & INT64_MAX)
    else:
        return value


cdef void select_by_rank(
    int64_t* out, int64_t count, const int64_t* keys, int64_t length
) noexcept nogil:
    """An element's rank is how many come before it, which is counted without a branch."""
    cdef int64_t places[SHORT_ROW]
    cdef uint8_t ties[SHORT_ROW]
    cdef int64_t i, j, rank
    memset(ties, 0, sizeof(ties))
    for i in range(length):
        rank = 0
        for j in range(round_up(length, KEYS)):
            rank += keys[j] < keys[i]
        places[rank + ties[rank]] = i
        ties[rank] += 1
    for i in range(count):
        out[i] = places[i]


cdef inline bint is_ranked(int64_t length, int64_t count) noexcept nogil:
    return length <= SHORT_ROW and length * length <= PAIRS_PER_PLACE * count


cdef inline void select_by_length(
    int64_t* out, int64_t count, const number* x, int64_t length, bint descending
) noexcept nogil:
    cdef int64_t keys[SHORT_ROW]
    cdef int64_t i
    if not is_ranked(length, count):
        if count <= FEW:
            select_by_insertion(out, count, x, length, descending)
        else:
            select_in_row(out, count, x, length, descending)
        return
    for i in range(length):
        keys[i] = ~key_of(x[i]) if descending else key_of(x[i])
    for i in range(length, round_up(length, KEYS)):
        keys[i] = INT64_MAX
    select_by_rank(out, count, keys, length)


cdef void select_in_rows(
    const Call* call, const number* x, int64_t first, int64_t end
) noexcept nogil:
    cdef int64_t count = call.layouts[0].shape[1], length = call.layouts[1].shape[1], row
    cdef int64_t* out = <int64_t*>call.data[0]
    for row in range(first, end):
        if call.settings.select_first.descending:
            select_by_length(out + row * count, count, x + row * length, length, True)
        else:
            select_by_length(out + row * count, count, x + row * length, length, False)


cdef void select_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int dtype = call.layouts[1].dtype
    if dtype == FLOAT32:
        select_in_rows(call, <float*>call.data[1], first, end)
    elif dtype == FLOAT64:
        select_in_rows(call, <double*>call.data[1], first, end)
    elif dtype == INT64:
        select_in_rows(call, <int64_t*>call.data[1], first, end)
    elif dtype == INT32:
        select_in_rows(call, <int32_t*>call.data[1], first, end)
    else:
        select_in_rows(call, <uint8_t*>call.data[1], first, end)


cdef int select_first(Call* call) noexcept nogil:
    """The first places of each row's stable sort. Operands: row-major matrices, not empty."""
    cdef const int64_t* shape = call.layouts[1].shape
    cdef int64_t count = call.layouts[0].shape[1]
    if is_ranked(shape[1], count):
        count_path("select: by rank")
    else:
        count_path("select: by insertion" if count <= FEW else "select: by a heap")
    for_shares(call, select_share, shape[0], 4 * call.layouts[1].size)
    return 0


# Keys that are spread evenly fall into buckets of nearly one size by their top bits. A bucket fits
# in cache, where two passes of a radix sort leave so few out of order that insertion can finish.
# What is moved is an entry: one word, with a key's next bits above its place.

cdef enum:
    BUCKET_BITS = 12  # a bucket's keys number at most about two to this power
    MOST_TOP_BITS = 12
    MOST_PARTS = 64  # with a count for each bucket, they fill half of the scratch space
    PART_KEYS = 16384  # fewer are not worth a thread
    DIGIT_BITS = 9
    DIGITS = 512

cdef struct Ordering:
    uint64_t* entries  # the output, in which they become places
    const int64_t* keys
    int64_t count
    int64_t parts
    int top_bits
    uint64_t place_mask
    int64_t* cursors  # for each part of the keys, where its next entry in each bucket goes


cdef inline uint64_t unsigned_key(const int64_t* keys, int64_t place) noexcept nogil:
    return <uint64_t>keys[place] ^ <uint64_t>1 << 63


cdef void count_part(void* context, int64_t part, char* scratch) noexcept nogil:
    cdef Ordering job = (<Ordering*>context)[0]
    cdef int64_t* counts = job.cursors + (part << job.top_bits)
    cdef int64_t i
    memset(counts, 0, sizeof(int64_t) << job.top_bits)
    for i in range(
        share_start(job.count, job.parts, part), share_start(job.count, job.parts, part + 1)
    ):
        counts[unsigned_key(job.keys, i) >> (64 - job.top_bits)] += 1


cdef void deal_part(void* context, int64_t part, char* scratch) noexcept nogil:
    cdef Ordering job = (<Ordering*>context)[0]
    cdef int64_t* cursors = job.cursors + (part << job.top_bits)
    cdef int64_t i, at
    cdef uint64_t key
    for i in range(
        share_start(job.count, job.parts, part), share_start(job.count, job.parts, part + 1)
    ):
        key = unsigned_key(job.keys, i)
        at = cursors[key >> (64 - job.top_bits)]
        cursors[key >> (64 - job.top_bits)] = at + 1
        job.entries[at] = (key << job.top_bits & ~job.place_mask) | i


cdef void sort_by_top_digits(uint64_t* entries, uint64_t* spare, int64_t count) noexcept nogil:
    cdef uint32_t high[DIGITS]
    cdef uint32_t low[DIGITS]
    cdef uint32_t high_total = 0, low_total = 0
    cdef uint64_t entry, digit
    cdef int64_t i
    memset(high, 0, sizeof(high))
    memset(low, 0, sizeof(low))
    for i in range(count):
        high[entries[i] >> (64 - DIGIT_BITS)] += 1
        low[(entries[i] >> (64 - 2 * DIGIT_BITS)) % DIGITS] += 1
    for i in range(DIGITS):
        high[i], high_total = high_total, high_total + high[i]
        low[i], low_total = low_total, low_total + low[i]
    for i in range(count):
        entry = entries[i]
        digit = (entry >> (64 - 2 * DIGIT_BITS)) % DIGITS
        spare[low[digit]] = entry
        low[digit] += 1
    for i in range(count):
        entry = spare[i]
        digit = entry >> (64 - DIGIT_BITS)
        entries[high[digit]] = entry
        high[digit] += 1


cdef inline bint entry_precedes(const Ordering* job, uint64_t a, uint64_t b) noexcept nogil:
    if a ^ b > job.place_mask:
        return a < b
    cdef int64_t key = job.keys[a & job.place_mask], other = job.keys[b & job.place_mask]
    return key < other or (key == other and a < b)


cdef void sort_bucket(void* context, int64_t bucket, char* scratch) noexcept nogil:
    cdef Ordering job = (<Ordering*>context)[0]
    cdef const int64_t* ends = job.cursors + ((job.parts - 1) << job.top_bits)
    cdef int64_t first = ends[bucket - 1] if bucket else 0, count = ends[bucket] - first, i, at
    cdef uint64_t* entries = job.entries + first
    cdef uint64_t entry
    if DIGITS // 16 < count <= SCRATCH_BYTES // 16:
        count_path("order: by digits")
        sort_by_top_digits(entries, <uint64_t*>scratch, count)
    for i in range(1, count):
        entry, at = entries[i], i
        while at and entry_precedes(&job, entry, entries[at - 1]):
            entries[at] = entries[at - 1]
            at -= 1
        entries[at] = entry
    for i in range(count):
        entries[i] &= job.place_mask


cdef int order_even_keys(Call* call) noexcept nogil:
    """The places that sort a dense vector of int64, stably. Fast only if they are spread evenly."""
    cdef int64_t count = call.layouts[0].size, total = 0, bucket, part
    cdef int64_t* cursor
    cdef int place_bits = 0
    while count >> place_bits:
        place_bits += 1
    cdef Ordering job = Ordering(
        entries=<uint64_t*>call.data[0], keys=<int64_t*>call.data[1], count=count,
        parts=max(min(count // PART_KEYS, thread_count(call), MOST_PARTS), 1),
        top_bits=min(max(place_bits - BUCKET_BITS, 1), MOST_TOP_BITS),
        place_mask=(<uint64_t>1 << place_bits) - 1,
        cursors=<int64_t*>(call.scratch + <int>SCRATCH_BYTES // 2),
    )
    run_tasks(call, count_part, &job, job.parts)
    for bucket in range(1 << job.top_bits):
        for part in range(job.parts):
            cursor = job.cursors + (part << job.top_bits) + bucket
            cursor[0], total = total, total + cursor[0]
    run_tasks(call, deal_part, &job, job.parts)
    if count >= 2 * PART_KEYS:
        run_tasks(call, sort_bucket, &job, 1 << job.top_bits)
    else:
        for bucket in range(1 << job.top_bits):
            sort_bucket(&job, bucket, call.scratch)
    return 0


KERNELS = {"select_first": <size_t>select_first, "order_even_keys": <size_t>order_even_keys}
