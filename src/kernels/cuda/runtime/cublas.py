"""Matrix products by cuBLAS, which is column-major."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_longlong, c_void_p
from typing import Any, NamedTuple

from ..language import SIMULATED
from .commands import Cublas, Products, check_cublas
from .driver import c_address
from .gpu import Gpu

_AS_IT_IS, _TRANSPOSED = 0, 1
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


class Matrices(NamedTuple):
    """A batch on the GPU. Steps count elements."""

    address: int
    rows: int
    columns: int
    batch_step: int
    row_step: int
    column_step: int

    def transposed(self) -> Matrices:
        address, rows, columns, batch_step, row_step, column_step = self
        return Matrices(address, columns, rows, batch_step, column_step, row_step)

    def leading_dimension(self) -> int | None:
        """As a column-major matrix, if it is one."""
        step = self.column_step if self.columns > 1 else self.rows
        fits = (self.row_step == 1 or self.rows == 1) and self.rows <= step < 2**31
        return step if fits and self.batch_step >= 0 else None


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


def _as_operand(x: Matrices) -> dict[str, int] | None:
    for flipped, matrices in ((_AS_IT_IS, x), (_TRANSPOSED, x.transposed())):
        if (leading := matrices.leading_dimension()) is not None:
            return {"flipped": flipped, "leading": leading} | x._asdict()
    return None


def multiply(
    gpu: Gpu,
    dtype: str,
    out: Matrices,
    a: Matrices,
    b: Matrices,
    count: int,
    adding: bool,
    precision: str,
) -> bool:
    """Issue the products, unless cuBLAS cannot take matrices with these layouts."""
    if out.leading_dimension() is None:
        out, a, b = out.transposed(), b.transposed(), a.transposed()
    target, left, right = map(_as_operand, (out, a, b))
    sizes = out.rows, out.columns, a.columns
    if not (target and left and right) or target["flipped"] or max(*sizes, count) >= 2**31:
        return False
    handle = _handle_of(gpu)
    gpu.issue(Products(handle, dtype, target, left, right, sizes, count, adding, precision))
    return True
