"""Launching attention's kernels, alone or after cuDNN's."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ....arrays.array import Array, empty, is_bfloat16
from ....arrays.planning import planned
from ....launchers.elementwise import cast
from ....launchers.views import permute, reshape
from ...common.lanes import width_for
from ...language import (
    Program,
    stored,
)
from ...runtime.costs import Work, bytes_of
from ...runtime.gpu import Gpu, gpu_call
from ..random import dropout_rates
from ..reductions import sum_into
from .forward import attend
from .gradient import attend_grad, upstream_terms
from .parts import tiling_for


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
