"""NumPy's protocols, DLPack and pickle."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from .._public import public_members
from ..core.context import context
from ..core.device import CPU
from ..core.dispatch import is_differentiated, peek, read
from ..core.structure import flatten, unflatten
from ..core.tensor import Tensor, Transformed, Variable
from ..core.typing import Axis, NumpyArray
from ..kernels.arrays.array import is_bfloat16
from ..kernels.arrays.dlpack import as_bfloat16
from .conversion import tensor
from .math import bitwise
from .numpy_equivalents import EQUIVALENTS, op_for

_HOST = 1, 0  # in DLPack's numbering
_OUR_OPS = {
    name: op
    for name, op in public_members(vars(ops)).items()
    if vars(np).get(name) not in EQUIVALENTS
} | {  # NumPy calls these for operators, as in `ndarray & tensor`
    "bitwise_and": bitwise.bitwise_and,
    "bitwise_or": bitwise.bitwise_or,
    "bitwise_xor": bitwise.bitwise_xor,
    "invert": bitwise.bitwise_invert,
    "left_shift": bitwise.bitwise_left_shift,
    "right_shift": bitwise.bitwise_right_shift,
}
_OUR_NAMES = {
    "absolute": "abs",
    "fabs": "abs",
    "rint": "round",
    "power": "pow",
    "amax": "max",
    "amin": "min",
    "around": "round",
    "concatenate": "concat",
    "transpose": "permute_dims",
}
_OUR_KEYWORDS = {
    "a_min": "min",
    "a_max": "max",
    "reps": "repetitions",
    "newshape": "shape",
}
_SAME_IN_SCIPY = "erf", "expm1", "log1p"
_REDUCTIONS = {"add": ops.sum, "multiply": ops.prod, "maximum": ops.max, "minimum": ops.min}


def _values(x: Tensor, how: str) -> NumpyArray:
    return read(_exported(x, how), how).numpy()


def _exported(x: Tensor, how: str) -> Tensor:
    """`x`, if its values may leave."""
    if is_differentiated(x) and not context().may_read:
        raise TypeError(
            f"{how} would drop the gradient of a tensor that is being differentiated. "
            "Use one of hotgrad's ops, or call .numpy() to take the values alone"
        )
    if (runner := context().runner) is not None:
        runner.reading(x, how)
    return x


def _array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
    if copy is False and self.device is not CPU:
        raise ValueError(f"a tensor on {self.device} can only become a NumPy array as a copy")
    return np.array(_values(self, "converting to a NumPy array"), dtype, copy=copy)


def _is_followed(x: Tensor) -> bool:
    """Whether a derivative, a transform or a trace would lose the tensor if NumPy had it."""
    state = context()
    runner = state.runner
    while runner is not None and not hasattr(runner, "graph"):  # which only a tracer has
        runner = runner.inner
    if runner is not None or isinstance(x, Transformed):
        return True
    return is_differentiated(x) and not state.may_read


def _fits(op: Callable[..., Any] | None, args: Any, kwargs: Any) -> bool:
    """Whether there is an op, and it has all these arguments."""
    try:
        return op is not None and bool(_signature(op).bind(*args, **kwargs))
    except TypeError:
        return False


def _in_numpy(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves, structure = flatten(name, (args, kwargs))
    if followed := [x for x in leaves if isinstance(x, Tensor) and _is_followed(x)]:
        op = op_for(function, followed[0])
        result = op(*args, **kwargs) if op and _fits(op, args, kwargs) else NotImplemented
        if result is not NotImplemented:
            return result
    arrays = [_values(x, name) if isinstance(x, Tensor) else x for x in leaves]
    args, kwargs = unflatten(structure, arrays)
    return function(*args, **kwargs)


def _numpy_name(function: Any) -> str:
    """Its name within NumPy, or nothing. Another library's function of that name may differ."""
    name: str = getattr(function, "__name__", "")
    if vars(np).get(name) is function:
        return name
    return f"linalg.{name}" if vars(np.linalg).get(name) is function else ""


def _full_name(function: Any) -> str:
    name = _numpy_name(function)
    return f"numpy.{name}" if name else f"the function {getattr(function, '__name__', function)}"


def _our_op(name: str) -> Any:
    return _OUR_OPS.get(_OUR_NAMES.get(name, name))


def _ufunc_name(ufunc: np.ufunc) -> str:
    """The name of NumPy's ufunc, or of one of SciPy's that is known to do what our op does."""
    name = ufunc.__name__
    if name in _SAME_IN_SCIPY and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return name
    return _numpy_name(ufunc)


@functools.lru_cache(maxsize=256)
def _overrides(kind: Any, protocol: str) -> bool:
    """Whether another library's type has its own way with NumPy's functions."""
    usual = getattr(np.ndarray, protocol)
    return not issubclass(kind, Tensor) and getattr(kind, protocol, usual) is not usual


def _array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    others: tuple[Any, ...] = (
        (*args, *kwargs.get("out", ()), kwargs.get("where")) if kwargs else args
    )
    for other in others:
        if _overrides(other.__class__, "__array_ufunc__"):
            if not hasattr(other, "__array__"):
                return NotImplemented
            # It is asked from here, so that if it declines, as pandas does, it counts as an array.
            result = other.__array_ufunc__(ufunc, method, *args, **kwargs)
            if result is not NotImplemented:
                return result
    name = _ufunc_name(ufunc)
    if method == "__call__" and not kwargs and (op := _our_op(name)) is not None:
        return op(*args)
    if method == "reduce" and name in _REDUCTIONS and {"axis", "keepdims"}.issuperset(kwargs):
        return _REDUCTIONS[name](*args, **{"axis": 0, **kwargs})
    if method == "at" and isinstance(args[0], Tensor):  # NumPy does not ask if it may write
        raise TypeError(f"{_full_name(ufunc)}.at: a tensor is immutable; see hotgrad.scatter_add")
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    return _in_numpy(_full_name(ufunc), function, args, kwargs)


def _dot(a: Any, b: Any) -> Tensor:
    if not (np.ndim(a) and np.ndim(b)):
        return ops.multiply(a, b)
    return ops.tensordot(a, b, ([-1], [max(np.ndim(b) - 2, 0)]))


def _norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    of_vectors = np.ndim(x) == 1 if axis is None else np.size(axis) == 1
    if ord is None or (of_vectors and not isinstance(ord, str)):
        return ops.norm(x, axis, keepdims, ord=2 if ord is None else ord)
    return NotImplemented


def _pad(x: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    if mode in ("constant", "edge", "reflect", "symmetric", "wrap") and not np.ndim(
        constant_values
    ):
        return ops.pad(x, pad_width, mode, constant_values=constant_values)
    return NotImplemented


# These take NumPy's arguments in NumPy's order, or those of them that we have.
_POSITIONAL: dict[str, Callable[..., Any]] = {
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
    "ravel": lambda a: a.ravel(),
    "dot": _dot,
    "outer": ops.outer,
    "linalg.outer": lambda a, b, /: (
        ops.outer(a, b) if np.ndim(a) == np.ndim(b) == 1 else NotImplemented
    ),
    "linalg.norm": _norm,
    "pad": _pad,
    "einsum": lambda *args, optimize=False: (
        ops.einsum(*args) if isinstance(args[0], str) else NotImplemented
    ),
    "linspace": lambda *args, **kwargs: NotImplemented,  # ours takes only numbers
    "zeros": lambda shape, dtype=None: ops.zeros(shape, dtype),
    "arange": ops.arange,
    "where": ops.where,
    "concatenate": ops.concat,
}
_signature = functools.cache(inspect.signature)


def _translate(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Our op for a NumPy function, with the arguments that are not at their defaults."""
    name = _numpy_name(function)
    if name in _POSITIONAL:
        return _POSITIONAL[name], args, kwargs
    if (op := _our_op(name)) is None:
        return None, args, kwargs
    signature = _signature(function)
    (_, first), *others = signature.bind(*args, **kwargs).arguments.items()
    given = {key: x for key, x in others if x is not signature.parameters[key].default}
    return op, (first,), {_OUR_KEYWORDS.get(key, key): x for key, x in given.items()}


def _array_function(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    for kind in types:
        if _overrides(kind, "__array_function__"):
            return NotImplemented
    op, our_args, our_kwargs = _translate(function, args, kwargs)
    result = op(*our_args, **our_kwargs) if _fits(op, our_args, our_kwargs) else NotImplemented
    if result is NotImplemented:
        return _in_numpy(_full_name(function), function, args, kwargs)
    return result


class _Writable:
    """The same memory without the read-only flag, which DLPack's first version cannot carry."""

    def __init__(self, values: NumpyArray) -> None:
        self.values = values
        self.__array_interface__ = values.__array_interface__ | {
            "data": (values.ctypes.data, False)
        }


def _dlpack(
    self: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    here = _dlpack_device(self)
    wanted = here if dl_device is None else tuple(dl_device)
    if wanted != _HOST and wanted == here:
        view = _exported(self, "DLPack").device._view(peek(self).handle)
        return view.__dlpack__(stream=stream, max_version=max_version, copy=copy)
    if wanted != _HOST or (copy is False and self.device is not CPU):
        raise BufferError(f"__dlpack__: cannot export from {self.device} to device {wanted}")
    values = _values(self, "DLPack")
    if any(stride < 0 for stride in values.strides):  # PyTorch aborts on these
        if copy is False:
            raise BufferError("__dlpack__: a reversed view can only be exported as a copy")
        copy = True  # the copy runs forwards
    if self.device is not CPU:
        copy = True  # so that the capsule says that it is one
    exporter: Any = values.view(np.uint16) if is_bfloat16(values.dtype) else values
    if max_version is not None and max_version[0] >= 1:
        capsule = exporter.__dlpack__(stream=stream, max_version=max_version, copy=copy)
    else:
        exporter = exporter.copy() if copy else np.asarray(_Writable(exporter))
        capsule = exporter.__dlpack__(stream=stream)
    return as_bfloat16(capsule) if is_bfloat16(values.dtype) else capsule


def _dlpack_device(self: Tensor) -> tuple[int, int]:
    return self.device._dlpack_device


def _cuda_array_interface(self: Tensor) -> Any:
    if _dlpack_device(self) == _HOST:
        raise AttributeError(f"a tensor on {self.device} has no __cuda_array_interface__")
    if isinstance(self, Variable):  # its reader would hold it, and not the memory that it has now
        raise TypeError("a Variable changes its memory; export hotgrad.asarray(variable)")
    view = _exported(self, "__cuda_array_interface__").device._view(peek(self).handle)
    return view.__cuda_array_interface__


def _on_gpu(self: Tensor) -> tuple[Any, Any, bool] | None:
    """For `hotgrad.kernels`: the GPU and the array there, which is read-only. This skips DLPack."""
    gpu = getattr(self.device, "_gpu", None)
    return gpu and (gpu, peek(_exported(self, "hotgrad.kernels")).handle, False)


def _reduce(self: Tensor) -> Any:
    values = _values(self, "pickle or copy") if type(self) is Tensor else self.numpy()
    if isinstance(self, Variable):
        data = values if self.device is CPU else ops.stop_gradient(self)
        return type(self), (data, self.trainable), getattr(self, "__dict__", None)
    return tensor, (values,) if self.device is CPU else (values, None, self.device)


PROTOCOLS: dict[str, Any] = {
    "__array__": _array,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__dlpack__": _dlpack,
    "__dlpack_device__": _dlpack_device,
    "__cuda_array_interface__": property(_cuda_array_interface),
    "_on_gpu": _on_gpu,
    "__reduce__": _reduce,
}
