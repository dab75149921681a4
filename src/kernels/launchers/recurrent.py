"""One layer and direction of an LSTM or a GRU, on arrays of (batch, length, features).

An LSTM is told from a GRU by having a cell state.
"""

from ..arrays.array import Array, empty, scalar
from ..arrays.launch import Kernel
from .bfloat16_products import serial_tile
from .elementwise import contiguous, copy, full, writable
from .products import linear

_RECUR, _RECUR_GRAD = Kernel("recurrent", "recur"), Kernel("recurrent", "recur_grad")
_MOST_LANES = 16  # of a vector, on any target
# The last operand under autocast. The CPU goes by its `tile`, which says nothing about a GPU.
_MAY_ROUND = scalar(True, bool)


def _dense(x: Array | None) -> Array | None:
    return None if x is None else contiguous(x)


def _state(given: Array | None, like: Array) -> Array:
    """A dense copy for the kernel to update, or zeros."""
    if given is None:
        return full(like.shape, 0, like.dtype)
    return copy(given, empty(like.shape, like.dtype))


def _whole_vectors(count: int) -> int:
    return -(-count // _MOST_LANES) * _MOST_LANES


def _workspaces(weight: Array, batch: int, depth: int) -> tuple[Array, Array]:
    """Room for the packed weight, and for two steps' rows.

    A spare vector keeps those rows from falling on the same sets of the cache.
    """
    projections, hidden = weight.shape
    return (
        empty((projections, _whole_vectors(hidden)), weight.dtype),
        empty((2, batch, _whole_vectors(depth) + _MOST_LANES), weight.dtype),
    )


def _tile(autocast: bool, out: Array) -> int:
    """The weight is packed once for all steps. The tile has six rows, however few are used."""
    batch, length, units = out.shape
    return serial_tile(autocast and batch > 3, batch * length, 3 * units, units)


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
    autocast: bool,
) -> tuple[Array, ...]:
    """The outputs, what the backward pass needs (the gates and the memory), and the last states."""
    batch, units = hidden.shape
    if weight_ih is None:
        gates = writable(x)
    else:
        gates = linear(contiguous(x), weight_ih, bias_ih, autocast)
    out, memory = (empty((*x.shape[:2], units), x.dtype) for _ in range(2))
    last_hidden, last_cell = _state(hidden, hidden), cell and _state(cell, cell)
    if batch:
        _RECUR(
            *(gates, memory, out, weight_hh, _dense(lengths), last_hidden, last_cell),
            *(*_workspaces(weight_hh, batch, units), _dense(bias_hh)),
            _MAY_ROUND if autocast else None,
            reverse=reverse,
            tile=_tile(autocast, out),
        )
    return out, gates, memory, last_hidden, *([last_cell] if last_cell else [])


def recur_grad(
    gates: Array,
    memory: Array,
    out: Array,
    g: Array | None,
    g_hidden: Array | None,
    g_cell: Array | None,
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None,
    bias_hh: Array | None,
    hidden: Array,
    cell: Array | None,
    lengths: Array | None,
    reverse: bool,
    autocast: bool,
) -> tuple[Array, ...]:
    """The state before each step, and then the gradients of both projections and first states.

    It does not read `x`, its weight or the biases, which only the op's decomposition needs.
    """
    batch = hidden.shape[0]
    slopes = writable(gates) if gates.donated and gates.contiguous else None
    slopes = slopes or empty(gates.shape, gates.dtype)
    hidden_slopes = None if cell else empty(gates.shape, gates.dtype)
    previous = empty(out.shape, out.dtype)
    by_hidden, by_cell = _state(g_hidden, hidden), cell and _state(g_cell, cell)
    if batch:
        _RECUR_GRAD(
            *(*map(_dense, (gates, memory, out)), weight_hh, _dense(lengths), by_hidden, by_cell),
            *_workspaces(weight_hh, batch, gates.shape[2]),
            *(*map(_dense, (g, hidden, cell)), slopes, hidden_slopes, previous),
            _MAY_ROUND if autocast else None,
            reverse=reverse,
            tile=_tile(autocast, out),
        )
    return previous, slopes, hidden_slopes or slopes, by_hidden, *([by_cell] if by_cell else [])
