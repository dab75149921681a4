"""Attention's backward kernels, which compute the scores again."""

from __future__ import annotations

import math

import numpy as np

from ...common.aliases import Pointer, Real, Sizes, Strides
from ...common.lanes import fill, lanes
from ...common.tiles import (
    Tiling,
    pitch_of,
)
from ...language import (
    Program,
    divide,
    grid_thread,
    grid_threads,
    low_word,
    maths,
    registers,
    shared,
    specialised,
    sync_block,
    thread,
)
from ..random import key_of
from .parts import SQUARE, STEPS, diagonal_of, doubts_of, head_of, parts_of, share_of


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
    inner_products, weigh, store, bias_of, kept = parts_of(tiling)
    room, area, parts = side * pitch // 2, side * pitch, tiling.threads // side
    in_a_loop = tiling.dtype == "float32"  # each dtype spills registers in the other's form
    (is_not_finite, is_too_large, in_any_thread), by_groups = doubts_of(tiling), follows and by_keys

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
        sums, v_sums = registers(real, SQUARE), registers(real, SQUARE)
        length, (part, lane) = keys if by_keys else queries, divide(thread(), side)
        group = sizes[1] if by_groups else 1
        own_sizes = (divide(sizes[0], group)[0], 1, 0, 0, 0, 0, sizes[6]) if by_groups else sizes
        number, sample, head, key_head, top, chunk = share_of(own_sizes, length, side)
        if follows and flags[4]:
            made = head_of(own_grad, own_steps, sample, head, length)
            found = is_not_finite(made, top, (chunk * side, features))
            line, lines = number * queries + top, min(side, queries - top)
            if by_keys:
                made = head_of(v_grad, v_grad_steps, sample, head, keys)
                found |= is_not_finite(made, top, (chunk * side, out_features))
                line, lines = number * group * queries, group * queries
            if not in_any_thread(found | is_too_large(log_sums, line, lines, flags[2])):
                return
        by_query = (
            head_of(q, q_steps, sample, head, queries),
            head_of(g, g_steps, sample, head, queries),
        )
        by_key = (
            head_of(k, k_steps, sample, key_head, keys),
            head_of(v, v_steps, sample, key_head, keys),
        )
        ours, theirs = (by_key, by_query) if by_keys else (by_query, by_key)
        own_mask = head_of(mask, mask_steps, sample, head, queries)
        limits = queries, keys, diagonal_of(offset, queries, keys, flags)
        drops = 0 if by_groups else flags[3]  # cuDNN has none, and it would spill registers
        dropout = drops, key_of(draw) if drops else (0, 0), threshold, dropout_scale
        start = max(top - limits[2], 0) if by_keys else 0
        end = queries if by_keys else min(keys, top + side + limits[2])
        staging[1][0] = zero
        fill(sums, SQUARE, zero)
        fill(v_sums, SQUARE, zero)
        span = divide(max(end - start, 0) + side - 1, side)[0] * side
        for step in range(start, start + group * span if by_groups else end, side):
            first = step
            if by_groups:  # it walks along the queries of each head in turn
                member, first = divide(step - start, span)
                first, served = first + start, low_word(head * group + member)
                number = low_word(sample * sizes[0] + served)
                own_mask = head_of(mask, mask_steps, sample, served, queries)
                theirs = (
                    head_of(q, q_steps, sample, served, queries),
                    head_of(g, g_steps, sample, served, queries),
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
            head_of(own_grad, own_steps, sample, head, length), sums, top, (chunk * side, features)
        )
        if by_keys:
            own_v_grad = head_of(v_grad, v_grad_steps, sample, head, keys)
            store(own_v_grad, v_sums, top, (chunk * side, out_features))

    pointers = f"*{tiling.dtype} " * 9, f"*int64 *int64 *{tiling.dtype}"
    numbers = "int64[7] int64[5]", STEPS * 7, f"{tiling.dtype} " * 3
    return Program(
        kernel, *pointers, *numbers, most_threads=tiling.threads, least_blocks=least_blocks
    )
