"""Finding the Variables and modules that a module holds, and noticing those that were lost."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ..core.context import context
from ..core.tensor import Tensor, Variable

_T = TypeVar("_T")
_ARRAY_TYPES = Tensor, np.ndarray


class Parent:
    """The part of `Module` that a walk needs.

    The walk is made of functions instead of methods, so that no attribute of a subclass hides one.
    """

    _buffer_names: frozenset[str] = frozenset()
    # The attributes that held a Variable after `__init__` or at any walk. Tracking this in
    # `__setattr__` would slow down every assignment.
    _variable_names: frozenset[str] = frozenset()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if inspect.isfunction(init := vars(cls).get("__init__")):
            cls.__init__ = _noting_variables(init)  # type: ignore[method-assign]

    def _attributes_to_search(self) -> Mapping[str, object]:
        return vars(self)


class LostParameter(NamedTuple):
    """A plain tensor or array in an attribute. If that once held a Variable, it is a mistake."""

    kind: type


class Member(NamedTuple):
    """Something that a module holds, under its dotted name."""

    name: str
    value: Parent | Variable | LostParameter
    is_buffer: bool


def direct_members(module: Parent) -> list[Member]:
    """A module's own members in PyTorch's order: parameters, buffers, then modules."""
    for name in module._buffer_names:
        if not isinstance(held := getattr(module, name, None), Variable | None):
            raise TypeError(
                f"{type(module).__name__}: the buffer {name!r} was replaced by a "
                f"{type(held).__name__}, which would not be saved. Change it with assign()"
            )
    members, variable_names = [], set()
    for attribute, contents in module._attributes_to_search().items():
        for name, value in _search(attribute, contents):
            if isinstance(value, Variable):
                variable_names.add(name)
            if not isinstance(value, LostParameter) or name in module._variable_names:
                members.append(Member(name, value, attribute in module._buffer_names))
    _note_variables(module, variable_names)
    return sorted(members, key=lambda member: (isinstance(member.value, Parent), member.is_buffer))


def walk(module: Parent, prefix: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[Member]:
    """Every member below `module`, depth first."""
    ancestors = (*ancestors, id(module))
    for name, value, is_buffer in direct_members(module):
        if id(value) in ancestors:  # a child's reference to its parent
            continue
        yield Member(prefix + name, value, is_buffer)
        if isinstance(value, Parent):
            yield from walk(value, f"{prefix}{name}.", ancestors)


def walk_and_warn(module: Parent) -> list[Member]:
    """Every member, with a warning for each Variable that a plain tensor has replaced."""
    members = list(walk(module))
    for name, value, _ in members:
        if isinstance(value, LostParameter):
            warnings.warn(
                f"{type(module).__name__}: {name!r} was a Variable and is now a plain "
                f"{value.kind.__name__}, so it is neither trained nor saved. `w *= 0.1` and "
                "`w = ...` replace a Variable; change it with assign(), as in `w.assign(w * 0.1)`",
                stacklevel=3,
            )
    return members


def distinct(named: list[tuple[str, _T]]) -> list[tuple[str, _T]]:
    """Each object once, under its first name."""
    first: dict[int, tuple[str, _T]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return list(first.values())


def parameters_among(members: list[Member]) -> list[tuple[str, Variable]]:
    """Each Variable that is no buffer, once, under its first name."""
    return distinct(
        [(x.name, x.value) for x in members if isinstance(x.value, Variable) and not x.is_buffer]
    )


def variables_of(module: Parent) -> dict[str, Variable]:
    """Parameters and buffers, under every name that they have."""
    return {name: value for name, value, _ in walk(module) if isinstance(value, Variable)}


def _search(
    name: str, value: object, ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[str, Parent | Variable | LostParameter]]:
    """Look inside one attribute: through containers, and behind decorators."""
    if isinstance(value, Parent | Variable):
        yield name, value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in ancestors:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _search(f"{name}.{key}", item, (*ancestors, id(value)))
    elif callable(value) and isinstance(inner := inspect.unwrap(value), Parent):
        yield name, inner
    elif isinstance(value, _ARRAY_TYPES):
        yield name, LostParameter(type(value))


def _note_variables(module: Parent, names: set[str]) -> None:
    # A traced function that only lists the parameters must not be seen to change the module.
    if not names <= module._variable_names and context().runner is None:
        vars(module)["_variable_names"] = module._variable_names | names


def _noting_variables(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def init_and_note(self: Parent, /, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        names = {
            name
            for attribute, contents in vars(self).items()
            if isinstance(contents, Variable | list | tuple | dict)
            for name, value in _search(attribute, contents)
            if isinstance(value, Variable)
        }
        _note_variables(self, names)

    return init_and_note
