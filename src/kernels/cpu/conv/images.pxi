# What the convolution kernels share: images, filters, and finishing an output pixel.
# Needs simd/matrices.pxi.

cdef enum:
    # The output channels that are worked on at a time: 256 bytes, or one panel of the widest tile.
    CHANNEL_BLOCK = 2048 // BITS

# A batch of channels-last images, whose channels are dense.
cdef struct Image:
    real* data
    int64_t batch, height, width, channels
    int64_t image_step, line_step, pixel_step
    bint bf16

# A weight of shape (outputs, inputs, height, width), or its gradient.
cdef struct Filters:
    real* data
    int64_t outputs, inputs, height, width
    int64_t output_step, input_step, line_step, tap_step

# Output pixel (y, x) reads the input from (y * stride_down - top, x * stride_across - left). Taps
# lie `dilation` apart, which may be negative. What falls outside the image is zero.
cdef struct Convolution:
    Image out
    Image x
    Filters weight
    ConvolutionSettings slide
    const Microkernel* kernel
    const Microkernel* plain_kernel  # for Winograd's transform, whose points must not be rounded
    char* workspace  # for the prepared filters, or for a gradient's sums over each split
    # out = sums * scale + bias + addend, where each of the three may be absent.
    const real* scale
    const real* bias
    Image addend

cdef struct Pixel:
    int64_t image, y, x


cdef inline Image image_of(const Call* call, int operand) noexcept nogil:
    cdef const Layout* layout = call.layouts[operand]
    if layout == NULL:
        return Image(NULL, 0, 0, 0, 0, 0, 0, 0, False)
    return Image(
        <real*>call.data[operand], layout.shape[0], layout.shape[1], layout.shape[2],
        layout.shape[3], layout.strides[0], layout.strides[1], layout.strides[2],
        layout.dtype == BFLOAT16,
    )


cdef inline Filters filters_of(const Call* call, int operand) noexcept nogil:
    cdef const Layout* layout = call.layouts[operand]
    cdef const int64_t* shape = layout.shape
    cdef const int64_t* steps = layout.strides
    return Filters(
        <real*>call.data[operand], shape[0], shape[1], shape[2], shape[3],
        steps[0], steps[1], steps[2], steps[3],
    )


cdef inline real* pixel_of(const Image* image, int64_t n, int64_t y, int64_t x) noexcept nogil:
    return advanced(
        image.data, n * image.image_step + y * image.line_step + x * image.pixel_step, image.bf16
    )


cdef inline int64_t pixels_of(const Image* image) noexcept nogil:
    return image.batch * image.height * image.width


cdef inline int64_t weight_size(const Filters* f) noexcept nogil:
    return f.outputs * f.inputs * f.height * f.width


cdef inline bint is_one_matrix(const Image* image) noexcept nogil:
    """Whether its pixels are evenly spaced."""
    return (
        image.line_step == image.width * image.pixel_step
        and image.image_step == image.height * image.line_step
    )


cdef inline Matrix rows_of(const Image* image) noexcept nogil:
    """A row for each pixel, of such an image."""
    return Matrix(image.data, image.pixel_step, 1, image.bf16)


cdef inline Pixel numbered_pixel(int64_t number, int64_t height, int64_t width) noexcept nogil:
    return Pixel(number // (height * width), number // width % height, number % width)


cdef inline void next_pixel(Pixel* at, int64_t height, int64_t width) noexcept nogil:
    at.x += 1
    if at.x == width:
        at.x, at.y = 0, at.y + 1
        if at.y == height:
            at.y, at.image = 0, at.image + 1


cdef inline bint has_epilogue(const Convolution* c) noexcept nogil:
    return c.scale != NULL or c.bias != NULL or c.addend.data != NULL or c.slide.relu


cdef inline vec finished(
    const Convolution* c, vec sums, int64_t n, int64_t y, int64_t x, int64_t channel, int64_t count
) noexcept nogil:
    """The output's values from the sums of products, for `count` or all of a vector's lanes."""
    if c.scale:
        sums = sums * load_some(c.scale + channel, count)
    if c.bias:
        sums = sums + load_some(c.bias + channel, count)
    if c.addend.data:
        place = advanced(pixel_of(&c.addend, n, y, x), channel, c.addend.bf16)
        sums = sums + load_any(place, count, c.addend.bf16)
    return larger(splat(0), sums) if c.slide.relu else sums


cdef inline int64_t even_block(int64_t total, int64_t limit, int64_t unit) noexcept nogil:
    """The size of the fewest equal blocks of about `limit` that cover `total`, in whole units."""
    return round_up(ceil_div(total, ceil_div(total, max(limit, 1))), unit)


cdef void add_in_pairs(real* sums, int64_t step, int64_t count, int64_t length) noexcept nogil:
    """Add runs that lie `step` apart into the first, in a tree that their count alone sets."""
    cdef int64_t half, part, i
    while count > 1:
        half = (count + 1) // 2
        for part in range(count - half):
            run = sums + part * step
            for i in range(length):
                run[i] += run[half * step + i]
        count = half
