"""Matrix products by cuBLAS, which is column-major."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_longlong, c_void_p
from typing import Any, NamedTuple

from ..language import SIMULATED
from .gpu import Gpu

_AS_IT_IS, _TRANSPOSED = 0, 1
_DEFAULT_MATH, _TF32_MATH = 0, 3
_FLOAT32, _COMPUTE_32F_FAST_16BF, _DEFAULT_ALGORITHM = 0, 75, -1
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


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise (MemoryError if status == 3 else RuntimeError)(f"{name} failed with status {status}")


class _Handle:
    def __init__(self) -> None:
        handle = ctypes.c_uint64()
        _call("cublasCreate_v2", ctypes.addressof(handle))
        self._handle, self._state = handle.value, (-1, False)

    def multiply(self, name: str, arguments: tuple[Any, ...], tf32: bool, stream: int) -> None:
        if self._state != (stream, tf32):
            _call("cublasSetStream_v2", self._handle, stream)
            _call("cublasSetMathMode", self._handle, _TF32_MATH if tf32 else _DEFAULT_MATH)
            self._state = stream, tf32
        _call(name, self._handle, *arguments)


@functools.cache
def _handle_of(gpu: Gpu) -> _Handle:
    return _Handle()


_FACTORS: dict[str, Any] = {
    "float32": (ctypes.c_float * 2)(0, 1),
    "float64": (ctypes.c_double * 2)(0, 1),
}


def _as_operand(x: Matrices) -> tuple[int, int] | None:
    if (leading := x.leading_dimension()) is not None:
        return _AS_IT_IS, leading
    leading = x.transposed().leading_dimension()
    return None if leading is None else (_TRANSPOSED, leading)


def multiply(
    gpu: Gpu,
    dtype: str,
    out: Matrices,
    a: Matrices,
    b: Matrices,
    count: int,
    adding: bool,
    rounding: str | None,
) -> bool:
    """Issue the products, unless cuBLAS cannot take matrices that lie as these do.

    `rounding` is what it may round float32 factors to: "tf32" or "bfloat16".
    """
    if out.leading_dimension() is None:
        out, a, b = out.transposed(), b.transposed(), a.transposed()
    leading, left, right = out.leading_dimension(), _as_operand(a), _as_operand(b)
    sizes = out.rows, out.columns, a.columns
    if leading is None or left is None or right is None or max(*sizes, count) >= 2**31:
        return False
    zero = ctypes.addressof(_FACTORS[dtype])
    one = zero + ctypes.sizeof(_FACTORS[dtype]) // 2
    name, typed, tail = f"cublas{'S' if dtype == 'float32' else 'D'}gemmStridedBatched", [], []
    if rounding == "bfloat16" and dtype == "float32":
        name, typed = "cublasGemmStridedBatchedEx", [_FLOAT32]
        tail = [_COMPUTE_32F_FAST_16BF, _DEFAULT_ALGORITHM]
    arguments = (
        *(left[0], right[0], *sizes, one),
        *(a.address, *typed, left[1], a.batch_step, b.address, *typed, right[1], b.batch_step),
        *(one if adding else zero, out.address, *typed, leading, out.batch_step, count, *tail),
    )
    gpu.issue(functools.partial(_handle_of(gpu).multiply, name, arguments, rounding == "tf32"))
    return True
