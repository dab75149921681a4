# The kernels in which each lane has classes of its own: short rows, and columns.
# Needs the readers of labels of softmax.pyx.

cdef enum:
    GROUP = 32  # short rows at a time, which gives independent vectors to overlap
    MOST_TILES = 16  # of groups of columns, at a time
    TILED = 2048  # the most classes times tiles. The launcher gives fewer classes than this


cdef inline void short_lanes(
    const Call* call, real* tile, real* values, vec labels, int kind
) noexcept nogil:
    """A row in each lane: class c of them all is at tile + c * GROUP, and is replaced there."""
    cdef int64_t classes = call.layouts[LOGITS].shape[1], c
    cdef real smoothing = call.settings.softmax.label_smoothing
    cdef vec zero = splat(0), top = splat(-libm.INFINITY), total = zero, spread = zero
    cdef vec picked = zero, number = zero, earlier = zero, earlier_spread = zero
    cdef vec shifted, factor, offset
    for c in range(classes):
        top = larger(load(tile + c * GROUP), top)
    if kind == LOGSUMEXP:
        offset = top
        top = finite_or_zero(top)
    for c in range(classes):
        shifted = load(tile + c * GROUP) - top
        if kind == SHARES:
            shifted = select(equal(load(tile + c * GROUP), top), zero, shifted)
        if kind == CLASSES:
            picked = select(equal(number, labels), shifted, picked)
            spread += shifted
            number += splat(1)
        factor = vexp_nonpositive(smaller(zero, shifted) if kind == LOGSUMEXP else shifted)
        store(tile + c * GROUP, shifted if kind == LOG_SOFTMAX else factor)
        total += factor
        if c % SHORT_ROW == SHORT_ROW - 1:  # a sum in two stages rounds less
            earlier, total = earlier + total, zero
            earlier_spread, spread = earlier_spread + spread, zero
    total, spread = total + earlier, spread + earlier_spread
    if kind == LOGSUMEXP:
        store(values, offset + vlog(total))
        return
    factor, offset = splat(1) / total, splat(-smoothing / classes)
    if kind == LOG_SOFTMAX:
        factor, offset = splat(1), -vlog(total)
    cdef mask kept = less_equal(zero, labels)
    number = zero
    for c in range(classes):
        shifted = fma(load(tile + c * GROUP), factor, offset)
        if kind == CLASSES:
            shifted -= select(equal(number, labels), splat(1 - smoothing), zero)
            shifted = select(kept, shifted, zero)
            number += splat(1)
        store(tile + c * GROUP, shifted)
    if kind == CLASSES:
        if smoothing != 0:
            picked = picked * splat(1 - smoothing) if smoothing != 1 else zero
            picked = fma(spread, splat(smoothing / classes), picked)
        store(values, select(kept, vlog(total) - picked, zero))


cdef inline void soft_lanes(
    const Call* call, real* tile, real* targets, real* values, vec labels, int kind
) noexcept nogil:
    """`soft_rows` with a row in each lane. Probabilities are laid out like the tile."""
    cdef int64_t classes = call.layouts[LOGITS].shape[1], c
    cdef double smoothing = call.settings.softmax.label_smoothing
    cdef vec zero = splat(0), top = splat(-libm.INFINITY), total = zero, mass = zero, gap = zero
    cdef vec kept = splat(1 - smoothing), even = splat(smoothing / classes), shifted, target
    cdef vec totals = zero, masses = zero, gaps = zero, number = zero
    cdef const real* weights = <real*>call.data[WEIGHTS] if kind == WEIGHTED else NULL
    cdef mask counts = less_equal(zero, labels)
    for c in range(classes):
        top = larger(load(tile + c * GROUP), top)
    for c in range(classes):
        shifted = load(tile + c * GROUP) - top
        if kind == WEIGHTED:
            target = select(equal(number, labels), kept + even, even) * splat(weights[c])
            number += splat(1)
        else:
            target = fma(load(targets + c * GROUP), kept, even)
        mass += target
        gap -= select(equal(target, zero), zero, target * shifted)
        shifted = vexp_nonpositive(shifted)
        total += shifted
        store(tile + c * GROUP, shifted)
        store(targets + c * GROUP, target)
        if c % SHORT_ROW == SHORT_ROW - 1:
            totals, masses, gaps = totals + total, masses + mass, gaps + gap
            total = mass = gap = zero
    total, mass, gap = totals + total, masses + mass, gaps + gap
    store(values, select(counts, fma(mass, vlog(total), gap), zero))
    mass = mass / total
    for c in range(classes):
        shifted = fma(load(tile + c * GROUP), mass, -load(targets + c * GROUP))
        store(tile + c * GROUP, select(counts, shifted, zero) if kind == WEIGHTED else shifted)


cdef inline void any_lanes(
    const Call* call, real* tile, real* targets, real* values, const real* labels
) noexcept nogil:
    """The common kinds each get code of their own."""
    cdef int kind = call.settings.softmax.kind
    if kind == CLASSES:
        short_lanes(call, tile, values, load(labels), CLASSES)
    elif kind == PROBABILITIES:
        soft_lanes(call, tile, targets, values, splat(0), PROBABILITIES)
    elif kind == WEIGHTED:
        soft_lanes(call, tile, targets, values, load(labels), WEIGHTED)
    elif kind == SOFTMAX:
        short_lanes(call, tile, values, splat(0), SOFTMAX)
    elif kind == LOG_SOFTMAX:
        short_lanes(call, tile, values, splat(0), LOG_SOFTMAX)
    else:
        short_lanes(call, tile, values, splat(0), kind)


cdef inline void gather_group(
    const Call* call, real* tile, int operand, int64_t row, int64_t rows
) noexcept nogil:
    """Transpose up to `GROUP` rows of an operand into a tile, and fill the rest of it."""
    cdef const int64_t* steps = call.layouts[operand].strides
    cdef int64_t classes = call.layouts[LOGITS].shape[1], i
    cdef Matrix source = matrix(<real*>call.data[operand] + row * steps[0], steps[1], steps[0])
    if steps[0] == 0:  # one row that is broadcast
        for i in range(classes * GROUP // LANES):
            store(tile + i * LANES, splat((<real*>source.data)[i * LANES // GROUP * steps[1]]))
        return
    if rows < GROUP:
        for i in range(classes * GROUP // LANES):
            store(tile + i * LANES, splat(0))
    copy_block(tile, GROUP, &source, classes, rows)


cdef void short_rows(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t classes = call.layouts[LOGITS].shape[1], group, row, rows, i, at
    cdef int kind = call.settings.softmax.kind
    cdef real tile[SHORT_ROW * GROUP]
    cdef real targets[SHORT_ROW * GROUP]
    cdef real labels[GROUP]
    cdef real values[GROUP]
    cdef Matrix result = matrix(tile, 1, GROUP)
    for group in range(first, end):
        row = group * GROUP
        rows = min(GROUP, call.layouts[LOGITS].shape[0] - row)
        gather_group(call, tile, LOGITS, row, rows)
        if kind == PROBABILITIES:
            gather_group(call, targets, LABELS, row, rows)
        for i in range(GROUP if has_classes(call) else 0):
            labels[i] = <int>class_of(call, row + i) if i < rows else 0
        for i in range(ceil_div(rows, LANES)):
            at = i * LANES
            any_lanes(call, tile + at, targets + at, values + at, labels + at)
        if call.data[VALUES]:
            copy_line(<real*>call.data[VALUES] + row, values, 1, rows)
        if call.data[OUTPUT]:
            copy_block(<real*>call.data[OUTPUT] + row * classes, classes, &result, rows, classes)


cdef inline real* place_in_tiles(real* tiles, int64_t classes, int64_t column) noexcept nogil:
    """Each group of columns has a tile."""
    return tiles + column // GROUP * GROUP * classes + column % GROUP


cdef inline void gather_columns(
    const Call* call, real* tiles, int operand, int64_t image, int64_t column, int64_t count
) noexcept nogil:
    cdef const int64_t* steps = call.layouts[operand].strides
    cdef const real* x = <real*>call.data[operand] + image * steps[0] + column * steps[2]
    cdef int64_t classes = call.layouts[LOGITS].shape[1], c, i, at
    cdef vec lanes
    for c in range(classes):
        for i in range(ceil_div(count, LANES)):
            at = i * LANES
            lanes = read_lanes(x + c * steps[1] + at * steps[2], steps[2], min(count - at, LANES))
            store(place_in_tiles(tiles, classes, at) + c * GROUP, lanes)


cdef inline int64_t columns_at_once(const Call* call) noexcept nogil:
    """A few classes stay in the first-level cache. Many are read in longer runs, to prefetch."""
    cdef int64_t classes = call.layouts[LOGITS].shape[1]
    return GROUP * min(MOST_TILES, (SHORT_ROW if classes <= SHORT_ROW else TILED) // classes)


cdef void some_columns(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t classes = call.layouts[LOGITS].shape[1], inner = call.layouts[LOGITS].shape[2]
    cdef int64_t width = columns_at_once(call), strips = ceil_div(inner, width)
    cdef int64_t strip, image, column, row, count, c, i, at
    cdef int kind = call.settings.softmax.kind
    cdef real* tiles = <real*>scratch
    cdef real labels[GROUP * MOST_TILES]
    cdef real values[GROUP * MOST_TILES]
    for strip in range(first, end):
        image, column = strip // strips, strip % strips * width
        row, count = image * inner + column, min(width, inner - column)
        gather_columns(call, tiles, LOGITS, image, column, count)
        if kind == PROBABILITIES:
            gather_columns(call, tiles + classes * width, LABELS, image, column, count)
        for i in range(width if has_classes(call) else 0):
            labels[i] = <int>class_of(call, row + i) if i < count else 0
        for i in range(ceil_div(count, LANES)):
            at = i * LANES
            tile = place_in_tiles(tiles, classes, at)
            any_lanes(call, tile, tile + classes * width, values + at, labels + at)
        if call.data[VALUES]:
            copy_line(<real*>call.data[VALUES] + row, values, 1, count)
        out = <real*>call.data[OUTPUT] + image * classes * inner + column
        for c in range(classes):
            for i in range(ceil_div(count, LANES)):
                at = i * LANES
                tile = place_in_tiles(tiles, classes, at)
                store_some(out + c * inner + at, load(tile + c * GROUP), count - at)
