# The kept or the reduced axes of a reduction, sorted by their strides.
from libc.stdint cimport int64_t

from ..._call cimport MAX_RANK, Layout, magnitude


# Contiguous axes are merged. Steps are the input's, and for kept axes the output's too.
cdef struct Axes:
    int count
    int64_t size
    int64_t shape[MAX_RANK + 1]
    int64_t steps[MAX_RANK + 1]
    int64_t out_steps[MAX_RANK + 1]


cdef inline int64_t locate(const Axes* axes, int count, int64_t index, int64_t* out) noexcept nogil:
    """The input's offset of an index over the first `count` axes. `out` gets the output's."""
    cdef int64_t offset = 0, position
    cdef int axis
    out[0] = 0
    for axis in range(count - 1, -1, -1):
        position = index
        if axis:
            position, index = index % axes.shape[axis], index // axes.shape[axis]
        offset += position * axes.steps[axis]
        out[0] += position * axes.out_steps[axis]
    return offset


cdef void gather_axes(Axes* axes, const Layout* x, int64_t chosen, bint kept) noexcept nogil:
    """List the chosen axes, those with the longest steps first."""
    cdef int64_t out_step = 1
    cdef int axis, place, count = 0
    for axis in range(x.ndim - 1, -1, -1):
        if not chosen >> axis & 1 or x.shape[axis] == 1:
            continue
        place = count
        while place and magnitude(axes.steps[place - 1]) <= magnitude(x.strides[axis]):
            axes.shape[place], axes.steps[place] = axes.shape[place - 1], axes.steps[place - 1]
            axes.out_steps[place] = axes.out_steps[place - 1]
            place -= 1
        axes.shape[place], axes.steps[place] = x.shape[axis], x.strides[axis]
        axes.out_steps[place] = out_step if kept else 0
        out_step *= x.shape[axis]
        count += 1
    axes.size, axes.count = out_step, 1
    if count == 0:
        axes.shape[0], axes.steps[0], axes.out_steps[0] = 1, 0, 0
    for axis in range(1, count):
        place = axes.count - 1
        if axes.steps[place] == axes.steps[axis] * axes.shape[axis] and (
            axes.out_steps[place] == axes.out_steps[axis] * axes.shape[axis]
        ):
            axes.shape[place] *= axes.shape[axis]
        else:
            place, axes.count = axes.count, axes.count + 1
            axes.shape[place] = axes.shape[axis]
        axes.steps[place], axes.out_steps[place] = axes.steps[axis], axes.out_steps[axis]
