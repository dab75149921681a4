"""Convolution and its weight's gradient. The input's gradient is a convolution too."""
from libc.math cimport sqrt
from libc.string cimport memset

from ..._call cimport (
    BFLOAT16, Call, ConvolutionSettings, Layout, ceil_div, relaxed_load, relaxed_store, round_up,
    run_tasks, share_start, thread_count,
)
from ..._tuning cimport *
from ...system.debug cimport count_path
from ..gemm.microkernel cimport *
from ..gemm.product cimport PRODUCT_SCRATCH

include "../simd/matrices.pxi"
include "images.pxi"
include "filters.pxi"
include "windows.pxi"
include "direct.pxi"
include "direct_gradient.pxi"
include "narrow.pxi"
include "winograd_transforms.pxi"
include "winograd_checks.pxi"
include "winograd.pxi"
include "winograd_gradient.pxi"

cdef enum:
    OUT, INPUT, WEIGHT, TRANSFORM_ALLOWED, WORKSPACE, DOUBTFUL, SCALE, BIAS, ADDEND


cdef inline Convolution convolution_of(const Call* call) noexcept nogil:
    cdef Convolution c
    c.out, c.x, c.weight = image_of(call, OUT), image_of(call, INPUT), filters_of(call, WEIGHT)
    c.slide, c.scale, c.bias, c.addend.data = call.settings.convolve, NULL, NULL, NULL
    c.kernel, c.workspace = <Microkernel*>c.slide.microkernel, call.data[<int>WORKSPACE]
    c.plain_kernel = <Microkernel*>c.slide.plain_microkernel
    return c


cdef inline bint may_transform(const Call* call) noexcept nogil:
    """The operand is there if the shape suits the transform, and says if the user allows it."""
    cdef const int64_t* allowed = <int64_t*>call.data[<int>TRANSFORM_ALLOWED]
    return allowed != NULL and relaxed_load(allowed)


cdef int convolve(Call* call) noexcept nogil:
    """Operands: all of those above, of which the last six may be absent. None is empty.

    Images are (batch, height, width, channels). The workspace is for the packed or transformed
    weight. DOUBTFUL has a byte for each output pixel, where the transform marks those to be redone.
    A weight with more outputs than OUT is laid out as narrow.pxi describes.
    """
    cdef Convolution c = convolution_of(call)
    c.scale, c.bias = <real*>call.data[<int>SCALE], <real*>call.data[<int>BIAS]
    c.addend = image_of(call, ADDEND)
    if may_transform(call):
        if convolve_by_transform(call, &c, call.data[<int>DOUBTFUL]):
            return 0
        count_path("winograd: all redone")
    if c.weight.outputs > c.out.channels:
        convolve_by_columns(call, &c)
    else:
        convolve_directly(call, &c, NULL)
    return 0


cdef int weight_gradient(Call* call) noexcept nogil:
    """Operands: the first five, where OUT is the upstream gradient and WEIGHT is written.

    That is row-major, and OUT's pixels are evenly spaced. The workspace has a row for each split.
    """
    cdef Convolution c = convolution_of(call)
    cdef int64_t splits = call.layouts[<int>WORKSPACE].shape[0]
    if may_transform(call):
        if differentiate_by_transform(call, &c, splits):
            return 0
        count_path("winograd gradient: not finite")
    differentiate_directly(call, &c, splits)
    return 0


cdef Convolution shaped(size_t microkernel, tuple out, int64_t inputs, int64_t taps):
    cdef Convolution c
    c.out.batch, c.out.height, c.out.width, c.weight.outputs = out
    c.weight.inputs, c.weight.height, c.weight.width = inputs, 1, taps
    c.kernel = <Microkernel*>microkernel
    return c


def transform_pays(tuple out, int64_t inputs):
    """Whether Winograd's tiles would save a third of a 3x3 convolution's multiplications."""
    cdef Convolution c = shaped(0, out, inputs, 9)
    return (
        min(inputs, c.weight.outputs) >= FEWEST_CHANNELS
        and max(inputs, c.weight.outputs) * sizeof(real) <= MOST_CHANNEL_BYTES
        and POINTS * start_job(&c).tiles <= 6 * pixels_of(&c.out)
    )


def narrow_workspace_bytes(
    size_t microkernel, tuple out, int64_t inputs, int64_t taps, int64_t columns, int64_t width
):
    """Zero, unless it pays to go by the window's columns, over an input of this width."""
    cdef Convolution c = shaped(microkernel, out, inputs, taps)
    c.x.width = width
    if not columns_pay(&c, columns):
        return 0
    c.weight.outputs, c.weight.width = columns * c.weight.outputs, taps // columns
    cdef DirectJob job = direct_job(&c, WINDOW_DEPTH)
    cdef Packed filters = packed_filters(&job, NULL)
    return packed_bytes(&filters)


def workspace_bytes(size_t microkernel, tuple out, int64_t inputs, int64_t taps, bint transforms):
    """Zero if each task should prepare the filters that it needs."""
    cdef Convolution c = shaped(microkernel, out, inputs, taps)
    cdef DirectJob job = direct_job(&c, WINDOW_DEPTH)
    cdef Packed filters = packed_filters(&job, NULL)
    return max(
        packed_bytes(&filters) if pixels_of(&c.out) > WINDOW_ROWS else 0,
        stored_filters_bytes(&c) if transforms else 0,
    )


def gradient_splits(size_t microkernel, tuple out, int64_t inputs, int64_t taps, bint transforms):
    """Into how many shares the pixels are cut for a weight's gradient, and the room for each.

    The shape alone decides, so that the bits are the same at any thread count.
    """
    cdef Convolution c = shaped(microkernel, out, inputs, taps)
    cdef DirectJob job = direct_job(&c, GRADIENT_ROWS)
    cdef WinogradJob tiled = start_job(&c)
    cdef int64_t tasks = ceil_div(c.weight.outputs, CHANNEL_BLOCK), most = 1
    if transforms:
        tasks *= ceil_div(inputs, CHANNEL_BLOCK)
        # With few tiles and few tasks, smaller shares are still better than idle cores.
        while 32 * tasks * most * most <= tiled.tiles:
            most *= 2
        # A share is whole lines of tiles.
        most = min(max(tiled.tiles // SPLIT_TILES, most), c.out.batch * tiled.down)
    else:
        tasks, most = tasks * job.blocks, pixels_of(&c.out) // SPLIT_PIXELS
        if c.kernel.item_bytes == 2:  # whose products are quicker, while the sums cost the same
            most //= 4
    # More work gets both more tasks and longer ones, so the splits' sums stay a small part of it.
    cdef double cycles = c.kernel.cycles * pixels_of(&c.out) * weight_size(&c.weight)
    cdef int64_t wanted = <int64_t>max(sqrt(cycles / SPLIT_CYCLES), GRADIENT_TASKS)
    cdef int64_t splits = min(wanted // tasks, most)
    while splits & splits - 1:  # a power of two shares out evenly among the usual counts of threads
        splits &= splits - 1
    return max(splits, 1), split_size(&job) if splits > 1 else 0


KERNELS = {"convolve": <size_t>convolve, "weight_gradient": <size_t>weight_gradient}
