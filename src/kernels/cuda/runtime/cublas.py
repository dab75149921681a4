"""Matrix products by cuBLAS, which is column-major."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_void_p
from typing import Any

from ...arrays.array import Array, matrix_transpose
from ..language import SIMULATED
from .commands import Cublas, Products, check_cublas
from .costs import Work
from .driver import c_address
from .gpu import Gpu

_OPERAND = [c_void_p, c_int, c_longlong]
_GEMM = [c_void_p, *[c_int] * 5, c_void_p, *_OPERAND, *_OPERAND, c_void_p, *_OPERAND, c_int]
_TYPED = [c_void_p, c_int, c_int, c_longlong]
_GEMM_EX = [c_void_p, *[c_int] * 5, c_void_p, *_TYPED, *_TYPED, c_void_p, *_TYPED, *[c_int] * 3]
PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSgemmStridedBatched": _GEMM,
    "cublasDgemmStridedBatched": _GEMM,
    "cublasGemmStridedBatchedEx": _GEMM_EX,
}


@functools.cache
def library() -> Any:
    """cuBLAS, or the error that loading it gave."""
    try:
        if SIMULATED:
            raise OSError("the simulator has no cuBLAS")
        from cuda.pathfinder import load_nvidia_dynamic_lib

        loaded = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        return error
    for name, types in PROTOTYPES.items():
        getattr(loaded, name).argtypes = types
    return loaded


@functools.cache
def _handle_of(gpu: Gpu) -> Cublas:
    handle = ctypes.c_uint64()
    check_cublas("cublasCreate_v2", library().cublasCreate_v2(ctypes.addressof(handle)) or 0)
    return Cublas(handle.value, lambda name: c_address(getattr(library(), name), PROTOTYPES[name]))


def _as_operand(x: Array, address: int, step: int) -> dict[str, int] | None:
    """As a batch of column-major matrices, `flipped` if only their transposes are such."""
    for flipped, view in enumerate((x, matrix_transpose(x))):
        (rows, columns), (row_step, column_step) = view.shape[-2:], view.strides[-2:]
        leading = column_step if columns > 1 else rows
        if (row_step == 1 or rows == 1) and rows <= leading < 2**31 and step >= 0:
            return {"flipped": flipped, "leading": leading, "address": address, "batch_step": step}
    return None


def multiply(
    gpu: Gpu, batches: Sequence[tuple[Array, int, int]], count: int, adding: bool, precision: str
) -> bool:
    """Issue `count` products, unless cuBLAS cannot take matrices with these layouts.

    `batches` has an array, a first address and a step for the output and for each factor.
    """
    out, a, b = batches
    if (target := _as_operand(*out)) and target["flipped"]:
        out, a, b = ((matrix_transpose(x), address, step) for x, address, step in (out, b, a))
    target, left, right = (_as_operand(*each) for each in (out, a, b))
    sizes, dtype = (out[0].shape[-2], out[0].shape[-1], a[0].shape[-1]), out[0].dtype.name
    if not (target and left and right) or max(*sizes, count) >= 2**31:
        return False
    handle = _handle_of(gpu)
    nbytes = sum(
        x.shape[-2] * x.shape[-1] * x.dtype.itemsize * (count if step else 1)
        for x, _, step in batches
    )
    unit = "product, " + ("tf32" if precision == "bfloat16" else precision)
    work = Work(f"cuBLAS's {unit}", nbytes, 2 * count * math.prod(sizes), unit)
    gpu.issue(Products(handle, dtype, target, left, right, sizes, count, adding, precision), work)
    return True
