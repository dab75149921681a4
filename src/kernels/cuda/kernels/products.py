"""Matrix products of any layout and batch, by cuBLAS or by the Numba kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...arrays.array import BFLOAT16_BITS, Array, empty, is_bfloat16, matrix_transpose
from ...launchers import products as cpu
from ...launchers.elementwise import Formula, cast, copy
from ...launchers.views import move_axis, subscript
from .. import settings
from ..alignment import aligned_like, aligned_parts, lies_aligned, repays_aligning
from ..common.aliases import Pointer, Sizes, Strides
from ..common.axes import Axis, columns, merged, steps_in
from ..common.lanes import width_for
from ..common.tiles import Tiling, for_each_quad, matrix_reader, multiplier, store_quad, tiling_for
from ..language import (
    Program,
    block,
    divide,
    grid_thread,
    grid_threads,
    offset_of,
    registers,
    shared,
    specialised,
    stored,
    with_bfloat16,
)
from ..runtime import cublas
from ..runtime.costs import Work, bytes_of
from ..runtime.cublas import ALIGNED
from ..runtime.gpu import Gpu, gpu_call, launcher, results_of
from .rounding import in_bfloat16

_MOST_CALLS = 64  # to cuBLAS, for a batch that one call cannot cover
_ADD, _OUTER_PRODUCT = Formula("matmul", 2, "add"), Formula("matmul", 2, "multiply")
_RELU, _RELU_GRAD = Formula("matmul", 1, "relu"), Formula("matmul", 2, "relu_grad")


def _uses_cublas() -> bool:
    choice: str = settings.current["matmul"]
    if choice != "numba" and isinstance(error := cublas.library(), Exception):
        if choice == "cublas":
            raise RuntimeError(
                f"cuBLAS cannot be loaded ({error}). Install it with: pip install 'hotgrad[cuda]'"
            )
        return False
    return choice != "numba"


def _starts(gpu: Gpu, operands: Sequence[Array], axes: Sequence[Axis]) -> Iterator[list[int]]:
    """The operands' addresses, at each position along some axes of the batch."""
    for position in itertools.product(*(range(count) for count, _ in axes)):
        moves = [
            [at * step for step in steps] for at, (_, steps) in zip(position, axes, strict=True)
        ]
        yield [
            gpu.address(x) + x.dtype.itemsize * sum(move[at] for move in moves)
            for at, x in enumerate(operands)
        ]


def _by_cublas(
    gpu: Gpu, operands: Sequence[Array], batch: Sequence[Axis], adding: bool, precision: str
) -> bool:
    *outer, (count, steps) = sorted(batch)
    if math.prod(size for size, _ in outer) > _MOST_CALLS or not operands[1].size:
        return False
    for addresses in _starts(gpu, operands, outer):
        batches = list(zip(operands, addresses, steps, strict=True))
        if not cublas.multiply(gpu, batches, count, adding, precision):
            return False
    return True


@specialised
def tiled_product(tiling: Tiling, a_by_depth: bool, b_by_depth: bool) -> Program:
    """Steps are (outer batch, inner batch, row, column). `by_depth` means dense along K."""
    real, (dtype, height, width, span, _) = np.dtype(tiling.dtype).type, tiling
    room, square, store_all = tiling.staging, span * span, for_each_quad(tiling, store_quad)
    product = multiplier(tiling, matrix_reader(dtype, a_by_depth), matrix_reader(dtype, b_by_depth))

    def kernel(
        out: Pointer, a: Pointer, b: Pointer, sizes: Sizes, to: Strides, sa: Strides, sb: Strides
    ) -> None:
        rows, columns, depth, inner_batch, adding, out_by_fours, a_by_fours, b_by_fours = sizes
        staging, sums = shared(real, room), registers(real, square)
        rest, over = divide(block(), divide(columns + width - 1, width)[0])
        matrix, down = divide(rest, divide(rows + height - 1, height)[0])
        (outer, inner), top, edge = divide(matrix, inner_batch), down * height, over * width
        left = a, outer * sa[0] + inner * sa[1], sa[2], sa[3], rows, a_by_fours
        right = b, outer * sb[0] + inner * sb[1], sb[3], sb[2], columns, b_by_fours
        product(sums, staging, left, top, right, edge, 0, depth)
        first = outer * to[0] + inner * to[1] + top * to[2] + edge * to[3]
        target = out, first, to[2], to[3], rows - top, out_by_fours
        store_all(0, (sums, (target, columns - edge, adding)))

    return tiling.program(kernel, f"*{dtype} " * 3, "int64[8]", "int64[4] " * 3)


def _by_numba(gpu: Gpu, operands: Sequence[Array], batch: Sequence[Axis], adding: bool) -> None:
    (out, a, b), (*outer, (first, first_steps), (second, second_steps)) = operands, batch
    shape, count = out.shape[-2:], first * second
    tiling = tiling_for(stored(out.dtype), shape[0], shape[1], gpu.processors / count)
    by_depth = abs(a.strides[-1]) <= abs(a.strides[-2]), abs(b.strides[-2]) < abs(b.strides[-1])
    by_fours = [
        width_for(gpu, x if by_rows else move_axis(x, x.ndim - 2, x.ndim - 1), most=4) == 4
        for x, by_rows in zip(operands, (True, by_depth[0], not by_depth[1]), strict=True)
    ]
    sizes = *shape, a.shape[-1], second, adding, *by_fours
    steps = [(first_steps[at], second_steps[at], *x.strides[-2:]) for at, x in enumerate(operands)]
    narrow_ones = [at for at, x in enumerate(operands) if is_bfloat16(x.dtype)]
    program = with_bfloat16(tiled_product(tiling, *by_depth), *narrow_ones)
    nbytes = bytes_of(*operands, out if adding else None) // math.prod(size for size, _ in outer)
    work = Work(program.name, nbytes, 2 * count * math.prod(shape) * a.shape[-1])
    blocks = count * tiling.blocks(*shape)
    for addresses in _starts(gpu, operands, outer):
        gpu.launch(program, blocks, tiling.threads, *addresses, sizes, *steps, work=work)


def _as_one_matrix(out: Array, a: Array) -> tuple[Array, Array]:
    """Batches of matrices that share their right factor, as two tall matrices if views allow."""
    steps = zip(out.strides[:-1], a.strides[:-1], strict=True)
    (rows, (out_step, a_step)), *more = merged(zip(out.shape[:-1], steps, strict=True), 2)
    if more or rows == 1:
        return out, a
    return (
        out.view((rows, out.shape[-1]), (out_step, out.strides[-1])),
        a.view((rows, a.shape[-1]), (a_step, a.strides[-1])),
    )


def multiply(gpu: Gpu, out: Array, a: Array, b: Array, adding: bool, precision: str) -> None:
    """Set `out` to `a @ b`, or add that to it. The factors are as `as_factor` gives them."""
    if not out.size:
        return
    a, b = gpu.resident(a), gpu.resident(b)
    if out.strides[-2] == 1 < out.strides[-1]:  # the Numba kernel is quicker along dense rows
        out, a, b = matrix_transpose(out), matrix_transpose(b), matrix_transpose(a)
    if a.ndim > b.ndim == 2:
        out, a = _as_one_matrix(out, a)
    operands = out, a, b
    steps = zip(*(steps_in(x, out.shape)[:-2] for x in operands), strict=True)
    batch = merged(zip(out.shape[:-2], steps, strict=True), 3, least=2)
    if not (_uses_cublas() and _by_cublas(gpu, operands, batch, adding, precision)):
        _by_numba(gpu, operands, batch, adding)


_multiply = gpu_call(writes=1)(multiply)


def as_factor(x: Array, precision: str) -> Array:
    """In the dtype that a product of that precision reads."""
    if precision == "bfloat16":
        return in_bfloat16(x)
    return cast(x, np.float32) if is_bfloat16(x.dtype) else x


def _multiply_in_parts(out: Array, a: Array, b: Array, adding: bool) -> None:
    if a.ndim > b.ndim == 2:
        out, a = _as_one_matrix(out, a)
    for part in aligned_parts(out, a, b, adding):
        _multiply(*part, "bfloat16")


def multiply_into(
    out: Array,
    a: Array,
    b: Array,
    precision: str,
    addend: Array | None = None,
    mask: Array | None = None,
    relu: bool = False,
) -> Array:
    """`addend` may be `out` itself. The epilogue is elementwise, so it fuses with what follows.

    A bfloat16 result is rounded once, after the addend.
    """
    if is_bfloat16(a.dtype) and is_bfloat16(b.dtype):
        precision = "bfloat16"
    sums, depth, is_narrow = out, a.shape[-1], is_bfloat16(out.dtype)
    in_parts = precision == "bfloat16" and repays_aligning(out, a, b)
    if in_parts and (not lies_aligned(out) or (is_narrow and depth % ALIGNED)):
        is_final = addend is None and not depth % ALIGNED
        sums = aligned_like(out, out.dtype if is_final else np.float32)
    elif is_narrow and addend is not None and addend.storage is not out.storage:
        if is_bfloat16(addend.dtype) and depth != 1:
            addend = copy(addend, out)
        else:
            sums = empty(out.shape, np.float32, out.strides)
    adds_in_place = addend is not None and addend.storage is sums.storage
    if in_parts:
        a, b = (
            in_bfloat16(x) if lies_aligned(x) else copy(x, aligned_like(x, BFLOAT16_BITS))
            for x in (a, b)
        )
        _multiply_in_parts(sums, a, b, adds_in_place)
    elif depth == 1 and not adds_in_place:
        _OUTER_PRODUCT(a, b, out=sums)
    else:
        _multiply(sums, as_factor(a, precision), as_factor(b, precision), adds_in_place, precision)
    if addend is not None and not adds_in_place:
        _ADD(sums, addend, out=out)
    elif sums is not out:
        copy(sums, out)
    if relu:
        _RELU(out, out=out)
    return out if mask is None else _RELU_GRAD(out, mask, out=out)


@launcher("matmul")
def matmul(a: Array, b: Array, precision: str) -> Array:
    out = view = results_of(cpu.matmul, a, b)
    if b.ndim == 1:
        b, view = subscript(b, (slice(None), None)), subscript(view, (..., None))
    if a.ndim == 1:
        a, view = subscript(a, (None,)), subscript(view, (..., None, slice(None)))
    multiply_into(view, a, b, precision)
    return out


@launcher("linear")
def linear(x: Array, weight: Array, bias: Array | None, precision: str) -> Array:
    out = results_of(cpu.linear, x, weight, bias)
    return multiply_into(out, x, matrix_transpose(weight), precision, bias)


@launcher("fused_product")
def fused_product(
    addend: Array | None,
    a: Array,
    b: Array,
    mask: Array | None,
    transpose_a: bool,
    transpose_b: bool,
    by_columns: bool,
    relu: bool,
    precision: str,
    dtype: object = None,
) -> Array:
    flags = transpose_a, transpose_b, by_columns, relu
    out = results_of(cpu.fused_product, addend, a, b, mask, *flags, False, dtype)
    a, b = matrix_transpose(a) if transpose_a else a, matrix_transpose(b) if transpose_b else b
    return multiply_into(out, a, b, precision, addend, mask, relu)


@specialised
def integer_product(dtype: str, rank: int) -> Program:
    """A thread takes each element of the output. Booleans give whether any term is true."""
    truths = dtype == "bool"

    def kernel(
        out: Pointer, a: Pointer, b: Pointer, sizes: Sizes, shape: Sizes, sa: Strides, sb: Strides
    ) -> None:
        count, depth, a_step, b_step = sizes
        for index in range(grid_thread(), count, grid_threads()):
            i, j, total = offset_of(index, shape, sa), offset_of(index, shape, sb), 0
            for k in range(depth):
                total += (int(a[i + k * a_step]) + 0) * (int(b[j + k * b_step]) + 0)
            out[index] = min(total, 1) if truths else total

    return Program(kernel, f"*{stored(dtype)} " * 3, "int64[4]", f"int64[{rank}] " * 3)


@gpu_call(writes=1)
def _multiply_integers(gpu: Gpu, out: Array, a: Array, b: Array) -> None:
    a_steps = (*steps_in(a, out.shape)[:-1], 0)
    b_steps = (*steps_in(b, out.shape)[:-2], 0, b.strides[-1])
    axes = merged(zip(out.shape, zip(a_steps, b_steps, strict=True), strict=True), 2)
    sizes = out.size, a.shape[-1], a.strides[-1], b.strides[-2]
    program = integer_product(out.dtype.name, len(axes))
    gpu.launch_over(program, out.size, out, a, b, sizes, *columns(axes))


@launcher("integer_matmul")
def _integer_matmul(a: Array, b: Array) -> Array:
    out = results_of(cpu.integer_matmul, a, b)
    _multiply_integers(out, a, b)
    return out
