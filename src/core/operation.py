"""An op as a device sees it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..kernels.arrays.array import Array
from ..kernels.arrays.planning import Planning, planned, planned_like
from .op import OpRecord
from .typing import Attributes, DType, TensorSpec

ELEMENTWISE_PRIMITIVES = """
    add subtract multiply divide floor_divide remainder pow maximum minimum exp expm1 log log1p
    sqrt sin cos tanh erf floor equal less where
""".split()
_STRUCTURAL_PRIMITIVES = """
    astype reshape permute_dims broadcast_to index concat matmul sum max min cumulative_sum
    take_along_axis scatter_add
""".split()
PRIMITIVES = (*ELEMENTWISE_PRIMITIVES, *_STRUCTURAL_PRIMITIVES)


class Operation:
    """What `Device.execute` is asked to run."""

    def __init__(
        self, op: OpRecord, arrays: Sequence[Array | None], attrs: Attributes, updated: int = 0
    ) -> None:
        # With `updated`, that many leading inputs are Variables' values. Their handles are the
        # device's to change, and it returns their new ones.
        self._op, self._arrays, self._attrs, self._updated = op, arrays, attrs, updated

    @property
    def name(self) -> str:
        """The op's public name, such as "softmax" or "conv2d_input_grad"."""
        return self._op.label

    @property
    def primitive(self) -> str | None:
        """Which of `hotgrad.devices.PRIMITIVES` this is, or None if it has a decomposition."""
        return self._as_primitive[0]

    @property
    def options(self) -> dict[str, Any]:
        """A primitive's arguments besides its inputs, such as `axis`."""
        return self._as_primitive[1]

    @property
    def results(self) -> list[tuple[tuple[int, ...], DType]]:
        """The shape and the dtype of each result."""
        arrays = self._planned
        return [(x.shape, x.dtype) for x in (arrays if type(arrays) is tuple else (arrays,))]

    def __repr__(self) -> str:
        return f"<operation {self.name}>"

    @cached_property
    def _as_primitive(self) -> tuple[str | None, dict[str, Any]]:
        primitive = self._op.primitive
        options = primitive.options(*self._arrays, *self._attrs) if primitive else None
        return (None, {}) if primitive is None or options is None else (primitive.name, options)

    @cached_property
    def _planned(self) -> Any:
        """The results as the CPU would lay them out. Bad input raises the CPU's error."""
        arrays = [array and planned_like(array) for array in self._arrays]
        if not self._op.on_host and self._op.result_specs is None:
            with Planning():
                return self._call(arrays)
        if self._op.result_specs is None:
            raise TypeError(f"{self.name}: the shapes of its results are not known before it runs")
        specs = self._op.result_specs(*arrays, *self._attrs)
        if isinstance(specs, TensorSpec):
            return planned(*specs)
        return tuple([planned(*spec) for spec in specs])

    def _call(self, arrays: Sequence[Array | None]) -> Any:
        """Run the op's CPU code."""
        if not self._updated:
            return self._op.cpu(*arrays, *self._attrs)
        variables = tuple(arrays[: self._updated])
        self._op.cpu(variables, tuple(arrays[self._updated :]), *self._attrs)
        return variables
