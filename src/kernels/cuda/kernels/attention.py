"""Attention, a tile of scores at a time, so that its memory is linear in the length.

A block owns some queries of one head, or in one of the backward kernels some keys, and one tile's
width of their result's features. It walks along the other axis. A tile in shared memory has a row
for each of the others, and a column for each of its own.

A masked pair has the weight -0.0, which no other has. Where a value is not finite those pairs are
left out, since zero times NaN is NaN.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array, empty
from ...arrays.planning import planned
from ...launchers import attention as common
from ...launchers.reductions import total
from ...launchers.views import reshape
from ..common.aliases import DeviceFunction, Pointer, Real, Sizes, Strides
from ..common.formulas import larger
from ..common.lanes import fill, lanes, width_for
from ..common.tiles import (
    Matrix,
    Tiling,
    corner_of,
    for_each_quad,
    matrix_reader,
    multiplier,
    outer_products,
    pitch_of,
    stager,
    store_quad,
)
from ..language import (
    SIMULATED,
    Program,
    block,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    load4,
    low_word,
    maths,
    registers,
    shared,
    specialised,
    sync_block,
    thread,
)
from ..runtime.gpu import Gpu, gpu_call, launcher
from .random import dropout_rates, key_of, word_at

_SQUARE = 16  # a thread's sums
_STEPS = "int64[5] "  # an array's four, and whether its features go by fours


def tiling_for(dtype: str) -> Tiling:
    """At this depth, a product's stages take just the room of its result."""
    side = 16 if SIMULATED else 256 // np.dtype(dtype).itemsize
    return Tiling(dtype, side, side, 4, side // 4)


@device_function
def _head_of(x: Pointer, steps: Strides, sample: int, head: int, lines: int) -> Matrix:
    return x, sample * steps[0] + head * steps[1], steps[2], steps[3], lines, steps[4]


@device_function
def _share_of(sizes: Sizes, length: int, side: int) -> Sizes:
    """The block's head among all, its sample, head and key head, its first line and its chunk."""
    rest, chunk = divide(block(), sizes[6])
    number, own = divide(rest, divide(length + side - 1, side)[0])
    sample, head = divide(number, sizes[0])
    heads = low_word(number), low_word(sample), low_word(head), low_word(divide(head, sizes[1])[0])
    return heads[0], heads[1], heads[2], heads[3], low_word(own) * side, low_word(chunk)


@device_function
def _diagonal(offset: Pointer, queries: int, keys: int, flags: Sizes) -> int:
    """How many keys further than its own place a query sees."""
    causal, has_offset, _, _ = flags
    given = min(max(offset[0], -queries), keys) if has_offset else 0
    return given if causal else keys


class _Parts(NamedTuple):
    """Device functions. The whole block must call the first two."""

    inner_products: DeviceFunction
    weigh: DeviceFunction
    store: DeviceFunction
    bias_of: DeviceFunction
    kept: DeviceFunction


@functools.cache
def _parts(tiling: Tiling) -> _Parts:
    real, (dtype, side, _, _, depth) = np.dtype(tiling.dtype).type, tiling
    corner, pitch = corner_of(tiling), pitch_of(side)
    add, write = outer_products(tiling), lanes(4).write
    zero, one, lowest, half = real(0), real(1), real(-math.inf), side // 2
    multiply = multiplier(tiling, matrix_reader(dtype, True), matrix_reader(dtype, True))
    begin, fetch, put = stager(matrix_reader(dtype, False), side, half, tiling.threads)
    loads, store_all = side * half // tiling.threads, for_each_quad(tiling, store_quad)

    @device_function
    def inner_products(
        tile: Pointer, a: Matrix, top: int, b: Matrix, edge: int, features: int
    ) -> None:
        sums, (row, column) = registers(real, _SQUARE), corner()
        multiply(sums, tile, a, top, b, edge, 0, features)
        sync_block()
        for at in range(4):
            write(tile, (row + at) * pitch + column, sums, 4 * at)
        sync_block()

    @device_function
    def add_unless_hidden(
        sums: Pointer, tile: Pointer, first: int, staging: Pointer, count: int
    ) -> None:
        row, column = corner()
        for k in range(count):
            weights = load4(tile, first + k * pitch + row)
            values = load4(staging, k * pitch + column)
            for at in range(_SQUARE):
                weight = weights[at >> 2]
                if weight != zero or maths.copysign(one, weight) > zero:
                    sums[at] += weight * values[at & 3]

    @device_function
    def weigh(
        sums: Pointer, room: Any, tile: Pointer, x: Matrix, first: int, features: Sizes
    ) -> None:
        """Add the lines of `x` from `first` on, times their weights. `features` is a range.

        The room is for half a tile, and for a flag that is set once a value is not finite.
        """
        (staging, doubtful), turned = room, (x[0], x[1], x[3], x[2], features[1], x[5])
        held, left = registers(real, loads), min(side, x[4] - first)
        cursor, start = fetch(held, turned, begin(turned, features[0], first), left), 0
        while left > 0:
            put(staging, 0, held)
            probe = zero
            for at in range(loads):
                probe += held[at] * zero
            if probe != zero:
                doubtful[0] = one
            sync_block()
            left -= half
            cursor = fetch(held, turned, cursor, left)
            if doubtful[0] == zero:
                add(sums, tile, start, staging, 0)
                add(sums, tile, start + depth * pitch, staging, depth * pitch)
            else:
                add_unless_hidden(sums, tile, start, staging, min(left + half, half))
            start += half * pitch
            sync_block()

    @device_function
    def store(x: Matrix, sums: Pointer, top: int, features: Sizes) -> None:
        target = x[0], x[1] + top * x[2] + features[0] * x[3], x[2], x[3], x[4] - top, x[5]
        store_all(0, (sums, (target, features[1] - features[0], 0)))

    @device_function
    def bias_of(mask: Matrix, has_mask: int, query: int, key: int, limits: Sizes) -> Real:
        """What is added to a pair's score. It is -inf if the pair is masked, or does not exist."""
        queries, keys, diagonal = limits
        if query >= queries or key >= keys or key - query > diagonal:
            return lowest
        return mask[0][mask[1] + query * mask[2] + key * mask[3]] if has_mask else zero

    @device_function
    def kept(dropout: Any, number: int) -> Real:
        """Dropout's factor for a weight, which are numbered by head, key and query."""
        drops, key, threshold, scale = dropout
        if not drops:
            return one
        return scale if real(word_at(key, number) >> 8) >= threshold else zero

    return _Parts(inner_products, weigh, store, bias_of, kept)


@specialised
def attend(tiling: Tiling) -> Program:
    real, side, pitch = np.dtype(tiling.dtype).type, tiling.width, pitch_of(tiling.width)
    zero, one, lowest, hidden = real(0), real(1), real(-math.inf), real(-0.0)
    inner_products, weigh, store, bias_of, kept = _parts(tiling)
    corner, room, area, count = corner_of(tiling), side * pitch // 2, side * pitch, tiling.threads
    parts = count // side  # threads that share a query's softmax

    @device_function
    def scale_rows(sums: Pointer, factors: Pointer) -> None:
        four = load4(factors, corner()[0])
        for at in range(_SQUARE):
            sums[at] *= four[at >> 2]

    def kernel(
        out: Pointer,
        statistics: Pointer,
        q: Pointer,
        k: Pointer,
        v: Pointer,
        mask: Pointer,
        draw: Pointer,
        offset: Pointer,
        sizes: Sizes,
        flags: Sizes,
        out_steps: Strides,
        q_steps: Strides,
        k_steps: Strides,
        v_steps: Strides,
        mask_steps: Strides,
        scale: Real,
        threshold: Real,
        dropout_scale: Real,
    ) -> None:
        _, _, queries, keys, features, out_features, _ = sizes
        staging = shared(real, room), shared(real, 1)
        tile, sums = shared(real, area), registers(real, _SQUARE)
        by_thread, factors = shared(real, count), shared(real, side)
        number, sample, head, key_head, first_query, chunk = _share_of(sizes, queries, side)
        part, lane = divide(thread(), side)
        own_q = _head_of(q, q_steps, sample, head, queries)
        own_k = _head_of(k, k_steps, sample, key_head, keys)
        own_v = _head_of(v, v_steps, sample, key_head, keys)
        own_mask = _head_of(mask, mask_steps, sample, head, queries)
        limits, query = (queries, keys, _diagonal(offset, queries, keys, flags)), first_query + lane
        dropout = flags[3], key_of(draw) if flags[3] else (0, 0), threshold, dropout_scale
        span, top, shift, mass = (chunk * side, out_features), lowest, zero, zero
        staging[1][0] = zero
        fill(sums, _SQUARE, zero)
        for first in range(0, min(keys, first_query + side + limits[2]), side):
            inner_products(tile, own_k, first, own_q, first_query, features)
            best = top
            for row in range(part, side, parts):
                bias = bias_of(own_mask, flags[2], query, first + row, limits)
                score = lowest if bias == lowest else tile[row * pitch + lane] * scale + bias
                tile[row * pitch + lane], best = score, larger(best, score)
            by_thread[thread()] = best
            sync_block()
            for other in range(parts):
                best = larger(best, by_thread[other * side + lane])
            shift = zero if best == lowest else best
            factor = maths.exp(top - shift)
            top, mass = best, mass * factor
            for row in range(part, side, parts):
                score = tile[row * pitch + lane]
                chance = maths.exp(score - shift)
                mass += chance
                chance *= kept(dropout, (number * keys + first + row) * queries + query)
                tile[row * pitch + lane] = hidden if score == lowest else chance
            if part == 0:
                factors[lane] = factor
            sync_block()
            scale_rows(sums, factors)
            weigh(sums, staging, tile, own_v, first, span)
        by_thread[thread()] = mass
        sync_block()
        if part == 0:
            for other in range(1, parts):
                mass += by_thread[other * side + lane]
            factors[lane] = zero if mass == zero else one / mass
            if chunk == 0 and query < queries:
                statistics[2 * number * queries + query] = shift
                statistics[(2 * number + 1) * queries + query] = factors[lane]
        sync_block()
        scale_rows(sums, factors)
        store(_head_of(out, out_steps, sample, head, queries), sums, first_query, span)

    pointers = f"*{tiling.dtype} " * 6, "*int64 *int64"
    numbers = "int64[7] int64[4]", _STEPS * 5, f"{tiling.dtype} " * 3
    return tiling.program(kernel, *pointers, *numbers)


@specialised
def upstream_terms(dtype: str) -> Program:
    """For each query, the inner product of its output and its gradient, and whether it counts.

    One whose gradient is zero adds nothing, even if its output is NaN.
    """
    real = np.dtype(dtype).type
    zero, one = real(0), real(1)

    def kernel(
        terms: Pointer, out: Pointer, g: Pointer, shape: Sizes, to: Strides, by: Strides
    ) -> None:
        for index in range(grid_thread(), shape[0] * shape[1] * shape[2], grid_threads()):
            number, query = divide(index, shape[2])
            (sample, head), product, used = divide(number, shape[1]), zero, False
            for at in range(shape[3]):
                up = g[sample * by[0] + head * by[1] + query * by[2] + at * by[3]]
                product += up * out[sample * to[0] + head * to[1] + query * to[2] + at * to[3]]
                used = used or up != zero
            terms[2 * index] = product
            terms[2 * index + 1] = one if used or product == zero else zero

    return Program(kernel, f"*{dtype} " * 3, "int64[4] " * 3)


@specialised
def attend_grad(tiling: Tiling, by_keys: bool, least_blocks: int | None) -> Program:
    """`own_grad` is the queries' gradient, or `by_keys` the keys', with the values' in `v_grad`."""
    real, side, pitch = np.dtype(tiling.dtype).type, tiling.width, pitch_of(tiling.width)
    zero, lowest, hidden = real(0), real(-math.inf), real(-0.0)
    inner_products, weigh, store, bias_of, kept = _parts(tiling)
    room, area, parts = side * pitch // 2, side * pitch, tiling.threads // side
    in_a_loop = tiling.dtype == "float32"  # each dtype spills registers in the other's form

    def kernel(
        own_grad: Pointer,
        v_grad: Pointer,
        g: Pointer,
        terms: Pointer,
        statistics: Pointer,
        q: Pointer,
        k: Pointer,
        v: Pointer,
        mask: Pointer,
        draw: Pointer,
        offset: Pointer,
        sizes: Sizes,
        flags: Sizes,
        own_steps: Strides,
        v_grad_steps: Strides,
        g_steps: Strides,
        q_steps: Strides,
        k_steps: Strides,
        v_steps: Strides,
        mask_steps: Strides,
        scale: Real,
        threshold: Real,
        dropout_scale: Real,
    ) -> None:
        _, _, queries, keys, features, out_features, _ = sizes
        staging = shared(real, room), shared(real, 1)
        weights, slopes = shared(real, area), shared(real, area)
        sums, v_sums = registers(real, _SQUARE), registers(real, _SQUARE)
        length, (part, lane) = keys if by_keys else queries, divide(thread(), side)
        number, sample, head, key_head, top, chunk = _share_of(sizes, length, side)
        by_query = (
            _head_of(q, q_steps, sample, head, queries),
            _head_of(g, g_steps, sample, head, queries),
        )
        by_key = (
            _head_of(k, k_steps, sample, key_head, keys),
            _head_of(v, v_steps, sample, key_head, keys),
        )
        ours, theirs = (by_key, by_query) if by_keys else (by_query, by_key)
        own_mask = _head_of(mask, mask_steps, sample, head, queries)
        limits = queries, keys, _diagonal(offset, queries, keys, flags)
        dropout = flags[3], key_of(draw) if flags[3] else (0, 0), threshold, dropout_scale
        start = max(top - limits[2], 0) if by_keys else 0
        end = queries if by_keys else min(keys, top + side + limits[2])
        staging[1][0] = zero
        fill(sums, _SQUARE, zero)
        fill(v_sums, _SQUARE, zero)
        for first in range(start, end, side):
            if in_a_loop:
                for which in range(2):
                    tile, depth = (slopes, out_features) if which else (weights, features)
                    inner_products(tile, theirs[which], first, ours[which], top, depth)
            else:
                inner_products(weights, theirs[0], first, ours[0], top, features)
                inner_products(slopes, theirs[1], first, ours[1], top, out_features)
            for row in range(part, side, parts):
                query, key = (first + row, top + lane) if by_keys else (top + lane, first + row)
                bias, at = bias_of(own_mask, flags[2], query, key, limits), row * pitch + lane
                line = number * queries + query
                if bias == lowest or terms[2 * line + 1] == zero:
                    weights[at] = slopes[at] = hidden
                    continue
                chance = maths.exp(weights[at] * scale + bias - statistics[line + number * queries])
                chance *= statistics[line + (number + 1) * queries]
                factor = kept(dropout, (number * keys + key) * queries + query)
                slope = chance * (slopes[at] * factor - terms[2 * line]) * scale
                weights[at], slopes[at] = chance * factor, zero if slope == zero else slope
            sync_block()
            weigh(sums, staging, slopes, theirs[0], first, (chunk * side, features))
            if by_keys:
                weigh(v_sums, staging, weights, theirs[1], first, (chunk * side, out_features))
        store(
            _head_of(own_grad, own_steps, sample, head, length), sums, top, (chunk * side, features)
        )
        if by_keys:
            own_v_grad = _head_of(v_grad, v_grad_steps, sample, head, keys)
            store(own_v_grad, v_sums, top, (chunk * side, out_features))

    pointers = f"*{tiling.dtype} " * 9, "*int64 *int64"
    numbers = "int64[7] int64[4]", _STEPS * 7, f"{tiling.dtype} " * 3
    return Program(
        kernel, *pointers, *numbers, most_threads=tiling.threads, least_blocks=least_blocks
    )


def _launch(
    gpu: Gpu, program: Program, width: int, own: list[Array], rest: Any, options: dict[str, Any]
) -> None:
    """The blocks share the lines of the first of `own`, and `width` features."""
    *_, q, k, v, mask, draw, offset = rest
    tiling, (batch, heads, queries, features) = tiling_for(q.dtype.name), q.shape
    chunks = tiling.blocks(1, width)
    sizes = heads, heads // k.shape[1], queries, k.shape[2], features, v.shape[3], chunks
    flags = options["causal"], offset is not None, mask is not None, draw is not None
    if blocks := batch * heads * tiling.blocks(own[0].shape[2], width):
        gpu.launch(
            *(program, blocks, tiling.threads),
            *(*own, *rest, sizes, flags),
            *((*x.strides, width_for(gpu, x) == 4) for x in (*own, q, k, v, mask or q)),
            *(options["scale"], *dropout_rates(options["p"])),
        )


@gpu_call(writes=2)
def _attend(gpu: Gpu, out: Array, *rest: Any, **options: Any) -> None:
    _launch(gpu, attend(tiling_for(out.dtype.name)), out.shape[3], [out], rest, options)


@gpu_call(writes=3)
def _attend_grad(gpu: Gpu, *arrays: Any, **options: Any) -> None:
    q_grad, k_grad, v_grad, g, out, *given = arrays
    terms, tiling = planned((*out.shape[:3], 2), out.dtype), tiling_for(out.dtype.name)
    described = out.shape, out.strides, g.strides
    gpu.launch_over(upstream_terms(out.dtype.name), terms.size // 2, terms, out, g, *described)
    # On an older GPU, any such bound makes float32 spill registers.
    least = 1 if out.dtype == np.float64 else 2 if gpu.capability >= (9, 0) else None
    width, rest, own = q_grad.shape[3], (terms, *given), [k_grad, v_grad, g]
    _launch(gpu, attend_grad(tiling, False, least), width, [q_grad, v_grad, g], rest, options)
    _launch(gpu, attend_grad(tiling, True, least), max(width, out.shape[3]), own, rest, options)


def _sum_groups(gradient: Array, key_heads: int) -> Array:
    batch, heads, *rest = gradient.shape
    return total(reshape(gradient, (batch, key_heads, heads // key_heads, *rest)), (2,), False)


@launcher("attention_grad")
def _gradients(*inputs: Any, **options: Any) -> tuple[Array, ...]:
    """The kernels give a shared key head a gradient for each of its queries' heads."""
    _, out, _, q, k, v, *_ = inputs
    if k.shape[1] == q.shape[1] or not out.size:
        return common.attend_grad(*inputs, run=_attend_grad, **options)
    q_grad = common.empty_as(q.shape, q.dtype, q)
    each = [empty(q.shape[:2] + x.shape[2:], x.dtype) for x in (k, v)]
    _attend_grad(q_grad, *each, *inputs, **options)
    return q_grad, *(_sum_groups(x, k.shape[1]) for x in each)


launcher("attention")(functools.partial(common.attend, run=_attend))
