"""Rotary position embeddings."""

from __future__ import annotations

import math

import numpy as np

from ...core.dispatch import Op, is_differentiated
from ...core.op import BY_DECOMPOSITION, with_activations
from ...core.promotion import as_float, as_tensor
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.launchers import rotary as _rotary
from ..arguments import named, real
from ..basic import RESHAPE
from ..math.transcendental import cos, sin
from ..precision import rounded_once
from ..shape.manipulation import concat, split, stack

__all__ = ["rope"]


def _rotate_in_ops(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if cos.shape[-1] == x.shape[-1]:
        a, b = split(x, 2, -1)
        return x * cos + concat([-b, a], -1) * sin
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else split(x, 2, -1)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return RESHAPE(stack(turned, -1), x.shape) if interleaved else concat(turned, -1)


_ROTATE: Op = Op(
    "rope",
    _rotary.rotate,
    "x cos sin",
    "interleaved",
    vjp=[lambda g, cos, sin, interleaved: _ROTATE(g, cos, -sin, interleaved), None, None],
    decomposition=_rotate_in_ops,
    dtypes=with_activations("x", dtype=[0]),
)
# What a graph's rules make of simple ops. The tables have gradients too, and may have a column for
# each feature in place of each pair.
FUSED_ROPE = Op(
    "fused_rope",
    _rotary.rotate,
    "x cos sin",
    "interleaved",
    label="rope",
    defaults={"interleaved": False},
    vjp=BY_DECOMPOSITION,
    decomposition=_rotate_in_ops,
    dtypes=with_activations("x", dtype=[0]),
)


@named
@rounded_once
def rope(
    x: TensorLike, positions: TensorLike, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turn pair i of the last axis by the angle `position * base ** (-2 * i / features)`.

    `positions` broadcasts against the other axes, so a vector suits (..., length, features). A pair
    is a feature from each half, as in `transformers`, or with `interleaved` two neighbours.
    """
    x, positions = as_float("rope", x), as_tensor("rope", positions)
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"the last axis must have an even size, not shape {x.shape}")
    sizes = zip(positions.shape[::-1], x.shape[-2::-1], strict=False)
    if positions.ndim >= x.ndim or any(own not in (1, other) for own, other in sizes):
        raise ValueError(f"positions of shape {positions.shape} do not fit shape {x.shape}")
    if not 0 < real("base", base) < math.inf:
        raise ValueError(f"the base must be positive, not {base}")
    # In float32, an angle at position 100,000 would be off by a hundredth of a radian.
    speeds = float(base) ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1])
    angles = positions.astype("float64")[..., None] * speeds
    rotate = _rotate_in_ops if is_differentiated(angles) else _ROTATE
    return rotate(x, cos(angles).astype(x.dtype), sin(angles).astype(x.dtype), bool(interleaved))
