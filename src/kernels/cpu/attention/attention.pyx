"""Attention, a tile of scores at a time, so that its memory is linear in the length.

A tile holds a row for each key and a lane for each query, so softmax needs no sum across lanes.
Arrays are (batch, heads, length, features), and those that are written have dense rows. Keys and
values may have fewer heads, each serving a run of the queries' heads. Any of them may be bfloat16.

A hidden key has a weight of zero, but zero times NaN is NaN. So where a mask hides anything and a
result is not finite, the work is done again carefully, with the hidden pairs left out.
"""
from ..._call cimport BFLOAT16, Call, Task, ceil_div, round_up, run_tasks, thread_count
from ...system.debug cimport count_path
from ..gemm.microkernel cimport *
from ..gemm.product cimport PRODUCT_SCRATCH

include "../simd/matrices.pxi"
include "../simd/vector_math.pxi"
include "../random/random_words.pxi"

cdef enum:
    OUT = 0
    STATISTICS = 1  # (batch, heads, 2, queries): each softmax's shift, and one over its total
    Q = 2
    MASK = 3  # added to the scores, or absent
    DRAW = 4
    OFFSET = 5  # an int64: how many keys further than its own place a causal query sees. Or absent
    UPSTREAM = 6  # these four are the backward pass's
    Q_GRAD = 7
    K_SUMS = 8  # the keys' gradient from each of the queries' heads, and never bfloat16
    V_SUMS = 9
    K = 10  # from here on they have the keys' heads
    V = 11
    K_ROWS = 12  # space for bfloat16 copies, or absent. See attention_products.pxi
    V_ROWS = 13
    TURNED = 14
    K_GRAD = 15  # both are absent if the sums are the results
    V_GRAD = 16

cdef enum:
    QUERIES = 64
    KEYS = 128
    MAX_FEATURES = 1024

cdef struct Space:
    real scores[KEYS * QUERIES]
    real slopes[KEYS * QUERIES]
    real extra[KEYS * QUERIES]  # the mask's tile, and later dropout's
    real shifts[QUERIES]
    real totals[QUERIES]
    real factors[QUERIES]
    real q[MAX_FEATURES * QUERIES]  # transposed or packed, as is the next
    real upstream[MAX_FEATURES * QUERIES]
    real sums[MAX_FEATURES * QUERIES]  # the block's outputs, or its queries' gradient
    char hidden[KEYS * QUERIES]  # filled only for a careful tile

cdef struct Tile:
    const Call* call
    const Microkernel* kernel
    char* scratch
    Space* space
    int64_t head  # counted through the whole batch
    int64_t sample
    int64_t query_head
    int64_t key_head
    int64_t query
    int64_t queries
    int64_t width  # the queries, rounded up to whole vectors
    int64_t key
    int64_t keys
    bint careful
    bint for_queries  # whether a backward pass makes the queries' gradient
    bint for_keys  # and those of the keys and values


cdef inline Matrix rows_of(const Tile* tile, int operand, int64_t row) noexcept nogil:
    cdef const int64_t* steps = tile.call.layouts[operand].strides
    cdef int64_t head = tile.key_head if operand >= K else tile.query_head
    cdef bint bf16 = tile.call.layouts[operand].dtype == BFLOAT16
    cdef int64_t offset = tile.sample * steps[0] + head * steps[1] + row * steps[2]
    return Matrix(advanced(<real*>tile.call.data[operand], offset, bf16), steps[2], steps[3], bf16)


cdef inline int64_t features(const Tile* tile, int operand) noexcept nogil:
    return tile.call.layouts[operand].shape[3]


cdef inline Matrix by_keys(const Tile* tile, real* values) noexcept nogil:
    return matrix(values, tile.width, 1)


cdef inline bint rounds(const Tile* tile) noexcept nogil:
    return BITS == 32 and tile.kernel.item_bytes == 2


include "attention_products.pxi"


cdef inline int64_t query_block(const Call* call) noexcept nogil:
    """Narrow blocks leave out more of a short causal triangle, which matters less in bfloat16."""
    cdef bint is_short = call.layouts[Q].shape[2] <= (128 if call.data[TURNED] else 256)
    return QUERIES // 2 if call.settings.attend.causal and is_short else QUERIES


cdef inline int64_t query_blocks(const Call* call) noexcept nogil:
    return ceil_div(call.layouts[Q].shape[2], query_block(call))


cdef inline int64_t offset_of(const Call* call) noexcept nogil:
    """Held to the range in which it matters, so that no sum with it overflows."""
    cdef int64_t offset = (<int64_t*>call.data[OFFSET])[0] if call.data[OFFSET] else 0
    return min(max(offset, -call.layouts[Q].shape[2]), call.layouts[K].shape[2])


cdef int64_t start_queries(Tile* tile, int64_t query) noexcept nogil:
    """Move to a block of queries, and count the keys that it can see."""
    cdef const Call* call = tile.call
    tile.query, tile.queries = query, min(query_block(call), call.layouts[Q].shape[2] - query)
    tile.width = round_up(tile.queries, LANES)
    prepare_queries(tile, tile.space.q, Q, 1 if rounds(tile) else call.settings.attend.scale)
    if call.settings.attend.causal:
        return min(call.layouts[K].shape[2], query + tile.queries + offset_of(call))
    return call.layouts[K].shape[2]


cdef bint load_mask(const Tile* tile) noexcept nogil:
    """False if it hides the whole tile."""
    cdef Matrix source = transposed(submatrix(rows_of(tile, MASK, tile.query), 0, tile.key))
    cdef real* extra = tile.space.extra
    cdef int64_t i
    for i in range(tile.keys * tile.width if tile.width != tile.queries else 0):
        extra[i] = -libm.INFINITY
    widen_block(extra, tile.width, &source, tile.keys, tile.queries)
    for i in range(tile.keys * tile.width // LANES):
        if any_lane(not_equal(load(extra + i * LANES), splat(-libm.INFINITY))):
            return True
    return False


cdef bint score(const Tile* tile) noexcept nogil:
    """Fill the tile with masked scores, unless every one of them is hidden."""
    cdef real* scores = tile.space.scores
    cdef vec hidden = splat(-libm.INFINITY), scale = splat(tile.call.settings.attend.scale), added
    cdef int64_t diagonal = tile.query + offset_of(tile.call) - tile.key, i, count, at
    if tile.call.data[MASK] and not load_mask(tile):
        count_path("attention: wholly masked tile")
        return False
    meet_queries(tile, scores, K, tile.space.q)
    # Scaling bfloat16 queries would round them a second time.
    for i in range(tile.keys * tile.width // LANES if rounds(tile) else 0):
        store(scores + i * LANES, load(scores + i * LANES) * scale)
    for i in range(tile.keys * tile.width // LANES if tile.call.data[MASK] else 0):
        added = load(tile.space.extra + i * LANES)
        store(
            scores + i * LANES,
            select(equal(added, hidden), hidden, load(scores + i * LANES) + added),
        )
    for i in range(max(diagonal, 0), tile.keys if tile.call.settings.attend.causal else 0):
        count, at = min(i - diagonal, tile.width), i * tile.width
        while count > 0:
            store(scores + at, keep_some(hidden, load(scores + at), count))
            count, at = count - LANES, at + LANES
    for i in range(tile.keys * tile.width if tile.careful else 0):
        tile.space.hidden[i] = (
            tile.call.data[MASK] != NULL and tile.space.extra[i] == -libm.INFINITY
        ) or (tile.call.settings.attend.causal and i % tile.width < i // tile.width - diagonal)
    return True


cdef void drop(const Tile* tile, real* out, const real* values) noexcept nogil:
    """Dropout numbers the weights as an array of (batch, heads, keys, queries) would."""
    cdef const Call* call = tile.call
    cdef uint64_t key = key_of(call.data[DRAW])
    cdef int64_t i, row = tile.head * call.layouts[K].shape[2] + tile.key
    count_path("attention: dropout")
    for i in range(tile.keys):
        drop_run(
            out + i * tile.width, values + i * tile.width, key,
            (row + i) * call.layouts[Q].shape[2] + tile.query, tile.queries,
            call.settings.attend.dropout,
        )


cdef inline vec usable(vec shift) noexcept nogil:
    return select(equal(shift, splat(-libm.INFINITY)), splat(0), shift)


cdef inline vec exponentiate(
    real* scores, int64_t width, vec shift, vec factor, int keys
) noexcept nogil:
    """Turn a few keys' scores into weights side by side, and sum them."""
    cdef vec weights[4]
    cdef vec total = splat(0)
    cdef int i
    for i in range(keys):
        weights[i] = vexp_nonpositive(load(scores + i * width) - shift) * factor
    for i in range(keys):
        store(scores + i * width, weights[i])
        total += weights[i]
    return total


cdef void absorb(const Tile* tile, int64_t at) noexcept nogil:
    """Turn some lanes' scores into weights, and note how their earlier sums must shrink."""
    cdef Space* space = tile.space
    cdef real* scores = space.scores + at
    cdef vec earlier = load(space.shifts + at), top = earlier, total = splat(0), weight, shift
    cdef int64_t width = tile.width, i
    for i in range(tile.keys):
        top = larger(load(scores + i * width), top)
    shift = usable(top)
    for i in range(tile.keys // 4):
        total += exponentiate(scores + 4 * i * width, width, shift, splat(1), 4)
    for i in range(tile.keys // 4 * 4, tile.keys):
        total += exponentiate(scores + i * width, width, shift, splat(1), 1)
    weight = vexp_nonpositive(earlier - shift)
    store(space.shifts + at, top)
    store(space.factors + at, weight)
    store(space.totals + at, fma(load(space.totals + at), weight, total))


cdef bint may_have_leaked(const Tile* tile, int operand, int64_t first, int64_t end) noexcept nogil:
    """Whether something is hidden, and these rows of a result are not all finite."""
    if not (tile.call.data[MASK] or tile.call.settings.attend.causal):
        return False
    cdef Matrix result = rows_of(tile, operand, 0)
    cdef int64_t columns = features(tile, operand), row, at
    cdef ivec seen = splat_int(0)
    cdef vec value
    for row in range(first, end):
        at = 0
        while at < columns:
            value = load_any(place_of(result, row, at), columns - at, result.bf16)
            seen |= to_bits(value - value)  # zero if it is finite, and else NaN
            at += LANES
    return any_lane(not_equal(from_bits(seen), splat(0)))


cdef inline Tile tile_of(void* context, int64_t head, char* scratch) noexcept nogil:
    cdef const Call* call = <Call*>context
    cdef int64_t heads = call.layouts[Q].shape[1], group = heads // call.layouts[K].shape[1]
    return Tile(
        call=call, kernel=<Microkernel*>call.settings.attend.microkernel, scratch=scratch,
        space=<Space*>(scratch + <int>PRODUCT_SCRATCH), head=head,
        sample=head // heads, query_head=head % heads, key_head=head % heads // group, query=0,
        queries=0, width=0, key=0, keys=0, careful=False, for_queries=True,
        for_keys=call.data[UPSTREAM] != NULL,
    )


cdef inline int64_t key_tiles(const Call* call) noexcept nogil:
    return ceil_div(call.layouts[K].shape[2], KEYS)


cdef inline Tile shared_keys(void* context, int64_t index, char* scratch) noexcept nogil:
    """One of all the key heads' tiles, at the first query head that it serves."""
    cdef const Call* call = <Call*>context
    cdef int64_t group = call.layouts[Q].shape[1] // call.layouts[K].shape[1]
    cdef Tile tile = tile_of(context, index // key_tiles(call) * group, scratch)
    tile.key = index % key_tiles(call) * KEYS
    tile.keys = min(KEYS, call.layouts[K].shape[2] - tile.key)
    return tile


cdef void round_keys(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Tile tile = shared_keys(context, index, scratch)
    cdef const Call* call = tile.call
    if not call.settings.attend.causal or tile.key < call.layouts[Q].shape[2] + offset_of(call):
        count_path("attention: keys rounded once")
        round_tile(&tile, K_ROWS, K)
        round_tile(&tile, V_ROWS, V)
        round_tile(&tile, TURNED, K if call.data[UPSTREAM] else V)


cdef void attend_queries(Tile tile, int64_t seen) noexcept nogil:
    """`seen` is how many keys they can see."""
    cdef const Call* call = tile.call
    cdef int64_t i
    cdef Matrix statistics = submatrix(rows_of(&tile, STATISTICS, 0), 0, tile.query)
    cdef Space* space = tile.space
    cdef bint started = False
    for i in range(tile.width):
        space.shifts[i], space.totals[i] = -libm.INFINITY, 0
    while tile.key < seen:
        tile.keys = min(KEYS, seen - tile.key)
        if score(&tile):
            for i in range(tile.width // LANES):
                absorb(&tile, i * LANES)
            if call.data[DRAW]:
                drop(&tile, space.scores, space.scores)
            if started:
                count_path("attention: several tiles of keys")
                scale_sums(&tile, space.factors, features(&tile, V))
            sum_over_keys(&tile, started, space.scores, V)
            started = True
        tile.key += KEYS
    for i in range(tile.queries):
        statistics.data[i] = 0 if space.shifts[i] == -libm.INFINITY else space.shifts[i]
        space.totals[i] = 0 if space.totals[i] == 0 else 1 / space.totals[i]
        element(statistics, 1, i)[0] = space.totals[i]
    write_sums(&tile, OUT, started, space.totals)


cdef void attend_block(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Call* call = <Call*>context
    cdef int64_t blocks = query_blocks(call)
    cdef Tile tile = tile_of(context, index // blocks, scratch)
    cdef int64_t seen = start_queries(&tile, index % blocks * query_block(call))
    if blocks > 1:
        count_path("attention: several blocks of queries")
    if call.settings.attend.causal:
        count_path("attention: causal" if query_block(call) < QUERIES else "attention: long causal")
    attend_queries(tile, seen)
    if may_have_leaked(&tile, OUT, tile.query, tile.query + tile.queries):
        count_path("attention: careful forward")
        tile.careful = True
        attend_queries(tile, seen)


cdef int run_heads(Call* call, Task task, int operand, int64_t tasks_per_head) noexcept nogil:
    """For each head of an operand."""
    cdef const int64_t* shape = call.layouts[operand].shape
    cdef int64_t tasks = shape[0] * shape[1] * tasks_per_head, i
    if call.layouts[Q].size * call.layouts[K].shape[2] > 65536:
        count_path("attention: on threads")
        run_tasks(call, task, call, tasks)
    else:
        for i in range(tasks):
            task(call, i, call.scratch)
    return 0


cdef int attend(Call* call) noexcept nogil:
    if call.data[TURNED]:
        run_heads(call, round_keys, K, key_tiles(call))
    return run_heads(call, attend_block, Q, query_blocks(call))


include "attention_backward.pxi"

KERNELS = {"attend": <size_t>attend, "attend_grad": <size_t>attend_grad}
