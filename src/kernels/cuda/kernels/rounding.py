"""The bfloat16 copies of float32 factors, which is how tensor cores take them."""

from __future__ import annotations

from collections.abc import Sequence

from ...arrays.array import BFLOAT16_BITS, Array, empty, is_bfloat16
from ...launchers.elementwise import copy


def in_bfloat16(x: Array, strides: Sequence[int] | None = None) -> Array:
    """`x` in bfloat16, with its axes in the order of `strides`, or else of its own.

    Only read the result, since a plan shares one copy among all who ask for it.
    """
    wanted = empty(x.shape, BFLOAT16_BITS, strides or x.strides)
    if is_bfloat16(x.dtype) and (strides is None or wanted.strides == x.strides):
        return x
    return copy(x, wanted)
