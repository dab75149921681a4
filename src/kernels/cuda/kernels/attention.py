"""Attention, a tile of scores at a time, so that its memory is linear in the length.

A block owns some queries of one head, or in one of the backward kernels some keys, and one tile's
width of their result's features. It walks along the other axis. A tile in shared memory has a row
for each of the others, and a column for each of its own.

A masked pair has the weight -0.0, which no other has. Where a value is not finite those pairs are
left out, since zero times NaN is NaN.

A kernel that `follows` cuDNN finds its results there already. A block makes its tile again only if
that is in doubt.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array, empty, is_bfloat16
from ...arrays.planning import planned
from ...launchers.elementwise import cast
from ...launchers.views import permute, reshape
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
    load8,
    low_word,
    maths,
    registers,
    shared,
    specialised,
    stored,
    sync_block,
    thread,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call
from .random import dropout_rates, key_of, word_at
from .reductions import sum_into

_SQUARE = 16  # a thread's sums
_STEPS = "int64[5] "  # an array's four, and whether its features go by fours
# Beyond these, a log-sum-exp has lost the digits of its sum, or a rounded mask may have moved it.
_LARGEST_LOG_SUM, _LARGEST_MASKED_LOG_SUM = np.float32(32768), np.float32(128)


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
    causal, has_offset = flags[0], flags[1]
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


@functools.cache
def _doubt(tiling: Tiling) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Device functions about cuDNN's results. The first two are one thread's share of a block's."""
    real, side, count = np.float32, tiling.width, tiling.threads
    zero, one, endless, eights = real(0), real(1), real(math.inf), side // 8

    @device_function
    def is_not_finite(x: Matrix, top: int, features: Sizes) -> bool:
        probe = zero
        for at in range(thread(), side * eights, count):
            row, part = divide(at, eights)
            if top + row < x[4] and features[0] + 8 * part < features[1]:
                values = load8(x[0], x[1] + (top + row) * x[2] + features[0] + 8 * part)
                for lane in range(8):
                    probe += values[lane] * zero
        return bool(probe != zero)

    @device_function
    def is_too_large(log_sums: Pointer, first: int, length: int, has_mask: int) -> bool:
        """Infinity is how we write that a query sees no key."""
        limit, found = _LARGEST_MASKED_LOG_SUM if has_mask else _LARGEST_LOG_SUM, False
        for at in range(first + thread(), first + length, count):
            found = found or not (abs(log_sums[at]) < limit or log_sums[at] == endless)
        return found

    @device_function
    def in_any_thread(found: bool) -> bool:
        flag = shared(real, 1)
        flag[0] = zero
        sync_block()
        if found:
            flag[0] = one
        sync_block()
        return bool(flag[0] != zero)

    return is_not_finite, is_too_large, in_any_thread


@specialised
def attend(tiling: Tiling, follows: bool) -> Program:
    real, side, pitch = np.dtype(tiling.dtype).type, tiling.width, pitch_of(tiling.width)
    zero, one, lowest, hidden = real(0), real(1), real(-math.inf), real(-0.0)
    inner_products, weigh, store, bias_of, kept = _parts(tiling)
    corner, room, area, count = corner_of(tiling), side * pitch // 2, side * pitch, tiling.threads
    parts = count // side  # threads that share a query's softmax
    is_not_finite, is_too_large, in_any_thread = _doubt(tiling)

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
        log_sums: Pointer,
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
        if follows and flags[4]:
            line, length = number * queries + first_query, min(side, queries - first_query)
            made = _head_of(out, out_steps, sample, head, queries)
            found = is_not_finite(made, first_query, (chunk * side, out_features))
            if not in_any_thread(found | is_too_large(log_sums, line, length, flags[2])):
                if chunk == 0 and thread() < length:
                    statistics[line + number * queries + thread()] = log_sums[line + thread()]
                    statistics[line + (number + 1) * queries + thread()] = one
                return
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

    pointers = f"*{tiling.dtype} " * 6, f"*int64 *int64 *{tiling.dtype}"
    numbers = "int64[7] int64[5]", _STEPS * 5, f"{tiling.dtype} " * 3
    return tiling.program(kernel, *pointers, *numbers)


@specialised
def upstream_terms(dtype: str, width: int) -> Program:
    """For each query, the inner product of its output and its gradient, and whether it counts.

    One whose gradient is zero adds nothing, even if its output is NaN. If asked, this also joins
    the two statistics of each query into its log-sum-exp.
    """
    real, read = np.dtype(dtype).type, lanes(width).read
    zero, one, endless = real(0), real(1), real(math.inf)

    def kernel(
        terms: Pointer,
        log_sums: Pointer,
        out: Pointer,
        g: Pointer,
        statistics: Pointer,
        joins: int,
        shape: Sizes,
        to: Strides,
        by: Strides,
    ) -> None:
        for index in range(grid_thread(), shape[0] * shape[1] * shape[2], grid_threads()):
            number, query = divide(index, shape[2])
            (sample, head), product, used = divide(number, shape[1]), zero, False
            for at in range(0, shape[3], width):
                up = read(g, sample * by[0] + head * by[1] + query * by[2] + at * by[3])
                made = read(out, sample * to[0] + head * to[1] + query * to[2] + at * to[3])
                for lane in range(width):
                    product += up[lane] * made[lane]
                    used = used or up[lane] != zero
            terms[2 * index] = product
            terms[2 * index + 1] = one if used or product == zero else zero
            if joins:
                shift = statistics[index + number * shape[2]]
                factor = statistics[index + (number + 1) * shape[2]]
                log_sums[index] = endless if factor == zero else shift - maths.log(factor)

    return Program(kernel, f"*{dtype} " * 5, "int64", "int64[4] " * 3)


@specialised
def attend_grad(tiling: Tiling, by_keys: bool, follows: bool, least_blocks: int | None) -> Program:
    """`own_grad` is the queries' gradient, or `by_keys` the keys', with the values' in `v_grad`.

    Those have as many heads as the queries, unless it `follows`. A block then sums a group.
    """
    real, side, pitch = np.dtype(tiling.dtype).type, tiling.width, pitch_of(tiling.width)
    zero, lowest, hidden = real(0), real(-math.inf), real(-0.0)
    inner_products, weigh, store, bias_of, kept = _parts(tiling)
    room, area, parts = side * pitch // 2, side * pitch, tiling.threads // side
    in_a_loop = tiling.dtype == "float32"  # each dtype spills registers in the other's form
    (is_not_finite, is_too_large, in_any_thread), by_groups = _doubt(tiling), follows and by_keys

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
        log_sums: Pointer,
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
        group = sizes[1] if by_groups else 1
        own_sizes = (divide(sizes[0], group)[0], 1, 0, 0, 0, 0, sizes[6]) if by_groups else sizes
        number, sample, head, key_head, top, chunk = _share_of(own_sizes, length, side)
        if follows and flags[4]:
            made = _head_of(own_grad, own_steps, sample, head, length)
            found = is_not_finite(made, top, (chunk * side, features))
            line, lines = number * queries + top, min(side, queries - top)
            if by_keys:
                made = _head_of(v_grad, v_grad_steps, sample, head, keys)
                found |= is_not_finite(made, top, (chunk * side, out_features))
                line, lines = number * group * queries, group * queries
            if not in_any_thread(found | is_too_large(log_sums, line, lines, flags[2])):
                return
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
        drops = 0 if by_groups else flags[3]  # cuDNN has none, and it would spill registers
        dropout = drops, key_of(draw) if drops else (0, 0), threshold, dropout_scale
        start = max(top - limits[2], 0) if by_keys else 0
        end = queries if by_keys else min(keys, top + side + limits[2])
        staging[1][0] = zero
        fill(sums, _SQUARE, zero)
        fill(v_sums, _SQUARE, zero)
        span = divide(max(end - start, 0) + side - 1, side)[0] * side
        for step in range(start, start + group * span if by_groups else end, side):
            first = step
            if by_groups:  # it walks along the queries of each head in turn
                member, first = divide(step - start, span)
                first, served = first + start, low_word(head * group + member)
                number = low_word(sample * sizes[0] + served)
                own_mask = _head_of(mask, mask_steps, sample, served, queries)
                theirs = (
                    _head_of(q, q_steps, sample, served, queries),
                    _head_of(g, g_steps, sample, served, queries),
                )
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

    pointers = f"*{tiling.dtype} " * 9, f"*int64 *int64 *{tiling.dtype}"
    numbers = "int64[7] int64[5]", _STEPS * 7, f"{tiling.dtype} " * 3
    return Program(
        kernel, *pointers, *numbers, most_threads=tiling.threads, least_blocks=least_blocks
    )


class Earlier(NamedTuple):
    """For the kernels that follow cuDNN. Without its log-sum-exps, they make every tile."""

    log_sums: Array | None


def flops_of(q: Array, k: Array, v: Array, causal: bool, by_keys: int, by_values: int) -> int:
    """Of so many products over the keys' features, and so many over the values'."""
    queries, keys, fewer = q.shape[2], k.shape[2], min(q.shape[2], k.shape[2])
    pairs = fewer * (fewer + 1) // 2 + (queries - fewer) * keys if causal else queries * keys
    return 2 * math.prod(q.shape[:2]) * pairs * (by_keys * q.shape[3] + by_values * v.shape[3])


def _launch(
    gpu: Gpu,
    program: Program,
    made: list[Array],
    own: list[Array],
    rest: Any,
    *,
    after: Earlier | None = None,
    **options: Any,
) -> None:
    """The blocks share the lines and features of what is `made`. `own` arrays have strides too."""
    *_, q, k, v, mask, draw, offset = rest
    tiling, (batch, heads, queries, features) = tiling_for(stored(q.dtype)), q.shape
    width, log_sums = max(x.shape[3] for x in made), after.log_sums if after else None
    chunks, is_forward = tiling.blocks(1, width), len(own) == 1
    sizes = heads, heads // k.shape[1], queries, k.shape[2], features, v.shape[3], chunks
    flags = options["causal"], *(x is not None for x in (offset, mask, draw, log_sums))
    products = (chunks, 1) if is_forward else (chunks + 1, chunks + len(made) - 1)
    flops = flops_of(q, k, v, options["causal"] and offset is None, *products)
    work = Work(program.name, bytes_of(*own, *rest), flops)
    if log_sums:  # it only looks at the results, and forward it also writes the statistics
        work = Work(program.name, bytes_of(*made, log_sums, rest[0] if is_forward else None))
    if blocks := batch * made[0].shape[1] * tiling.blocks(made[0].shape[2], width):
        gpu.launch(
            *(program, blocks, tiling.threads),
            *(*own, *rest, log_sums, sizes, flags),
            *((*x.strides, width_for(gpu, x, most=4) == 4) for x in (*own, q, k, v, mask or q)),
            *(options["scale"], *dropout_rates(options["p"])),
            work=work,
        )


def attend_into(gpu: Gpu, out: Array, *rest: Any, **options: Any) -> None:
    """The statistics come next, and then the op's inputs."""
    program = attend(tiling_for(stored(out.dtype)), "after" in options)
    _launch(gpu, program, [out], [out], rest, **options)


def terms_of(gpu: Gpu, out: Array, g: Array, statistics: Array, log_sums: Array | None) -> Array:
    terms = planned((*out.shape[:3], 2), statistics.dtype)
    program = upstream_terms(stored(out.dtype), width_for(gpu, out, g))
    arrays = terms, log_sums, out, g, log_sums and statistics
    described = log_sums is not None, out.shape, out.strides, g.strides
    gpu.launch_over(program, terms.size // 2, *arrays, *described)
    return terms


def gradients_into(gpu: Gpu, *arrays: Any, **options: Any) -> None:
    """After the three gradients come the upstream one, its terms, the statistics and the inputs."""
    q_grad, k_grad, v_grad, g, *rest = arrays
    tiling, follows = tiling_for(stored(g.dtype)), "after" in options
    # On an older GPU or with bfloat16, any such bound makes float32 arithmetic spill registers.
    has_room = gpu.capability >= (9, 0) and not is_bfloat16(g.dtype)
    least = 1 if g.dtype == np.float64 else 2 if has_room else None
    for by_keys, made in enumerate(([q_grad], [k_grad, v_grad])):
        program = attend_grad(tiling, bool(by_keys), follows, least)
        _launch(gpu, program, made, [made[0], v_grad, g], rest, **options)


list_attention = gpu_call(writes=2)(attend_into)


@gpu_call(writes=3)
def _gradients(gpu: Gpu, *arrays: Any, **options: Any) -> None:
    gradients, (g, out, statistics, *inputs) = arrays[:3], arrays[3:]
    terms = terms_of(gpu, out, g, statistics, None)
    gradients_into(gpu, *gradients, g, terms, statistics, *inputs, **options)


def list_gradients(q_grad: Array, k_grad: Array, v_grad: Array, *rest: Any, **options: Any) -> None:
    """The kernels give a shared key head a gradient for each of its queries' heads."""
    (batch, heads), key_heads = q_grad.shape[:2], k_grad.shape[1]
    g, out, statistics, q, k, v, *others = rest
    if len({is_bfloat16(x.dtype) for x in (g, q, k, v)}) > 1:  # one loop reads them all
        g, q, k, v = (cast(x, np.float32) for x in (g, q, k, v))
        rest = g, out, statistics, q, k, v, *others
    if heads == key_heads:
        return _gradients(q_grad, k_grad, v_grad, *rest, **options)
    each = [empty((batch, heads, *x.shape[2:]), stored(x.dtype)) for x in (k_grad, v_grad)]
    _gradients(q_grad, *each, *rest, **options)
    for shares, out in zip(each, (k_grad, v_grad), strict=True):
        by_groups = reshape(shares, (batch, key_heads, heads // key_heads, *out.shape[2:]))
        if out.contiguous:
            sum_into(out, by_groups, (2,))
        else:  # its heads are inside its positions
            sum_into(permute(out, (0, 2, 1, 3)), permute(by_groups, (0, 3, 1, 2, 4)), (3,))
