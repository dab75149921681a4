"""All that a kernel may call. It is compiled for a GPU, or runs as Python in `simulator/`.

Kernels take pointers, int64 and floats, and tuples of int64. A literal such as 0.5 is a float64,
and would widen float32 arithmetic, so kernels write `real(0.5)`.

Any pointer to float32 may be given a bfloat16 array. The kernel is then compiled again for that,
and reads and writes float32 values as before.
"""

from __future__ import annotations

import copy
import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from ..arrays.array import is_bfloat16

try:
    from numba import cuda as cuda
except ImportError as error:
    raise RuntimeError(
        f"'cuda' needs Numba, which cannot be imported ({error}). "
        "Install it with: pip install 'hotgrad[cuda]'"
    ) from error

SIMULATED: bool = hasattr(cuda, "simulator") and cuda.jit is cuda.simulator.jit
WARP = 32

if TYPE_CHECKING or not SIMULATED:
    from . import intrinsics as words
else:
    from .simulator import threads as words

device_function = words.device_function
thread, block, threads, blocks = words.thread, words.block, words.threads, words.blocks
sync_block, fence = words.sync_block, words.fence
shuffle, atomic_add = words.shuffle, words.atomic_add
shared, registers, pointer_at = words.shared, words.registers, words.pointer_at
load4, load8, store_vector = words.load4, words.load8, words.store_vector
prefetch = words.prefetch
bfloat16_at, to_bfloat16 = words.bfloat16_at, words.to_bfloat16
divide, scale_bits = words.divide, words.scale_bits
float_bits, rotate_word = words.float_bits, words.rotate_word
launch_shared, compare_and_swap = words.launch_shared, words.compare_and_swap
maths, rounded, low_word = words.maths, words.rounded, words.low_word


@device_function
def grid_thread() -> int:
    return int(block() * threads() + thread())


@device_function
def grid_threads() -> int:
    return int(blocks() * threads())


@device_function
def offset_of(index: int, shape: Sequence[int], steps: Sequence[int]) -> int:
    """Where the element with a row-major number lies."""
    offset = 0
    for axis in range(len(shape) - 1, 0, -1):
        index, position = divide(index, shape[axis])
        offset += position * steps[axis]
    return int(offset + index * steps[0])


def stored(dtype: DTypeLike) -> str:
    """The name of the type that an array's elements have in a kernel."""
    name = "float32" if is_bfloat16(dtype) else np.dtype(dtype).name
    return "uint8" if name == "bool" else name


class Program:
    """A kernel, and its parameters, spelled as "*float32", "float32", "int64" or "int64[3]".

    With `most_threads`, the compiler keeps to the registers that a block so large can have.
    `least_blocks` is how many must fit on a processor. Without it, it may spill to fit more.
    It `takes_shared_memory` if it calls `launch_shared`.
    """

    name = ""

    def __init__(
        self,
        source: Callable[..., None],
        *parameters: str,
        most_threads: int | None = None,
        least_blocks: int | None = None,
        takes_shared_memory: bool = False,
    ) -> None:
        self.source, self.parameters = source, " ".join(parameters).split()
        self.most_threads, self.takes_shared_memory = most_threads, takes_shared_memory
        self.launch_bounds = (most_threads, least_blocks) if least_blocks else most_threads
        codes = list(map(_struct_code, self.parameters))
        self.packing = struct.Struct("".join(codes))
        # Where each pointer lies among the packed bytes.
        self.pointers = tuple(
            struct.calcsize("".join(codes[:at]) + "0Q") for at, x in enumerate(codes) if x == "Q"
        )


@functools.cache
def with_bfloat16(program: Program, *places: int) -> Program:
    """The same kernel, with pointers to bfloat16 at some places among its parameters."""
    if not places:
        return program
    if any(program.parameters[at] != "*float32" for at in places):
        raise TypeError(f"the kernel {program.name} cannot take bfloat16 at {places}")
    twin = copy.copy(program)
    twin.parameters = ["*bfloat16" if at in places else x for at, x in enumerate(twin.parameters)]
    twin.name = f"{program.name} with bfloat16 at {places}"
    return twin


def _struct_code(parameter: str) -> str:
    if parameter.startswith("*"):
        return "Q"
    name, _, count = parameter.rstrip("]").partition("[")
    return count + {"int64": "q", "float32": "f", "float64": "d"}[name]


def specialised(make: Callable[..., Program]) -> Callable[..., Program]:
    """Make each variant of a kernel once, and name it after its arguments."""

    @functools.cache
    @functools.wraps(make)
    def variant(*arguments: Hashable) -> Program:
        program = make(*arguments)
        program.name = f"{make.__name__}{arguments}"
        return program

    return variant
