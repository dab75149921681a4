"""Adding nodes to an ONNX graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from ..core.typing import DType

OPSET = 18


class BatchSize(NamedTuple):
    """A size that is `times * batch + plus`."""

    times: int
    plus: int


Size = int | BatchSize


class Value(NamedTuple):
    """A tensor in the graph."""

    name: str
    shape: tuple[Size, ...]
    dtype: DType


Operand = Value | str | None  # a name stands for a tensor that only one rule uses


def stored_dtype(dtype: DTypeLike) -> DType:
    """Few runtimes compute in bfloat16, so it becomes float32."""
    return np.dtype(np.float32 if np.dtype(dtype).name == "bfloat16" else dtype)


def type_code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(stored_dtype(dtype))


class Builder:
    def __init__(self, batched_input: str | None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._batched_input = batched_input

    def several(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """The names of a new node's outputs."""
        names = [x.name if isinstance(x, Value) else x or "" for x in inputs]
        outputs = [f"{kind}:{len(self.nodes)}.{place}" for place in range(count)]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def __call__(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: DTypeLike = np.int64) -> str:
        name = f"constant:{len(self.initializers)}"
        array = np.asarray(values).astype(stored_dtype(dtype), order="C")
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, x: Operand, dtype: DTypeLike) -> str:
        return self("Cast", x, to=type_code(dtype))

    def sizes(self, sizes: Sequence[Size]) -> str:
        """A vector of int64, which is worked out from the batch size where it must be."""
        if not any(isinstance(size, BatchSize) for size in sizes):
            return self.constant(sizes)
        pairs = [size if isinstance(size, BatchSize) else BatchSize(0, size) for size in sizes]
        times, plus = map(self.constant, zip(*pairs, strict=True))
        return self("Add", self("Mul", self("Shape", self._batched_input, end=1), times), plus)

    def size(self, size: Size) -> str:
        """The same for one, as a scalar."""
        return self("Squeeze", self.sizes([size]))

    def reshape(self, x: Operand, shape: Sequence[Size]) -> str:
        return self("Reshape", x, self.sizes(shape), allowzero=1)

    def expand(self, x: Operand, shape: Sequence[Size]) -> str:
        return self("Expand", x, self.sizes(shape))
