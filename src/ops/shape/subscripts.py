"""`x[key]`, with NumPy's rules for basic and advanced indexing."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from ...core.dispatch import read
from ...core.promotion import as_tensor, convert
from ...core.ragged import SymbolicSize
from ...core.tensor import Tensor, wrap
from ...kernels.launchers import indexing as _indexing
from ...kernels.launchers.indexing import FROM_THE_END
from ..arguments import broadcast_shapes
from ..basic import FULL, PERMUTE, RESHAPE
from .indexing import GATHER, WRAP
from .slicing import SUBSCRIPT, is_basic


class _Pick(NamedTuple):
    """Indices into a run of axes, in row-major order."""

    indices: Tensor
    axes: range


def subscript(x: Tensor, key: Any) -> Tensor:
    parts = key if type(key) is tuple else (key,)
    if not is_basic(parts):
        parts = tuple(map(parse, parts))
        if any(isinstance(part, Tensor) for part in parts):
            return _advanced(x, parts)
    return SUBSCRIPT(x, parts)


def _bound(given: Any) -> Any:
    is_number = hasattr(given, "__index__") and not isinstance(given, SymbolicSize)
    return operator.index(given) if is_number else given


def parse(part: Any) -> Any:
    if type(part) is slice:  # a bound that is a tensor is read now, and not at each later use
        bounds = part.start, part.stop, part.step
        for bound in bounds:
            if isinstance(bound, Tensor):
                read(bound, "slicing at a tensor's position (use hotgrad.dynamic_slice)")
        return slice(*map(_bound, bounds))
    if is_basic((part,)) or isinstance(part, SymbolicSize):
        return part
    if isinstance(part, np.integer):
        return int(part)
    tensor = as_tensor("index", part)
    if tensor._is_float and not (isinstance(part, list | tuple) and tensor.size == 0):
        raise IndexError(f"index: indices must be integers or booleans, not {tensor.dtype}")
    return tensor if tensor.dtype.kind == "b" else convert("index", tensor, np.int64)


def _width(part: Any) -> int:
    """How many axes a part of a key uses up."""
    if part is None or part is ...:
        return 0
    return part.ndim if isinstance(part, Tensor) and part.dtype.kind == "b" else 1


def _advanced(x: Tensor, parts: tuple[Any, ...]) -> Tensor:
    parts = tuple(
        [FULL((), n, np.dtype(np.int64)) if isinstance(n, SymbolicSize) else n for n in parts]
    )
    key: list[Any] = []
    chosen: list[tuple[Tensor, range]] = []
    axis, unnamed = 0, max(x.ndim - sum(map(_width, parts)), 0)
    for part in parts:
        if type(part) is int or isinstance(part, Tensor):
            part, width = as_tensor("index", part), _width(part)
            key += [slice(None)] * width or [None]
            chosen.append((part, range(axis, axis + max(width, 1))))
            axis += max(width, 1)
        else:
            key.append(part)
            axis += unnamed if part is ... else 1
    # A view of the whole tensor would only stop the gradient from accumulating in place.
    if axis > x.ndim or key.count(...) > 1 or key.count(slice(None)) + key.count(...) < len(key):
        x = SUBSCRIPT(x, tuple(key))
    picks = [_Pick(_places(part, x, axes), axes) for part, axes in chosen]
    indices = _combined(picks, x.shape)

    # Picked axes that are not next to each other in the key go to the front.
    at = [
        place for place, part in enumerate(parts) if type(part) is int or isinstance(part, Tensor)
    ]
    picked = [axis for pick in picks for axis in pick.axes]
    first = picked[0]
    if at[-1] - at[0] >= len(at):
        x, first = PERMUTE(x, (*picked, *(a for a in range(x.ndim) if a not in picked))), 0
    end = first + len(picked)
    if len(picked) > 1:
        x = RESHAPE(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    return GATHER(x, indices, first, False, FROM_THE_END, "index")


def _places(part: Tensor, x: Tensor, axes: range) -> Tensor:
    if part.dtype.kind != "b":
        return part
    if (part.shape or (1,)) != x.shape[axes.start : axes.stop]:
        raise IndexError(f"index: a mask of shape {part.shape} does not fit shape {x.shape}")
    return wrap(_indexing.true_places(read(part, "x[mask]")))


def _combined(picks: list[_Pick], shape: tuple[int, ...]) -> Tensor:
    """One index into all the picked axes together."""
    if len(picks) == 1:
        return picks[0].indices
    shapes = [pick.indices.shape for pick in picks]
    try:
        broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise IndexError(f"index: cannot broadcast indices of shapes {listed}") from None
    total: Any = 0
    for indices, axes in picks:
        length = math.prod(shape[axes.start : axes.stop])
        total = total * length + WRAP(indices, length, FROM_THE_END, "index")
    combined: Tensor = total
    return combined
