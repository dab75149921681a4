"""Comparing a plan with our own kernels, since cuDNN has given wrong answers with no error."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays.array import BFLOAT16_BITS, Array, from_numpy, is_bfloat16
from ...arrays.planning import planned
from ..runtime.cache import cache_home, remembered
from ..runtime.commands import Fill
from ..runtime.costs import Work
from ..runtime.gpu import Gpu
from . import library
from .plans import Layout, Problem

# Of the errors' largest and of their norm, each as a share of the same of the values.
_TOLERANCES = {"bfloat16": 2e-2, "tf32": 3e-3, "float32": 1e-4}
# Operands repeat after so many elements. It is a prime, so that no two rows or channels are alike.
PERIOD = 262_139
_PIECE = 1 << 22  # the elements that the host compares at a time
_NAN = 0xFFFF  # in both dtypes

Values = NDArray[np.float32]


class Reference(NamedTuple):
    """Our own kernels for a problem."""

    # (gpu, *results, *operands). It goes first, so it may make operands that follow from others.
    run: Callable[..., None]
    # (the operand's place, standard normal values) -> the values that it is to repeat
    sample: Callable[[int, Values], Values] = lambda place, noise: noise


def _new(x: Layout) -> Array:
    return planned(x.shape, BFLOAT16_BITS if x.in_bfloat16 else np.float32, x.strides)


def _fill(gpu: Gpu, x: Array, values: Values) -> None:
    words = values.view(np.uint16)[1::2].copy() if is_bfloat16(x.dtype) else values
    block = words.view(np.uint8)
    for at in range(0, x.storage.nbytes, block.size):
        gpu.write(gpu.address(x) + at, from_numpy(block[: x.storage.nbytes - at]))


def _piece(gpu: Gpu, x: Array, first: int) -> Values:
    """This is not the user's read, so it leaves the faults of earlier ops for that."""
    size = x.dtype.itemsize
    bits = np.empty(min(_PIECE, x.size - first), f"u{size}")
    gpu.driver.call("cuMemcpyDtoH_v2", bits.ctypes.data, gpu.address(x) + first * size, bits.nbytes)
    return (bits.astype(np.uint32) << 32 - 8 * size).view(np.float32)


def _error(gpu: Gpu, actual: Array, expected: Array) -> float:
    """For dense arrays of one layout. It is NaN if a value is."""
    tops, squares = np.zeros(2), np.zeros(2)
    with np.errstate(all="ignore"):
        for first in range(0, actual.size, _PIECE):
            wanted = _piece(gpu, expected, first)
            both = _piece(gpu, actual, first) - wanted, wanted
            tops = np.maximum(tops, [np.abs(x).max() for x in both])
            squares += [np.square(x).sum() for x in both]
        shares = tops[0] / tops[1], np.sqrt(squares[0] / squares[1])
    return float(np.max(shares)) if tops[0] else 0.0


def _errors(
    gpu: Gpu, problem: Problem, by_cudnn: Callable[..., None], own: Reference
) -> list[float]:
    generator, operands = np.random.default_rng(0), list(map(_new, problem.operands))
    actual, expected = ([_new(x) for x in problem.results] for _ in range(2))
    with gpu.unrecorded():
        for place, x in enumerate(operands):
            _fill(gpu, x, own.sample(place, generator.standard_normal(PERIOD, np.float32)))
        for x in actual + expected:
            gpu.issue(Fill(gpu.address(x), _NAN, x.storage.nbytes // 2), Work("fill", 0))
        own.run(gpu, *expected, *operands)
        by_cudnn(*actual, *operands)
    gpu.wait()
    return [_error(gpu, *pair) for pair in zip(actual, expected, strict=True)]


def _verdict(gpu: Gpu, problem: Problem, *runs: Any) -> str:
    error = np.max(_errors(gpu, problem, *runs))
    gpu.pool.empty()
    if error <= _TOLERANCES[problem.precision]:
        return ""
    return f"its results differ from those of hotgrad's kernels, by {error:.2g} of their size"


def _path(gpu: Gpu, problem: Problem) -> Path:
    cudnn = library.frontend()
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = cudnn.__version__, cudnn.backend_version(), sources
    key = repr((problem, versions, gpu.capability, gpu.processors, gpu.shared_bytes))
    return cache_home() / "cudnn" / hashlib.sha256(key.encode()).hexdigest()


def fault_of(gpu: Gpu, problem: Problem, by_cudnn: Callable[..., None], own: Reference) -> str:
    """What is wrong with a plan, if anything. `by_cudnn(*results, *operands)` issues it."""
    try:
        return remembered(_path(gpu, problem), lambda: _verdict(gpu, problem, by_cudnn, own))
    except (MemoryError, RuntimeError) as error:  # which another process may not meet
        return f"its check failed ({error})"
