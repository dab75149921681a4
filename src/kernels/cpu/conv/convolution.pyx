"""Convolution and its weight's gradient. The input's gradient is a convolution too."""
from libc.string cimport memset

from ..._call cimport (
    Call, ConvolutionSettings, Layout, ceil_div, relaxed_load, relaxed_store, round_up, run_tasks,
    share_start, thread_count,
)
from ..._tuning cimport *
from ...system.debug cimport count_path
from ..gemm.rounding_tile cimport RoundingTile
from ..simd.vectors cimport *

include "../simd/matrices.pxi"
include "../gemm/tiles.pxi"
include "images.pxi"
include "filters.pxi"
include "windows.pxi"
include "rounded_windows.pxi"
include "direct.pxi"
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
    return c


cdef inline bint may_transform(const Call* call) noexcept nogil:
    """The operand is there if the shape suits the transform, and says if the user allows it."""
    cdef const int64_t* allowed = <int64_t*>call.data[<int>TRANSFORM_ALLOWED]
    return allowed != NULL and relaxed_load(allowed)


cdef int convolve(Call* call) noexcept nogil:
    """Operands: all of those above, of which the last six may be absent. None is empty.

    Images are (batch, height, width, channels). The workspace is for the transformed weight, and
    DOUBTFUL has a byte for each output pixel, for the transform to mark those to be redone.
    """
    cdef Convolution c = convolution_of(call)
    c.scale, c.bias = <real*>call.data[<int>SCALE], <real*>call.data[<int>BIAS]
    c.addend = image_of(call, ADDEND)
    if may_transform(call):
        if convolve_by_transform(
            call, &c, <real*>call.data[<int>WORKSPACE], call.data[<int>DOUBTFUL]
        ):
            return 0
        count_path("winograd: all redone")
    convolve_directly(call, &c, NULL)
    return 0


cdef int weight_gradient(Call* call) noexcept nogil:
    """Operands: the first four, where OUT is the upstream gradient and WEIGHT is written.

    That has a first axis more, for the sums over equal shares of the pixels. Each is row-major.
    """
    cdef Convolution c = convolution_of(call)
    cdef int64_t splits = call.layouts[<int>WEIGHT].shape[0]
    if may_transform(call):
        if differentiate_by_transform(call, &c, splits):
            return 0
        count_path("winograd gradient: not finite")
    differentiate_directly(call, &c, splits)
    return 0


KERNELS = {"convolve": <size_t>convolve, "weight_gradient": <size_t>weight_gradient}
