"""One layer and direction of a recurrent layer, over sequences of (batch, length, features).

An LSTM's state is its hidden and its cell state, and a GRU's is the first alone. The code that goes
step by step, in simple ops, gives second derivatives and forward mode, and runs on other devices.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...core.dispatch import Op, Partial, is_differentiated
from ...core.op import BY_DECOMPOSITION, WITHOUT_BFLOAT16, Dtypes, in_place, with_activations
from ...core.promotion import promote_optional
from ...core.tensor import Tensor
from ...kernels.arrays.array import DTYPE_NAMES, is_bfloat16
from ...kernels.launchers import recurrent as _recurrent
from ..basic import filled_like
from ..host import is_exporting
from ..linalg.matrix_products import LINEAR, linear
from ..math.logic import where
from ..math.reductions import SUM
from ..math.transcendental import sigmoid, tanh
from ..precision import may_round, narrowed, widened
from ..shape.manipulation import concat, split, stack, unstack

State = tuple[Tensor, ...]
Activation = Callable[[Tensor], Tensor]

# A step or two, as in generating text, does not repay packing a large weight. At this many units,
# packing was measured to cost about as much as the simple ops of one step.
_PACKED_UNITS, _SHORT_STEPS = 256, 2


class Inputs(NamedTuple):
    """What `RECUR` takes. A GRU has no `cell`, and `lengths` are int64."""

    x: Tensor
    weight_ih: Tensor | None  # a trace's plan leaves it out if it has already multiplied `x`
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    hidden: Tensor
    cell: Tensor | None
    lengths: Tensor | None

    @property
    def state(self) -> State:
        return (self.hidden,) if self.cell is None else (self.hidden, self.cell)

    def order(self, reverse: bool) -> range:
        return range(self.x.shape[1])[:: -1 if reverse else 1]

    def is_running(self, step: int) -> Tensor | None:
        """A column that is true for each sequence that reaches this far, or None if all do."""
        return None if self.lengths is None else (self.lengths > step)[:, None]


class _TimeStep(NamedTuple):
    gates: Sequence[Tensor]
    memory: Tensor  # an LSTM's cell state, or what the hidden state gave a GRU's candidate
    state: State


class _Slopes(NamedTuple):
    """The gradients of a step's two projections, and that of its state along all other paths."""

    of_input: Tensor
    of_hidden: Tensor
    of_state: State


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: State) -> _TimeStep:
    admit, forget, candidate, emit = split(from_input + from_hidden, 4, axis=-1)
    admit, forget, candidate, emit = sigmoid(admit), sigmoid(forget), tanh(candidate), sigmoid(emit)
    cell = forget * state[1] + admit * candidate
    return _TimeStep((admit, forget, candidate, emit), cell, (emit * tanh(cell), cell))


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: State) -> _TimeStep:
    reset_x, update_x, candidate_x = split(from_input, 3, axis=-1)
    reset_h, update_h, candidate_h = split(from_hidden, 3, axis=-1)
    reset, update = sigmoid(reset_x + reset_h), sigmoid(update_x + update_h)
    candidate = tanh(candidate_x + reset * candidate_h)
    out = candidate + update * (state[0] - candidate)
    return _TimeStep((reset, update, candidate), candidate_h, (out,))


def step_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The next state of an LSTM or a GRU, from what its two linear layers give the gates."""
    return (_lstm_step if len(state) == 2 else _gru_step)(from_input, from_hidden, state).state


def _sigmoids(*saved: Tensor) -> list[Tensor]:
    """A plan that keeps the gates in bfloat16 has those near one as their distance below it."""
    return [where(gate < 0, gate + 1, gate) for gate in saved]


def _lstm_slopes(g: State, gates: Tensor, memory: Tensor, before: State) -> _Slopes:
    admit, forget, candidate, emit = split(gates, 4, axis=-1)
    admit, forget, emit = _sigmoids(admit, forget, emit)
    squashed = tanh(memory)
    by_cell = g[1] + g[0] * emit * (1 - squashed * squashed)
    parts = [
        by_cell * candidate * admit * (1 - admit),
        by_cell * before[1] * forget * (1 - forget),
        by_cell * admit * (1 - candidate * candidate),
        g[0] * squashed * emit * (1 - emit),
    ]
    slopes = concat(parts, axis=-1)
    return _Slopes(slopes, slopes, (filled_like(g[0], 0), by_cell * forget))


def _gru_slopes(g: State, gates: Tensor, memory: Tensor, before: State) -> _Slopes:
    reset, update, candidate = split(gates, 3, axis=-1)
    reset, update = _sigmoids(reset, update)
    by_candidate = g[0] * (1 - update) * (1 - candidate * candidate)
    by_reset = by_candidate * memory * reset * (1 - reset)
    by_update = g[0] * (before[0] - candidate) * update * (1 - update)
    return _Slopes(
        concat([by_reset, by_update, by_candidate], axis=-1),
        concat([by_reset, by_update, by_candidate * reset], axis=-1),
        (g[0] * update,),
    )


def _or_zero(running: Tensor | None, x: Tensor) -> Tensor:
    return x if running is None else where(running, x, 0)


def _or_else(running: Tensor | None, state: State, other: State) -> State:
    if running is None:
        return state
    return tuple(where(running, *pair) for pair in zip(state, other, strict=True))


def _in_steps(*arguments: object) -> tuple[Tensor, ...]:
    inputs, reverse = Inputs._make(arguments[:-2]), bool(arguments[-2])
    take_step = _gru_step if inputs.cell is None else _lstm_step
    x = widened(inputs.x)
    projected = x if inputs.weight_ih is None else LINEAR(x, inputs.weight_ih, inputs.bias_ih)
    from_input = unstack(projected, axis=1)
    state, results = inputs.state, {}
    for at in inputs.order(reverse):
        from_hidden, running = (
            LINEAR(state[0], inputs.weight_hh, inputs.bias_hh),
            inputs.is_running(at),
        )
        step = take_step(from_input[at], from_hidden, state)
        kept = step.state[0], concat(step.gates, axis=-1), step.memory
        results[at] = [_or_zero(running, each) for each in kept]
        state = _or_else(running, step.state, state)
    return *_stacked(results), *state


def _stacked(results: dict[int, list[Tensor]]) -> list[Tensor]:
    """Sequences, from the list of tensors that each step gave."""
    return [stack(each, axis=1) for each in zip(*map(results.get, sorted(results)), strict=True)]


def _gradients_in_steps(
    gates: Tensor,
    memory: Tensor,
    out: Tensor,
    g: Tensor | None,
    g_hidden: Tensor | None,
    g_cell: Tensor | None,
    *arguments: object,
) -> tuple[Tensor, ...]:
    inputs, reverse = Inputs._make(arguments[:-2]), bool(arguments[-2])
    if any(x is not None and is_differentiated(x) for x in inputs):
        # No derivative passes through the kernel's gates and memory, so they are made again.
        out, gates, memory, *_ = _in_steps(*arguments)
    each_gates, memories, outs = (unstack(x, axis=1) for x in (gates, memory, out))
    state, before = inputs.state, {}
    for at in inputs.order(reverse):
        before[at] = state
        state = _or_else(inputs.is_running(at), (outs[at], memories[at])[: len(state)], state)

    slopes_of = _gru_slopes if inputs.cell is None else _lstm_slopes
    given = zip((g_hidden, g_cell), state, strict=False)
    carried = tuple(filled_like(like, 0) if each is None else each for each, like in given)
    upstream, results = None if g is None else unstack(g, axis=1), {}
    for at in inputs.order(not reverse):
        running, total = inputs.is_running(at), carried
        if upstream is not None:
            total = carried[0] + _or_zero(running, upstream[at]), *carried[1:]
        slopes = slopes_of(total, each_gates[at], memories[at], before[at])
        kept = before[at][0], slopes.of_input, slopes.of_hidden
        results[at] = [_or_zero(running, each) for each in kept]
        by_hidden = slopes.of_state[0] + slopes.of_hidden @ inputs.weight_hh
        carried = _or_else(running, (by_hidden, *slopes.of_state[1:]), carried)
    previous, *both = _stacked(results)
    return previous, *both, *(SUM(each, (0, 1)) for each in both), *carried


def _rule(
    needs: Sequence[bool],
    g: Sequence[Tensor | None],
    out: tuple[Tensor, ...],
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    lengths: Tensor | None,
    reverse: bool,
    autocast: bool,
) -> list[Tensor | Partial | None]:
    inputs = Inputs(x, weight_ih, weight_hh, bias_ih, bias_hh, hidden, cell, lengths)
    wanted = dict(zip(Inputs._fields, needs, strict=True))
    outputs, gates, memory, *_ = out
    g_outputs, _, _, g_hidden, g_cell = (*g, None)[:5]
    previous, slopes, hidden_slopes, by_bias_ih, by_bias_hh, *by_state = _RECUR_GRAD(
        gates, memory, outputs, g_outputs, g_hidden, g_cell, *inputs, reverse, autocast
    )
    if cell is not None:
        hidden_slopes, by_bias_hh = slopes, by_bias_ih
    # What is left are the gradients of two linear layers, each over all the steps at once.
    by_x, by_weight_ih, _ = LINEAR.gradients(
        [wanted["x"], wanted["weight_ih"], False], slopes, None, (x, weight_ih, None), (autocast,)
    )
    _, by_weight_hh, _ = LINEAR.gradients(
        [False, wanted["weight_hh"], False],
        hidden_slopes,
        None,
        (previous, weight_hh, None),
        (autocast,),
    )
    by_biases = [
        by_bias_ih if wanted["bias_ih"] else None,
        by_bias_hh if wanted["bias_hh"] else None,
    ]
    return [by_x, by_weight_ih, by_weight_hh, *by_biases, *[*by_state, None][:2], None]


def _with_narrow_factors(first: int) -> Dtypes:
    """x and both weights, from this input on, may be bfloat16 beside float32 states."""
    (wide,), makes, *_ = WITHOUT_BFLOAT16
    return Dtypes((*[wide] * first, *[frozenset(DTYPE_NAMES)] * 3, wide), makes, mixes=True)


_INPUTS = " ".join(Inputs._fields)
_RECUR_GRAD = Op(
    "recurrent_grad",
    _recurrent.recur_grad,
    f"gates memory out g g_hidden g_cell {_INPUTS}",
    "reverse autocast",
    vjp=BY_DECOMPOSITION,
    decomposition=_gradients_in_steps,
    overwrites=True,
    dtypes=with_activations(
        "gates out g x", factors="x", base=_with_narrow_factors(6), dtype=[1, 2], previous_dtype=[0]
    ),
)
# It gives the outputs, the gates, the memory and the last state. Only its own rule may use the
# gates and the memory.
RECUR = Op(
    "recurrent",
    _recurrent.recur,
    _INPUTS,
    "reverse autocast",
    backward=in_place(_rule),
    decomposition=_in_steps,
    overwrites=True,
    dtypes=with_activations(
        "x", factors="x", base=_with_narrow_factors(0), dtype=[0], gates_dtype=[1]
    ),
)


def _checked(name: str, inputs: Inputs, gates: int) -> Inputs:
    """A layer's weights can be replaced by any others, and the kernel trusts what it is given."""
    features, units = inputs.x.shape[2], inputs.hidden.shape[1]
    rows = gates * units
    shapes = {"weight_ih": (rows, features), "weight_hh": (rows, units)}
    if inputs.weight_ih is None or inputs.weight_hh is None:
        raise TypeError(f"{name}: a weight is None")
    for field, shape in (shapes | {"bias_ih": (rows,), "bias_hh": (rows,)}).items():
        if (given := getattr(inputs, field)) is not None and given.shape != shape:
            raise ValueError(f"{name}: {field} has shape {given.shape}, expected {shape}")
    return Inputs._make([*promote_optional(name, *inputs[:-1]), inputs.lengths])


def recur_without_gates(
    name: str, activation: Activation, inputs: Inputs, reverse: bool
) -> tuple[Tensor, State]:
    """`recur` for a plain RNN, which has no kernel of its own."""
    inputs = _checked(name, inputs, 1)
    dtype = inputs.x.dtype
    assert inputs.weight_ih is not None
    projected = linear(widened(inputs.x), widened(inputs.weight_ih), widened(inputs.bias_ih))
    weight_hh, bias_hh = widened(inputs.weight_hh), widened(inputs.bias_hh)
    from_input, outputs = unstack(projected, axis=1), {}
    state: State = (widened(inputs.hidden),)
    for at in inputs.order(reverse):
        running = inputs.is_running(at)
        hidden = activation(from_input[at] + linear(state[0], weight_hh, bias_hh))
        outputs[at], state = [_or_zero(running, hidden)], _or_else(running, (hidden,), state)
    (output,) = _stacked(outputs)
    return narrowed(output, dtype), (narrowed(state[0], dtype),)


def recur(name: str, inputs: Inputs, reverse: bool) -> tuple[Tensor, State]:
    """The outputs, which are zero beyond each sequence's length, and the last state."""
    inputs = _checked(name, inputs, 3 if inputs.cell is None else 4)
    units = inputs.hidden.shape[1]
    if is_bfloat16(dtype := inputs.x.dtype):
        # The states stay float32 from step to step, and the products may round as autocast's do.
        outputs, _, _, *state = RECUR(*inputs[:3], *map(widened, inputs[3:]), reverse, True)
        return outputs.astype(dtype), tuple(each.astype(dtype) for each in state)
    # An export must have the same ops at every length.
    is_short = not is_exporting() and (
        inputs.x.shape[1] <= min((units // _PACKED_UNITS) ** 2, _SHORT_STEPS)
    )
    outputs, _, _, *state = (_in_steps if is_short else RECUR)(
        *inputs, reverse, may_round(inputs.x)
    )
    return outputs, tuple(state)
