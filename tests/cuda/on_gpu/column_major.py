"""A stand-in for cuBLAS that follows its column-major definition, and checks its rules."""

import ctypes
from typing import NamedTuple

import ml_dtypes
import numpy as np

from hotgrad.kernels.cuda.runtime import driver

DTYPES = {0: np.dtype("float32"), 1: np.dtype("float64"), 14: np.dtype(ml_dtypes.bfloat16)}
# By the types of the factors, of the result and of the arithmetic. cuBLAS has no other mixture.
PRECISIONS = {
    (0, 0, 0, 68): "float32",
    (0, 0, 0, 77): "tf32",
    (1, 1, 1, 70): "float64",
    (14, 14, 0, 68): "bfloat16",
    (14, 14, 14, 68): "bfloat16",
}


class Call(NamedTuple):
    precision: str
    sizes: tuple
    is_aligned: bool


def matrix(rows, columns, address, dtype, leading, batch_step, batch):
    """A view, which NumPy refuses to make if it leaves its allocation."""
    from hotgrad.kernels.cuda.simulator.threads import memory

    assert leading >= max(rows, 1)
    (block, offset), size = memory.find(address), DTYPES[dtype].itemsize
    offset += batch * batch_step * size
    return np.ndarray((rows, columns), DTYPES[dtype], block, offset, (size, size * leading))


class ColumnMajor:
    def __init__(self):
        self.calls, self.handles = [], []

    def cublasCreate_v2(self, handle):
        ctypes.c_uint64.from_address(handle).value = len(self.handles) + 1
        self.handles.append({})

    def cublasSetStream_v2(self, handle, stream):
        self.handles[handle - 1].update(stream=stream, workspace=None)

    def cublasSetWorkspace_v2(self, handle, address, nbytes):
        assert address not in [each["workspace"] for each in self.handles]
        self.handles[handle - 1]["workspace"] = address

    def cublasSetMathMode(self, handle, mode):
        self.handles[handle - 1]["mode"] = mode

    def cublasGemmStridedBatchedEx(self, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, algorithm) = (
            rest[:4],
            rest[4:8],
            rest[8],
            rest[9:13],
            rest[13:],
        )
        own, precision = self.handles[handle - 1], PRECISIONS.get((a[1], b[1], c[1], compute))
        if not (precision and own["workspace"] and own["mode"] == 16 and algorithm == -1):
            return 15  # not supported
        real = ctypes.c_double if precision == "float64" else ctypes.c_float
        alpha, beta = real.from_address(alpha).value, real.from_address(beta).value
        numbers = m, n, k, *(number for x in (a, b, c) for number in (x[0] // 2, *x[2:]))
        self.calls.append(Call(precision, (m, n, k), not any(x % 8 for x in numbers)))

        def multiply():
            for at in range(count):
                left = matrix(k, m, *a, at).T if flip_a else matrix(m, k, *a, at)
                right = matrix(n, k, *b, at).T if flip_b else matrix(k, n, *b, at)
                out, product = matrix(m, n, *c, at), left.astype(real) @ right.astype(real)
                out[...] = alpha * product + (beta * out.astype(real) if beta else 0)

        driver.load().library.enqueue(own["stream"], multiply)
        return 0
