"""One layer and direction of an LSTM or a GRU, on arrays of (batch, length, features).

An LSTM is told from a GRU by having a cell state. A GPU shares these launchers, and passes its own
`project` and `run_steps`. Only they read `precision`, which on the CPU is whether autocast is on.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays.array import BFLOAT16_BITS, Array, empty
from ..arrays.launch import Kernel
from . import microkernels
from .elementwise import contiguous, copy, full, writable
from .microkernels import Microkernel
from .products import linear

_RECUR = Kernel("recurrent", "recur", takes_bfloat16=True)
_RECUR_GRAD = Kernel("recurrent", "recur_grad", takes_bfloat16=True)


def _dense(x: Array | None) -> Array | None:
    return None if x is None else contiguous(x)


def _state(given: Array | None, like: Array) -> Array:
    """A dense copy for the kernel to update, or zeros."""
    if given is None:
        return full(like.shape, 0, like.dtype)
    return copy(given, empty(like.shape, like.dtype))


def _microkernel(autocast: bool, out: Array) -> Microkernel:
    """The weight is packed once for all steps, but each step has only a row for each sequence."""
    batch, length, units = out.shape
    return microkernels.choose(out.dtype, autocast and batch > 3, batch * length, 3 * units, units)


def _workspaces(kernel: Microkernel, out: Array, depth: int, gates: int) -> tuple[Array, Array]:
    """Room for the packed weight, and for two steps' rows in the precision that they are read in.

    A spare cache line keeps those rows from falling on the same sets of the cache.
    """
    batch, _, units = out.shape
    dtype = BFLOAT16_BITS if kernel.rounds else out.dtype
    line = 64 // dtype.itemsize
    return (
        empty((gates, kernel.packed_bytes(depth, units)), np.uint8),
        empty((2, batch, depth + -depth % line + line), dtype),
    )


def _run_steps(*arrays: Any, reverse: bool, precision: bool) -> None:
    gates, memory, out, hidden, cell, weight, bias, lengths = arrays
    kernel, units = _microkernel(precision, out), out.shape[2]
    spaces = _workspaces(kernel, out, units, gates.shape[2] // units)
    operands = gates, memory, out, weight, lengths, hidden, cell, *spaces, bias
    _RECUR(*operands, reverse=reverse, microkernel=kernel.address)


def _run_steps_back(*arguments: Any) -> None:
    *arrays, reverse, autocast = arguments
    *results, by_hidden, by_cell, gates, memory, out, g, hidden, cell, lengths, weight = arrays
    kernel = _microkernel(autocast, out)
    spaces = _workspaces(kernel, out, gates.shape[2], 1)
    operands = gates, memory, out, weight, lengths, by_hidden, by_cell, *spaces, g, hidden, cell
    _RECUR_GRAD(*operands, *results, reverse=reverse, microkernel=kernel.address)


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
    project: Callable[..., Array] = linear,
    run_steps: Callable[..., None] = _run_steps,
) -> tuple[Array, ...]:
    """The outputs, what the backward pass needs (the gates and the memory), and the last states."""
    gates = project(contiguous(x), weight_ih, bias_ih, precision) if weight_ih else writable(x)
    out, memory = (empty((*x.shape[:2], hidden.shape[1]), x.dtype) for _ in range(2))
    state = _state(hidden, hidden), cell and _state(cell, cell)
    if hidden.shape[0]:
        arrays = gates, memory, out, *state, weight_hh, _dense(bias_hh), _dense(lengths)
        run_steps(*arrays, reverse=reverse, precision=precision)
    return out, gates, memory, *filter(None, state)


def recur_grad(
    *inputs: Any, run_steps: Callable[..., None] = _run_steps_back, **named: Any
) -> tuple[Array, ...]:
    """The state before each step, and then the gradients of both projections and first states.

    After the saved results and the upstream gradients come the arguments of `recur`. Of those it
    does not read `x`, its weight or the biases, which only the op's decomposition needs.
    """
    gates, memory, out, g, g_hidden, g_cell = inputs[:6]
    _, _, weight_hh, _, _, hidden, cell, lengths, *attrs = inputs[6:]
    slopes = writable(gates) if gates.donated and gates.contiguous else None
    slopes = slopes or empty(gates.shape, gates.dtype)
    hidden_slopes = None if cell else empty(gates.shape, gates.dtype)
    previous = empty(out.shape, out.dtype)
    by_state = _state(g_hidden, hidden), cell and _state(g_cell, cell)
    if hidden.shape[0]:
        read = map(_dense, (gates, memory, out, g, hidden, cell, lengths))
        run_steps(slopes, hidden_slopes, previous, *by_state, *read, weight_hh, *attrs, **named)
    return previous, slopes, hidden_slopes or slopes, *filter(None, by_state)
