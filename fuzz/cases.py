"""What an entry gives, and the table of entries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from .draws import Draw
from .operands import Operand


@dataclass(frozen=True)
class Case:
    """One call, written for hotgrad and for PyTorch as functions of the operands.

    Both get `options` as keywords, and give a tensor or nested tuples of them. An operand may be
    None. `unit` is the size of the terms behind the results, where that is far from 1.

    If `stateful`, each function takes nothing, makes fresh state, and gives the real function. That
    is then called twice, and no derivative is taken.
    """

    ours: Callable
    theirs: Callable
    operands: Sequence[Operand | None]
    options: dict | None = None
    unit: float = 1.0
    stateful: bool = False


class Entry(NamedTuple):
    make_case: Callable[[Draw], Case]
    weight: int  # how many cases it gets, for each one that the simplest entry gets


ENTRIES: dict[str, Entry] = {}


def entry(names, weight=1):
    """Decorate `f(draw, name) -> Case`, which serves each of the space-separated `names`."""

    def register(function):
        for name in names.split():
            assert name not in ENTRIES, f"{name} has an entry already"
            ENTRIES[name] = Entry(partial(function, name=name), weight)
        return function

    return register
