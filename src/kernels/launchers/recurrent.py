"""One layer and direction of an LSTM or a GRU, on arrays of (batch, length, features).

An LSTM is told from a GRU by having a cell state. A GPU shares these launchers, and passes its own
`product` and `run_steps`. Only they read `precision`, which on the CPU is whether autocast is on.

The weights and any sequence but the memory may be bfloat16. Keywords give the dtypes of
those that are made. Only the backward pass can read bfloat16 gates: see `saved_sigmoid`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..arrays.array import BFLOAT16_BITS, Array, empty, is_bfloat16
from ..arrays.launch import Kernel
from . import microkernels
from .elementwise import contiguous, copy, full, writable
from .microkernels import Microkernel
from .products import fused_product
from .reductions import total

_RECUR = Kernel("recurrent", "recur", takes_bfloat16=True)
_RECUR_GRAD = Kernel("recurrent", "recur_grad", takes_bfloat16=True)


def _dense(x: Array | None) -> Array | None:
    return None if x is None else contiguous(x)


def _state(given: Array | None, like: Array) -> Array:
    """A dense copy for the kernel to update, or zeros."""
    if given is None:
        return full(like.shape, 0, like.dtype)
    return copy(given, empty(like.shape, like.dtype))


def _microkernel(autocast: bool, memory: Array) -> Microkernel:
    """The weight is packed once for all steps, but each step has only a row for each sequence."""
    batch, length, units = memory.shape
    may_round = autocast and batch > 3
    return microkernels.choose(memory.dtype, may_round, batch * length, 3 * units, units)


def _workspaces(kernel: Microkernel, memory: Array, depth: int, gates: int) -> tuple[Array, Array]:
    """Room for the packed weight, and for two steps' rows in the precision that they are read in.

    A spare cache line keeps those rows from falling on the same sets of the cache.
    """
    batch, _, units = memory.shape
    dtype = BFLOAT16_BITS if kernel.rounds else memory.dtype
    line = 64 // dtype.itemsize
    return (
        empty((gates, kernel.packed_bytes(depth, units)), np.uint8),
        empty((2, batch, depth + -depth % line + line), dtype),
    )


def _run_steps(*arrays: Any, reverse: bool, precision: bool) -> None:
    gates, memory, out, hidden, cell, weight, bias, lengths = arrays
    kernel, units = _microkernel(precision, memory), out.shape[2]
    spaces = _workspaces(kernel, memory, units, gates.shape[2] // units)
    operands = gates, memory, out, weight, lengths, hidden, cell, *spaces, bias
    _RECUR(*operands, reverse=reverse, microkernel=kernel.address)


def _run_steps_back(*arguments: Any) -> list[Array]:
    """It returns the sum of each of the slopes that it is given to fill."""
    *arrays, reverse, autocast = arguments
    *results, by_hidden, by_cell, gates, memory, out, g, hidden, cell, lengths, weight = arrays
    kernel = _microkernel(autocast, memory)
    spaces = _workspaces(kernel, memory, gates.shape[2], 1)
    operands = gates, memory, out, weight, lengths, by_hidden, by_cell, *spaces, g, hidden, cell
    sums = [x and empty((x.shape[0], x.shape[2]), memory.dtype) for x in results[:2]]
    _RECUR_GRAD(*operands, *results, *sums, reverse=reverse, microkernel=kernel.address)
    return [total(x, (0,), False) for x in sums if x]


def recur(
    x: Array,
    weight_ih: Array | None,
    weight_hh: Array,
    bias_ih: Array | None,
    bias_hh: Array | None,
    hidden: Array,
    cell: Array | None,
    lengths: Array | None,
    reverse: bool,
    precision: Any,
    product: Callable[..., Array] = fused_product,
    run_steps: Callable[..., None] = _run_steps,
    dtype: DTypeLike | None = None,
    gates_dtype: DTypeLike | None = None,
) -> tuple[Array, ...]:
    """The outputs, what the backward pass needs (the gates and the memory), and the last states."""
    gates_dtype = hidden.dtype if gates_dtype is None else gates_dtype
    if weight_ih is None:
        is_alike = is_bfloat16(gates_dtype) == is_bfloat16(x.dtype)
        gates = writable(x) if is_alike else copy(x, empty(x.shape, gates_dtype))
    else:
        factors = bias_ih, contiguous(x), weight_ih, None
        gates = product(*factors, False, True, False, False, precision, gates_dtype)
    shape = *x.shape[:2], hidden.shape[1]
    out, memory = empty(shape, hidden.dtype if dtype is None else dtype), empty(shape, hidden.dtype)
    state = _state(hidden, hidden), cell and _state(cell, cell)
    if hidden.shape[0]:
        arrays = gates, memory, out, *state, weight_hh, _dense(bias_hh), _dense(lengths)
        run_steps(*arrays, reverse=reverse, precision=precision)
    return out, gates, memory, *filter(None, state)


def recur_grad(
    *inputs: Any,
    run_steps: Callable[..., list[Array]] = _run_steps_back,
    dtype: DTypeLike | None = None,
    previous_dtype: DTypeLike | None = None,
    **named: Any,
) -> tuple[Array, ...]:
    """The state before each step, and the gradients of both projections, biases and first states.

    After the saved results and the upstream gradients come the arguments of `recur`. Of those it
    does not read `x`, its weight or the biases, which only the op's decomposition needs.
    """
    gates, memory, out, g, g_hidden, g_cell = inputs[:6]
    _, _, weight_hh, _, _, hidden, cell, lengths, *attrs = inputs[6:]
    dtype, previous_dtype = (hidden.dtype if x is None else x for x in (dtype, previous_dtype))
    reuses = gates.donated and gates.contiguous and is_bfloat16(gates.dtype) == is_bfloat16(dtype)
    slopes = writable(gates) if reuses else empty(gates.shape, dtype)
    hidden_slopes = None if cell else empty(gates.shape, dtype)
    previous = empty(out.shape, previous_dtype)
    by_state = _state(g_hidden, hidden), cell and _state(g_cell, cell)
    if hidden.shape[0]:
        read = map(_dense, (gates, memory, out, g, hidden, cell, lengths))
        results = slopes, hidden_slopes, previous, *by_state
        sums = run_steps(*results, *read, weight_hh, *attrs, **named)
    else:
        sums = [full(gates.shape[2:], 0, hidden.dtype)]
    return previous, slopes, hidden_slopes or slopes, sums[0], sums[-1], *filter(None, by_state)
