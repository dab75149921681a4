"""The rules for recurrent layers, and for their cells, which take one step."""

import functools
from collections.abc import Callable

from .... import ops
from ....core.tensor import Tensor
from ....ops.nn.recurrent import Activation, Inputs, State, recur, recur_without_gates, step_cell
from ..aten_rules import require, rule


def _layers(
    run: Callable[[Inputs, bool], tuple[Tensor, State]],
    x: Tensor,
    start: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """An LSTM's state is a pair. The weights come layer by layer, and direction by direction."""
    starts, count = start if isinstance(start, list) else [start], 4 if has_biases else 2
    require(len(weights) == layers * (1 + bidirectional) * count, "projections")
    x, ends = x if batch_first else x.swapaxes(0, 1), list[State]()
    for layer in range(layers):
        x, outputs = ops.dropout(x, dropout, training=bool(training and layer)), []
        for reverse in (False, True)[: 1 + bidirectional]:
            own = [*weights[len(ends) * count :][:count], None, None][:4]
            state = [*(each[len(ends)] for each in starts), None][:2]
            output, end = run(Inputs._make([x, *own, *state, None]), reverse)
            outputs.append(output)
            ends.append(end)
        x = ops.concat(outputs, -1) if bidirectional else outputs[0]
    return [x if batch_first else x.swapaxes(0, 1), *map(ops.stack, zip(*ends, strict=True))]


def _projections(x: Tensor, state: State, gates: int, *weights: Tensor | None) -> list[Tensor]:
    """What a cell's input and its hidden state each give its gates."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    assert weight_ih is not None
    assert weight_hh is not None
    require(x.ndim == 2 and len({each.shape for each in state}) == 1, "these shapes")
    both = [ops.linear(x, weight_ih, bias_ih), ops.linear(state[0], weight_hh, bias_hh)]
    require({y.shape for y in both} == {(len(x), gates * state[0].shape[-1])}, "these shapes")
    return both


def _plain_cell(activation: Activation, x: Tensor, hidden: Tensor, *weights: Tensor) -> Tensor:
    return activation(ops.add(*_projections(x, (hidden,), 1, *weights)))


@rule("lstm_cell", "result")
def _lstm_cell(x: Tensor, state: list[Tensor], *weights: Tensor | None) -> list[Tensor]:
    from_input, from_hidden = _projections(x, tuple(state), 4, *weights)
    return list(step_cell(from_input, from_hidden, tuple(state)))


@rule("gru_cell", "result")
def _gru_cell(x: Tensor, hidden: Tensor, *weights: Tensor | None) -> Tensor:
    from_input, from_hidden = _projections(x, (hidden,), 3, *weights)
    return step_cell(from_input, from_hidden, (hidden,))[0]


rule("lstm.input gru.input", "result")(functools.partial(_layers, functools.partial(recur, "rnn")))
for _name in "tanh", "relu":
    _steps = functools.partial(recur_without_gates, "rnn", getattr(ops, _name))
    rule(f"rnn_{_name}.input", "result")(functools.partial(_layers, _steps))
    rule(f"rnn_{_name}_cell", "result")(functools.partial(_plain_cell, getattr(ops, _name)))
