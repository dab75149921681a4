"""The ops that a device must have, and the way to them from every other op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.dispatch import Op
from ..kernels.arrays.array import Array
from ..kernels.arrays.planning import planned
from ..kernels.launchers import elementwise as _elementwise
from ..kernels.launchers import indexing as _indexing
from ..kernels.launchers import products as _products
from ..kernels.launchers import reductions as _reductions
from ..kernels.launchers import views as _views
from ..kernels.launchers.elementwise import Formula
from .unfused_formulas import FORMULAS
from .unfused_kernels import KERNELS

_ELEMENTWISE = """
    add subtract multiply divide floor_divide remainder pow maximum minimum exp expm1 log log1p
    sqrt sin cos tanh erf floor equal less where
""".split()
_Options = Callable[..., dict[str, Any] | None]


def _reduction(_: Any, axes: tuple[int, ...], keepdims: bool, divisor: float = 1) -> Any:
    return {"axis": axes} if keepdims and divisor == 1 else None


def _is_wide(x: Array) -> bool:
    """A device sums only floats and int64, so narrower integers are converted first."""
    return x.dtype.kind == "f" or x.dtype == np.int64


def _checked(axis: int, each: bool, negatives: int, *_: Any) -> Any:
    return {"axis": axis} if each and negatives == _indexing.CHECKED else None


# By an op's CPU code: the primitive, and its options from the inputs and the attributes. Those
# are None for a call that must first be brought to the primitive's plain form.
_STRUCTURAL: dict[Any, tuple[str, _Options]] = {
    _elementwise.cast: ("astype", lambda _, dtype: {"dtype": dtype}),
    _views.reshape: (
        "reshape",
        lambda x, shape: {"shape": _views.reshape(planned(x[0].shape, bool), shape).shape},
    ),
    _views.permute: ("permute_dims", lambda _, axes: {"axes": axes}),
    Array.broadcast_to: ("broadcast_to", lambda _, shape: {"shape": shape}),
    _views.subscript: ("index", lambda _, key: {"key": key}),
    _views.concatenate: ("concat", lambda _, axis: {"axis": axis}),
    _products.matmul: ("matmul", lambda _: {}),
    _reductions.total: ("sum", lambda x, *attrs: _reduction(x, *attrs) if _is_wide(x[0]) else None),
    _reductions.largest: ("max", _reduction),
    _reductions.smallest: ("min", _reduction),
    _reductions.running_sum: (
        "cumulative_sum",
        lambda x, axis: {"axis": axis} if _is_wide(x[0]) else None,
    ),
    _indexing.gather: ("take_along_axis", lambda _, *attrs: _checked(*attrs)),
    _indexing.scatter_add: ("scatter_add", lambda _, shape, *attrs: _checked(*attrs)),
}
PRIMITIVES = (*_ELEMENTWISE, *(name for name, _ in _STRUCTURAL.values()))


def as_primitive(
    op: Op, arrays: Sequence[Array | None], attrs: tuple[Any, ...]
) -> tuple[str, dict[str, Any]] | None:
    if type(op.cpu) is Formula:
        return (op.cpu.formula, {}) if op.cpu.formula in _ELEMENTWISE else None
    name, options_of = _STRUCTURAL.get(op.cpu, ("", lambda *_: None))
    options = options_of(arrays, *attrs)
    return None if options is None else (name, options)


def decomposition_of(op: Op) -> Callable[..., Any] | None:
    """The op in simpler ones. Unlike `op.decomposition`, it need not have the op's derivatives."""
    own = FORMULAS.get(op.cpu.formula) if type(op.cpu) is Formula else KERNELS.get(op.cpu)
    return own or op.decomposition


def plan_on_host(op: Op, arrays: Sequence[Any], attrs: tuple[Any, ...]) -> Array:
    """The result of an op whose CPU code reads values, where its shape does not depend on them."""
    if op.cpu is _indexing.sorted_values:
        return planned(arrays[0].shape, arrays[0].dtype)
    if op.cpu is _indexing.sorting_order:
        shape, (axis, _, count) = list(arrays[0].shape), attrs
        shape[axis] = shape[axis] if count is None else count
        return planned(shape, np.int64)
    raise TypeError(f"{op.name}: the shapes of its results are not known before it runs")
