"""LSTM and GRU layers."""

from __future__ import annotations

from .. import ops
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ._common import (
    check_batch_first,
    check_probability,
    check_sizes,
    like_weights,
    uniform_weights,
)
from ._module import Module

_State = tuple[Tensor, ...]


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

    def _cell(self, from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
        """The next state, with the output first, from the two projections for the gates."""
        raise NotImplementedError

    def _run(self, x: TensorLike, given: tuple[TensorLike | None, ...]) -> tuple[Tensor, _State]:
        x = like_weights(x, self.weight_ih_l0)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or x.shape[-2] == 0:
            raise ValueError(
                f"{type(self).__name__}: expected (batch, length, {self.input_size}) with at "
                f"least one step, got shape {x.shape}"
            )
        starts = zip(*(ops.unstack(self._start(each, x)) for each in given), strict=True)
        ends = []
        x = ops.swapaxes(x, 0, -2)  # time first, so that each step reads one block of memory
        for layer in range(self.num_layers):
            if layer:
                x = ops.dropout(x, self.dropout, training=self.training)
            outputs = []
            for direction in self._directions:
                output, end = self._scan(x, next(starts), f"_l{layer}{direction}", bool(direction))
                outputs.append(output)
                ends.append(end)
            x = ops.concat(outputs, axis=-1) if self.bidirectional else outputs[0]
        return ops.swapaxes(x, 0, -2), tuple(ops.stack(each) for each in zip(*ends, strict=True))

    def _start(self, given: TensorLike | None, x: Tensor) -> Tensor:
        shape = (self.num_layers * len(self._directions), *x.shape[:-2], self.hidden_size)
        if given is None:
            return ops.zeros(shape, dtype=x.dtype, device=self.weight_ih_l0.device)
        state = like_weights(given, self.weight_ih_l0)
        if state.shape != shape:
            raise ValueError(
                f"{type(self).__name__}: the state has shape {state.shape}, expected {shape}"
            )
        return state

    def _scan(self, x: Tensor, state: _State, suffix: str, reverse: bool) -> tuple[Tensor, _State]:
        weight_ih, weight_hh = (getattr(self, f"weight_{part}{suffix}") for part in ("ih", "hh"))
        bias_ih, bias_hh = (getattr(self, f"bias_{part}{suffix}", None) for part in ("ih", "hh"))
        order = -1 if reverse else 1
        outputs = []
        for from_input in ops.unstack(ops.linear(x, weight_ih, bias_ih))[::order]:
            state = self._cell(from_input, ops.linear(state[0], weight_hh, bias_hh), state)
            outputs.append(state[0])
        return ops.stack(outputs[::order]), state


class LSTM(_Recurrent):
    """Long short-term memory. Weights hold the input, forget, cell and output gates in turn."""

    _gates = 4

    def forward(
        self, x: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Map (batch, length, input_size), or one sequence, to `(output, (h, c))`.

        `h` and `c`, here and in `hx`, are (layers * directions, batch, hidden_size).
        """
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"LSTM: the state must be a pair (h, c), got {type(hx).__name__}")
        output, (hidden, cell) = self._run(x, (None, None) if hx is None else tuple(hx))
        return output, (hidden, cell)

    def _cell(self, from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
        admit, forget, candidate, emit = ops.split(from_input + from_hidden, 4, axis=-1)
        cell = ops.sigmoid(forget) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
        return ops.sigmoid(emit) * ops.tanh(cell), cell


class GRU(_Recurrent):
    """Gated recurrent units. Weights hold the reset, update and candidate gates in turn."""

    _gates = 3

    def forward(self, x: TensorLike, hx: TensorLike | None = None) -> tuple[Tensor, Tensor]:
        """Map (batch, length, input_size), or one sequence, to `(output, h)`.

        `h` and `hx` are (layers * directions, batch, hidden_size).
        """
        output, (hidden,) = self._run(x, (hx,))
        return output, hidden

    def _cell(self, from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
        reset_x, update_x, candidate_x = ops.split(from_input, 3, axis=-1)
        reset_h, update_h, candidate_h = ops.split(from_hidden, 3, axis=-1)
        candidate = ops.tanh(candidate_x + ops.sigmoid(reset_x + reset_h) * candidate_h)
        return (candidate + ops.sigmoid(update_x + update_h) * (state[0] - candidate),)
