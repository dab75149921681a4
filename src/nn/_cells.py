"""Recurrent cells, which take one step."""

from __future__ import annotations

from .. import ops
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ..ops.nn.recurrent import State, step_cell
from ..ops.precision import widened
from ._common import check_sizes, like_weights, uniform_weights
from ._module import Module
from ._recurrent import first_state, state_pair


class _Cell(Module):
    _gates: int

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        check_sizes(self, input_size=input_size, hidden_size=hidden_size)
        self.input_size = input_size
        self.hidden_size = hidden_size
        rows = self._gates * hidden_size
        self.weight_ih = uniform_weights((rows, input_size), hidden_size)
        self.weight_hh = uniform_weights((rows, hidden_size), hidden_size)
        self.bias_ih = uniform_weights((rows,), hidden_size) if bias else None
        self.bias_hh = uniform_weights((rows,), hidden_size) if bias else None

    def _step(self, x: TensorLike, given: tuple[TensorLike | None, ...]) -> State:
        x = like_weights(x, self.weight_ih)
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: expected (batch, {self.input_size}), got shape {x.shape}"
            )
        shape = (*x.shape[:-1], self.hidden_size)
        state = [first_state(self, each, shape, self.weight_ih) for each in given]
        from_input = widened(ops.linear(x, self.weight_ih, self.bias_ih))
        from_hidden = widened(ops.linear(state[0], self.weight_hh, self.bias_hh))
        after = step_cell(from_input, from_hidden, tuple(state))
        return tuple(like_weights(each, self.weight_ih) for each in after)


class LSTMCell(_Cell):
    """One step of an `LSTM`."""

    _gates = 4

    def forward(
        self, x: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map (batch, input_size), or one sample, and `(h, c)` to the next `(h, c)`.

        Both are (batch, hidden_size), and start at zero without `hx`.
        """
        hidden, cell = self._step(x, state_pair(self, hx))
        return hidden, cell


class GRUCell(_Cell):
    """One step of a `GRU`."""

    _gates = 3

    def forward(self, x: TensorLike, hx: TensorLike | None = None) -> Tensor:
        """Map (batch, input_size), or one sample, and the state to the next state.

        It is (batch, hidden_size), and starts at zero without `hx`.
        """
        return self._step(x, (hx,))[0]
