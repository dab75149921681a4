"""The methods and operators of Tensor and Variable, installed when this is imported."""

from __future__ import annotations

import math
import operator
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from .. import ops
from .._imports import import_late
from ..core.claims import Claim
from ..core.context import changed, context
from ..core.device import CPU, resolve
from ..core.dispatch import IDENTITY, assign, is_differentiated, item, moved, peek, read, transfer
from ..core.execution import parts_of
from ..core.live import set_live
from ..core.promotion import as_dtype, convert
from ..core.tensor import Tensor, Variable, install
from ..core.typing import DeviceLike, DTypeLike, NumpyArray, TensorLike
from ..kernels.arrays.array import Array, normalize_axis
from . import protocols
from .conversion import COPYING, made, stack_nested
from .math import bitwise
from .math.arithmetic import adding, dividing, multiplying, subtracting
from .shape.subscripts import subscript
from .shape.updates import Picker

_DTYPE_NAME = re.compile(r"bool|(b?float|u?int|complex)\d+")


def numpy(self: Tensor) -> NumpyArray:
    """The values, as a read-only NumPy array (no copy on the CPU). No gradient passes through."""
    return read(self, "numpy()").numpy()


def tolist(self: Tensor) -> Any:
    """The values, as nested Python lists."""
    return read(self, "tolist()").numpy().tolist()


def to(
    self: Tensor, device: DeviceLike | DTypeLike | None = None, dtype: DTypeLike | None = None
) -> Tensor:
    """The same values on a device, in a dtype, or both. The gradient comes back through the copy.

    A dtype alone needs no keyword, as in `x.to(hg.float64)`.
    """
    target: Any = device
    if isinstance(target, Tensor):
        raise TypeError("to: to match another tensor, write x.to(other.device, other.dtype)")
    if dtype is None and _is_dtype(target):
        return ops.astype(self, as_dtype("to", target))
    if dtype is None:
        return to_device(self, target)
    result = ops.astype(self, as_dtype("to", dtype))
    return result if target is None else moved(result, resolve(target))


def _is_dtype(target: object) -> bool:
    """A device may have any other name, even one of NumPy's short codes such as "b"."""
    if isinstance(target, str):
        return _DTYPE_NAME.fullmatch(target) is not None
    return isinstance(target, np.dtype | type)


def to_device(self: Tensor, device: DeviceLike, /, *, stream: None = None) -> Tensor:
    """The Array API standard's name for `to`."""
    if stream is not None:
        raise ValueError(f"to_device: the stream must be None, not {stream!r}")
    result = moved(self, resolve(device))
    return IDENTITY(self) if result is self else result


def reshape(self: Tensor, *shape: Any) -> Tensor:
    """`hotgrad.reshape`, with the sizes as a tuple or one by one."""
    return ops.reshape(self, shape[0] if len(shape) == 1 else shape)


def transpose(self: Tensor, *axes: Any) -> Tensor:
    """`hotgrad.permute_dims`, with the axes as a tuple or one by one."""
    if len(axes) == 2 < self.ndim:
        raise ValueError(
            f"transpose: it takes the new order of all {self.ndim} axes, as in NumPy. To exchange "
            f"two, use swapaxes({axes[0]}, {axes[1]}), or .mT for the last two"
        )
    return ops.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)


def ravel(self: Tensor) -> Tensor:
    """All the elements as a vector, in row-major order."""
    return ops.reshape(self, self.size)


def flatten(self: Tensor, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Merge the axes from `start_axis` to `end_axis`, both included, in row-major order."""
    shape = self.shape or (1,)
    start = normalize_axis("flatten", start_axis, len(shape))
    end = normalize_axis("flatten", end_axis, len(shape)) + 1
    if start >= end:
        raise ValueError(f"flatten: axis {start_axis} comes after {end_axis} in shape {shape}")
    return ops.reshape(self, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def cumsum(self: Tensor, axis: int | None = None) -> Tensor:
    """Running sums along an axis, or of the flattened tensor."""
    return ops.cumsum(self, axis)


def _index(self: Tensor) -> int:
    if self.dtype.kind not in "iu" or self.ndim:
        raise TypeError(f"{self.dtype} of shape {self.shape} cannot be an index or a size")
    return operator.index(item(self))


_lines_warned: set[tuple[str, int]] = set()


def _float(self: Tensor) -> float:
    """`math.exp(x)` and `array[0] = x` come here too, and would lose a gradient unseen."""
    value = float(item(self))
    if is_differentiated(self) and not context().may_read:
        caller = sys._getframe(1)
        if (line := (caller.f_code.co_filename, caller.f_lineno)) not in _lines_warned:
            warnings.warn(
                "float() of a tensor that is being differentiated drops its gradient. Use one of "
                "hotgrad's ops, or call .item() to take the value alone",
                RuntimeWarning,
                stacklevel=2,
            )
            _lines_warned.add(line)
    return value


def _rows(self: Tensor) -> Iterator[Tensor]:
    held = IDENTITY(self)
    return (held[row] for row in range(len(self)))


def _shown(array: Array, prefix: str) -> str:
    if (parts := parts_of(array)) is not None:
        return f"({', '.join(_shown(part, prefix) for part in parts)})"
    return np.array2string(transfer(array, None).numpy(), separator=", ", prefix=prefix)


def _repr(self: Tensor) -> str:
    kind = "Variable" if isinstance(self, Variable) else "Tensor"
    values = _shown(peek(self), f"{kind}(")
    place = "" if self.device is CPU else f", device={self.device}"
    shape = f", shape={self.shape}" if "..." in values or not self.size else ""
    frozen = ", trainable=False" if isinstance(self, Variable) and not self.trainable else ""
    return f"{kind}({values}{shape}, dtype={self.dtype}{place}{frozen})"


def install_namespace(module: str) -> None:
    """Name the module that follows the Array API standard. It is imported on first use."""

    def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
        """The functions of the Array API standard, 2024.12, which also serves earlier versions."""
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            raise ValueError(f"__array_namespace__: there is 2024.12, but not {api_version!r}")
        return import_late(module)

    install(Tensor, {"__array_namespace__": __array_namespace__})


def _start_variable(self: Variable, data: TensorLike, dtype: DTypeLike | None) -> None:
    runner = context().runner
    if runner is not None:
        runner.notice("new variable")
    with changed(recorders=()):
        if isinstance(data, Tensor):
            assign(self, made("Variable", data, dtype, data.device, None))
        else:
            assign(self, made("Variable", data, dtype, None, COPYING))


def _assignment(
    name: str, combine: Callable[..., Tensor] | None, doc: str
) -> Callable[..., Variable]:
    def method(self: Variable, value: TensorLike) -> Variable:
        with changed(recorders=(), device=None):
            given = convert(name, value, self.dtype if self._is_float else None)
            if given._is_float and not self._is_float:
                raise TypeError(f"{name}: cannot put {given.dtype} in a {self.dtype} Variable")
            if given.shape != self.shape and (combine is None or given.ndim):
                raise ValueError(f"{name}: shape {given.shape} is not the Variable's {self.shape}")
            given = convert(name, value if given.dtype != self.dtype else given, self.dtype)
            given = moved(given, self.device)
        with Claim((self,)):
            if combine is not None:
                with changed(recorders=(), device=None):
                    given = convert(name, combine(self, given), self.dtype)
            assign(self, given)
        return self

    method.__name__, method.__doc__ = name, doc
    return method


_OPS_AS_METHODS = """
    abs all any argmax argmin argsort astype clip exp log max mean min prod repeat round sqrt
    squeeze std sum swapaxes take tanh var
"""
install(
    Tensor,
    {name: getattr(ops, name) for name in _OPS_AS_METHODS.split()}
    | {f.__name__: f for f in (numpy, item, tolist, to, cumsum)}
    | {f.__name__: f for f in (reshape, transpose, flatten, ravel)}
    | protocols.PROTOCOLS
    | {
        "__module__": "hotgrad",
        "to_device": to_device,
        "T": property(ops.permute_dims, doc="The tensor with its axes reversed."),
        "mT": property(lambda self: ops.swapaxes(self, -1, -2), doc="Each matrix transposed."),
        "at": property(Picker, doc="`x.at[key].set(values)` is `x` with some elements changed."),
        "__add__": adding,
        "__sub__": subtracting,
        "__mul__": multiplying,
        "__truediv__": dividing,
        "__floordiv__": ops.floor_divide,
        "__mod__": ops.remainder,
        "__pow__": ops.pow,
        "__matmul__": ops.matmul,
        "__and__": bitwise.bitwise_and,
        "__or__": bitwise.bitwise_or,
        "__xor__": bitwise.bitwise_xor,
        "__invert__": bitwise.bitwise_invert,
        "__lshift__": bitwise.bitwise_left_shift,
        "__rshift__": bitwise.bitwise_right_shift,
        "__lt__": ops.less,
        "__le__": ops.less_equal,
        "__gt__": ops.greater,
        "__ge__": ops.greater_equal,
        "__eq__": ops.equal,
        "__ne__": ops.not_equal,
        "__pos__": IDENTITY,
        "__neg__": ops.negative,
        "__abs__": ops.abs,
        "__getitem__": subscript,
        "__iter__": _rows,
        "__index__": _index,
        "__float__": _float,
        "__repr__": _repr,
        "__format__": lambda self, spec: format(item(self), spec) if spec else repr(self),
        "_stack": stack_nested,
    },
)
install(
    Variable,
    {
        "__module__": "hotgrad",
        "_set_live": set_live,
        "_start_variable": _start_variable,
        "assign": _assignment("assign", None, "Hold `value`, which has the same shape."),
        "assign_add": _assignment("assign_add", adding, "Add a scalar, or a value of this shape."),
        "assign_sub": _assignment("assign_sub", subtracting, "Subtract a scalar or such a value."),
    },
)
