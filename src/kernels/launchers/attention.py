"""Attention on arrays of (batch, heads, length, features).

Keys and values may have fewer heads than the queries. Each then serves a run of the queries' heads.
These launchers only allocate the results. They hand those and all their arguments to `run`, for
which a GPU passes its own code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..arrays.array import BFLOAT16_BITS, Array, empty, is_bfloat16
from ..arrays.launch import Kernel
from . import microkernels
from .elementwise import full
from .views import permute

MAX_FEATURES = 1024  # what the kernel's scratch space holds

_ATTEND = Kernel("attention", "attend", takes_bfloat16=True)
_ATTEND_GRAD = Kernel("attention", "attend_grad", takes_bfloat16=True)


def _is_narrow(x: Array) -> bool:
    return is_bfloat16(x.dtype)


def empty_as(shape: tuple[int, ...], dtype: DTypeLike, *models: Array) -> Array:
    """With heads inside positions if a model has them so, which makes merging the heads free."""
    batch, heads, length, features = shape
    if any(0 < x.strides[1] < x.strides[2] for x in models):
        return permute(empty((batch, length, heads, features), dtype), (0, 2, 1, 3))
    return empty(shape, dtype)


def _zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A view of one zero, since the shapes beside an empty result may be huge."""
    return full((), 0, dtype).broadcast_to(shape)


def _rounded_copies(k: Array, v: Array, backward: bool) -> list[Array | None]:
    """Room for the keys and values in bfloat16: by rows, and by columns."""
    *heads, keys, features = (k if backward else v).shape
    room = (-(-keys // 32) | 1) * 32  # an odd number of cache lines spreads over all the sets
    by_rows = [
        empty(x.shape, BFLOAT16_BITS)
        if needed and not (_is_narrow(x) and x.strides[3] == 1)
        else None
        for x, needed in ((k, True), (v, backward))
    ]
    return [*by_rows, permute(empty((*heads, features, room), BFLOAT16_BITS), (0, 1, 3, 2))]


def _run(*arguments: Any) -> None:
    """Before the forward kernel's arrays may come the three gradients and the upstream one."""
    *backward, out, statistics, q, k, v, mask, draw, offset, causal, scale, p, autocast = arguments
    run, name = (_ATTEND_GRAD, "attention_grad") if backward else (_ATTEND, "attention")
    q_grad, k_grad, v_grad, g = backward or [None] * 4
    sums, joined = [k_grad, v_grad], [None, None]
    if backward and (k.shape[1] != q.shape[1] or _is_narrow(k_grad)):
        sums, joined = [empty(q.shape[:2] + x.shape[2:], statistics.dtype) for x in (k, v)], sums
    sizes = q.shape[2], k.shape[2], min(q.shape[3], v.shape[3])
    may_round = autocast or all(map(_is_narrow, (q, k, v)))
    kernel = microkernels.choose(statistics.dtype, may_round, *sizes)
    copies = _rounded_copies(k, v, bool(backward)) if kernel.rounds else [None] * 3
    operands = out, statistics, q, mask, draw, offset, g, q_grad, *sums, k, v, *copies, *joined
    run(*operands, causal=causal, scale=scale, dropout=p, microkernel=kernel.address, op_name=name)


def attend(
    q: Array,
    k: Array,
    v: Array,
    *rest: Any,
    dtype: DTypeLike | None = None,
    run: Callable[..., None] = _run,
    **named: Any,
) -> tuple[Array, Array]:
    """The result, and the statistics of each softmax, from which the backward pass remakes it.

    The result has the `dtype` given, or else that of `q`. The statistics are never bfloat16.
    """
    out = empty_as((*q.shape[:3], v.shape[3]), q.dtype if dtype is None else dtype, q, v)
    shape, wide = (*q.shape[:2], 2, q.shape[2]), np.float32 if _is_narrow(q) else q.dtype
    if not out.size:
        return out, _zeros(shape, wide)
    statistics = empty(shape, wide)
    run(out, statistics, q, k, v, *rest, **named)
    return out, statistics


def attend_grad(
    *inputs: Any, dtype: DTypeLike | None = None, run: Callable[..., None] = _run, **named: Any
) -> tuple[Array, ...]:
    """The inputs are the upstream gradient, the results of `attend`, and then its arguments."""
    _, out, _, q, k, v, *_ = inputs
    dtype = q.dtype if dtype is None else dtype
    if not out.size:
        return tuple(_zeros(x.shape, dtype) for x in (q, k, v))
    gradients = tuple(empty_as(x.shape, dtype, x) for x in (q, k, v))
    run(*gradients, *inputs, **named)
    return gradients
