"""`hotgrad.kernels`, for calls in which some array is on a GPU. The others are copied there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from ..arrays.array import Array, from_numpy, normalize_axis, promote_types
from ..arrays.foreign import is_on_gpu, is_weak, overlaps_itself
from ..launchers import products as _products
from ..launchers import reductions as _reductions
from ..launchers import softmax as _softmax
from ..launchers.elementwise import Formula, add_bias, cast, copy
from .kernels import variants  # noqa: F401 (importing registers them)
from .runtime.exchange import CudaArray, Shared
from .runtime.gpu import Gpu

_MULTIPLY = Formula("broadcast_mul", 2, "multiply")


class _Call:
    def __init__(self, name: str, operands: tuple[object, ...], out: object) -> None:
        if out is not None and not is_on_gpu(out):
            raise TypeError(f"{name}: with CUDA operands, out must be a CUDA array too")
        self.name, self.out = name, out
        self.shared = [Shared(name, x) if is_on_gpu(x) else None for x in (*operands, out)]
        gpus = {each.gpu for each in self.shared if each is not None}
        if len(gpus) > 1:
            raise ValueError(f"{name}: the arrays are on GPUs {sorted(x.index for x in gpus)}")
        self.gpu: Gpu = gpus.pop()
        self.operands = operands

    def array(self, position: int, weak: DTypeLike | None = None) -> Array:
        """Python numbers and lists get the dtype `weak`."""
        data, shared = self.operands[position], self.shared[position]
        if shared is not None:
            return shared.array
        values = np.asarray(data, weak if is_weak(data) else None)
        widened = values.dtype.kind in "iu" and np.can_cast(values.dtype, np.int64)
        return self.gpu.upload(from_numpy(values.astype(np.int64) if widened else values))

    def floats(self, count: int) -> list[Array]:
        """The first operands, in the widest dtype among them."""
        strong = {at: self.array(at) for at in range(count) if not is_weak(self.operands[at])}
        for array in strong.values():
            if array.dtype.kind != "f":
                raise TypeError(f"{self.name}: expected float32 or float64, not {array.dtype}")
        dtypes = [array.dtype for array in strong.values()]
        dtype = reduce(promote_types, dtypes or [np.dtype(np.float64)])
        arrays = [strong.get(at) or self.array(at, dtype) for at in range(count)]
        with self.gpu.planned():
            return [cast(array, dtype) for array in arrays]

    def finish(self, result: Array) -> object:
        """Called while planning, so a bad `out` stops everything before it is launched."""
        target = self.shared[-1]
        if target is None:
            return CudaArray(self.gpu, result)
        if not target.writable:
            raise ValueError(f"{self.name}: out is read-only")
        if target.array.dtype != result.dtype:
            raise TypeError(f"{self.name}: out must be {result.dtype}, not {target.array.dtype}")
        if target.array.shape != result.shape:
            raise ValueError(
                f"{self.name}: out must have shape {result.shape}, not {target.array.shape}"
            )
        if overlaps_itself(target.array):
            raise ValueError(f"{self.name}: the elements of out may overlap each other")
        copy(result, target.array)
        return self.out


@contextmanager
def _calling(name: str, *operands: object, out: object = None) -> Iterator[_Call]:
    call = _Call(name, operands, out)
    with call.gpu:
        yield call
        for shared in filter(None, call.shared):
            shared.hand_back()


def _of_two(
    name: str, function: Callable[..., Array], a: object, b: object, out: object, *attrs: int
) -> object:
    with _calling(name, a, b, out=out) as call:
        operands = call.floats(2)
        with call.gpu.planned():
            return call.finish(function(*operands, *attrs))


def matmul(a: object, b: object, out: object) -> object:
    return _of_two("matmul", _products.matmul, a, b, out)


def bias_add(x: object, bias: object, axis: int, out: object) -> object:
    return _of_two("bias_add", add_bias, x, bias, out, axis)


def broadcast_mul(a: object, b: object, out: object) -> object:
    return _of_two("broadcast_mul", _MULTIPLY, a, b, out)


def bias_add_grad(grad: object, axis: int) -> object:
    with _calling("bias_add_grad", grad) as call:
        (values,) = call.floats(1)
        kept = normalize_axis("bias_add_grad", axis, values.ndim)
        others = tuple(each for each in range(values.ndim) if each != kept)
        with call.gpu.planned():
            return call.finish(_reductions.total(values, others, False))


def softmax_cross_entropy(
    logits: object, labels: object, ignored: int | None, smoothing: float
) -> tuple[object, ...]:
    with _calling("softmax_cross_entropy", logits, labels) as call:
        (values,), targets = call.floats(1), call.array(1)
        with call.gpu.planned():
            targets = cast(targets, values.dtype) if targets.dtype.kind == "f" else targets
            return tuple(
                map(call.finish, _softmax.cross_entropy(values, targets, ignored, smoothing))
            )
