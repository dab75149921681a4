"""Matrix products by cuBLAS, which is column-major."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from ...arrays.array import Array, is_bfloat16, matrix_transpose
from ..language import SIMULATED
from .costs import Work
from .cublas_calls import Products, check_cublas
from .driver import c_address
from .gpu import Gpu
from .stream import STREAM

_GEMM, _OPERAND = "cublasGemmStridedBatchedEx", [c_void_p, c_int, c_int, c_longlong]
PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSetMathMode": [c_void_p, c_int],
    _GEMM: [c_void_p, *[c_int] * 5, c_void_p, *_OPERAND * 2, c_void_p, *_OPERAND, *[c_int] * 3],
}
# As in library_types.h and cublas_api.h. The dtypes are by their sizes.
_DTYPES = {2: 14, 4: 0, 8: 1}
_COMPUTE_TYPES = {"bfloat16": 68, "float32": 68, "tf32": 77, "float64": 70}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # or it may add a long sum's parts in bfloat16

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for an H100
# Its fast kernels for bfloat16 need sizes, steps and addresses that are multiples of so many.
ALIGNED = 8


@functools.cache
def library() -> Any:
    """cuBLAS, or the error that loading it gave."""
    try:
        if SIMULATED:
            raise OSError("the simulator has no cuBLAS")
        from cuda.pathfinder import load_nvidia_dynamic_lib

        loaded = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        return RuntimeError(str(error))  # its traceback would keep the callers' tensors alive
    for name, types in PROTOTYPES.items():
        getattr(loaded, name).argtypes = types
    return loaded


def _call(name: str, *arguments: int) -> None:
    check_cublas(name, getattr(library(), name)(*arguments) or 0)


@functools.cache
def _entry_and_handles(gpu: Gpu) -> tuple[int, Callable[[int], int]]:
    """Each stream has its own handle and workspace, so that their products can overlap."""

    @functools.cache
    def handle_for(stream: int) -> int:
        handle, workspace = ctypes.c_uint64(), gpu.pool.allocate(WORKSPACE_BYTES)
        _call("cublasCreate_v2", ctypes.addressof(handle))
        _call("cublasSetMathMode", handle.value, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        _call("cublasSetStream_v2", handle.value, stream)  # first, since it resets the workspace
        _call("cublasSetWorkspace_v2", handle.value, workspace.address, WORKSPACE_BYTES)
        gpu.pool.kept.append(workspace)
        return handle.value

    for stream in STREAM, *gpu.capture_streams:  # now, since making one might break a capture
        handle_for(stream)
    return c_address(getattr(library(), _GEMM), PROTOTYPES[_GEMM]), handle_for


def _as_operand(x: Array, address: int, step: int) -> dict[str, int] | None:
    """As a batch of column-major matrices, `flipped` if only their transposes are such."""
    for flipped, view in enumerate((x, matrix_transpose(x))):
        (rows, columns), (row_step, column_step) = view.shape[-2:], view.strides[-2:]
        leading = column_step if columns > 1 else rows
        if (row_step == 1 or rows == 1) and rows <= leading < 2**31 and step >= 0:
            place = {"address": address, "leading": leading, "batch_step": step}
            return {"flipped": flipped, "dtype": _DTYPES[x.dtype.itemsize], **place}
    return None


def _unit(precision: str, out: Array, sizes: Sequence[int], *operands: dict[str, int]) -> str:
    if precision != "bfloat16":
        return f"product, {precision}"
    steps = [x[key] for x in operands for key in ("leading", "batch_step")]
    if any(n % ALIGNED for n in (*sizes, *steps)) or any(x["address"] % 16 for x in operands):
        return "product, bfloat16, unaligned"
    return "product, bfloat16" + ("" if is_bfloat16(out.dtype) else " to float32")


def multiply(
    gpu: Gpu, batches: Sequence[tuple[Array, int, int]], count: int, adding: bool, precision: str
) -> bool:
    """Issue `count` products, unless cuBLAS cannot take matrices with these layouts.

    `batches` has an array, a first address and a step for the output and for each factor. The
    factors are stored in their `precision`.
    """
    out, a, b = batches
    if (target := _as_operand(*out)) and target["flipped"]:
        out, a, b = ((matrix_transpose(x), address, step) for x, address, step in (out, b, a))
    target, left, right = (_as_operand(*each) for each in (out, a, b))
    sizes = out[0].shape[-2], out[0].shape[-1], a[0].shape[-1]
    if not (target and left and right) or max(*sizes, count) >= 2**31:
        return False
    each = [math.prod(x.shape[-2:]) * x.dtype.itemsize * (count if n else 1) for x, _, n in batches]
    unit = _unit(precision, out[0], sizes, target, left, right)
    work = Work(
        f"cuBLAS's {unit}", sum(each) + adding * each[0], 2 * count * math.prod(sizes), unit
    )
    arguments = target, left, right, sizes, count, adding, _COMPUTE_TYPES[precision]
    entry, handles = _entry_and_handles(gpu)
    gpu.issue(Products(entry, handles, *arguments), work)
    return True
