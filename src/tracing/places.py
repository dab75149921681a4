"""What the walk in reach.py records about each value, attribute and container."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import sources
from .bytecode import AnyUse, Use


class Call(NamedTuple):
    """One call of a traced function, which is where its guards start reading."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: Any
    autocast: bool = False
    is_taped: bool = False  # whether an outer tape is recording


@dataclass(eq=False, slots=True)
class Place:
    """A value that a guard reads."""

    slot: int
    value: Any
    path: str
    is_open: bool = False  # whether the walk has followed it for any use at all


@dataclass(eq=False, slots=True)
class Field:
    """An attribute, a variable or a dict's item. It has a `place` once code may have read it."""

    holder: Place
    source: Any
    path: str
    before: Any
    place: Place | None = None
    uses: set[AnyUse] = field(default_factory=set)

    def now(self) -> Any:
        return self.source.read(self.holder.value)


@dataclass(eq=False, slots=True)
class Namespace:
    """The attributes of an object or a class, with the names that it had when it was reached."""

    owner: Any
    holder: Place
    names: dict[str, None]
    source: Callable[[str], sources.Source]
    prefix: str
    live: Mapping[str, Any] | None = None  # its attributes now, if it is watched for gaining any
    every_name: set[Use] = field(default_factory=set)  # for code that computes names


@dataclass(eq=False, slots=True)
class Contents:
    """A list or a dict, with a copy from before the call. It is read whole if its place is open."""

    place: Place
    before: Any
    keys: tuple[Hashable, ...]  # a dict's, in its own order
