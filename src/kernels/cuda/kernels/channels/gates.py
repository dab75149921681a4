"""The gradient of a gate that scales each channel of each image, as in squeeze-and-excite."""

from __future__ import annotations

import numpy as np

from ....arrays.array import Array, empty
from ....launchers.batch_norm import as_planes
from ...common.aliases import Pointer, Real, Sizes
from ...common.lanes import FOLDING_ROOM, fill, lanes
from ...language import Program, registers, shared, specialised, stored
from ...runtime.gpu import Gpu, gpu_call, launcher
from .walks import BATCH_WALK, IMAGE_SUMS, batch_walk, image_sums, image_sums_writer, own_images


@specialised
def gate_sums(dtype: str, width: int) -> Program:
    real, read, write_sums = (
        np.dtype(dtype).type,
        lanes(width).read,
        image_sums_writer(dtype, width),
    )
    zero = real(0)

    def kernel(
        out: Pointer,
        partial: Pointer,
        arrivals: Pointer,
        divisor: Real,
        g: Pointer,
        x: Pointer,
        walk: Sizes,
        batch: Sizes,
    ) -> None:
        scratch, sums = shared(real, FOLDING_ROOM), registers(real, width)
        start, column, first, step, end, _ = own_images(walk)
        for image in range(start, batch[0], batch[1]):
            fill(sums, width, zero)
            for row in range(first, end, step):
                at = (image * end + row) * walk[1] + column
                ups, values = read(g, at), read(x, at)
                for lane in range(width):
                    sums[lane] += ups[lane] * values[lane]
            write_sums((out, partial, arrivals, divisor), sums, scratch, walk, image)

    return Program(kernel, IMAGE_SUMS.format(dtype), f"*{dtype} " * 2, BATCH_WALK)


@gpu_call(writes=1)
def _sums_into(gpu: Gpu, out: Array, g: Array, x: Array) -> None:
    over = batch_walk(gpu, out.shape[0], x, g)
    program = gate_sums(stored(x.dtype), over.walk.width)
    gpu.launch(program, *over.grid, *image_sums(out, over, 1), g, x, *over.arguments)


@launcher("gate_grad")
def _gate_grad(g: Array, x: Array) -> Array:
    """The CPU's way is left for images whose channels are not last."""
    if not (x.size and x.strides[1] == 1 < x.shape[1]):
        return NotImplemented  # type: ignore[no-any-return]
    out = empty((*x.shape[:2], *[1] * (x.ndim - 2)), stored(x.dtype))
    _sums_into(out, as_planes(x, g), as_planes(x, x))
    return out
