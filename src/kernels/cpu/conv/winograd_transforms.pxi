# Winograd's F(4x4, 3x3): a tile of 4x4 outputs from 36 products in place of 144.
#
# A 6x6 patch of the input and a 3x3 filter are each taken to 36 points, multiplied there, and the
# products brought back to 4x4 outputs. A lane is a channel. The points along each axis are
# 0, ±NEAR, ±FAR and infinity, which round about half as badly as the usual ±1 and ±2.
# Needs filters.pxi.

cdef extern from *:
    """
    #define HG_NEAR 0.625
    #define HG_FAR 1.5
    """
    const double NEAR "HG_NEAR"
    const double FAR "HG_FAR"

cdef enum:
    TILE = 4  # outputs along each axis
    PATCH = 6  # inputs, and points
    POINTS = 36
    CHANCE_PATTERNS = 2  # so many filters of a learned block may look designed by chance


# Each of these transforms one line in place. Its elements lie `step` apart.

cdef inline void input_to_points(vec* v, int step) noexcept nogil:
    cdef vec d0 = v[0], d1 = v[step], d2 = v[2 * step], d3 = v[3 * step], d4 = v[4 * step]
    cdef vec product = splat(NEAR * NEAR * FAR * FAR), total = splat(-NEAR * NEAR - FAR * FAR)
    cdef vec even = fma(splat(-FAR * FAR), d2, d4), odd = fma(splat(-FAR * FAR), d1, d3)
    v[0] = fma(product, d0, fma(total, d2, d4))
    v[step], v[2 * step] = fma(splat(NEAR), odd, even), fma(-splat(NEAR), odd, even)
    even, odd = fma(splat(-NEAR * NEAR), d2, d4), fma(splat(-NEAR * NEAR), d1, d3)
    v[3 * step], v[4 * step] = fma(splat(FAR), odd, even), fma(-splat(FAR), odd, even)
    v[5 * step] = fma(product, d1, fma(total, d3, v[5 * step]))


cdef inline vec weight_of(double point, double other) noexcept nogil:
    """Lagrange's factor for the pair ±point."""
    return splat(0.5 / (point * point * (point * point - other * other)))


cdef inline void filter_to_points(vec* v, int step) noexcept nogil:
    cdef vec first = v[0], middle = v[step], last = v[2 * step]
    cdef vec even = fma(splat(NEAR * NEAR), last, first)
    v[0] = first * splat(1 / (NEAR * NEAR * FAR * FAR))
    v[step] = fma(splat(NEAR), middle, even) * weight_of(NEAR, FAR)
    v[2 * step] = fma(-splat(NEAR), middle, even) * weight_of(NEAR, FAR)
    even = fma(splat(FAR * FAR), last, first)
    v[3 * step] = fma(splat(FAR), middle, even) * weight_of(FAR, NEAR)
    v[4 * step] = fma(-splat(FAR), middle, even) * weight_of(FAR, NEAR)
    v[5 * step] = last


cdef inline void points_to_output(vec* v, int step) noexcept nogil:
    cdef vec near_even = v[step] + v[2 * step], near_odd = v[step] - v[2 * step]
    cdef vec far_even = v[3 * step] + v[4 * step], far_odd = v[3 * step] - v[4 * step]
    v[0] = v[0] + far_even + near_even
    v[step] = fma(splat(NEAR), near_odd, splat(FAR) * far_odd)
    v[2 * step] = fma(splat(NEAR * NEAR), near_even, splat(FAR * FAR) * far_even)
    v[3 * step] = fma(
        splat(NEAR * NEAR * NEAR), near_odd, fma(splat(FAR * FAR * FAR), far_odd, v[5 * step])
    )


# The weight's gradient runs the transposes of the last two.

cdef inline void output_to_points(vec* v, int step) noexcept nogil:
    cdef vec g0 = v[0], g1 = v[step], g2 = v[2 * step], g3 = v[3 * step]
    cdef vec even = fma(splat(NEAR * NEAR), g2, g0), odd = fma(splat(NEAR * NEAR), g3, g1)
    v[step], v[2 * step] = fma(splat(NEAR), odd, even), fma(-splat(NEAR), odd, even)
    even, odd = fma(splat(FAR * FAR), g2, g0), fma(splat(FAR * FAR), g3, g1)
    v[3 * step], v[4 * step] = fma(splat(FAR), odd, even), fma(-splat(FAR), odd, even)
    v[5 * step] = g3


cdef inline void points_to_filter(vec* v, int step) noexcept nogil:
    cdef vec near_even = (v[step] + v[2 * step]) * weight_of(NEAR, FAR)
    cdef vec near_odd = (v[step] - v[2 * step]) * weight_of(NEAR, FAR)
    cdef vec far_even = (v[3 * step] + v[4 * step]) * weight_of(FAR, NEAR)
    cdef vec far_odd = (v[3 * step] - v[4 * step]) * weight_of(FAR, NEAR)
    v[0] = fma(v[0], splat(1 / (NEAR * NEAR * FAR * FAR)), far_even + near_even)
    v[step] = fma(splat(NEAR), near_odd, splat(FAR) * far_odd)
    v[2 * step] = fma(splat(NEAR * NEAR), near_even, fma(splat(FAR * FAR), far_even, v[5 * step]))


cdef inline void load_square(
    vec* v, const Image* image, const real* corner, int64_t y, int64_t x, int size, bint inside,
    int64_t count,
) noexcept nogil:
    """Pixels from (y, x) on, into rows of PATCH. Unless all are `inside`, some may be zeros."""
    cdef int i, j
    for j in range(size):
        for i in range(size):
            if inside or (0 <= y + i < image.height and 0 <= x + j < image.width):
                v[i * PATCH + j] = load_some(
                    corner + i * image.line_step + j * image.pixel_step, count
                )
            else:
                v[i * PATCH + j] = splat(0)


cdef inline void square_to_points(
    real* target, int64_t point_step, const Image* image, const real* corner, int64_t y, int64_t x,
    int size, bint inside, int64_t count,
) noexcept nogil:
    """A PATCH of the input, or a TILE of the output's gradient."""
    cdef vec v[POINTS]
    cdef int i, j
    load_square(v, image, corner, y, x, size, inside, count)
    for j in range(size):
        if size == PATCH:
            input_to_points(v + j, PATCH)
        else:
            output_to_points(v + j, PATCH)
    for i in range(PATCH):
        if size == PATCH:
            input_to_points(v + i * PATCH, 1)
        else:
            output_to_points(v + i * PATCH, 1)
        for j in range(PATCH):
            store(target, v[i * PATCH + j])
            target += point_step


cdef inline void channels_to_points(
    real* target, int64_t point_step, const Image* whole, int64_t n, int64_t y, int64_t x, int size,
    int64_t first, int64_t count,
) noexcept nogil:
    cdef Image image = whole[0]  # a copy that stores to the target cannot alias
    cdef const real* corner = pixel_of(&image, n, y, x) + first
    cdef int64_t at = 0
    if 0 <= y <= image.height - size and 0 <= x <= image.width - size:
        while at + LANES <= count:
            square_to_points(target + at, point_step, &image, corner + at, y, x, size, True, LANES)
            at += LANES
    while at + LANES <= count:
        square_to_points(target + at, point_step, &image, corner + at, y, x, size, False, LANES)
        at += LANES
    if at < count:
        count = min(count - at, LANES - 1)  # which tells the compiler that this is no whole vector
        square_to_points(target + at, point_step, &image, corner + at, y, x, size, False, count)


cdef void transform_patch(
    real* target, int64_t point_step, const Image* image, int64_t n, int64_t y, int64_t x,
    int64_t first, int64_t count,
) noexcept nogil:
    """Write `count` channels of the input's patch at (y, x), in whole vectors, at each point."""
    channels_to_points(target, point_step, image, n, y, x, PATCH, first, count)


cdef void transform_upstream(
    real* target, int64_t point_step, const Image* image, int64_t n, int64_t y, int64_t x,
    int64_t first, int64_t count,
) noexcept nogil:
    """The same for a tile of the output's gradient."""
    channels_to_points(target, point_step, image, n, y, x, TILE, first, count)


cdef inline vec is_designed(const vec* v) noexcept nogil:
    """1 in each lane whose 3x3 filter has a zero, or only round numbers, and 0 in the others.

    Such filters are masks, counts or differences, from which users expect exact results.
    """
    cdef vec least = vabs(v[0]), one = splat(1)
    cdef ivec bits = to_bits(v[0])
    cdef int tap
    for tap in range(1, 9):
        least = smaller(least, vabs(v[tap // 3 * PATCH + tap % 3]))
        bits = bits | to_bits(v[tap // 3 * PATCH + tap % 3])
    # Keep all of the fraction but its first four bits, under the exponent of 1.
    bits = bits & shift_right(splat_int(-1), 13 if BITS == 32 else 16) | to_bits(one)
    return select(equal(least, splat(0)) | equal(from_bits(bits), one), one, splat(0))


cdef real transform_filters(
    real* target, int64_t point_step, const Convolution* c, const FilterBlock* whole, real* staging
) noexcept nogil:
    """Write a row of CHANNEL_BLOCK for each input, at each point. Counts the designed ones."""
    cdef FilterBlock block = whole[0]
    cdef Packed rows = plain_rows(staging)
    cdef int64_t done = 0, input, at, tap_step = CHANNEL_BLOCK, start = 0
    cdef const real* source
    cdef real* place
    cdef vec v[POINTS]
    cdef vec designed = splat(0)
    cdef int i, j
    if c.slide.dilation_down < 0:  # the taps run backwards
        start, tap_step = 8 * CHANNEL_BLOCK, -tap_step
    while done < whole.inputs:
        block.first_input, block.inputs = whole.first_input + done, min(whole.inputs - done, LANES)
        copy_filters(&rows, 0, &c.weight, &block, 9, 1)
        for input in range(block.inputs):
            at = 0
            while at < block.outputs:
                source = staging + input * 9 * CHANNEL_BLOCK + start + at
                place = target + (done + input) * CHANNEL_BLOCK + at
                for j in range(3):
                    for i in range(3):
                        v[i * PATCH + j] = load(source + (3 * i + j) * tap_step)
                designed += keep_some(is_designed(v), splat(0), block.outputs - at)
                for j in range(3):
                    filter_to_points(v + j, PATCH)
                for i in range(PATCH):
                    filter_to_points(v + i * PATCH, 1)
                    for j in range(PATCH):
                        store(place, v[i * PATCH + j])
                        place += point_step
                at += LANES
        done += block.inputs
    return sum_lanes(designed)


cdef inline void load_points(vec* v, const real* source, int64_t step, int size) noexcept nogil:
    """Bring the sums at the points back to a TILE of the output, or to the 3x3 taps."""
    cdef int i, j
    for i in range(PATCH):
        for j in range(PATCH):
            v[i * PATCH + j] = load(source)
            source += step
        if size == TILE:
            points_to_output(v + i * PATCH, 1)
        else:
            points_to_filter(v + i * PATCH, 1)
    for j in range(size):
        if size == TILE:
            points_to_output(v + j, PATCH)
        else:
            points_to_filter(v + j, PATCH)
