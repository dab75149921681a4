"""Python's own `for`, `while` and `if`, for bodies that need real values, as a registered op does.

Under vmap, the examples may go different ways. Each then runs alone, inside `_OneExample`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from ..autodiff.batching import AsTheyAre, Batched, Batching
from ..autodiff.conditional import VARIES_IF
from ..autodiff.streams import Stream, reserve, settle
from ..core.context import changed, context
from ..core.dispatch import IDENTITY, Op, Recorder, apply, peek
from ..core.op import ANY_DTYPE
from ..core.promotion import as_tensor
from ..core.tensor import Tensor, Variable, next_id
from ..core.transform import CustomRule, Transform, attach
from ..core.typing import Attributes, Inputs
from ..ops.basic import filled_like
from ..ops.draws import ADVANCE, ON_THE_STATE
from ..ops.host import EXPECT
from ..ops.math.logic import where
from ..ops.shape.manipulation import stack
from .staging import cannot_assign

Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
Branch = Callable[[], list[Tensor]]


def _pick_in_batch(batch: Batching, op: Op, inputs: Any, attrs: dict[str, Any]) -> Any:
    x, flag = inputs
    if not batch.owns(flag):
        return op(x.value, flag, **attrs)
    if not batch.owns(x):
        return AsTheyAre(IDENTITY(x))
    return AsTheyAre(VARIES_IF(x.value, batch.aligned(flag, x.ndim))[attrs["at"]])


def _put_in_batch(batch: Batching, op: Op, inputs: Any, attrs: dict[str, Any]) -> Any:
    others, y, flag = inputs
    if not batch.owns(flag):
        return op(batch.whole(others), batch.whole(y), flag, **attrs)
    return where(batch.aligned(flag, y.ndim), batch.whole(y), batch.whole(others))


# `flag` is true for example `at` alone. One op gives that example's tensor, and the other replaces
# it. Each is the other's gradient, so a tape inside the vmap sees no other example in between.
_PICK: Op = Op(
    "pick_example",
    lambda x, flag, at: x,
    "x flag",
    "at",
    vjp=[lambda g, flag, at: _PUT(filled_like(g, 0), g, flag, at), None],
    jvp="linear",
    batch=_pick_in_batch,
    decomposition=lambda x, flag, at: x,
    dtypes=ANY_DTYPE,
    module=__name__,
)
_PUT: Op = Op(
    "put_example",
    lambda others, y, flag, at: y,
    "others y flag",
    "at",
    vjp=[lambda g, flag: where(flag, 0, g), lambda g, flag, at: _PICK(g, flag, at), None],
    jvp="linear",
    batch=_put_in_batch,
    decomposition=lambda others, y, flag, at: where(flag, y, others),
    dtypes=ANY_DTYPE,
    module=__name__,
)


class _OneExample(Transform):
    """Puts one example in place of each tensor from outside."""

    def __init__(self, batch: Batching, at: int, first_state: Callable[[], Tensor]) -> None:
        with batch.outside(), changed(device=None):
            self._flag = batch.example_of(as_tensor("vmap", np.arange(batch.size) == at))
        self._batch, self._at, self._first_id = batch, at, next_id()
        self.stream = Stream(lambda: self._pick(first_state()))

    @contextmanager
    def active(self) -> Iterator[Self]:
        earlier, self._batch.runs_one_example = self._batch.runs_one_example, True
        try:
            with super().active():
                yield self
        finally:
            self._batch.runs_one_example = earlier

    def _pick(self, x: Tensor) -> Tensor:
        return _PICK(x, self._flag, self._at)

    def actual(self, x: Any) -> Any:
        is_outer = x is not None and (x.id < self._first_id or isinstance(x, Variable))
        return self._pick(x) if is_outer else x

    def put(self, others: Tensor | None, y: Tensor) -> Tensor:
        others = filled_like(y, 0) if others is None else others
        return _PUT(others, self.actual(y), self._flag, self._at)

    def takes(self, op: Op, inputs: Inputs) -> bool:
        return True

    def rewrite(self, op: Op, inputs: Inputs, attrs: Attributes) -> Any:
        inputs = tuple(map(self.actual, inputs))
        if op in ON_THE_STATE:
            return self.stream.run(self, op, inputs, attrs)
        return apply(op, inputs, attrs)

    def attach(
        self, rule: CustomRule, inputs: Inputs, outputs: tuple[Tensor, ...], reads: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        def backward(*arguments: Any) -> list[Any]:
            with self.active():
                found = rule.backward(*arguments)
            return list(map(self.actual, found))

        with self.outside():
            inputs, reads = tuple(map(self.actual, inputs)), list(map(self.actual, reads))
            return attach(rule._replace(backward=backward), inputs, outputs, reads)


def _for_each_example(batch: Batching, work: Branch) -> list[Tensor]:
    if not batch.size:
        raise TypeError("vmap: with no examples, nothing tells what a registered op would give")
    results: list[Any] = []
    states: list[Tensor] = []  # of the random generator, before and after

    def first_state() -> Tensor:
        states.extend([] if states else [reserve(None)] * 2)
        return states[0]

    for at in range(batch.size):
        example = _OneExample(batch, at, first_state)
        with example.active():
            made = work()
            end = None if example.stream.start is None else ADVANCE(0)
        results = list(map(example.put, results or [None] * len(made), made))
        if end is not None:
            states[1] = example.put(states[1], end)
    if states:
        settle(*states)
    return results


def _is_true(condition: Tensor) -> bool:
    if context().runner is None or condition.device != "cpu":
        return bool(condition)
    value = bool(peek(condition).numpy())
    EXPECT(condition, value)
    return value


def _batch_of(condition: Tensor) -> Batching | None:
    return condition.transform if isinstance(condition, Batched) else None


def choose(predicate: Tensor, if_true: Branch, if_false: Branch) -> list[Tensor]:
    if (batch := _batch_of(condition := IDENTITY(predicate))) is not None:
        return _for_each_example(batch, lambda: choose(condition, if_true, if_false))
    return list(map(IDENTITY, (if_true if _is_true(condition) else if_false)()))


def repeat(step: Step, carries: list[Tensor]) -> list[Tensor]:
    """For as long as the first carry is true."""
    while (batch := _batch_of(condition := IDENTITY(carries[0]))) is None:
        if not _is_true(condition):
            return list(map(IDENTITY, carries))
        carries = step(carries, [])[0]
    return _for_each_example(batch, lambda: repeat(step, carries))


def unroll(
    step: Step, carries: list[Tensor], xs: Sequence[Tensor], length: int, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    rows = []
    for at in reversed(range(length)) if reverse else range(length):
        carries, outputs = step(carries, [x[at] for x in xs])
        rows.append(outputs)
    columns = zip(*(rows[::-1] if reverse else rows), strict=True)
    return list(map(IDENTITY, carries)), list(map(stack, columns))


class _NoAssignments(Recorder):
    def __init__(self, name: str) -> None:
        self._name = name

    def assigning(self, variable: Variable) -> None:
        raise cannot_assign(self._name)


def as_a_body(name: str) -> changed:
    """A block that keeps to the restrictions of a staged body."""
    return changed(recorders=(*context().recorders, _NoAssignments(name)))
