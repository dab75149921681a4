"""The transform behind vmap: each tensor stands for one example, and each op runs on them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..core.batching import Attrs, by_broadcasting
from ..core.context import changed
from ..core.dispatch import Op, apply, is_differentiated
from ..core.execution import decompose
from ..core.promotion import as_tensor
from ..core.tensor import Tensor, Transformed
from ..core.transform import CustomRule, TakesFlags, Transform, as_tuple, attach, described
from ..core.typing import Attributes, Inputs, Results
from ..kernels.launchers.elementwise import Formula
from ..ops.basic import BROADCAST, RESHAPE, filled_like
from ..ops.draws import ADVANCE, INTEGERS, ON_THE_STATE, RESTORE, next_draw
from ..ops.shape.creation import zeros
from ..ops.shape.manipulation import stack
from .callbacks import is_callback, is_registered, last_results, unknown_results
from .conditional import Conditional, flag_of, masked, only_if
from .element_flags import element_flags, leading_flags, with_rank
from .streams import Stream


class Batched(Transformed):
    """One example of `value`, whose first axis runs over them."""

    def __init__(self, transform: Batching, value: Tensor) -> None:
        super().__init__(described(value.shape[1:], value.dtype, value.device))
        self.transform, self.value = transform, value


class Batching(Transform):
    """Rewrites each op by its `batch` rule, which `core/batching.py` describes.

    With `own_draws`, each example gets a random stream of its own.
    """

    def __init__(self, size: int, own_draws: bool = False) -> None:
        self.size, self._own_draws = size, own_draws
        self._stream: Stream | None = None
        self.runs_one_example = False  # true inside a branch that only one example takes

    def example_of(self, value: Tensor) -> Batched:
        return Batched(self, value)

    def whole(self, x: Any) -> Any:
        """All the examples of a tensor. One that is the same for all is broadcast."""
        if self.owns(x):
            return x.value
        return x if x is None else BROADCAST(x, (self.size, *x.shape))

    def aligned(self, x: Any, rank: int) -> Any:
        """`x`, shaped to broadcast against a batch of examples that have `rank` axes each."""
        if not self.owns(x):
            return x
        missing = (1,) * (rank - x.ndim)
        return RESHAPE(x.value, (self.size, *missing, *x.shape)) if missing else x.value

    def takes(self, op: Op, inputs: Inputs) -> bool:
        # A registered op may draw numbers of its own, so equal inputs need not give equal results.
        may_draw = op in ON_THE_STATE or (is_registered(op) and not self.runs_one_example)
        return (self._own_draws and may_draw) or super().takes(op, inputs)

    def rewrite(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        if self._own_draws and op in ON_THE_STATE:
            return self._on_the_state(op, inputs, attrs)
        rule = by_broadcasting if type(op.cpu) is Formula else op.batch
        named = dict(zip(op.attributes, attrs, strict=True))
        made = NotImplemented if rule is None else rule(self, op, inputs, named)
        if made is NotImplemented and op.decomposition is not None:
            with self.active():
                results: Results = decompose(op, inputs, attrs)
            return results
        if made is NotImplemented:
            made = self.loop_over_examples(op, inputs, named)
        if isinstance(made, AsTheyAre):
            return made.results
        return (
            tuple(map(self.example_of, made)) if isinstance(made, tuple) else self.example_of(made)
        )

    def loop_over_examples(self, op: Op, inputs: Any, attrs: Attrs) -> Any:
        """Run the op for each example. In an empty batch it runs on zeros, to find the shapes."""
        if not self.size and is_callback(op):
            if (specs := last_results(op, inputs, tuple(attrs.values()))) is None:
                raise unknown_results("vmap", op)
            made = [
                zeros((0, *x.shape), x.dtype)
                for x in (specs if isinstance(specs, list) else [specs])
            ]
            return tuple(made) if isinstance(specs, list) else made[0]

        def operand(x: Any, at: int) -> Any:
            if not self.owns(x):
                return x
            if self.size:
                return x.value[at]
            return filled_like(described(x.shape, x.dtype, x.device), 0)

        rows = [
            apply(op, tuple(operand(x, at) for x in inputs), tuple(attrs.values()))
            for at in range(max(self.size, 1))
        ]
        columns = [stack(column)[: self.size] for column in zip(*map(as_tuple, rows), strict=True)]
        return tuple(columns) if isinstance(rows[0], tuple) else columns[0]

    def _on_the_state(self, op: Op, inputs: Inputs, attrs: Attributes) -> Tensor:
        """The examples' streams are seeded at their first draw, and again once a state is set."""
        if op is RESTORE and not self.owns(inputs[0]):
            self._stream = None
        is_own = attrs[0] if op is ADVANCE else self.owns(inputs[-1])
        if self._stream is None and not is_own:
            shared: Tensor = apply(op, inputs, attrs)
            return shared
        if self._stream is None:
            with changed(device=None):
                states = INTEGERS(next_draw(), (self.size, 2), 0, 2**62 - 1)
            self._stream = Stream(partial(self.example_of, states))
        return self._stream.run(self, op, inputs, attrs)

    def differentiates(self, tensor: Any) -> bool:
        with self.outside():
            return is_differentiated(tensor.value if self.owns(tensor) else tensor)

    def _call_inside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.active():
            return function(*arguments)

    def attach(
        self, rule: CustomRule, inputs: Inputs, outputs: tuple[Tensor, ...], reads: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """The tapes outside get the rule for all the examples at once."""
        if not any(map(self.owns, (*inputs, *outputs, *reads))):
            if self.runs_one_example:  # the rule needs this batch to pick what it closes over
                rule = rule._replace(backward=partial(self._call_inside, rule.backward))
            return super().attach(rule, inputs, outputs, reads)
        given = inputs[: rule.count_given]

        def seed(term: Any) -> Any:
            value = self.example_of(masked(term))
            if type(term) is Conditional and isinstance(rule.backward, TakesFlags):
                return Conditional(value, self.example_of(element_flags(term)), True)
            return value

        def gathered(term: Any, x: Any, live: Tensor | None) -> Any:
            """An example that gave the rule no gradient gets none from it."""
            if type(term) is Conditional:  # from a vmap inside this one
                term, live = term.value, self.whole(term.live)
            else:
                with self.active():
                    term = as_tensor(rule.name, term)
            y = self.whole(term)
            y = y if live is None else Conditional(y, with_rank(live, y.ndim))
            return y if self.owns(x) else only_if(masked(y).sum(0), flag_of(y))

        def backward(g: Sequence[Any], *_: object) -> list[Any]:
            live = leading_flags(g, 1) if Conditional in map(type, g) else None
            seeds = [each if each is None else seed(each) for each in g]
            with self.active():
                found = rule.backward(seeds, outputs, given)
            return [
                each if each is None else gathered(each, x, live)
                for each, x in zip(found, given, strict=True)
            ]

        def values(tensors: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(x.value if self.owns(x) else x for x in tensors)

        with self.outside():
            # Even an output that they all share has an upstream gradient for each example.
            wholes = tuple(map(self.whole, outputs))
            whole_rule = rule._replace(backward=TakesFlags(backward))
            made = attach(whole_rule, values(inputs), wholes, values(reads))
        return tuple(map(self.example_of, made))


class AsTheyAre(NamedTuple):
    """What a rule returns if it has already wrapped its batched results with `example_of`."""

    results: Results
