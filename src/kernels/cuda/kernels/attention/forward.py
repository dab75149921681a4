"""Attention's forward kernel, with an online softmax."""

from __future__ import annotations

import math

import numpy as np

from ...common.aliases import Pointer, Real, Sizes, Strides
from ...common.formulas import larger
from ...common.lanes import fill
from ...common.tiles import (
    Tiling,
    corner_of,
    pitch_of,
)
from ...language import (
    Program,
    device_function,
    divide,
    load4,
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
def attend(tiling: Tiling, follows: bool) -> Program:
    real, side, pitch = np.dtype(tiling.dtype).type, tiling.width, pitch_of(tiling.width)
    zero, one, lowest, hidden = real(0), real(1), real(-math.inf), real(-0.0)
    inner_products, weigh, store, bias_of, kept = parts_of(tiling)
    corner, room, area, count = corner_of(tiling), side * pitch // 2, side * pitch, tiling.threads
    parts = count // side  # threads that share a query's softmax
    is_not_finite, is_too_large, in_any_thread = doubts_of(tiling)

    @device_function
    def scale_rows(sums: Pointer, factors: Pointer) -> None:
        four = load4(factors, corner()[0])
        for at in range(SQUARE):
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
        tile, sums = shared(real, area), registers(real, SQUARE)
        by_thread, factors = shared(real, count), shared(real, side)
        number, sample, head, key_head, first_query, chunk = share_of(sizes, queries, side)
        part, lane = divide(thread(), side)
        if follows and flags[4]:
            line, length = number * queries + first_query, min(side, queries - first_query)
            made = head_of(out, out_steps, sample, head, queries)
            found = is_not_finite(made, first_query, (chunk * side, out_features))
            if not in_any_thread(found | is_too_large(log_sums, line, length, flags[2])):
                if chunk == 0 and thread() < length:
                    statistics[line + number * queries + thread()] = log_sums[line + thread()]
                    statistics[line + (number + 1) * queries + thread()] = one
                return
        own_q = head_of(q, q_steps, sample, head, queries)
        own_k = head_of(k, k_steps, sample, key_head, keys)
        own_v = head_of(v, v_steps, sample, key_head, keys)
        own_mask = head_of(mask, mask_steps, sample, head, queries)
        limits, query = (
            (queries, keys, diagonal_of(offset, queries, keys, flags)),
            first_query + lane,
        )
        dropout = flags[3], key_of(draw) if flags[3] else (0, 0), threshold, dropout_scale
        span, top, shift, mass = (chunk * side, out_features), lowest, zero, zero
        staging[1][0] = zero
        fill(sums, SQUARE, zero)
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
        store(head_of(out, out_steps, sample, head, queries), sums, first_query, span)

    pointers = f"*{tiling.dtype} " * 6, f"*int64 *int64 *{tiling.dtype}"
    numbers = "int64[7] int64[5]", STEPS * 5, f"{tiling.dtype} " * 3
    return tiling.program(kernel, *pointers, *numbers)
