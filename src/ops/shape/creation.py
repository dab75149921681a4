"""Making tensors, and the ops that stop, pass on and add up gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import numpy as np

from ...core.batching import by_broadcasting
from ...core.context import context
from ...core.dispatch import IDENTITY, Op, same_array
from ...core.op import ANY_DTYPE
from ...core.placement import made_on, placed_on
from ...core.promotion import as_dtype, as_indices, as_tensor, convert, default_dtype, promote
from ...core.structure import flatten, flatten_like, unflatten
from ...core.tensor import Tensor
from ...core.typing import DeviceLike, DTypeLike, Shape, Structure, TensorLike
from ...kernels.launchers import indexing as _indexing
from ..arguments import flag, integer, integers, named, real, sequence
from ..basic import BROADCAST, CONCAT, FULL, RESHAPE
from ..math.arithmetic import floor
from ..precision import rounded_once
from .indexing import SCATTER_ADD
from .ranges import COUNT_UP, EYE

__all__ = [
    "add_n",
    "arange",
    "eye",
    "full",
    "full_like",
    "identity_n",
    "linspace",
    "one_hot",
    "ones",
    "ones_like",
    "stop_gradient",
    "zeros",
    "zeros_like",
]

_STOP = Op(
    "stop_gradient",
    same_array,
    decomposition=lambda x: x,
    dtypes=ANY_DTYPE,
    ignores_device_block=True,
    batch=by_broadcasting,
)


def _filled(
    shape: Shape, value: TensorLike, dtype: DTypeLike | None, device: DeviceLike | None
) -> Tensor:
    sizes = integers("a size", shape)
    if isinstance(cast(object, dtype), int):
        raise TypeError(f"{dtype} is not a dtype. Give the sizes as one tuple, such as (2, 3)")
    if type(value) not in (bool, int, float):
        with placed_on(device):
            return BROADCAST(convert("full", value, dtype), sizes)
    dtype = as_dtype(
        "full", default_dtype() if dtype is None and type(value) is float else dtype or type(value)
    )
    number: Any = value
    return made_on(device, FULL, sizes, int(number) if dtype.kind in "iu" else number, dtype)


def _filled_like(
    x: TensorLike, value: TensorLike, dtype: DTypeLike | None, device: DeviceLike | None
) -> Tensor:
    x = as_tensor("full", x)
    device = device or context().device or x.device
    return _filled(x.shape, value, x.dtype if dtype is None else dtype, device)


@named
def full(
    shape: Shape,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A tensor whose elements are all `fill_value`."""
    return _filled(shape, fill_value, dtype, device)


@named
def zeros(
    shape: Shape, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """A tensor of zeros, float32 unless `dtype` or `set_default_dtype` says otherwise."""
    return _filled(shape, 0.0, dtype, device)


@named
def ones(
    shape: Shape, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """A tensor of ones, float32 unless `dtype` or `set_default_dtype` says otherwise."""
    return _filled(shape, 1.0, dtype, device)


@named
def full_like(
    x: TensorLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`full`, with the shape and dtype of `x`."""
    return _filled_like(x, fill_value, dtype, device)


@named
def zeros_like(
    x: TensorLike, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """Zeros, with the shape and dtype of `x`."""
    return _filled_like(x, 0, dtype, device)


@named
def ones_like(
    x: TensorLike, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None
) -> Tensor:
    """Ones, with the shape and dtype of `x`."""
    return _filled_like(x, 1, dtype, device)


@named
def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """Evenly spaced values from `start` to just short of `stop`: int64, unless given floats."""
    given: Any = (0, start, step) if stop is None else (start, stop, step)
    whole = all(hasattr(each, "__index__") for each in given)
    first, end, spacing = ((integer if whole else real)("a bound", each) for each in given)
    if spacing == 0 or not (whole or all(map(math.isfinite, (first, end, spacing)))):
        raise ValueError(f"the bounds must be finite and the step not zero, not {given}")
    count = -((first - end) // spacing) if whole else math.ceil((end - first) / spacing)
    dtype = as_dtype("arange", dtype or (np.int64 if whole else default_dtype()))
    return made_on(device, COUNT_UP, max(count, 0), first, spacing, dtype)


@named
def linspace(
    start: float,
    stop: float,
    num: int = 50,
    *,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    start, stop, num = real("start", start), real("stop", stop), integer("num", num, 0)
    dtype = as_dtype("linspace", dtype or default_dtype())
    step = (stop - start) / max(num - flag("endpoint", endpoint), 1)
    with placed_on(device):
        if dtype.kind in "iu":
            # NumPy rounds down. The last bit then matters, so no multiply-add may be fused.
            exact = COUNT_UP(num, 0.0, step, np.dtype(np.float64)) + start
            if endpoint and num > 1:
                exact = CONCAT(exact[:-1], full(1, stop, np.float64), 0)
            return floor(exact).astype(dtype)
        if endpoint and num > 1 and dtype.type(start + (num - 1) * step) != dtype.type(stop):
            return CONCAT(COUNT_UP(num - 1, start, step, dtype), full(1, stop, dtype), 0)
        return COUNT_UP(num, start, step, dtype)


@named
def eye(
    n_rows: int,
    n_cols: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """A matrix with ones on the diagonal that lies `k` above the main one."""
    rows, columns = integers("a size", (n_rows, n_rows if n_cols is None else n_cols), 0)
    k = integer("k", k)
    dtype = as_dtype("eye", dtype or default_dtype())
    return made_on(device, EYE, rows, columns, k, k + 1, dtype)


@named
def one_hot(indices: TensorLike, num_classes: int, dtype: DTypeLike | None = None) -> Tensor:
    """Add an axis of `num_classes` that is one at each index, and zero elsewhere."""
    indices = as_indices("one_hot", indices)
    shape = (*indices.shape, integer("num_classes", num_classes, 0))
    column, one = RESHAPE(indices, (*indices.shape, 1)), ones((), dtype)
    return SCATTER_ADD(None, column, one, shape, indices.ndim, True, _indexing.REFUSED, "one_hot")


def stop_gradient(x: TensorLike) -> Tensor:
    """The same values, through which no gradient flows."""
    return _STOP(as_tensor("stop_gradient", x))


def identity_n(tensors: Structure) -> Structure:
    """New tensors with the same values, each of which passes its gradient to its own input."""
    leaves, structure = flatten("identity_n", tensors)
    return unflatten(structure, [IDENTITY(as_tensor("identity_n", leaf)) for leaf in leaves])


def _sum_present(terms: Sequence[TensorLike | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    if not present:
        return None
    first, *rest = promote("add_n", *present)
    for term in rest:
        if term.shape != first.shape:
            raise ValueError(f"shapes {first.shape} and {term.shape} differ")
    return reduce(Tensor.__add__, rest, first) if rest else IDENTITY(first)


@named
@rounded_once
def add_n(items: Structure) -> Structure:
    """The sum of tensors of one shape, or of nested structures of them. None is skipped."""
    present = [item for item in sequence(items) if item is not None]
    if not present:
        return None
    structure = flatten("add_n", present[0])[1]
    columns = zip(*(flatten_like("add_n", structure, x, "an item") for x in present), strict=True)
    return unflatten(structure, map(_sum_present, columns))
