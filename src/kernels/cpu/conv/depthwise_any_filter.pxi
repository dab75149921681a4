# Depthwise convolution with a filter that has no loops of its own. Needs depthwise.pyx's Segment.

cdef inline void convolve_any_tile(
    const Call* call, const Segment* segment, int64_t pixel, int64_t at, int64_t lanes,
    bint transposed,
) noexcept nogil:
    """For any filter. If `transposed`, the tile's pixels are a stride apart, and share taps."""
    cdef const ConvolutionSettings* slide = &call.settings.depthwise
    cdef int64_t channels = call.layouts[TILED].shape[3], stride = slide.stride_across
    cdef int64_t spacing = stride if transposed else 1, step = 1 if transposed else stride
    cdef uint64_t width = call.layouts[SOURCE].shape[2]
    cdef int64_t column, k, row
    cdef Place source
    cdef vec sums[TILE]
    cdef vec tap = start_of_sums(call, at, lanes)
    cdef int t
    for t in range(TILE):
        sums[t] = tap
    for k in range(filter_shape(call)[1]):
        column = pixel * stride - slide.left + k * slide.dilation_across
        if transposed:
            column = pixel + slide.left - k * slide.dilation_across
            if column % stride:
                continue
            column //= stride
        for row in range(segment.rows):
            tap = load_some(segment.filters + row * segment.filter_step + k * channels + at, lanes)
            source = moved(segment.source, row * segment.source_step + column * channels + at)
            for t in range(TILE):
                if <uint64_t>(column + t * step) < width:
                    sums[t] = fma(load_at(source, t * step * channels, lanes), tap, sums[t])
    for t in range(TILE):
        if pixel + t * spacing < segment.end:
            store_at(
                segment.row, (pixel + t * spacing) * channels + at,
                larger(splat(0), sums[t]) if slide.relu else sums[t], lanes,
            )


cdef inline void convolve_any_segment(
    const Call* call, const Segment* segment, bint transposed
) noexcept nogil:
    cdef int64_t spacing = call.settings.depthwise.stride_across if transposed else 1
    cdef int64_t channels = call.layouts[TILED].shape[3], pixel, at
    for pixel in range(segment.first, min(segment.first + spacing, segment.end)):
        while pixel < segment.end:
            at = 0
            while at + LANES <= channels:
                convolve_any_tile(call, segment, pixel, at, LANES, transposed)
                at += LANES
            if at < channels:
                convolve_any_tile(call, segment, pixel, at, channels - at, transposed)
            pixel += TILE * spacing


cdef inline void correlate_any_segment(
    const Call* call, const Segment* segment, bint bf16_upstream
) noexcept nogil:
    cdef const ConvolutionSettings* slide = &call.settings.depthwise
    cdef int64_t channels = call.layouts[TILED].shape[3], stride = slide.stride_across
    cdef int64_t k, shift, first, end, row, at, lanes, pixel
    cdef Place g = Place(segment.row.data, bf16_upstream), source
    cdef real* total
    cdef vec sums
    for k in range(filter_shape(call)[1]):
        shift = k * slide.dilation_across - slide.left
        first = max(segment.first, ceil_div(max(-shift, 0), stride))
        end = min(segment.end, ceil_div(max(call.layouts[SOURCE].shape[2] - shift, 0), stride))
        for row in range(segment.rows):
            source, at = moved(segment.source, row * segment.source_step + shift * channels), 0
            while at < channels:
                sums, lanes = splat(0), channels - at
                for pixel in range(first, end):
                    sums = fma(
                        load_at(g, pixel * channels + at, lanes),
                        load_at(source, pixel * stride * channels + at, lanes), sums,
                    )
                total = segment.filters + row * segment.filter_step + k * channels + at
                store_some(total, load_some(total, lanes) + sums, lanes)
                at += LANES
