"""Turning a body's Python function into a graph, without running its ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np

from ..autodiff.callbacks import is_callback, last_results
from ..autodiff.conditional import Conditional, live_of, masked, only_if, value_of
from ..autodiff.element_flags import element_flags
from ..autodiff.forward import Tangents
from ..autodiff.streams import Stream
from ..autodiff.tape import Tape
from ..core.context import changed, context
from ..core.device import CPU
from ..core.dispatch import COPY, IDENTITY, Op
from ..core.op import ANY_DTYPE, BY_DECOMPOSITION
from ..core.operation import Operation
from ..core.tensor import Tensor, Transformed, Variable, array_of
from ..core.transform import (
    CustomRule,
    TakesFlags,
    Transform,
    active_transforms,
    as_tuple,
    attach,
    described,
)
from ..core.typing import Attributes, Inputs, Results
from ..graph.builder import GraphBuilder
from ..graph.graph import Graph
from ..graph.interpreter import interpret
from ..kernels.arrays.planning import planned
from ..ops.basic import filled_like
from ..ops.draws import ON_THE_STATE
from ..tracing.plans import PlanCache
from .marks import chosen, present, spread

_Made = TypeVar("_Made")
_MOST_CACHED = 64


class Unstageable(BaseException):
    """A body needs real values. The user's own `except Exception` must let this pass."""


class Staged(Transformed):
    """A value of the body that is being staged."""

    def __init__(self, transform: Staging, like: Tensor) -> None:
        super().__init__(like)
        self.transform = transform


@dataclass(repr=False, eq=False)
class Body(Graph):
    """The body of a loop or a branch. It has no constants: what it captures are more arguments."""

    # Its plans, and what its derivatives reach. A changed copy starts with none.
    cache: PlanCache[Any] = field(default_factory=lambda: PlanCache(_MOST_CACHED), init=False)

    @property
    def needs_python(self) -> bool:
        return any(node.op.on_host for node in self.nodes)

    @property
    def is_harmless(self) -> bool:
        """Whether it neither raises nor runs for ever, whatever values it is given."""
        return not any(
            node.op.can_fail
            or node.op.label == "while_loop"
            or any(isinstance(x, Body) and not x.is_harmless for x in node.subgraphs)
            for node in self.nodes
        )

    def like(self, value: int) -> Tensor:
        """A tensor with the value's shape, dtype and device, and no memory."""
        return described(*self.specs[value], self.devices.get(value, CPU))

    def reached_by(self, arguments: Sequence[bool]) -> list[bool]:
        """For each result, whether it depends on one of the marked arguments."""
        reached = self.dependents(chosen(self.arguments, arguments))
        return [value in reached for value in self.results]

    def __call__(
        self, arguments: Sequence[Tensor], known: Mapping[int, Tensor] | None = None
    ) -> list[Tensor]:
        return interpret(self, arguments, known)


def _with_staged_rule(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, body, name, count_given, has_gradient, takes_flags, count_outputs, count_inputs = (
        arguments
    )
    outputs, rest = tensors[:count_outputs], tensors[count_outputs:]
    reads = rest[count_inputs:]

    def backward(g: Sequence[Any], outputs: Sequence[Any], _: object) -> list[Any]:
        pairs = zip(g, outputs, strict=True)
        seeds = [filled_like(y, 0) if each is None else each for each, y in pairs if y._is_float]
        flags = list(map(element_flags, seeds)) if takes_flags else []
        found: list[Any] = body([*map(masked, seeds), *flags, *reads])
        if Conditional in map(type, g):
            found = list(map(Conditional, found, found[sum(has_gradient) :]))
        return spread(found, has_gradient)

    rule = CustomRule(
        name, TakesFlags(backward) if takes_flags else backward, count_given, is_staged=True
    )
    return attach(rule, tuple(rest[:count_inputs]), tuple(map(IDENTITY, outputs)), reads)


# Takes the outputs of a function with a custom gradient, its inputs, and what its rule reads. It
# gives the outputs. The rule is a body, so a loop's derivatives can run it on any step's tensors.
# If it `takes_flags`, the body's gradients are followed by their flags, going in and coming out.
_CUSTOM = Op(
    "custom_gradient",
    lambda *arguments: tuple(arguments[: arguments[-2]]),
    "*tensors",
    "body name count_given has_gradient takes_flags count_outputs count_inputs",
    vjp=BY_DECOMPOSITION,
    decomposition=_with_staged_rule,
    dtypes=ANY_DTYPE,
    module=__name__,
)


class Staging(Transform):
    """Records ops without running them. The outer tensors that they take go in `captured`.

    If it `hoists`, an op on outer tensors alone runs at once, and so only once. Random numbers come
    from the value `stream.start`. If the body `never_runs`, the shapes that a callback would give
    are guessed, and `guessed` is then that op.
    """

    def __init__(self, name: str, hoists: bool = False, never_runs: bool = False) -> None:
        self.name, self._hoists, self._never_runs = name, hoists, never_runs
        self._outside = {"transform": context().transform, "recorders": context().recorders}
        self._builder, self.captured = GraphBuilder(Body()), dict[int, Tensor]()
        self.stream = Stream(lambda: self.argument(described((2,), np.dtype(np.int64), CPU)))
        self.guessed: Op | None = None

    def argument(self, like: Tensor, first_axis: int = 0) -> Staged:
        """A placeholder like a tensor, or like one of its slices."""
        made = Staged(self, described(like.shape[first_axis:], like.dtype, like.device))
        self._builder.new_value(made)
        return made

    def value_of(self, tensor: Tensor | None) -> Any:
        if tensor is not None and self._builder.find(tensor) is None:
            value = self._builder.new_value(tensor)
            if isinstance(tensor, Variable):  # read it now, where the tapes outside will watch it
                with self.outside():
                    self.captured[value] = IDENTITY(tensor)
            else:
                self.captured[value] = tensor
        return self._builder.find(tensor)

    def take_body(self, results: list[int]) -> Body:
        """The ops so far, as a body. Later ops start another one, with the same arguments."""
        body = cast(Body, self._builder.graph)
        self._builder.graph = replace(body, nodes=[])
        return replace(body, results=results)

    def takes(self, op: Op, inputs: Inputs) -> bool:
        if op in ON_THE_STATE or op is _CUSTOM or is_callback(op):
            return True
        return bool(inputs) and (not self._hoists or super().takes(op, inputs))

    def rewrite(self, op: Op, inputs: Any, attrs: Attributes) -> Results:
        if op in ON_THE_STATE:
            return self.stream.run(self, op, inputs, attrs)
        arrays = (self._guess if is_callback(op) else _results_of)(op, inputs, attrs)
        devices = (x.device for x in inputs if x is not None)
        device = attrs[0] if op is COPY else next(devices, CPU)
        several = isinstance(arrays, list) or type(arrays) is tuple
        taken = tuple(map(self.value_of, inputs))
        arrays = arrays if several else [arrays]
        made = tuple(Staged(self, described(x.shape, x.dtype, device)) for x in arrays)
        self._builder.add_node(op, taken, attrs, made)
        return made if several else made[0]

    def _idle(self) -> Staging | None:
        around = self, *active_transforms()
        return next((x for x in around if isinstance(x, Staging) and x._never_runs), None)

    def _guess(self, op: Op, inputs: Any, attrs: Attributes) -> Any:
        if (idle := self._idle()) is None:
            raise Unstageable
        if (specs := last_results(op, inputs, attrs)) is not None:
            return specs
        idle.guessed = op
        return inputs[0] if inputs else planned((), np.float32)

    def attach(
        self, rule: CustomRule, inputs: Inputs, outputs: tuple[Tensor, ...], reads: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Stage the rule now, while the tensors that its closure holds still mean something."""
        with self.outside():
            is_wanted = rule.is_staged or levels_of_derivatives()
        if self._idle() or not is_wanted:
            return outputs
        inner = Staging(self.name)
        g: Any = [inner.argument(y) if y._is_float else None for y in outputs]
        arguments = [x for x in g if x is not None]
        if takes_flags := isinstance(rule.backward, TakesFlags):
            flags = spread(
                [inner.argument(element_flags(y)) for y in outputs if y._is_float], present(g)
            )
            arguments += chosen(flags, present(g))
            g = [only_if(x, live, True) for x, live in zip(g, flags, strict=True)]
        try:
            with changed(may_read=False), inner.active():
                found = rule.backward(g, outputs, inputs[: rule.count_given])
        except Exception:  # it may read values. Any real error comes again if the rule is used
            raise Unstageable from None
        if rule.sees_none or inner.stream.start is not None:
            raise Unstageable
        has_gradient = present(found)
        results = chosen(found, has_gradient)
        if takes_flags:
            results = [*map(value_of, results), *map(live_of, results)]
        with changed(recorders=()):
            body, reads = inner.finish(arguments, results)
        attrs = (
            body,
            rule.name,
            rule.count_given,
            has_gradient,
            takes_flags,
            len(outputs),
            len(inputs),
        )
        with self.outside():
            return as_tuple(self.rewrite(_CUSTOM, (*outputs, *inputs, *reads), attrs))

    def differentiates(self, tensor: Tensor) -> bool:
        if not self.owns(tensor):
            return super().differentiates(tensor)
        return tensor._is_float and any(self._outside.values())

    def assigning(self, variable: Variable) -> None:
        raise cannot_assign(self.name)

    def finish(
        self, arguments: Sequence[Any], results: Sequence[Tensor]
    ) -> tuple[Body, list[Tensor]]:
        """The body, and the tensors to give it after its own arguments."""
        body = self.take_body(list(map(self.value_of, results)))
        body.arguments = [*map(self.value_of, arguments), *self.captured]
        captured, self.captured = list(self.captured.values()), {}
        return body, captured


def cannot_assign(name: str) -> TypeError:
    return TypeError(f"{name}: its body cannot change a Variable. Return the new value")


def levels_of_derivatives() -> int:
    """How many tapes, and levels of forward mode, there are in and around the transforms."""
    outside = [x for transform in active_transforms() for x in transform._outside["recorders"]]
    return sum(isinstance(x, Tape | Tangents) for x in (*context().recorders, *outside))


def _results_of(op: Op, inputs: Sequence[Tensor | None], attrs: Attributes) -> Any:
    """Arrays with the shapes and dtypes of the op's results."""
    if op is COPY:
        return array_of(inputs[0])  # type: ignore[arg-type]
    arrays = [x if x is None else planned(x.shape, x.dtype) for x in inputs]
    return Operation(op, arrays, attrs)._planned


def staged_or(staged: Callable[[], _Made], in_python: Callable[[], _Made]) -> _Made:
    """What cannot be staged runs in Python, and so must each loop or branch around it."""
    try:
        return staged()
    except Unstageable:
        if any(isinstance(x, Staging) for x in active_transforms()):
            raise
    return in_python()


def dry_run(body: Body, function: Callable[[Callable[[int], Tensor]], _Made]) -> _Made:
    """Call a function without running or recording its ops. It gets a maker of placeholders."""
    with changed(transform=None, recorders=(), runner=None, device=None):
        staging = Staging("")
        with staging.active():
            return function(lambda value: staging.argument(body.like(value)))


def is_on_cpu(body: Body) -> bool:
    return not body.devices and context().device in (None, CPU)
