"""The derivatives of a body, and which of them exist at all.

A derivative that does not exist is not the same as zero: zero times an infinite slope is NaN, and
a dense zero makes an optimiser touch every row. So the rules ask first, by a dry run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..autodiff.forward import MissingRule, Tangents
from ..autodiff.tape import Tape
from ..core.context import changed, context
from ..core.dispatch import IDENTITY
from ..core.promotion import as_tensor
from ..core.tensor import Tensor
from ..core.typing import DType
from ..ops.basic import BROADCAST, CONCAT
from ..ops.creation import full
from ..ops.lookup import RowSparse
from .marks import chosen, present, spread
from .staging import Body, dry_run

Maybe = Sequence[Tensor | None]
Marks = Sequence[bool]
# The kind of a gradient: None if there is none, this, or the number of rows of a sparse one.
DENSE = -1


def summed_in(x: Tensor) -> DType:
    """The dtype in which the terms of its gradient are added up."""
    return np.dtype(np.float32) if x.dtype.itemsize == 2 else x.dtype


def repeated(value: int, shape: Sequence[int], dtype: DType, like: Tensor) -> Tensor:
    """A tensor that takes no memory, on the device of another."""
    made: Tensor = BROADCAST(full((), value, dtype, device=like.device), tuple(shape))
    return made


def dense(found: Tensor | None, like: Tensor, dtype: DType) -> Tensor:
    if found is None:
        return repeated(0, like.shape, dtype, like)
    found = as_tensor("gradient", found)
    return found if found.dtype == dtype else found.astype(dtype)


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
        chosen(targets, given), chosen(seeds, given), sources, False, rounds=False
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
    if key not in body.cache:
        body.cache[key] = dry_run(body, question)
    return body.cache[key]


def gradient_kinds(body: Body, wanted: Marks, seeded: Marks) -> list[int | None]:
    """For each argument, if the marked results have upstream gradients."""

    def ask(new: Callable[[int], Tensor]) -> list[int | None]:
        seeds = spread(list(map(new, chosen(body.results, seeded))), seeded)
        return [
            None if x is None else x.ids.size if isinstance(x, RowSparse) else DENSE
            for x in pull_back(body, list(map(new, body.arguments)), wanted, seeds)
        ]

    kinds: list[int | None] = _asked(body, ("gradients", *wanted, *seeded), ask)
    return kinds


def has_tangents(body: Body, moved: Marks) -> tuple[bool, ...]:
    """For each result, if the marked arguments have tangents."""

    def ask(new: Callable[[int], Tensor]) -> tuple[bool, ...]:
        tangents = spread(list(map(new, chosen(body.arguments, moved))), moved)
        return present(push_forward(body, list(map(new, body.arguments)), tangents)[1])

    found: tuple[bool, ...] = _asked(body, ("tangents", *moved), ask)
    return found


def rows_of(found: RowSparse | None, table: Tensor, count: int) -> list[Tensor]:
    """The ids and rows of a sparse gradient, padded with rows that count for nothing."""
    spare = count - (0 if found is None else found.ids.size)
    if found is not None and not spare:
        return [found.ids, found.rows]
    ids = repeated(-1, (spare,), np.dtype(np.int64), table)
    rows = repeated(0, (spare, table.shape[1]), table.dtype, table)
    if found is None:
        return [ids, rows]
    return [CONCAT(found.ids, ids, 0), CONCAT(found.rows, rows, 0)]
