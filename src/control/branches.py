"""The op behind cond, on flat lists of tensors, with its rules.

Its inputs are the predicate, and then what either body captured. Both bodies take all of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..autodiff.batching import AsTheyAre, Batching
from ..autodiff.conditional import VARIES_IF, only_if
from ..autodiff.streams import reserve, settle
from ..core.dispatch import IDENTITY, Op, is_differentiated
from ..core.tensor import Tensor
from ..core.typing import TensorSpec
from ..kernels.arrays.array import Array, empty
from ..kernels.launchers.elementwise import writable
from ..kernels.launchers.views import reshape
from ..ops.draws import ADVANCE
from ..ops.host import is_exporting
from ..ops.math.logic import where
from ..ops.nn.embedding import gradient_of_rows
from . import unstaged
from .buffers import reading_first, updated_by
from .derivatives import (
    DENSE,
    Maybe,
    covering,
    flagged,
    flags_of,
    gradient_kinds,
    has_tangents,
    packed,
    parts_of,
    pattern_of,
    pull_back,
    push_forward,
    summed_in,
    unpacked,
)
from .loops import example_by_example
from .marks import chosen, present, spread
from .repeating import Loop
from .running import carries_first, control, for_batch, plan_of
from .staging import Body, Staging, staged_or
from .unstaged import Branch


def branch(predicate: Tensor, if_true: Branch, if_false: Branch) -> list[Tensor]:
    """Run one of two functions, which give tensors of the same shapes and dtypes."""

    def in_python() -> list[Tensor]:
        with unstaged.as_a_body("cond"):
            return unstaged.choose(predicate, if_true, if_false)

    if is_exporting():
        return in_python()
    return staged_or(partial(_staged_branch, predicate, if_true, if_false), in_python)


def _staged_branch(predicate: Tensor, if_true: Branch, if_false: Branch) -> list[Tensor]:
    staging, bodies, counts, ends = Staging("cond"), [], set(), []
    stream = staging.stream
    for function in (if_true, if_false):
        with staging.active():
            results = list(map(staging.value_of, function()))
            ends.append(None if stream.start is None else staging.value_of(ADVANCE(0)))
        bodies.append(staging.take_body(results))
        counts.add(stream.count)
        stream.rewind()
    count = counts.pop() if len(counts) == 1 else None
    if stream.start is not None:
        first = staging.value_of(stream.start)
        staging.captured[first] = start = reserve(count)
        for body, end in zip(bodies, ends, strict=True) if count is None else ():
            body.results.append(first if end is None else end)
    wanted = len(results) - (count is None)
    if not bodies[0].results:  # an op needs one, even where the bodies only check indices
        for body in bodies:
            body.results.append(staging.value_of(predicate))
    whole, captured = staging.finish([], [])
    bodies = [reading_first(replace(x, arguments=whole.arguments)) for x in bodies]
    made = _COND(bodies, [predicate, *captured])
    if count is None:
        settle(start, made[-1])
    return made[:wanted]


def _specs(if_true: Body, if_false: Body) -> list[TensorSpec]:
    return [if_true.specs[value] for value in if_true.results]


def _on_cpu(predicate: Array, *arguments: Any) -> tuple[Array, ...]:
    """Each body is a loop of one step, which runs only if the predicate is right.

    Its carries are the buffers that the bodies update.
    """
    *captured, if_true, if_false = arguments
    updated = updated_by(if_true, if_false)
    carries = {result: writable(captured[at]) for result, at in updated.items()}
    made = [carries.get(at) or empty(*spec) for at, spec in enumerate(_specs(if_true, if_false))]
    given = [*carries.values(), *carries_first(captured, list(updated.values()))[len(updated) :]]
    outputs = [reshape(x, (1, x.size)) for at, x in enumerate(made) if at not in updated]
    for condition, body in ((1, if_true), (0, if_false)):
        planned = plan_of(body, given, updated, range(len(updated)))
        once = Loop(*planned, 0, 1, False, condition)
        once("cond", given, planned.spares(given[: len(updated)]), outputs, predicate)
    return tuple(made)


def _unrolled(predicate: Tensor, *arguments: Any) -> list[Tensor]:
    *captured, if_true, if_false = arguments
    return list(map(IDENTITY, (if_true if predicate.item() else if_false)(captured)))


def _backward(
    needs: Sequence[bool], g: Maybe, inputs: Sequence[Tensor], if_true: Body, if_false: Body
) -> list[Any]:
    (predicate, *captured), bodies = inputs, (if_true, if_false)
    found = (gradient_kinds(body, needs[1:], pattern_of(g)) for body in bodies)
    each_kinds, patterns = zip(*found, strict=True)
    both, pattern = zip(*each_kinds, strict=True), covering(*patterns)
    kinds = [
        DENSE if DENSE in pair else max(chosen(pair, present(pair)), default=None) for pair in both
    ]

    def pulled(body: Body) -> list[Tensor]:
        parts = []
        found = pull_back(body, captured, needs[1:], g)
        for each, x, kind in zip(found, captured, kinds, strict=True):
            if kind is not None:
                parts += parts_of(each, x, kind)
        return parts + flags_of(found, captured, pattern)

    rest = iter(branch(predicate, *(partial(pulled, body) for body in bodies)))
    gradients = [
        next(rest) if kind == DENSE else gradient_of_rows(x, next(rest), next(rest))
        for x, kind in chosen(list(zip(captured, kinds, strict=True)), present(kinds))
    ]
    flags = spread(list(rest), flagged(pattern))
    pairs = zip(spread(gradients, pattern), flags, strict=True)
    return [None, *(only_if(gradient, live, True) for gradient, live in pairs)]


def _forward(inputs: Sequence[Tensor], tangents: Maybe, if_true: Body, if_false: Body) -> list[Any]:
    moved = covering(*(has_tangents(x, pattern_of(tangents[1:])) for x in (if_true, if_false)))

    def pushed(body: Body) -> list[Tensor]:
        results, found = push_forward(body, inputs[1:], tangents[1:])
        return packed(found, results, moved)

    return unpacked(branch(inputs[0], partial(pushed, if_true), partial(pushed, if_false)), moved)


def _batch(batch: Batching, op: Op, inputs: Any, attrs: dict[str, Any]) -> Any:
    (predicate, *captured), bodies = inputs, (attrs["if_true"], attrs["if_false"])
    if not batch.owns(predicate):
        marks = list(map(batch.owns, captured))
        wanted = list(map(max, *(body.reached_by(marks) for body in bodies)))
        values = [x.value if mark else x for x, mark in zip(captured, marks, strict=True)]
        both = (partial(for_batch, x, batch.size, values, marks, wanted) for x in bodies)
        pairs = zip(branch(predicate, *both), wanted, strict=True)
        return AsTheyAre(tuple(batch.example_of(y) if want else y for y, want in pairs))
    # The masks below would round each example's term of a bfloat16 gradient.
    rounds = any(
        summed_in(x) != x.dtype and is_differentiated(x) for x in captured if not batch.owns(x)
    )
    if rounds or not all(body.is_harmless for body in bodies):
        with batch.active():
            for at, x in enumerate(captured):
                alone = [place == at for place in range(len(captured))]
                if batch.owns(x) and is_differentiated(x):
                    if_true, if_false = (any(body.reached_by(alone)) for body in bodies)
                    if if_true != if_false:
                        captured[at] = VARIES_IF(x, predicate if if_true else ~predicate)
        return example_by_example(batch, op, (predicate, *captured), attrs)
    with batch.active():
        # Both run. No gradient may come from the one that is not taken, since it may be NaN.
        sides = [
            body([VARIES_IF(x, taken) if is_differentiated(x) else x for x in captured])
            for body, taken in zip(bodies, (predicate, ~predicate), strict=True)
        ]
        results = [where(predicate, *pair) for pair in zip(*sides, strict=True)]
    return tuple(map(batch.whole, results))


_COND = control(
    "cond",
    "if_true if_false",
    _on_cpu,
    _unrolled,
    _specs,
    backward=_backward,
    jvp=_forward,
    batch=_batch,
)
