"""What guards need to know about Python's kinds of object, and whose code is whose."""

from __future__ import annotations

import array
import enum
import functools
import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable, MappingView
from contextvars import ContextVar
from operator import attrgetter
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from .._public import own_name
from ..autodiff.gradient_tape import GradientTape
from ..core.containers import REGISTERED
from ..core.tensor import Tensor, Variable
from .sources import ABSENT

_LIBRARIES = sys.stdlib_module_names | {"hotgrad", "numpy"}
_PLAIN = frozenset({type(None), type(...), type(ABSENT), bool, int, float, complex, str, bytes})
_CACHED_FUNCTION = type(functools.cache(id))

# For objects without a `__dict__` to show it: how to read what they hold.
_CONTENTS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (MethodType, attrgetter("__func__", "__self__")),
    ((BuiltinMethodType, MethodWrapperType), attrgetter("__name__", "__self__")),
    (functools.partial, attrgetter("func", "args", "keywords")),
    (property, attrgetter("fget", "fset")),
    ((staticmethod, classmethod), attrgetter("__func__")),
    (slice, attrgetter("start", "stop", "step")),
    ((set, frozenset, deque, MappingView), tuple),
    (MappingProxyType, dict),
    ((bytearray, memoryview, array.array), np.asarray),
    (weakref.ref, lambda reference: reference()),
    (ContextVar, lambda variable: variable.get(ABSENT)),
)


def is_library(module: object) -> bool:
    """Whether a module's name is Python's, NumPy's or hotgrad's. Their globals are not watched."""
    return isinstance(module, str) and (
        module.partition(".")[0] in _LIBRARIES or module.startswith("_cython_")
    )


def is_layer(value: object) -> bool:
    return any(base.__module__ == "hotgrad.nn" for base in type(value).__mro__)


def is_hotgrad_class(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "hotgrad"


def is_plain(value: object) -> bool:
    """Whether it is a value that cannot change and holds nothing that can, such as a number."""
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, np.generic | np.dtype | enum.Enum | np.ufunc):
        return True
    if isinstance(value, BuiltinMethodType):
        return isinstance(value.__self__, ModuleType | None)
    if kind is FunctionType or kind.__name__ == "cython_function_or_method":
        return is_library(value.__module__) and own_name(value) is not None
    if issubclass(kind, tuple | Tensor) or contents_reader(value) is not None:
        return False
    # Dates, paths, fractions and their like.
    hashes_by_value = kind.__hash__ not in (None, object.__hash__)
    return hashes_by_value and not kind.__dictoffset__ and is_library(kind.__module__)


def contents_reader(value: object) -> Callable[[Any], Any] | None:
    """A function that gives what the value holds besides its attributes, if it holds anything."""
    kind = type(value)
    for kinds, reader in _CONTENTS:
        if issubclass(kind, kinds):
            return reader
    is_foreign_array = hasattr(kind, "__array__") and not issubclass(kind, Tensor | np.ndarray)
    return np.asarray if is_foreign_array else None


def registered_contents(value: object) -> tuple[tuple[Any, ...], Any]:
    children, extra = REGISTERED[type(value)].flatten(value)
    return tuple(children), extra


def is_interchangeable(value: object) -> bool:
    """Whether another object of its type that holds the same would do as well."""
    kind = type(value)
    if issubclass(kind, weakref.ref | ContextVar | property) or is_layer(value):
        return False
    if kind in REGISTERED or kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        return True
    compares_by_value = isinstance(kind.__eq__, FunctionType)
    return compares_by_value or contents_reader(value) is not None


def holds_members(value: object, depth: int = 4) -> bool:
    """Whether `Module.parameters()` may find something in an attribute, now or once it is set."""
    if depth and isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(item is not None and holds_members(item, depth - 1) for item in items)
    return value is None or isinstance(value, Variable) or callable(value)


def cached_tensors(value: object) -> list[Tensor]:
    """The tensors that a function under `functools.cache` remembers, alone or in tuples."""
    if type(value) is not _CACHED_FUNCTION:
        return []
    found, level = [], gc.get_referents(value)
    for _ in range(3):
        found += [each for each in level if isinstance(each, Tensor)]
        level = gc.get_referents(*(each for each in level if type(each) in (dict, tuple, list)))
    return found


def random_state(value: Any) -> str | None:
    """The state of one of NumPy's random generators, or None for anything else."""
    module = sys.modules.get("numpy.random")
    if module is None or not str(type(value).__module__).startswith("numpy.random"):
        return None
    if isinstance(value, module.RandomState):
        state = value.get_state(legacy=False)
    else:
        state = getattr(getattr(value, "bit_generator", value), "state", None)
    with np.printoptions(threshold=sys.maxsize):
        return repr(state)


def hidden_state(value: object) -> str | None:
    """What it is, if using it changes it in a way that no guard can see."""
    if issubclass(type(value), GradientTape):
        return "tape"
    is_builtin_iterator = isinstance(getattr(type(value), "__next__", None), WrapperDescriptorType)
    return "iterator" if is_builtin_iterator and not hasattr(type(value), "write") else None
