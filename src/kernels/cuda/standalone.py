"""`hotgrad.kernels`, for calls in which some array is on a GPU. The others are copied there."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ..arrays.array import Array, empty, from_numpy, is_float_dtype, normalize_axis, promote_types
from ..arrays.foreign import is_on_gpu, is_weak, overlaps_itself
from ..launchers.elementwise import Formula, add_bias, cast, copy
from .kernels import products, reductions, softmax
from .language import stored
from .planning import templates_of
from .runtime.exchange import CudaArray, Shared, share
from .runtime.gpu import Gpu
from .settings import float32_precision

_MULTIPLY = Formula("broadcast_mul", 2, "multiply")


def _floats(name: str, *arrays: Array) -> list[Array]:
    """In the widest dtype among them."""
    for array in arrays:
        if not is_float_dtype(array.dtype):
            raise TypeError(f"{name}: expected bfloat16, float32 or float64, not {array.dtype}")
    dtype = reduce(promote_types, [array.dtype for array in arrays])
    return [cast(array, dtype) for array in arrays]


def _delivered(result: Array, out: Array | None, name: str) -> Array | tuple[()]:
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out must be {result.dtype}, not {out.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"{name}: out must have shape {result.shape}, not {out.shape}")
    if overlaps_itself(out):
        raise ValueError(f"{name}: the elements of out may overlap each other")
    copy(result, out)
    return ()


# These are planned, once for each layout. So a bad argument stops all before any launch.


def _plan_matmul(a: Array, b: Array, out: Array | None) -> Any:
    left, right = _floats("matmul", a, b)
    precision = "float64" if left.dtype == np.float64 else float32_precision()
    return _delivered(products.matmul(left, right, precision), out, "matmul")


def _plan_bias_add(x: Array, bias: Array, out: Array | None, axis: int) -> Any:
    x, bias = _floats("bias_add", x, bias)
    return _delivered(add_bias(x, bias, axis), out, "bias_add")


def _plan_broadcast_mul(a: Array, b: Array, out: Array | None) -> Any:
    return _delivered(_MULTIPLY(*_floats("broadcast_mul", a, b)), out, "broadcast_mul")


def _plan_bias_add_grad(grad: Array, axis: int) -> Array:
    (values,) = _floats("bias_add_grad", grad)
    kept = normalize_axis("bias_add_grad", axis, grad.ndim)
    out = empty((grad.shape[kept],), values.dtype)
    reductions.sum_into(out, values, [axis for axis in range(grad.ndim) if axis != kept])
    return out


def _plan_cross_entropy(logits: Array, labels: Array, ignored: int | None, smoothing: float) -> Any:
    (logits,) = _floats("softmax_cross_entropy", logits)
    labels = cast(labels, stored(logits.dtype)) if is_float_dtype(labels.dtype) else labels
    return softmax.cross_entropy(logits, labels, ignored, smoothing)


def _uploaded(gpu: Gpu, data: object, weak: np.dtype[Any] | None) -> Array:
    """Python numbers and lists get the dtype `weak`."""
    values = np.asarray(data, weak if is_weak(data) else None)
    widened = values.dtype.kind in "iu" and np.can_cast(values.dtype, np.int64)
    array = from_numpy(values.astype(np.int64) if widened else values)
    if not array.ndim:
        return array
    with gpu:
        return gpu.upload(array, private=True)


def _operands(
    name: str, first: object, second: object, target: Shared | None, alike: bool
) -> tuple[Gpu, Array, Array]:
    """With `alike`, a Python number or list takes the dtype of its partner."""
    a, b = share(name, first), share(name, second)
    if a is not None and b is not None and a.gpu is b.gpu and target is None:
        return a.gpu, a.array, b.array
    gpu, *others = {each.gpu for each in (a, b, target) if each is not None}
    if others:
        raise ValueError(
            f"{name}: the arrays are on GPUs {sorted(x.index for x in (gpu, *others))}"
        )
    strong = [x for x in (a.array if a else first, b.array if b else second) if not is_weak(x)]
    dtype = getattr(strong[0], "dtype", None) if strong and alike else None
    weak = dtype if dtype is not None and is_float_dtype(dtype) else np.dtype(np.float64)
    left = a.array if a else _uploaded(gpu, first, weak)
    return gpu, left, b.array if b else _uploaded(gpu, second, weak if alike else None)


def _may_overlap(gpu: Gpu, operand: Array, out: Array) -> bool:
    if not operand.storage.planned:  # a number on the host
        return False
    first, second = (gpu.address(x) - x.start for x in (operand, out))
    return bool(first < second + out.storage.nbytes and second < first + operand.storage.nbytes)


def _of_two(
    name: str, plan: Callable[..., Any], a: object, b: object, out: object, *attrs: int
) -> object:
    target = None
    if out is not None:
        if not is_on_gpu(out) or (target := share(name, out)) is None:
            raise TypeError(f"{name}: with CUDA operands, out must be a CUDA array too")
        if not target.writable:
            raise ValueError(f"{name}: out is read-only")
    gpu, left, right = _operands(name, a, b, target, True)
    run = templates_of(gpu).run
    if target is None:
        return CudaArray(gpu, run(plan, (left, right, None), attrs))
    if _may_overlap(gpu, left, target.array) or _may_overlap(gpu, right, target.array):
        # A template assumes that its arrays do not overlap, so the result needs a temporary.
        run(_delivered, (run(plan, (left, right, None), attrs), target.array), (name,))
    else:
        run(plan, (left, right, target.array), attrs)
    if target.needs_a_wait:
        with gpu:
            gpu.wait()
    return out


matmul = partial(_of_two, "matmul", _plan_matmul)
bias_add = partial(_of_two, "bias_add", _plan_bias_add)
broadcast_mul = partial(_of_two, "broadcast_mul", _plan_broadcast_mul)


def bias_add_grad(grad: object, axis: int) -> object:
    shared = share("bias_add_grad", grad)
    assert shared is not None
    result = templates_of(shared.gpu).run(_plan_bias_add_grad, (shared.array,), (axis,))
    return CudaArray(shared.gpu, result)


def softmax_cross_entropy(
    logits: object, labels: object, ignored: int | None, smoothing: float
) -> tuple[object, ...]:
    gpu, values, targets = _operands("softmax_cross_entropy", logits, labels, None, False)
    loss, backprop = templates_of(gpu).run(
        _plan_cross_entropy, (values, targets), (ignored, smoothing)
    )
    return CudaArray(gpu, loss), CudaArray(gpu, backprop)
