"""Recurrent layers, over whole sequences."""

from __future__ import annotations

from .. import ops
from ..core.promotion import as_tensor
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..ops.math.logic import CHECK_RANGE
from ..ops.nn.recurrent import Inputs, State, recur, recur_without_gates
from ._common import (
    check_batch_first,
    check_probability,
    check_sizes,
    like_weights,
    uniform_weights,
)
from ._module import Module

_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def first_state(
    layer: Module, given: TensorLike | None, shape: tuple[int, ...], weight: Variable
) -> Tensor:
    """One part of the state that a layer or a cell was given, or else zeros."""
    if given is None:
        return ops.zeros(shape, dtype=weight.dtype, device=weight.device)
    state = like_weights(given, weight)
    if state.shape != shape:
        raise ValueError(
            f"{type(layer).__name__}: the state has shape {state.shape}, expected {shape}"
        )
    return state


def state_pair(
    layer: Module, hx: tuple[TensorLike, TensorLike] | None
) -> tuple[TensorLike | None, ...]:
    """An LSTM's hidden and cell state, as they were given."""
    if hx is None:
        return None, None
    if not (isinstance(hx, tuple | list) and len(hx) == 2):
        raise TypeError(
            f"{type(layer).__name__}: the state must be a pair (h, c), got {type(hx).__name__}"
        )
    return tuple(hx)


class _Recurrent(Module):
    _gates: int
    weight_ih_l0: Variable

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        check_sizes(self, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        if num_layers > 2**31:
            raise MemoryError(f"{type(self).__name__}: cannot make {num_layers} layers")
        check_batch_first(self, batch_first)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.dropout = check_probability(self, "dropout", dropout)
        self.bidirectional = bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        rows = self._gates * hidden_size
        for layer in range(num_layers):
            width = hidden_size * len(self._directions) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, width),
                "weight_hh": (rows, hidden_size),
            }
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            for direction in self._directions:
                for name, shape in shapes.items():
                    setattr(
                        self, f"{name}_l{layer}{direction}", uniform_weights(shape, hidden_size)
                    )

    def _run(
        self, x: TensorLike, given: tuple[TensorLike | None, ...], lengths: TensorLike | None
    ) -> tuple[Tensor, State]:
        x = like_weights(x, self.weight_ih_l0)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or x.shape[-2] == 0:
            raise ValueError(
                f"{type(self).__name__}: expected (batch, length, {self.input_size}) with at "
                f"least one step, got shape {x.shape}"
            )
        first = [self._start(each, x) for each in given]
        counts = None if lengths is None else self._checked_lengths(lengths, x)
        if x.ndim == 3:
            return self._run_batch(x, first, counts)
        output, last = self._run_batch(x[None], [each[:, None] for each in first], counts)
        return output[0], tuple(each[:, 0] for each in last)

    def _run_batch(
        self, x: Tensor, first: list[Tensor], lengths: Tensor | None
    ) -> tuple[Tensor, State]:
        if lengths is not None:  # a NaN in the padding must not reach the weights' gradients
            steps = ops.arange(x.shape[1], device=lengths.device)
            x = ops.where((steps < lengths[:, None])[..., None], x, 0)
        starts, ends = zip(*map(ops.unstack, first), strict=True), []
        for layer in range(self.num_layers):
            if layer:
                x = ops.dropout(x, self.dropout, training=self.training)
            outputs = []
            for direction in self._directions:
                weights = [getattr(self, f"{name}_l{layer}{direction}", None) for name in _WEIGHTS]
                hidden, cell = (*next(starts), None)[:2]
                inputs = Inputs._make([x, *weights, hidden, cell, lengths])
                output, end = self._recur(inputs, reverse=bool(direction))
                outputs.append(output)
                ends.append(end)
            x = ops.concat(outputs, axis=-1) if self.bidirectional else outputs[0]
        return x, tuple(ops.stack(each) for each in zip(*ends, strict=True))

    def _recur(self, inputs: Inputs, reverse: bool) -> tuple[Tensor, State]:
        return recur(type(self).__name__, inputs, reverse)

    def _checked_lengths(self, given: TensorLike, x: Tensor) -> Tensor:
        name, lengths = type(self).__name__, as_tensor(type(self).__name__, given)
        if lengths.dtype.kind not in "iu" and lengths.size:
            raise TypeError(f"{name}: lengths must be integers, not {lengths.dtype}")
        if lengths.shape != x.shape[:-2]:
            raise ValueError(
                f"{name}: lengths of shape {lengths.shape} do not fit sequences of shape {x.shape}"
            )
        CHECK_RANGE(lengths, 1, x.shape[-2], name, f"each length must be from 1 to {x.shape[-2]}")
        lengths = lengths.astype("int64")
        return lengths if lengths.ndim else lengths[None]

    def _start(self, given: TensorLike | None, x: Tensor) -> Tensor:
        shape = (self.num_layers * len(self._directions), *x.shape[:-2], self.hidden_size)
        return first_state(self, given, shape, self.weight_ih_l0)


class LSTM(_Recurrent):
    """Long short-term memory. Weights hold the input, forget, cell and output gates in turn."""

    _gates = 4

    def forward(
        self,
        x: TensorLike,
        hx: tuple[TensorLike, TensorLike] | None = None,
        *,
        lengths: TensorLike | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Map (batch, length, input_size), or one sequence, to `(output, (h, c))`.

        `h` and `c`, here and in `hx`, are (layers * directions, batch, hidden_size). With
        `lengths`, each sequence stops after its own number of steps, and later outputs are zero.
        """
        output, (hidden, cell) = self._run(x, state_pair(self, hx), lengths)
        return output, (hidden, cell)


class _WithOneState(_Recurrent):
    def forward(
        self, x: TensorLike, hx: TensorLike | None = None, *, lengths: TensorLike | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map (batch, length, input_size), or one sequence, to `(output, h)`.

        `h` and `hx` are (layers * directions, batch, hidden_size). With `lengths`, each sequence
        stops after its own number of steps, and later outputs are zero.
        """
        output, (hidden,) = self._run(x, (hx,), lengths)
        return output, hidden


class GRU(_WithOneState):
    """Gated recurrent units. Weights hold the reset, update and candidate gates in turn."""

    _gates = 3


class RNN(_WithOneState):
    """A recurrent layer without gates, whose `nonlinearity` is "tanh" or "relu"."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if not isinstance(nonlinearity, str) or nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )
        self.nonlinearity = nonlinearity

    def _recur(self, inputs: Inputs, reverse: bool) -> tuple[Tensor, State]:
        activation = ops.relu if self.nonlinearity == "relu" else ops.tanh
        return recur_without_gates(type(self).__name__, activation, inputs, reverse)
