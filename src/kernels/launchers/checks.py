"""Checks of an array's values that are kernels, so that a trace or a GPU can repeat them."""

import functools
import struct

import numpy as np

from ..arrays.array import Array
from ..arrays.launch import Kernel
from .elementwise import cast, contiguous


@functools.cache
def _kernel(demand: str) -> Kernel:
    def explain(name: str, bits: int, *_: int) -> Exception:
        (value,) = struct.unpack("d", struct.pack("q", bits))
        return ValueError(f"{name}: {demand}, not {value}")

    return Kernel("any_dtype_checks", "within", explain=explain)


def check_range(x: Array, low: float, high: float, name: str, demand: str) -> Array:
    """`x` itself. If an element is NaN or not from `low` to `high`, the error states the demand."""
    _kernel(demand)(contiguous(cast(x, np.float64)), low=low, high=high, op_name=name)
    return x
