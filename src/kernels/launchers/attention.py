"""Attention on arrays of (batch, heads, length, features)."""

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import full
from .views import permute

MAX_FEATURES = 1024  # what the kernel's scratch space holds

_ATTEND, _ATTEND_GRAD = Kernel("attention", "attend"), Kernel("attention", "attend_grad")


def _empty_as(x: Array, features: int) -> Array:
    """With heads inside positions if `x` has them so, which makes merging the heads free."""
    batch, heads, length, _ = x.shape
    if 0 < x.strides[1] < x.strides[2]:
        return permute(empty((batch, length, heads, features), x.dtype), (0, 2, 1, 3))
    return empty((batch, heads, length, features), x.dtype)


def _zeros(shape: tuple[int, ...], like: Array) -> Array:
    """A view of one zero, since the shapes beside an empty result may be huge."""
    return full((), 0, like.dtype).broadcast_to(shape)


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    draw: Array | None,
    causal: bool,
    scale: float,
    dropout: float,
) -> tuple[Array, Array]:
    """The result, and the statistics of each softmax, from which the backward pass remakes it."""
    out, shape = _empty_as(q, v.shape[3]), (*q.shape[:2], 2, q.shape[2])
    if not out.size:
        return out, _zeros(shape, q)
    statistics = empty(shape, q.dtype)
    operands = out, statistics, q, k, v, mask, draw
    _ATTEND(*operands, causal=causal, scale=scale, dropout=dropout, op_name="attention")
    return out, statistics


def attend_grad(
    g: Array,
    out: Array,
    statistics: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    draw: Array | None,
    causal: bool,
    scale: float,
    dropout: float,
) -> tuple[Array, ...]:
    if not out.size:
        return tuple(_zeros(x.shape, x) for x in (q, k, v))
    gradients = tuple(_empty_as(x, x.shape[3]) for x in (q, k, v))
    operands = out, statistics, q, k, v, mask, draw, g, *gradients
    _ATTEND_GRAD(*operands, causal=causal, scale=scale, dropout=dropout, op_name="attention_grad")
    return gradients
