"""What the walk over a function's reach notes of each value, attribute and container."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import sources
from .bytecode import Uses


class Call(NamedTuple):
    """What guards start from."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: Any
    autocast: bool = False
    is_taped: bool = False  # whether an outer tape is recording


@dataclass(eq=False, slots=True)
class Place:
    """A value that a guard reads. `uses` are those that the walk has followed from it."""

    slot: int
    value: Any
    path: str
    uses: Uses = frozenset()


@dataclass(eq=False, slots=True)
class Field:
    """An attribute, a variable or a dict's item. It has a `place` once code may have read it."""

    holder: Place
    source: Any
    path: str
    before: Any
    place: Place | None = None
    is_stored: bool = False

    def now(self) -> Any:
        return self.source.read(self.holder.value)


@dataclass(eq=False, slots=True)
class Namespace:
    """The attributes of an object or a class, with the names that it had when it was reached."""

    owner: Any
    holder: Place
    names: tuple[str, ...]
    source: Callable[[str], sources.Source]
    prefix: str
    every_name: Uses = frozenset()  # for code that computes names
    new_names: Callable[[], Iterator[str]] | None = None  # if it is watched for gaining any


@dataclass(eq=False, slots=True)
class Contents:
    """A list or a dict, with a copy from before the call."""

    place: Place
    before: Any
    keys: tuple[Hashable, ...]  # a dict's, in its own order
    is_read_whole: bool = False  # and not only by key, for its length or to append to
