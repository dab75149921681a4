"""Adding nodes to an ONNX graph."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from ...core.ragged import identity_of
from ...core.typing import DType
from .sizes import Atom, Condition, FreeSize, Size

OPSET = 18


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
    """`axes` gives an input and an axis of it for the name of each free size."""

    def __init__(self, axes: Mapping[str, tuple[str, int]]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._axes = axes
        self._sizes: dict[Hashable, str] = {}
        self._checks: list[str] = []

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

    def rounded(self, x: Operand, dtype: DType) -> str:
        """A float32 tensor that stands for a bfloat16 one must hold only values that that could."""
        if stored_dtype(dtype) != dtype:
            return self.cast(self("Cast", x, to=onnx.TensorProto.BFLOAT16), dtype)
        return x.name if isinstance(x, Value) else x or ""

    def length(self, x: Operand, axis: int) -> str:
        return self("Shape", x, start=axis, end=axis + 1)

    def sizes(self, sizes: Sequence[Size]) -> str:
        """A vector of int64, which is worked out from the inputs' shapes where it must be."""
        key = identity_of(tuple(sizes))
        if key not in self._sizes:
            if not any(isinstance(size, FreeSize) for size in sizes):
                self._sizes[key] = self.constant(sizes)
            elif len(sizes) > 1:
                self._sizes[key] = self("Concat", *(self.sizes([size]) for size in sizes), axis=0)
            else:
                self._sizes[key] = self._polynomial(sizes[0])
        return self._sizes[key]

    def _polynomial(self, size: FreeSize) -> str:
        factors = (
            [*map(self._atom, atoms), *([self.sizes([n])] if n != 1 or not atoms else [])]
            for atoms, n in size.terms.items()
        )
        return self.fold("Add", [self.fold("Mul", each) for each in factors])

    def _atom(self, atom: Atom) -> str:
        if atom not in self._sizes:
            self._sizes[atom] = (
                self.length(*self._axes[atom.text]) if atom.kind == "name" else self._formula(atom)
            )
        return self._sizes[atom]

    def _formula(self, atom: Atom) -> str:
        a, b = (self.sizes([size]) for size in atom.operands)
        if atom.kind == "min":
            return self("Where", self("Less", a, b), a, b)
        if isinstance(atom.operands[1], FreeSize):  # if it is zero, a check fails with a message
            b = self("Add", b, self.cast(self("Equal", b, self.sizes([0])), np.int64))
        rest = self("Mod", a, b)
        return rest if atom.kind == "%" else self("Div", self("Sub", a, rest), b)

    def fold(self, kind: str, operands: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self, kind), operands)

    def holds(self, condition: Condition) -> str:
        kind = "Equal" if condition.relation == "==" else "GreaterOrEqual"
        answer = self(kind, self.sizes([condition.size]), self.sizes([0]))
        return answer if condition.answer else self("Not", answer)

    def fail_if(self, is_bad: str, message: str) -> None:
        """ONNX has no assertion. An index out of range serves, in a node named by the message."""
        self._checks.append(self("Gather", self.sizes([0]), self.cast(is_bad, np.int64)))
        self.nodes[-1].name = f"check {len(self._checks)}: {message}"

    def fail_if_any(self, marks: Operand, message: str) -> None:
        count = self("ReduceSum", self.cast(marks, np.float32), keepdims=0)
        self.fail_if(self.cast(count, bool), message)

    def check_sizes_first(self) -> None:
        """Make later sizes wait for the checks so far, whose messages say what is wrong."""
        self._sizes = {
            Atom(name): self.fold("Add", [self.length(*axis), *self._checks])
            for name, axis in self._axes.items()
        }

    def after_checks(self, x: Operand) -> str:
        """The same tensor, in a way that keeps a runtime from leaving the checks out."""
        shape = self.fold("Add", [self("Shape", x), *self._checks])
        return self("Reshape", x, shape, allowzero=1) if self._checks else self("Identity", x)

    def size(self, size: Size) -> str:
        """The same for one, as a scalar."""
        return (
            self("Squeeze", self.sizes([size]))
            if isinstance(size, FreeSize)
            else self.constant(size)
        )

    def number(self, value: Any, dtype: DTypeLike) -> str:
        """A scalar, from a number or a size."""
        if isinstance(value, FreeSize):
            return self.cast(self.size(value), dtype)
        return self.constant(np.asarray(value).astype(dtype), dtype)

    def reshape(self, x: Operand, shape: Sequence[Size]) -> str:
        sizes = self.sizes(shape)
        if any(isinstance(size, FreeSize) for size in shape):
            # ONNX Runtime would put -1 for a size that it sees joined in, which fails when empty.
            sizes = self("Abs", sizes)
        return self("Reshape", x, sizes, allowzero=1)

    def expand(self, x: Operand, shape: Sequence[Size]) -> str:
        return self("Expand", x, self.sizes(shape))
