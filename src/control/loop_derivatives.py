"""The gradients and tangents of a loop, which are loops themselves.

Which carries have a derivative may change over the first steps: a carry starts as a constant, or
its last value is never used. Those steps are *peeled*, which means that each is a loop of its own.
If it never stops changing, as when two carries swap places, flags tell at each step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ..autodiff.conditional import either, flag_of, has_element_flags, live_of, only_if, value_of
from ..autodiff.element_flags import element_flags
from ..core.tensor import Tensor
from ..ops.basic import ADD, CONCAT
from ..ops.nn.embedding import RowSparse, gradient_of_rows
from . import fission
from .buffers import as_buffer
from .derivatives import (
    ALWAYS,
    BY_ELEMENT,
    DENSE,
    NEVER,
    SOMETIMES,
    Maybe,
    Pattern,
    covering,
    flagged,
    flags_in_shape,
    flags_of,
    gradient_kinds,
    has_tangents,
    packed,
    parts_of,
    pattern_of,
    pull_back,
    push_forward,
    repeated,
    unpacked,
    unstacked,
    width,
)
from .loop_info import WHILE, LoopInfo
from .marks import chosen, present, spread
from .staging import Body
from .unstaged import Step

Pair = tuple[list[Tensor], list[Tensor]]
Loop = Callable[[Step, Sequence[Tensor], Sequence[Tensor], int, bool], Pair]


class _Segment(NamedTuple):
    """Consecutive steps in which the same carries have derivatives, before each and after it."""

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
        count = len(carries) - width(self.before) + width(self.after)

        def only_step(_: list[Tensor], slices: list[Tensor]) -> Pair:
            following, outputs = step(carries, slices)
            return [], following + outputs

        made = loop(only_step, [], xs, 1, False)[1]
        return [x[0] for x in made[:count]], made[count:]


def _segments(
    pattern: Pattern, following: Callable[[Pattern], Pattern], length: int
) -> Iterator[_Segment]:
    seen = [pattern]
    while len(seen) - 1 != length:
        after = following(pattern)
        if after in seen:
            while (more := covering(pattern, following(pattern))) != pattern:
                pattern = more
            left = length if length == WHILE else length - len(seen) + 1
            yield _Segment(len(seen) - 1, left, pattern, pattern)
            return
        yield _Segment(len(seen) - 1, 1, pattern, after)
        seen.append(pattern := after)


def _joined(pieces: list[tuple[int, Any]], like: Tensor, reverse: bool) -> Any:
    """The derivative of a sequence, from the length and the part, if any, of each segment."""
    found = [x for _, x in pieces if x is not None]
    if not found:
        return None
    dtype = value_of(found[0]).dtype
    if len(pieces) == 1:
        return found[0]
    shaped = [((length, *like.shape), x) for length, x in (pieces[::-1] if reverse else pieces)]
    parts = [repeated(0, shape, dtype, like) if x is None else value_of(x) for shape, x in shaped]
    whole = CONCAT(*parts, 0)
    if any(map(has_element_flags, found)):
        flags = [flags_in_shape(x, shape, like) for shape, x in shaped]
        return only_if(whole, CONCAT(*flags, 0), True)
    return only_if(whole, either(list(map(flag_of, found))), True)


def _each_step(terms: Maybe, slices: Sequence[Tensor]) -> list[Any]:
    """Derivatives of sequences, with a step's slices in place of their `_sequences_of`."""
    values = spread(slices, present(terms))
    flags = iter(slices[sum(present(terms)) :])
    return [
        only_if(x, next(flags) if has_element_flags(term) else flag_of(term))
        for x, term in zip(values, terms, strict=True)
    ]


def _sequences_of(terms: Maybe) -> list[Tensor]:
    """The values of derivatives, and then the flags of those that have one for each element."""
    values = [value_of(term) for term in terms if term is not None]
    return values + [element_flags(term) for term in terms if has_element_flags(term)]


def values_to_keep(body: Body, info: LoopInfo) -> list[int]:
    """What the gradient needs of each step: its carries, but of a buffer only what it read."""
    pairs = ((x, as_buffer(body, x)) for x in body.arguments[: info.carries])
    return [value for x, buffer in pairs for value in (buffer.reads if buffer else [x])]


class _Backward:
    """The steps again, last first.

    The gradient of a large captured tensor adds up in a carry. That of a small one is an output,
    which is summed afterwards, so that its ops may leave the loop. So are the rows of a sparse one.
    """

    def __init__(
        self, needs: Sequence[bool], g: Maybe, out: Any, inputs: Any, body: Body, info: LoopInfo
    ) -> None:
        self.body, self.info = body, info
        self.init, self.xs, self.captured = info.parts(inputs)
        reached = info.with_reached_carries(body, list(needs))
        self.wanted = [mark and x._is_float for mark, x in zip(reached, inputs, strict=True)]
        self.seeds = list(g[info.carries :])
        self.kept = dict(zip(body.results[::-1][: info.kept], out[::-1], strict=False))
        self.unread = {
            value: repeated(0, *body.specs[value], body.like(value))
            for x in body.arguments[: info.carries]
            if x not in self.kept and (buffer := as_buffer(body, x))
            for value in buffer.versions
        }
        self.by_carries = spread(
            chosen(g[: info.carries], self.wanted[: info.carries]),
            self.wanted[: info.carries],
        )
        self.by_xs: list[list[Any]] = [[] for _ in self.xs]
        self.by_captured: list[list[Any]] = [[] for _ in self.captured]

    def kinds(self, pattern: Pattern) -> tuple[list[int | None], Pattern]:
        return gradient_kinds(self.body, self.wanted, pattern + pattern_of(self.seeds))

    def steps_differ(self, pattern: Pattern) -> bool:
        """Whether only some steps may use their slices, as where vmap scans over the examples."""
        if BY_ELEMENT in (seeded := pattern + pattern_of(self.seeds)):
            return True
        certain = tuple(ALWAYS if exists else NEVER for exists in seeded)
        return SOMETIMES in self.info.parts(gradient_kinds(self.body, self.wanted, certain)[1])[1]

    def run(self, loop: Loop, segment: _Segment) -> None:
        body, info, captured = self.body, self.info, self.captured
        (_, _, kinds), (_, of_xs, exist) = map(info.parts, self.kinds(segment.before))
        length, is_peeled = segment.length, segment.before != segment.after
        large = tuple(
            exists if kind == DENSE and not (is_peeled or fission.fits(x.size, length)) else NEVER
            for x, kind, exists in zip(captured, kinds, exist, strict=True)
        )
        stacked = tuple(NEVER if big else exists for exists, big in zip(exist, large, strict=True))
        has_xs, count, sequences = tuple(of_xs), width(segment.before), len(self.xs)

        def step(carries: list[Tensor], slices: list[Tensor]) -> Pair:
            xs, rest = slices[:sequences], slices[sequences:]
            known = self.unread | dict(zip(self.kept, rest, strict=False))
            arguments = [known[x] for x in body.arguments[: info.carries]] + xs + captured
            seeds = unpacked(carries, segment.before)
            seeds += _each_step(self.seeds, rest[len(self.kept) :])
            totals = [None] * (info.carries + sequences) + unpacked(carries[count:], large)
            found = pull_back(body, arguments, self.wanted, seeds, totals, known)
            by_carries, by_xs, by_captured = info.parts(found)
            outputs = packed(by_xs, xs, has_xs, widens=True)
            outputs += flags_of(by_captured, captured, stacked)
            for each in chosen(list(zip(by_captured, captured, kinds, strict=True)), stacked):
                outputs += parts_of(*each)
            following = packed(by_carries, self.init, segment.after, widens=True)
            return following + packed(by_captured, captured, large, widens=True), outputs

        first = packed(self.by_carries, self.init, segment.before, widens=True)
        first += packed([None] * len(captured), captured, large, widens=True)
        xs = [*self.xs, *self.kept.values(), *_sequences_of(self.seeds)]
        last, outputs = segment.run(loop, step, first, xs, not info.reverse)
        self.by_carries = unpacked(last, segment.after)
        by_step = SOMETIMES in has_xs and self.steps_differ(segment.before)
        for pieces, piece in zip(self.by_xs, unstacked(outputs, has_xs, by_step), strict=True):
            pieces.append((length, piece))
        totals, rest = unpacked(last[width(segment.after) :], large), iter(outputs[width(has_xs) :])
        flags = [next(rest).any(0) if has_flag else None for has_flag in flagged(stacked)]
        for found, kind, total, live in zip(self.by_captured, kinds, totals, flags, strict=True):
            if total is not None:
                found.append((value_of(total), live_of(total)))
            elif kind == DENSE:
                found.append((next(rest).sum(0), live))
            elif kind is not None:
                ids, rows = next(rest), next(rest)
                found.append(((ids.flatten(), rows.reshape(ids.size, rows.shape[-1])), live))


def _total(terms: list[tuple[Any, Tensor | None]], like: Tensor) -> Any:
    """Of dense gradients, and of sparse ones as pairs of ids and rows. Each comes with its flag."""
    live = either([flag for _, flag in terms])
    whole = [x for x, _ in terms if isinstance(x, Tensor)]
    if sparse := [x for x, _ in terms if not isinstance(x, Tensor)]:
        ids, rows = (CONCAT(*parts, 0) for parts in zip(*sparse, strict=True))
        if not whole:
            return only_if(gradient_of_rows(like, ids, rows), live, True)
        whole.append(RowSparse(like, ids, rows)._dense())
    return only_if(reduce(ADD, whole), live, True) if whole else None


def gradients(
    loop: Loop, needs: Sequence[bool], g: Maybe, out: Any, inputs: Any, body: Body, info: LoopInfo
) -> list[Any]:
    work = _Backward(needs, g, out, inputs, body, info)

    def following(pattern: Pattern) -> Pattern:
        return work.kinds(pattern)[1][: info.carries]

    for segment in _segments(pattern_of(work.by_carries), following, info.length):
        work.run(loop, segment)
    likes = map(body.like, info.parts(body.arguments)[1])
    by_xs = [_joined(*pair, not info.reverse) for pair in zip(work.by_xs, likes, strict=True)]
    return [*work.by_carries, *by_xs, *map(_total, work.by_captured, work.captured)]


def tangents(loop: Loop, inputs: Any, given: Maybe, body: Body, info: LoopInfo) -> list[Any]:
    """The loop again, with the carries' tangents as more carries."""
    (init, xs, captured), (by_init, by_xs, by_captured) = info.parts(inputs), info.parts(given)
    count, moving = info.carries, pattern_of(by_xs) + pattern_of(by_captured)
    pieces: list[list[Any]] = [[] for _ in body.results[count:]]

    def reached(pattern: Pattern) -> Pattern:
        return has_tangents(body, pattern + moving)

    def run(segment: _Segment, values: list[Tensor], moved: Maybe) -> tuple[list[Tensor], Maybe]:
        has_output = reached(segment.before)[count:]

        def step(carries: list[Tensor], slices: list[Tensor]) -> Pair:
            seeds = unpacked(carries[count:], segment.before) + _each_step(by_xs, slices[len(xs) :])
            arguments = carries[:count] + slices[: len(xs)] + captured
            results, found = push_forward(body, arguments, seeds + by_captured)
            following = results[:count] + packed(found[:count], init, segment.after)
            return following, packed(found[count:], results[count:], has_output)

        first = values + packed(moved, init, segment.before)
        last, outputs = segment.run(loop, step, first, xs + _sequences_of(by_xs), info.reverse)
        for parts, piece in zip(pieces, unstacked(outputs, has_output), strict=True):
            parts.append((segment.length, piece))
        return last[:count], unpacked(last[count:], segment.after)

    segments = list(_segments(pattern_of(by_init), lambda x: reached(x)[:count], info.length))
    if info.length != WHILE:
        state: tuple[list[Tensor], Maybe] = init, by_init
        for segment in segments:
            state = run(segment, *state)
        likes = map(body.like, body.results[count:])
        pairs = zip(pieces, likes, strict=True)
        return [*state[1], *(_joined(*pair, info.reverse) for pair in pairs)]
    ever = reduce(covering, (segment.before for segment in segments))

    def from_here(at: int, values: list[Tensor], moved: Maybe) -> list[Tensor]:
        """A `while_loop` may end before a peeled step, so the rest is in a loop of at most one."""
        if at == len(segments) - 1:
            return packed(run(segments[at], values, moved)[1], init, ever)

        def rest(carries: list[Tensor], _: list[Tensor]) -> Pair:
            return [~carries[0], *from_here(at + 1, *run(segments[at], values, moved))], []

        return loop(rest, [values[0], *packed(moved, init, ever)], [], WHILE, False)[0][1:]

    return unpacked(from_here(0, init, by_init), ever)
