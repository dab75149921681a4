"""What a call leaves behind, its result and what it stored, as recipes that a replay follows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..core.containers import REGISTERED, builtin_base
from ..core.device import Device
from ..core.structure import has_children, open_level, rebuild_level
from ..core.tensor import Deferred, Tensor, Variable
from .checks import is_same
from .known import is_plain
from .places import Contents
from .reach import Reach

_DEEPEST = 100  # levels of nesting, beyond which a structure is taken to contain itself


class Replayed(NamedTuple):
    """What recipes draw on."""

    slots: list[Any]  # as the guards filled them
    results: list[Tensor]  # the graph's
    built: dict[int, Any]  # so that an object that is in two places is made once


Recipe = Callable[[Replayed], Any]
Store = Callable[[Replayed], None]


class Unrepeatable(Exception):
    """The call made something that a replay cannot make again. Its message is for a warning."""


def _set_contents(container: Any, contents: Any) -> None:
    base = builtin_base(container)
    if base is list:
        list.__setitem__(container, slice(None), contents)
    else:
        base.clear(container)
        for key, value in contents.items():
            base.__setitem__(container, key, value)


def _rebuild_deferred(kind: type[Deferred], abstract: Deferred, parts: dict[str, Any]) -> Deferred:
    made = kind.__new__(kind)
    Deferred.__init__(made, abstract)
    vars(made).update(parts)
    return made


class Outputs:
    """Compares what a call could reach with how the walk found it, and writes recipes for it.

    A recipe names slots and results, never the objects of this call, which it would keep alive.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._recipes: dict[int, tuple[Recipe, Any]] = {}
        self.tensors: list[Tensor] = []  # that the call made, and so the graph must give
        self.changed_fields = [
            field
            for field in reach.fields.values()
            if not self._is_as_before(field.now(), field.before)
        ]
        self.changed_contents = [x for x in reach.contents.values() if self._has_changed(x)]

    @staticmethod
    def _is_as_before(now: Any, before: Any) -> bool:
        return now is before or (is_plain(now) and is_same(now, before))

    def _has_changed(self, contents: Contents) -> bool:
        now, before = contents.place.value, contents.before
        if isinstance(before, dict):  # its fields cover the values
            return contents.place.is_open and not is_same((*now,), contents.keys)
        now = list.copy(now)
        return len(now) != len(before) or not all(map(self._is_as_before, now, before))

    def undo(self) -> None:
        for field in self.changed_fields:
            field.source.write(field.holder.value, field.before)
        for contents in self.changed_contents:
            _set_contents(contents.place.value, contents.before)

    def stores(self) -> list[Store]:
        """What repeats each change that the call made outside itself."""
        for path, is_unchanged in self._reach.fixed:
            if not is_unchanged():
                raise Unrepeatable(f"it changes {path} in place")
        stores = [
            self._store(field.source.write, field.holder.slot, field.now(), field.path)
            for field in self.changed_fields
        ]
        for contents in self.changed_contents:
            slot, now, path = contents.place.slot, contents.place.value, contents.place.path
            if isinstance(now, dict):
                stores.append(
                    self._store(_set_contents, slot, dict(builtin_base(now).items(now)), path)
                )
            elif contents.place.is_open:
                stores.append(self._store(_set_contents, slot, list.copy(now), path))
            else:
                stores.append(self._store(list.extend, slot, now[len(contents.before) :], path))
        return stores

    def _store(self, write: Callable[[Any, Any], None], slot: int, value: Any, path: str) -> Store:
        recipe = self.recipe(value, f"it stores, in {path},")
        return lambda replayed: write(replayed.slots[slot], recipe(replayed))

    def recipe(self, value: Any, doing: str, depth: int = 0) -> Recipe:
        """The way to make `value` again. `doing` begins the reason, if there is none."""
        if id(value) not in self._recipes:
            self._recipes[id(value)] = self._new_recipe(value, doing, depth), value
        return self._recipes[id(value)][0]

    def _new_recipe(self, value: Any, doing: str, depth: int) -> Recipe:
        if (place := self._reach.places.get(id(value))) is not None:
            slot = place.slot
            return lambda replayed: replayed.slots[slot]
        if is_plain(value) or isinstance(value, Variable | Device | type | ModuleType | Enum):
            return functools.partial(_constant, value)
        if type(value) is Tensor:
            index = len(self.tensors)
            self.tensors.append(value)
            return lambda replayed: replayed.results[index]
        make: Callable[[list[Any]], Any]
        children: Sequence[Any]
        if type(value) is np.ndarray and not value.dtype.hasobject:
            children, make = (), functools.partial(_copy, value.copy())
        elif isinstance(value, Deferred):
            kind, abstract = type(value), Deferred(value)
            children, make = [{**vars(value)}], lambda x: _rebuild_deferred(kind, abstract, *x)
        elif isinstance(value, slice):
            children, make = (value.start, value.stop, value.step), lambda x: slice(*x)
        elif has_children(value) and depth < _DEEPEST and not _has_other_state(value):
            keys, children, rebuild = open_level(value)
            make = functools.partial(rebuild_level, rebuild, keys)
        else:
            raise Unrepeatable(f"{doing} a new {type(value).__name__}, which a replay cannot make")
        parts, key = [self.recipe(child, doing, depth + 1) for child in children], id(value)

        def build(replayed: Replayed) -> Any:
            if key not in replayed.built:
                replayed.built[key] = make([part(replayed) for part in parts])
            return replayed.built[key]

        return build


def _has_other_state(value: object) -> bool:
    """Whether a structure holds more than children and plain values, which copies would share."""
    if type(value) in REGISTERED:
        return False
    children = {id(child) for child in open_level(value)[1]}
    others = [x for x in getattr(value, "__dict__", {}).values() if id(x) not in children]
    return not all(is_plain(y) for x in others for y in (x if type(x) is tuple else [x]))


def _constant(value: Any, _: Replayed) -> Any:
    return value


def _copy(array: Any, _: list[Any]) -> Any:
    return array.copy()
