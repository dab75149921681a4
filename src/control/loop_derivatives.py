"""The gradients and tangents of a loop, which are loops themselves.

Which carries have a derivative may change over the first steps: a carry starts as a constant, or
its last value is never used. Those steps are *peeled*, which means that each is a loop of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ..core.tensor import Tensor
from ..ops.basic import ADD, CONCAT
from ..ops.lookup import RowSparse, gradient_of_rows
from . import fission
from .buffers import as_buffer
from .course import WHILE, Course
from .derivatives import (
    DENSE,
    Maybe,
    dense,
    gradient_kinds,
    has_tangents,
    pull_back,
    push_forward,
    repeated,
    rows_of,
    summed_in,
)
from .marks import chosen, present, spread
from .staging import Body
from .unstaged import Step

Pair = tuple[list[Tensor], list[Tensor]]
Loop = Callable[[Step, Sequence[Tensor], Sequence[Tensor], int, bool], Pair]
Pattern = tuple[bool, ...]  # which carries have a derivative


class _Stretch(NamedTuple):
    """Steps that all take one pattern, and give one."""

    start: int
    length: int
    before: Pattern
    after: Pattern

    def run(
        self, loop: Loop, step: Step, carries: list[Tensor], xs: list[Tensor], reverse: bool
    ) -> Pair:
        if xs and self.length != (size := len(xs[0])):
            first = size - self.start - self.length if reverse else self.start
            xs = [x[first : first + self.length] for x in xs]
        if self.before == self.after:
            return loop(step, carries, xs, self.length, reverse)
        count = len(carries) - sum(self.before) + sum(self.after)

        def only_step(_: list[Tensor], slices: list[Tensor]) -> Pair:
            following, outputs = step(carries, slices)
            return [], following + outputs

        made = loop(only_step, [], xs, 1, False)[1]
        return [x[0] for x in made[:count]], made[count:]


def _stretches(
    pattern: Pattern, following: Callable[[Pattern], Sequence[bool]], length: int
) -> Iterator[_Stretch]:
    seen = [pattern]
    while len(seen) - 1 != length:
        after = tuple(following(pattern))
        if after in seen:
            # If carries take turns, as when two are swapped, all of them get a derivative.
            while (more := tuple(map(max, pattern, following(pattern)))) != pattern:
                pattern = more
            left = length if length == WHILE else length - len(seen) + 1
            yield _Stretch(len(seen) - 1, left, pattern, pattern)
            return
        yield _Stretch(len(seen) - 1, 1, pattern, after)
        seen.append(pattern := after)


def _joined(pieces: list[tuple[int, Any]], like: Tensor, reverse: bool) -> Tensor | None:
    """The derivative of a sequence, from the length and the part, if any, of each stretch."""
    found = [x for _, x in pieces if x is not None]
    if not found:
        return None
    parts = [
        repeated(0, (length, *like.shape), found[0].dtype, like) if x is None else x
        for length, x in (pieces[::-1] if reverse else pieces)
    ]
    return parts[0] if len(parts) == 1 else CONCAT(*parts, 0)


def values_to_keep(body: Body, course: Course) -> list[int]:
    """What the gradient needs of each step: its carries, but of a buffer only what it read."""
    pairs = ((x, as_buffer(body, x)) for x in body.arguments[: course.carries])
    return [value for x, buffer in pairs for value in (buffer.reads if buffer else [x])]


class _Backward:
    """The steps again, last first.

    The gradient of a large captured tensor adds up in a carry. That of a small one is an output,
    which is summed afterwards, so that its ops may leave the loop. So are the rows of a sparse one.
    """

    def __init__(
        self, needs: Sequence[bool], g: Maybe, out: Any, inputs: Any, body: Body, course: Course
    ) -> None:
        self.body, self.course = body, course
        self.init, self.xs, self.captured = course.parts(inputs)
        reached = course.with_reached_carries(body, list(needs))
        self.wanted = [mark and x._is_float for mark, x in zip(reached, inputs, strict=True)]
        self.seeds = list(g[course.carries :])
        self.kept = dict(zip(body.results[::-1][: course.kept], out[::-1], strict=False))
        self.unread = {
            value: repeated(0, *body.specs[value], body.like(value))
            for x in body.arguments[: course.carries]
            if x not in self.kept and (buffer := as_buffer(body, x))
            for value in buffer.versions
        }
        self.by_carries = spread(
            chosen(g[: course.carries], self.wanted[: course.carries]),
            self.wanted[: course.carries],
        )
        self.by_xs: list[list[Any]] = [[] for _ in self.xs]
        self.by_captured: list[list[Any]] = [[] for _ in self.captured]

    def kinds(self, pattern: Pattern) -> list[int | None]:
        return gradient_kinds(self.body, self.wanted, (*pattern, *present(self.seeds)))

    def run(self, loop: Loop, stretch: _Stretch) -> None:
        body, course, captured = self.body, self.course, self.captured
        _, of_xs, kinds = course.parts(self.kinds(stretch.before))
        has_xs, given = present(of_xs), present(self.seeds)
        length, is_peeled = stretch.length, stretch.before != stretch.after
        large = [
            kind == DENSE and not (is_peeled or fission.fits(x.size, length))
            for x, kind in zip(captured, kinds, strict=True)
        ]
        stacked = [kind is not None and not big for kind, big in zip(kinds, large, strict=True)]
        count, sequences = sum(stretch.before), len(self.xs)

        def terms(found: Maybe, likes: Sequence[Tensor], marks: Sequence[bool]) -> list[Tensor]:
            pairs = chosen(list(zip(found, likes, strict=True)), marks)
            return [dense(each, x, summed_in(x)) for each, x in pairs]

        def step(carries: list[Tensor], slices: list[Tensor]) -> Pair:
            xs, rest = slices[:sequences], slices[sequences:]
            known = self.unread | dict(zip(self.kept, rest, strict=False))
            arguments = [known[x] for x in body.arguments[: course.carries]] + xs + captured
            seeds = spread(carries[:count], stretch.before) + spread(rest[len(self.kept) :], given)
            totals = [None] * (course.carries + sequences) + spread(carries[count:], large)
            found = pull_back(body, arguments, self.wanted, seeds, totals, known)
            by_carries, by_xs, by_captured = course.parts(found)
            outputs = terms(by_xs, xs, has_xs)
            for each, x, kind in chosen(
                list(zip(by_captured, captured, kinds, strict=True)), stacked
            ):
                outputs += (
                    [dense(each, x, summed_in(x))] if kind == DENSE else rows_of(each, x, kind)
                )
            following = terms(by_carries, self.init, stretch.after)
            return following + terms(by_captured, captured, large), outputs

        first = terms(self.by_carries, self.init, stretch.before)
        first += terms([None] * len(captured), captured, large)
        xs = [*self.xs, *self.kept.values(), *chosen(self.seeds, given)]
        last, outputs = stretch.run(loop, step, first, xs, not course.reverse)
        self.by_carries = spread(last, stretch.after)
        totals, rest = iter(last[sum(stretch.after) :]), iter(outputs)
        for pieces, has in zip(self.by_xs, has_xs, strict=True):
            pieces.append((length, next(rest) if has else None))
        for found, kind, big in zip(self.by_captured, kinds, large, strict=True):
            if kind == DENSE:
                found.append(next(totals) if big else next(rest).sum(0))
            elif kind is not None:
                ids, rows = next(rest), next(rest)
                found.append((ids.flatten(), rows.reshape(ids.size, rows.shape[-1])))


def _total(terms: list[Any], like: Tensor) -> Any:
    """Of dense gradients, and of sparse ones as pairs of ids and rows."""
    whole = [x for x in terms if isinstance(x, Tensor)]
    if sparse := [x for x in terms if not isinstance(x, Tensor)]:
        ids, rows = (CONCAT(*parts, 0) for parts in zip(*sparse, strict=True))
        if not whole:
            return gradient_of_rows(like, ids, rows)
        whole.append(RowSparse(like, ids, rows)._dense())
    return reduce(ADD, whole) if whole else None


def gradients(
    loop: Loop, needs: Sequence[bool], g: Maybe, out: Any, inputs: Any, body: Body, course: Course
) -> list[Any]:
    work = _Backward(needs, g, out, inputs, body, course)

    def following(pattern: Pattern) -> Pattern:
        return present(work.kinds(pattern)[: course.carries])

    for stretch in _stretches(present(work.by_carries), following, course.length):
        work.run(loop, stretch)
    likes = map(body.like, course.parts(body.arguments)[1])
    by_xs = [_joined(*pair, not course.reverse) for pair in zip(work.by_xs, likes, strict=True)]
    return [*work.by_carries, *by_xs, *map(_total, work.by_captured, work.captured)]


def tangents(loop: Loop, inputs: Any, given: Maybe, body: Body, course: Course) -> list[Any]:
    """The loop again, with the carries' tangents as more carries."""
    (init, xs, captured), (by_init, by_xs, by_captured) = course.parts(inputs), course.parts(given)
    count, moving = course.carries, present(by_xs)
    pieces: list[list[Any]] = [[] for _ in body.results[count:]]

    def reached(pattern: Pattern) -> Pattern:
        return has_tangents(body, (*pattern, *moving, *present(by_captured)))

    def filled(found: Maybe, likes: Sequence[Tensor], marks: Pattern) -> list[Tensor]:
        return [
            dense(t, x, x.dtype) for t, x in chosen(list(zip(found, likes, strict=True)), marks)
        ]

    def run(stretch: _Stretch, values: list[Tensor], moved: Maybe) -> tuple[list[Tensor], Maybe]:
        has_output = reached(stretch.before)[count:]

        def step(carries: list[Tensor], slices: list[Tensor]) -> Pair:
            seeds = spread(carries[count:], stretch.before) + spread(slices[len(xs) :], moving)
            arguments = carries[:count] + slices[: len(xs)] + captured
            results, found = push_forward(body, arguments, seeds + by_captured)
            following = results[:count] + filled(found[:count], init, stretch.after)
            return following, filled(found[count:], results[count:], has_output)

        first = values + filled(moved, init, stretch.before)
        last, outputs = stretch.run(loop, step, first, xs + chosen(by_xs, moving), course.reverse)
        for parts, piece in zip(pieces, spread(outputs, has_output), strict=True):
            parts.append((stretch.length, piece))
        return last[:count], spread(last[count:], stretch.after)

    stretches = list(_stretches(present(by_init), lambda x: reached(x)[:count], course.length))
    if course.length != WHILE:
        state: tuple[list[Tensor], Maybe] = init, by_init
        for stretch in stretches:
            state = run(stretch, *state)
        likes = map(body.like, body.results[count:])
        pairs = zip(pieces, likes, strict=True)
        return [*state[1], *(_joined(*pair, course.reverse) for pair in pairs)]
    ever = tuple(map(any, zip(*(stretch.before for stretch in stretches), strict=True)))

    def from_here(at: int, values: list[Tensor], moved: Maybe) -> list[Tensor]:
        """A `while_loop` may end before a peeled step, so the rest is in a loop of at most one."""
        if at == len(stretches) - 1:
            return filled(run(stretches[at], values, moved)[1], init, ever)

        def rest(carries: list[Tensor], _: list[Tensor]) -> Pair:
            return [~carries[0], *from_here(at + 1, *run(stretches[at], values, moved))], []

        return loop(rest, [values[0], *filled(moved, init, ever)], [], WHILE, False)[0][1:]

    return spread(from_here(0, init, by_init), ever)
