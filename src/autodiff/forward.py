"""Forward mode: each tensor carries its tangents, which are freed with it."""

from functools import reduce
from typing import Any

from ..core.context import changed, context
from ..core.dispatch import IDENTITY, Op, Partial, Recorder, apply, peek
from ..core.execution import values_of
from ..core.placement import pulled_to
from ..core.tensor import Tensor, array_of, next_id
from ..core.typing import Attributes
from ..ops.basic import ADD, BROADCAST, SUM_TO, filled_like
from .conditional import TAKES_CONDITIONALS, Conditional, flag_of, only_if, unwrapped
from .tape import Tape


class MissingRule(TypeError):
    """An op has no derivative. Forward mode raises this only if a result depends on the op."""


class Tangents(Recorder):
    """One level of forward mode. Only the recorders outside it see its arithmetic."""

    def __init__(self) -> None:
        self._level = next_id()

    def give(self, tensor: Tensor, tangent: Tensor | Conditional | MissingRule) -> None:
        if tensor._tangents is None:
            tensor._tangents = {}
        tensor._tangents[self._level] = tangent

    def of(self, tensor: Tensor | None) -> Any:
        return None if tensor is None or not tensor._tangents else tensor._tangents.get(self._level)

    def tracks(self, tensor: Tensor) -> bool:
        return self.of(tensor) is not None

    def record(self, op: Op, inputs: tuple[Any, ...], attrs: Attributes, result: Any) -> None:
        tangents = [self.of(each) for each in inputs] if op.differentiable else []
        if op.vjp is not None:
            tangents = [t if rule else None for t, rule in zip(tangents, op.vjp, strict=True)]
        outputs = result if isinstance(result, tuple) else (result,)
        if all(t is None for t in tangents) or all(not y._is_float for y in outputs):
            return
        recorders = context().recorders
        try:
            push = _push
            for tangent in tangents:
                if isinstance(tangent, MissingRule):
                    raise tangent
                if type(tangent) is Conditional and op not in TAKES_CONDITIONALS:
                    push = _push_conditionals
            with changed(recorders=recorders[: recorders.index(self)], device=None):
                found = push(op, inputs, attrs, result, tangents)
        except MissingRule as missing:
            found = [MissingRule(*missing.args)] * len(outputs)
        for output, tangent in zip(outputs, found, strict=True):
            if tangent is not None and output._is_float:
                self.give(output, tangent)


def _push(
    op: Op, inputs: tuple[Any, ...], attrs: Attributes, result: Any, tangents: list[Any]
) -> list[Any]:
    moved = [place for place, tangent in enumerate(tangents) if tangent is not None]
    if callable(op.jvp):
        return list(op.jvp(inputs, tangents, *attrs))
    if op.jvp == "linear":
        still = [x if x is None or not x._is_float else None for x in inputs]
        for place, x in enumerate(inputs):
            if still[place] is None and x is not None:
                still[place] = tangents[place] if place in moved else filled_like(x, 0)
        pushed = apply(op, tuple(still), attrs)
        return list(pushed) if isinstance(pushed, tuple) else [pushed]
    if op.jvp == "multilinear":
        terms = [apply(op, (*inputs[:i], tangents[i], *inputs[i + 1 :]), attrs) for i in moved]
    elif op.jvp == "elementwise":
        terms = [
            op.gradients([i == j for j in range(len(inputs))], tangents[i], result, inputs, attrs)[
                i
            ]
            for i in moved
        ]
    else:
        return _transpose_rule(op, inputs, attrs, result, tangents)
    total = reduce(ADD, terms)
    return [total if total.shape == result.shape else BROADCAST(total, result.shape)]


def _push_conditionals(
    op: Op, inputs: tuple[Any, ...], attrs: Attributes, result: Any, tangents: list[Any]
) -> list[Any]:
    """The tangents with each flag go separately, since one that is masked may meet an infinity."""
    is_linear, groups = op.jvp == "linear", [tangents]
    if not is_linear:
        flags = dict.fromkeys(id(flag_of(t)) for t in tangents if t is not None)
        groups = [[t if id(flag_of(t)) == flag else None for t in tangents] for flag in flags]
    found = []
    for given, live, is_masked in map(unwrapped, groups):
        pushed = _push(op, inputs, attrs, result, given)
        found.append([only_if(t, live, is_masked and is_linear) for t in pushed])
    return [_sum([t for t in terms if t is not None]) for terms in zip(*found, strict=True)]


def _sum(terms: list[Any]) -> Any:
    if len(terms) < 2:
        return terms[0] if terms else None
    values, live, is_masked = unwrapped(terms)
    return only_if(reduce(ADD, values), live, is_masked)


def _is_nonzero(gradient: Tensor) -> bool:
    if (runner := context().runner) is not None:
        runner.reading(gradient, "jvp")
    return any(values.any() for values in values_of(peek(gradient)))


def _transpose_rule(
    op: Op, inputs: tuple[Any, ...], attrs: Attributes, result: Any, tangents: list[Any]
) -> list[Any]:
    """A rule is linear in its upstream gradient, so its own gradient by that is the tangent."""
    several = isinstance(result, tuple)
    probes = [IDENTITY(filled_like(y, 1)) for y in (result if several else (result,))]
    tape, pulled, seeds = Tape(), [], []
    with changed(recorders=(*context().recorders, tape), may_read=False):
        for probe in probes:
            tape.follow(probe)
        needs = [tangent is not None for tangent in tangents]
        found = op.gradients(needs, probes if several else probes[0], result, inputs, attrs)
        for gradient, tangent in zip(found, tangents, strict=True):
            if gradient is not None and tangent is not None:
                gradient = gradient.alone() if isinstance(gradient, Partial) else gradient
                gradient = pulled_to(gradient, array_of(tangent).device)
                same = gradient.shape == tangent.shape
                pulled.append(gradient if same else SUM_TO(gradient, tangent.shape))
                seeds.append(tangent)
    for gradient in pulled:
        if not tape.knows(gradient) and _is_nonzero(gradient):
            raise MissingRule(
                f"jvp: the gradient rule of {op.label} must be written in hotgrad's ops"
            )
    return tape.backward(pulled, seeds, probes, False)
