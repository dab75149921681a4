"""Opening and rebuilding the structures that are not plain lists, tuples or dicts.

These are their subclasses, dataclasses, other mappings, and the classes that users register. They
are rebuilt without their constructors, which could change the values or want other arguments.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import MemberDescriptorType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .tensor import Tensor

_Container = TypeVar("_Container")
_Extra = TypeVar("_Extra")


class AttributeKey(NamedTuple):
    """The key of a child that is an attribute, and not an item."""

    name: str


class Opened(NamedTuple):
    """One level of a structure. A sequence has no `keys`."""

    keys: tuple[Hashable, ...] | None
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]


class Registration(NamedTuple):
    flatten: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten: Callable[[Any, list[Any]], Any]


REGISTERED: dict[type, Registration] = {}


def register_structure(
    cls: type[_Container],
    flatten: Callable[[_Container], tuple[Iterable[Any], _Extra]],
    unflatten: Callable[[_Extra, list[Any]], _Container],
) -> None:
    """Let instances of `cls` hold tensors wherever nested lists, tuples and dicts can.

    `flatten(instance)` gives `(children, extra)`, and `unflatten(extra, children)` an instance.
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise TypeError(
            f"register_structure: expected a class and two functions, not {cls!r}, {flatten!r} "
            f"and {unflatten!r}"
        )
    if cls in (list, tuple, dict, type(None)) or issubclass(cls, Tensor | np.ndarray):
        raise ValueError(f"register_structure: the meaning of {cls.__name__} cannot be changed")
    REGISTERED[cls] = Registration(flatten, unflatten)


def is_structure(value: object) -> bool:
    """Whether it has children. A model or an array is a leaf, even if it is a dataclass."""
    kind = type(value)
    if kind in REGISTERED or issubclass(kind, list | tuple | dict):
        return True
    has_fields = hasattr(kind, "__dataclass_fields__") or issubclass(kind, Mapping)
    return has_fields and not (callable(value) or hasattr(kind, "__array__"))


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    """The descriptors of the `__slots__` of a class and its bases."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def _attributes(value: object) -> dict[str, Any]:
    own = vars(value) if type(value).__dictoffset__ else {}
    found = {} if own is value else dict(own)
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # it was never set
            found[name] = slot.__get__(value)
    return found


def _set_attributes(target: object, attributes: Mapping[str, Any]) -> None:
    slots = slots_of(type(target))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(target, value)
        else:
            vars(target)[name] = value


def builtin_base(value: object) -> Any:
    """The built-in class that stores its items, whose methods no subclass has overridden."""
    return next((x for x in (OrderedDict, dict, list, tuple) if isinstance(value, x)), object)


def _holds_data(value: object, depth: int = 8) -> bool:
    if depth and isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_data(item, depth - 1) for item in items)
    return isinstance(value, Tensor | np.ndarray) or (depth > 0 and is_structure(value))


def open_structure(value: Any) -> Opened:
    """The children of anything that `is_structure`, and the way to make one with others."""
    kind, base = type(value), builtin_base(value)
    if kind in REGISTERED:
        return _open_registered(value, REGISTERED[kind])
    attributes = _attributes(value)
    fields = getattr(kind, "__dataclass_fields__", ())
    if base is object and isinstance(value, Mapping) and not fields:
        return _open_mapping(value, attributes)
    keyed = issubclass(base, dict)
    items = dict(base.items(value) if keyed else enumerate(value) if base is not object else ())
    # A result that is both a dataclass and a dict has each of its values in two places.
    mirrored = [name for name, x in attributes.items() if name in items and items[name] is x]
    names = [
        name
        for name, x in attributes.items()
        if name not in mirrored and (name in fields or _holds_data(x))
    ]
    fixed = {name: None if name in (*mirrored, *names) else x for name, x in attributes.items()}
    keys, is_own_namespace = tuple(items), keyed and getattr(value, "__dict__", None) is value
    factory = value.default_factory if isinstance(value, defaultdict) else None

    def rebuild(children: list[Any]) -> Any:
        filled = dict(zip(keys, children, strict=False))
        made = tuple.__new__(kind, filled.values()) if base is tuple else base.__new__(kind)
        if base is list:
            list.extend(made, filled.values())
        for key, child in filled.items() if keyed else ():
            base.__setitem__(made, key, child)
        if factory is not None:
            object.__setattr__(made, "default_factory", factory)
        if is_own_namespace:
            object.__setattr__(made, "__dict__", made)
        own = dict(zip(names, children[len(keys) :], strict=True))
        _set_attributes(made, fixed | {name: filled[name] for name in mirrored} | own)
        return made

    children = [*items.values(), *(attributes[name] for name in names)]
    return Opened((*keys, *map(AttributeKey, names)) if keyed or names else None, children, rebuild)


def _open_registered(value: object, registration: Registration) -> Opened:
    parts = registration.flatten(value)
    if not (isinstance(parts, tuple | list) and len(parts) == 2 and isinstance(parts[0], Iterable)):
        raise TypeError(
            f"register_structure: the flatten function of {type(value).__name__} must return "
            "(children, extra)"
        )
    extra = parts[1]
    return Opened(None, list(parts[0]), lambda children: registration.unflatten(extra, children))


def _open_mapping(value: Mapping[Any, Any], attributes: dict[str, Any]) -> Opened:
    """A mapping that is no dict keeps its items in attributes, as UserDict does, or is built in."""
    kind: Any = type(value)
    if not attributes:
        keys = tuple(value)
        return Opened(keys, [*value.values()], lambda new: kind(dict(zip(keys, new, strict=True))))
    names = [name for name, x in attributes.items() if isinstance(x, dict) or _holds_data(x)]
    fixed = attributes | dict.fromkeys(names)

    def rebuild(children: list[Any]) -> Any:
        made = object.__new__(kind)
        _set_attributes(made, fixed | dict(zip(names, children, strict=True)))
        return made

    return Opened(tuple(map(AttributeKey, names)), [attributes[name] for name in names], rebuild)


def refill(target: Any, source: Any) -> None:
    """Give a structure the items and attributes of another of its type."""
    base = builtin_base(target)
    if base is list:
        list.__setitem__(target, slice(None), source)
    elif issubclass(base, dict):
        items = list(base.items(source))
        base.clear(target)
        for key, value in items:
            base.__setitem__(target, key, value)
    _set_attributes(target, _attributes(source))
