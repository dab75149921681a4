"""How far the walk must look into an object, given its kind and what is done with it."""

import inspect
import operator
import re
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Protocol, runtime_checkable

from ..core.containers import REGISTERED
from ..core.tensor import Deferred, Variable
from . import known
from .bytecode import AnyUse, Use
from .checks import is_written_in_python
from .sources import ABSENT

_READERS_OF_NAMES = getattr, hasattr, setattr, vars, dir, operator.attrgetter, operator.methodcaller
_FIELD_OF_A_TEMPLATE = re.compile(r"\{\w*(\[.*\])?\.[^\W\d]")  # as in "{0.rate}".format(x)
_NUMBERED_WEIGHT = re.compile(r"(weight|bias)_[ih]h_l\d")


@runtime_checkable
class _Empty(Protocol):
    pass


_OF_EVERY_PROTOCOL = frozenset({*dir(_Empty), "__annotations__", "__orig_bases__"})


def is_layer(value: object) -> bool:
    return any(base.__module__ == "hotgrad.nn" for base in type(value).__mro__)


def is_the_user_s(value: object) -> bool:
    """Whether a name that the user's code computes may be one of its attributes."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] != "hotgrad"
    package = known.package_of(value if isinstance(value, type) else type(value))
    return is_layer(value) or package not in ("hotgrad", "logging")


def is_read_unseen(value: object) -> bool:
    """Whether code that is not watched reads its attributes."""
    modules = {base.__module__ for base in type(value).__mro__}
    # An optimiser has guards of its own for its options.
    is_helper = "hotgrad.optim" in modules and not hasattr(type(value), "_prepare_for_tracing")
    return is_helper or isinstance(value, Deferred) or known.package_of(type(value)) == "numpy"


def is_simple_namespace(value: object) -> bool:
    return isinstance(value, SimpleNamespace)


def intercepts_attributes(value: object) -> bool:
    methods = type(value).__getattribute__, type(value).__setattr__
    return any(isinstance(each, FunctionType) for each in methods)


def may_be_patched(kind: type) -> bool:
    """Whether a class needs guards. Of the trusted packages' classes, only layers do."""
    is_trusted = known.package_of(kind) in known.TRUSTED and not hasattr(kind, "forward")
    return is_written_in_python(kind) and not is_trusted


def computes_names(value: object) -> bool:
    """Whether it reads attributes whose names are in no code."""
    if type(value) is str:
        return _FIELD_OF_A_TEMPLATE.search(value) is not None
    return any(value is each for each in _READERS_OF_NAMES)


def protocol_members(value: Any) -> list[str]:
    """The attributes that `isinstance` looks for, if the value is a `typing.Protocol`."""
    if not (issubclass(type(value), type) and vars(value).get("_is_protocol")):
        return []
    bases = [x for x in value.__mro__ if vars(x).get("_is_protocol")]
    names = [x for base in bases for x in (*vars(base), *inspect.get_annotations(base))]
    return [x for x in names if x not in _OF_EVERY_PROTOCOL]


def registered_contents(value: object) -> tuple[tuple[Any, ...], Any]:
    children, extra = REGISTERED[type(value)].flatten(value)
    return tuple(children), extra


def is_interchangeable(value: object) -> bool:
    """Whether another object of its type that holds the same would do as well."""
    kind = type(value)
    by_identity = weakref.ref, ContextVar, property, type, known.CACHED_FUNCTION, *known.PLAIN
    if issubclass(kind, by_identity) or is_layer(value):
        return False
    if kind in REGISTERED or kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        return True
    return isinstance(kind.__eq__, FunctionType) or known.contents_reader(value) is not None


def holds_members(value: object, depth: int = 4) -> bool:
    """Whether `Module.parameters()` may find something in an attribute, now or later."""
    if depth and isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return not items or any(x is not None and holds_members(x, depth - 1) for x in items)
    is_wrapper = callable(value) and not known.why_unknown(value)
    return is_wrapper or isinstance(value, Variable | Mapping)


def is_numbered_weight(name: object) -> bool:
    """Whether a recurrent layer computes this name, and then uses whatever it holds."""
    return _NUMBERED_WEIGHT.match(str(name)) is not None


def _is_opaque(value: object) -> bool:
    """Whether it is, or only lists, objects that neither hotgrad nor its guards look into."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_opaque, value))
    return known.why_unknown(value) is not None and not known.is_foreign_array(type(value))


def is_read(value: object, use: AnyUse) -> bool:
    """Whether this use of a field can depend on the value that it holds."""
    if use is Use.CALL:
        return callable(value) or hasattr(type(value), "__get__") or value is ABSENT
    if use is Use.PRINT:
        return not hasattr(type(value), "write")
    return use is not Use.STORE and not (use is Use.COPY and _is_opaque(value))
