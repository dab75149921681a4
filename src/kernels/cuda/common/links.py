"""Elementwise launches, which are the links of a chain, and other shapes for the same work."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array, is_bfloat16, is_float_dtype
from ...arrays.buffers import Storage
from ...arrays.launch import Launch
from ..kernels.generated import TAKE_A_PARAMETER
from .axes import merged, steps_in

Shape = tuple[int, ...]


class Link(NamedTuple):
    """`out = formula(*inputs, parameter)`, with broadcasting.

    Unless it `rounds`, a bfloat16 `out` only stores a float32 value, which a chain may use whole.
    """

    formula: str
    out: Array
    inputs: tuple[Array, ...]
    parameter: float = 0.0
    rounds: bool = True

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.out, *self.inputs

    @property
    def can_be_chained(self) -> bool:
        """Integer formulas cannot be chained, since they wrap around only when stored."""
        gives_no_integers = is_float_dtype(self.out.dtype) or self.out.dtype == bool
        return is_float_dtype(self.inputs[-1].dtype) and gives_no_integers

    @property
    def is_copy(self) -> bool:
        """To the same dtype or to another."""
        return self.formula in ("copy", "cast")

    @property
    def is_rounding(self) -> bool:
        """Whether it copies float32 to bfloat16."""
        return self.is_copy and is_bfloat16(self.out.dtype) and self.inputs[0].dtype == np.float32

    def with_arrays(self, change: Callable[[Array], Array]) -> Link:
        return self._replace(out=change(self.out), inputs=tuple(map(change, self.inputs)))


def link_of(launch: Launch) -> Link:
    (out, *inputs), name = launch.operands, launch.formula
    parameter = launch.parameters[0] if name in TAKE_A_PARAMETER else 0
    with np.errstate(over="ignore"):  # in float32 it may have to become infinite
        parameter = parameter if inputs[-1].dtype == float else float(np.float32(parameter))
    formula = "truth" if name == "cast" and out.dtype == bool else name
    return Link(formula, out, tuple(inputs), parameter, not launch.settings.takes_scalars)


class Elements(NamedTuple):
    """Which elements of its storage an array has, for each index of a chain's shape."""

    storage: Storage
    start: int
    steps: Shape
    dtype: np.dtype[Any]


def place_of(array: Array) -> Elements:
    """For an array of a link that `along` has given."""
    return Elements(array.storage, array.start, array.strides, array.dtype)


def along(links: Sequence[Link], guide: Array) -> list[Link]:
    """The same links of one shape, with as few axes as can be, in the order of `guide`'s memory.

    All their arrays then have that shape. It has no axis of size one, and must not be empty.
    """
    shape, arrays = links[0].out.shape, [x for link in links for x in link.arrays]
    steps = zip(*(steps_in(x, shape) for x in (guide, *arrays)), strict=True)
    ordered = sorted(zip(shape, steps, strict=True), key=lambda axis: -abs(axis[1][0]))
    axes = [axis for axis in merged(ordered, 0) if axis[0] > 1]
    sizes, numbers = [size for size, _ in axes], itertools.count(1)

    def view(x: Array) -> Array:
        number = next(numbers)
        return x.view(sizes, [each[number] for _, each in axes])

    return [link.with_arrays(view) for link in links]


def common_shape(a: Shape, b: Shape) -> Shape | None:
    """The one that both become by splitting axes, if there is one."""
    first, second = ([1, *itertools.accumulate(reversed(x), operator.mul)] for x in (a, b))
    cuts = list(itertools.pairwise(sorted({*first, *second})))
    if first[-1] != second[-1] or any(high % low for low, high in cuts):
        return None
    return tuple(high // low for low, high in reversed(cuts))


def split_to(links: Sequence[Link], shape: Shape) -> list[Link]:
    """Links that `along` has given, over their `common_shape` with others."""

    def view(x: Array) -> Array:
        steps, axis, inner = list[int](), x.ndim - 1, 1
        for size in reversed(shape):
            steps.insert(0, x.strides[axis] * inner)
            if (inner := inner * size) == x.shape[axis]:
                axis, inner = axis - 1, 1
        return x.view(shape, steps)

    return [link if link.out.shape == shape else link.with_arrays(view) for link in links]
