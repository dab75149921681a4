# Cheap tests for where Winograd's rounding could be noticed. The direct kernel redoes what fails.
#
# The transform mixes a whole patch with a whole filter. So an output's rounding error is relative
# to the patch, and not to the output's own window, and a zero tap does not hide its pixel.
# Needs images.pxi and winograd_transforms.pxi.

cdef enum:
    # A patch may hold this many times the magnitude of its faintest quarter. Even data gives 9.
    PATCH_CONTRAST = 128


cdef inline void add_magnitudes(
    vec* sums, const Image* image, const real* corner, int64_t y, int64_t x, bint inside,
    int64_t count,
) noexcept nogil:
    """Add to a sum for each quarter of the patch's middle, and to a fifth for its rim."""
    cdef vec v[POINTS]
    cdef vec rim = splat(0)
    cdef int i, j
    load_square(v, image, corner, y, x, PATCH, inside, count)
    for i in range(PATCH):
        for j in range(PATCH):
            if 0 < i < PATCH - 1 and 0 < j < PATCH - 1:
                sums[i // 3 * 2 + j // 3] += vabs(v[i * PATCH + j])
            elif (i + j) % 2:
                rim += vabs(v[i * PATCH + j])
            else:
                sums[4] += vabs(v[i * PATCH + j])
    sums[4] += rim


cdef bint patch_is_even(
    const Image* image, int64_t n, int64_t y, int64_t x, bint has_bottom, bint has_right
) noexcept nogil:
    """Whether no output's window is much fainter than the whole patch at (y, x).

    Each window holds one of the four 2x2 quarters of the patch's middle. A tile at the edge of the
    output may have no bottom half or no right half.
    """
    cdef const real* corner = pixel_of(image, n, y, x)
    cdef vec sums[5]
    cdef int64_t at = 0
    cdef int i
    for i in range(5):
        sums[i] = splat(0)
    if 0 <= y <= image.height - PATCH and 0 <= x <= image.width - PATCH:
        while at + LANES <= image.channels:
            add_magnitudes(sums, image, corner + at, y, x, True, LANES)
            at += LANES
    while at + LANES <= image.channels:
        add_magnitudes(sums, image, corner + at, y, x, False, LANES)
        at += LANES
    if at < image.channels:
        add_magnitudes(sums, image, corner + at, y, x, False, min(image.channels - at, LANES - 1))
    cdef real least = sum_lanes(sums[0] + sums[1] + sums[2] + sums[3] + sums[4]) / PATCH_CONTRAST
    return (
        sum_lanes(sums[0]) >= least
        and (not has_right or sum_lanes(sums[1]) >= least)
        and (not has_bottom or sum_lanes(sums[2]) >= least)
        and (not (has_bottom and has_right) or sum_lanes(sums[3]) >= least)
    )
