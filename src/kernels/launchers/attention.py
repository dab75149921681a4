"""Attention on arrays of (batch, heads, length, features).

Keys and values may have fewer heads than the queries. Each then serves a run of the queries' heads.
These launchers only allocate the results. They hand those and all their arguments to `run`, for
which a GPU passes its own code.
"""

from collections.abc import Callable
from typing import Any

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from . import microkernels
from .elementwise import full
from .reductions import total
from .views import permute, reshape

MAX_FEATURES = 1024  # what the kernel's scratch space holds

_ATTEND, _ATTEND_GRAD = Kernel("attention", "attend"), Kernel("attention", "attend_grad")


def _empty_as(shape: tuple[int, ...], *models: Array) -> Array:
    """With heads inside positions if a model has them so, which makes merging the heads free."""
    batch, heads, length, features = shape
    if any(0 < x.strides[1] < x.strides[2] for x in models):
        return permute(empty((batch, length, heads, features), models[0].dtype), (0, 2, 1, 3))
    return empty(shape, models[0].dtype)


def _sum_groups(gradient: Array, key_heads: int) -> Array:
    batch, heads, *rest = gradient.shape
    if heads == key_heads:
        return gradient
    return total(reshape(gradient, (batch, key_heads, heads // key_heads, *rest)), (2,), False)


def _zeros(shape: tuple[int, ...], like: Array) -> Array:
    """A view of one zero, since the shapes beside an empty result may be huge."""
    return full((), 0, like.dtype).broadcast_to(shape)


def _run(*arguments: Any) -> None:
    """Before the forward kernel's arrays may come the three gradients and the upstream one."""
    *backward, out, statistics, q, k, v, mask, draw, offset, causal, scale, p, autocast = arguments
    kernel, name = (_ATTEND_GRAD, "attention_grad") if backward else (_ATTEND, "attention")
    sizes = q.shape[2], k.shape[2], min(q.shape[3], v.shape[3])
    address = microkernels.choose(q.dtype, autocast, *sizes).address
    operands = out, statistics, q, k, v, mask, draw, offset, *backward[3:], *backward[:3]
    kernel(*operands, causal=causal, scale=scale, dropout=p, microkernel=address, op_name=name)


def attend(
    q: Array, k: Array, v: Array, *rest: Any, run: Callable[..., None] = _run, **named: Any
) -> tuple[Array, Array]:
    """The result, and the statistics of each softmax, from which the backward pass remakes it."""
    out, shape = _empty_as((*q.shape[:3], v.shape[3]), q, v), (*q.shape[:2], 2, q.shape[2])
    if not out.size:
        return out, _zeros(shape, q)
    statistics = empty(shape, q.dtype)
    run(out, statistics, q, k, v, *rest, **named)
    return out, statistics


def attend_grad(*inputs: Any, run: Callable[..., None] = _run, **named: Any) -> tuple[Array, ...]:
    """The inputs are the upstream gradient, the results of `attend`, and then its arguments."""
    _, out, _, q, k, v, *_ = inputs
    if not out.size:
        return tuple(_zeros(x.shape, x) for x in (q, k, v))
    gradients = [
        _empty_as(x.shape, x)
        if x.shape[1] == q.shape[1]
        else empty(q.shape[:2] + x.shape[2:], x.dtype)
        for x in (q, k, v)
    ]
    run(*gradients, *inputs, **named)
    return gradients[0], *(_sum_groups(each, k.shape[1]) for each in gradients[1:])
