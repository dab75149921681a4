"""The derivatives of a body, and which of them exist at all.

A derivative that does not exist is not the same as zero: zero times an infinite slope is NaN, and
a dense zero makes an optimiser touch every row. So the rules ask first, by a dry run. One that
exists only in some steps or branches goes in and out of a body with a flag. A gradient that exists
only for some examples of a batch does so with a flag for each element.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..autodiff.conditional import flag_of, has_element_flags, live_of, masked, only_if, value_of
from ..autodiff.element_flags import with_rank
from ..autodiff.forward import MissingRule, Tangents
from ..autodiff.tape import Tape
from ..core.context import changed, context
from ..core.dispatch import IDENTITY, moved
from ..core.promotion import as_tensor
from ..core.tensor import Tensor
from ..core.typing import DType
from ..kernels.arrays.array import is_bfloat16
from ..ops.basic import BROADCAST, CONCAT
from ..ops.nn.embedding import RowSparse
from ..ops.shape.creation import full
from .marks import chosen, present, spread
from .staging import Body, dry_run

Maybe = Sequence[Any]  # derivatives, each of which may be `Conditional` or None
Marks = Sequence[bool]
# The kind of a gradient: None if there is none, this, or the number of rows of a sparse one.
DENSE = -1
# Whether each of some derivatives exists. Only NEVER is false, so a pattern also serves as marks.
Pattern = tuple[int, ...]
NEVER, ALWAYS, SOMETIMES, BY_ELEMENT = range(4)


def _existence(term: Any) -> int:
    if has_element_flags(term):
        return BY_ELEMENT
    return NEVER if term is None else ALWAYS if live_of(term) is None else SOMETIMES


def pattern_of(terms: Maybe) -> Pattern:
    return tuple(map(_existence, terms))


def flagged(pattern: Pattern) -> list[bool]:
    return [exists >= SOMETIMES for exists in pattern]


def covering(first: Pattern, second: Pattern) -> Pattern:
    return tuple(a if a == b else max(a, b, SOMETIMES) for a, b in zip(first, second, strict=True))


def width(pattern: Pattern) -> int:
    """How many tensors `packed` gives."""
    return len(pattern) - pattern.count(NEVER) + sum(flagged(pattern))


def summed_in(x: Tensor) -> DType:
    """The dtype in which the terms of its gradient are added up."""
    return np.dtype(np.float32) if is_bfloat16(x.dtype) else x.dtype


def repeated(value: int, shape: Sequence[int], dtype: DType, like: Tensor) -> Tensor:
    """One number, broadcast to a shape, on the device of `like`."""
    return BROADCAST(full((), value, dtype, device=like.device), tuple(shape))


def _dense(found: Tensor | None, like: Tensor, dtype: DType) -> Tensor:
    if found is None:
        return repeated(0, like.shape, dtype, like)
    found = as_tensor("gradient", found)
    return found if found.dtype == dtype else found.astype(dtype)


def flags_in_shape(term: Any, shape: Sequence[int], like: Tensor) -> Tensor:
    """Where a derivative exists. The shape is its own, or () for one flag."""
    if (live := live_of(term) if shape else flag_of(term)) is None:
        return repeated(int(term is not None), shape, np.dtype(bool), like)
    live = moved(live, like.device)
    return live if live.shape == shape else BROADCAST(live, tuple(shape))


def flags_of(terms: Maybe, likes: Sequence[Tensor], pattern: Pattern) -> list[Tensor]:
    """For each derivative that may not exist, whether it does."""
    return [
        flags_in_shape(term, like.shape if exists == BY_ELEMENT else (), like)
        for term, like, exists in zip(terms, likes, pattern, strict=True)
        if exists >= SOMETIMES
    ]


def packed(
    terms: Maybe, likes: Sequence[Tensor], pattern: Pattern, widens: bool = False
) -> list[Tensor]:
    """Derivatives as tensors that a body can take or give: their values, and then their flags."""
    pairs = chosen(list(zip(terms, likes, strict=True)), pattern)
    values = [_dense(masked(term), x, summed_in(x) if widens else x.dtype) for term, x in pairs]
    return values + flags_of(terms, likes, pattern)


def unpacked(tensors: Sequence[Any], pattern: Pattern) -> list[Any]:
    values = spread(tensors, pattern)
    flags = spread(tensors[sum(map(bool, pattern)) :], flagged(pattern))
    return [only_if(x, live, True) for x, live in zip(values, flags, strict=True)]


def unstacked(tensors: Sequence[Tensor], pattern: Pattern, by_step: bool = False) -> list[Any]:
    """`unpacked` for the outputs of a loop. Flags of whole steps become one, unless `by_step`."""

    def joined(term: Any) -> Any:
        if (live := live_of(term)) is None or live.ndim > 1:
            return term
        live = with_rank(live, term.value.ndim) if by_step else live.any()
        return only_if(term.value, live, True)

    return list(map(joined, unpacked(tensors, pattern)))


def pull_back(
    body: Body,
    arguments: Sequence[Tensor],
    wanted: Marks,
    seeds: Maybe,
    totals: Maybe = (),
    known: Mapping[int, Tensor] | None = None,
) -> list[Any]:
    """Run the body again, and give each argument's gradient, added to its total if it has one."""
    tape = Tape()
    arguments = [IDENTITY(x) if want else x for x, want in zip(arguments, wanted, strict=True)]
    for source in (sources := chosen(arguments, wanted)):
        tape.follow(source)
    with changed(recorders=(*context().recorders, tape)):
        results = body(arguments, known)
    targets, seeds = (arguments if totals else []) + results, [*totals, *seeds]
    given = present(seeds)
    found = tape.backward(
        chosen(targets, given), chosen(seeds, given), sources, False, finishes=False
    )
    return spread(found, wanted)


def push_forward(
    body: Body, arguments: Sequence[Tensor], tangents: Maybe
) -> tuple[list[Tensor], list[Any]]:
    """The body's results, and their tangents."""
    level, arguments = Tangents(), list(arguments)
    for place, tangent in enumerate(tangents):
        if tangent is not None:
            arguments[place] = IDENTITY(arguments[place])
            level.give(arguments[place], tangent)
    with changed(recorders=(*context().recorders, level)):
        results = body(arguments)
    for tangent in (found := list(map(level.of, results))):
        if isinstance(tangent, MissingRule):
            raise tangent
    return results, found


def _asked(body: Body, key: object, question: Callable[[Callable[[int], Tensor]], Any]) -> Any:
    return body.cache.get(key, lambda: dry_run(body, question))


def _placeholders(
    new: Callable[[int], Tensor], values: Sequence[int], pattern: Pattern
) -> list[Any]:
    tensors = list(map(new, chosen(values, pattern)))
    pairs = chosen(list(zip(values, pattern, strict=True)), flagged(pattern))
    flags = [new(x).any() if exists == SOMETIMES else new(x) != 0 for x, exists in pairs]
    return unpacked(tensors + flags, pattern)


def gradient_kinds(body: Body, wanted: Marks, seeded: Pattern) -> tuple[list[int | None], Pattern]:
    """Of the arguments' gradients, from the pattern of the upstream ones."""

    def ask(new: Callable[[int], Tensor]) -> tuple[list[int | None], Pattern]:
        seeds = _placeholders(new, body.results, seeded)
        found = pull_back(body, list(map(new, body.arguments)), wanted, seeds)
        kinds = [
            None if x is None else x.ids.size if isinstance(x, RowSparse) else DENSE
            for x in map(value_of, found)
        ]
        return kinds, pattern_of(found)

    found: tuple[list[int | None], Pattern] = _asked(body, ("gradients", *wanted, *seeded), ask)
    return found


def has_tangents(body: Body, moving: Pattern) -> Pattern:
    """The pattern of the results' tangents, from that of the arguments'."""

    def ask(new: Callable[[int], Tensor]) -> Pattern:
        tangents = _placeholders(new, body.arguments, moving)
        return pattern_of(push_forward(body, list(map(new, body.arguments)), tangents)[1])

    found: Pattern = _asked(body, ("tangents", *moving), ask)
    return found


def parts_of(term: Any, like: Tensor, kind: int) -> list[Tensor]:
    """The tensors of a gradient of that kind, without its flag."""
    found = masked(term)
    return [_dense(found, like, summed_in(like))] if kind == DENSE else _rows_of(found, like, kind)


def _rows_of(found: RowSparse | None, table: Tensor, count: int) -> list[Tensor]:
    """The ids and rows of a sparse gradient, padded with rows that count for nothing."""
    spare = count - (0 if found is None else found.ids.size)
    if found is not None and not spare:
        return [found.ids, found.rows]
    ids = repeated(-1, (spare,), np.dtype(np.int64), table)
    rows = repeated(0, (spare, table.shape[1]), table.dtype, table)
    if found is None:
        return [ids, rows]
    return [CONCAT(found.ids, ids, 0), CONCAT(found.rows, rows, 0)]
