"""The kinds of object and the compiled code that guards understand. Nothing else is replayed."""

import array
import datetime
import functools
import gc
import operator
import re
import threading
import types
import weakref
from abc import ABC
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter
from types import BuiltinMethodType, FunctionType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from .._public import own_name
from ..autodiff.gradient_tape import GradientTape
from ..core.tensor import Tensor
from .checks import is_written_in_python
from .places import Call
from .sources import ABSENT

# Their Python code keeps no state that matters, so the names that it uses need no guards.
TRUSTED = frozenset({"hotgrad", "numpy", "re", "typing", "abc", "copy", "copyreg"})
# Their compiled code reads and changes nothing but its arguments, apart from these names.
_PURE = dict.fromkeys(
    "math cmath itertools operator collections bisect heapq struct re sre abc types typing "
    "weakref warnings ml_dtypes".split(),
    "",
) | {
    "builtins": "open input eval exec globals locals breakpoint __import__ __subclasses__",
    "functools": "cache_info cache_clear",
    "array": "fromfile tofile",
    "numpy": "fromfile tofile dump load save datetime64 seterr geterr",
    "hotgrad": "load save export_onnx memory_stats empty_cache get_config show_config "
    "get_num_threads set_num_threads set_convolution configure_cuda",
}
_ALSO_PURE = frozenset(
    "posix.fspath nt.fspath sys.intern sys.exc_info sys.exception sys._getframemodulename".split()
)
_ADVICE = {
    "random": "it draws from Python's random module. Use hotgrad.random",
    "numpy.random": "it draws from numpy.random. Use hotgrad.random",
    **dict.fromkeys(
        ("thread", "queue"), "it works with other threads or processes, which cannot be watched"
    ),
}
_IMMUTABLE_TYPE = 1 << 8  # Python's own classes have this flag, and few others do

PLAIN = frozenset({
    *map(type, (None, ..., NotImplemented, ABSENT, list[int], int | str)),
    *(bool, int, float, complex, str, bytes, range, re.Pattern, types.CodeType),
    *(datetime.date, datetime.datetime, datetime.timedelta),
})  # fmt: skip
ARRAYS = np.ndarray, np.memmap  # other subclasses give their methods other meanings
CACHED_FUNCTION = type(functools.cache(id))
_COMPILED_FUNCTIONS = (
    *(BuiltinMethodType, MethodWrapperType, np.ufunc, type(np.sum), types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)


def _cached_results(function: Any) -> tuple[Any, ...]:
    """The keys and results that a function under `functools.cache` remembers, in a fixed order."""
    held = [x for x in gc.get_referents(function) if x is not vars(function)]
    cache = next(x for x in reversed(held) if type(x) is dict)
    if function.cache_parameters()["maxsize"] is None:
        return (*cache, *cache.values())
    held = [x for x in held if not (type(x) is type and package_of(x) == "functools")]
    return tuple(sorted((x for x in held if x is not cache), key=id))


def _default_factory(table: Any) -> Any:
    """A function that holds nothing is as good as any other with its code."""
    factory = table.default_factory
    is_bare = type(factory) is FunctionType and not (factory.__closure__ or factory.__defaults__)
    return factory.__code__ if is_bare else factory


_DICTS: tuple[dict[int, int], ...] = {}, OrderedDict()
_VIEWS = [type(view) for each in _DICTS for view in (each.keys(), each.values(), each.items())]
# For objects without a `__dict__` to show it: how to read what they hold.
_CONTENTS: dict[Any, Callable[[Any], Any]] = {
    types.MethodType: attrgetter("__func__", "__self__"),
    **dict.fromkeys((BuiltinMethodType, MethodWrapperType), attrgetter("__name__", "__self__")),
    **dict.fromkeys((staticmethod, classmethod), attrgetter("__func__")),
    **dict.fromkeys((set, frozenset, deque, *_VIEWS), tuple),
    **dict.fromkeys((bytearray, memoryview, array.array), np.asarray),
    **{kind: kind.__reduce__ for kind in (attrgetter, operator.itemgetter, operator.methodcaller)},
    functools.partial: attrgetter("func", "args", "keywords"),
    property: attrgetter("fget", "fset"),
    slice: attrgetter("start", "stop", "step"),
    types.MappingProxyType: dict,
    defaultdict: _default_factory,
    weakref.ref: operator.call,
    ContextVar: lambda variable: variable.get(ABSENT),
    CACHED_FUNCTION: _cached_results,
}
# The compiled classes whose instances show the walk all that they hold.
_KNOWN = PLAIN | {
    *(object, type, ModuleType, FunctionType, types.SimpleNamespace, threading.local, list, dict),
    *(OrderedDict, np.ndarray, types.MemberDescriptorType, types.GetSetDescriptorType, *_CONTENTS),
    *map(type, (vars(ABC)["_abc_impl"], vars(Call)["args"])),
}


def package_of(value: object) -> str:
    """The package that defines a class or a function. `_random` goes by the name `random`."""
    module = str(getattr(value, "__module__", None))
    return "numpy.random" if module.startswith("numpy.random") else module.split(".")[0].lstrip("_")


def contents_reader(value: object) -> Callable[[Any], Any] | None:
    """A function that gives what the value holds besides its attributes, if it holds anything."""
    return next((_CONTENTS[x] for x in type(value).__mro__ if x in _CONTENTS), None)


def is_foreign_array(kind: type) -> bool:
    protocols = "__array__", "__array_interface__", "__dlpack__"
    return any(hasattr(kind, x) for x in protocols) and kind not in ARRAYS


def _is_compiled_function(kind: type) -> bool:
    return issubclass(kind, _COMPILED_FUNCTIONS) or kind.__name__ == "cython_function_or_method"


def _is_impure(package: str, name: str) -> bool:
    return name in _PURE.get(package, "").split()


def _unknown_base(kind: type, is_made_here: bool) -> type | None:
    """An unknown compiled class behind `kind`. What the call makes holds only what it was given."""
    for base in kind.__mro__:
        if not (base in _KNOWN or is_written_in_python(base) or issubclass(base, tuple)):
            package = package_of(base)
            is_pure = package in _PURE and (
                package != "builtins" or base.__flags__ & _IMMUTABLE_TYPE
            )
            if not (is_pure and (is_made_here or package in ("hotgrad", "typing"))):
                return base
    return None


def _cause(doing: str, name: str, source: object = None) -> str:
    generic = f"it {doing} {name.removeprefix('builtins.')}, which cannot be watched"
    return _ADVICE.get(package_of(source), generic)


def _why_not_call(function: Any) -> str | None:
    name, owner = function.__name__, getattr(function, "__self__", None)
    if isinstance(function, np.ufunc):  # anyone can make one
        return None if vars(np).get(name) is function else _cause("calls the ufunc", name)
    if isinstance(owner := getattr(function, "__objclass__", owner), ModuleType | None):
        package, full_name = package_of(function), f"{function.__module__}.{name}"
        is_pure = full_name in _ALSO_PURE or (package in _PURE and not _is_impure(package, name))
        is_pure |= function.__qualname__ in ("str.maketrans", "bytes.maketrans")
        return None if is_pure else _cause("calls", full_name, function)
    kind = owner if isinstance(owner, type) else type(owner)
    base, packages = _unknown_base(kind, is_made_here=True), {*map(package_of, kind.__mro__)}
    reads_clock = owner is kind and "datetime" in packages
    is_pure = not (base or reads_clock or any(_is_impure(each, name) for each in packages))
    return None if is_pure else _cause("calls", f"{kind.__name__}.{name}", base)


def why_unknown(value: Any) -> str | None:
    """Why a function that uses this value cannot be replayed, if it cannot."""
    kind = type(value)
    if kind in PLAIN or (issubclass(kind, Tensor | np.dtype | np.generic) and kind is not np.void):
        return None
    if _is_compiled_function(kind):
        return _why_not_call(value)
    if kind is FunctionType:
        package = package_of(value)
        is_impure = package == "importlib" or _is_impure(package, value.__qualname__)
        return _cause("calls", f"{package}.{value.__name__}") if is_impure else None
    if issubclass(kind, type):
        base = _unknown_base(value, is_made_here=True)
        if base or value is np.datetime64 or issubclass(value, datetime.date):
            return _cause("uses the class", f"{value.__module__}.{value.__name__}", base)
        return None
    if issubclass(kind, GradientTape):
        return "it uses a tape that was made outside it"
    if issubclass(kind, np.ndarray) and value.dtype.hasobject:
        return _cause("uses", "an array of objects")
    if (base := _unknown_base(kind, is_made_here=False)) or is_foreign_array(kind):
        what = (
            "an iterator"
            if hasattr(kind, "__next__") and not hasattr(kind, "write")
            else "an object"
        )
        return _cause(f"uses {what} of the class", f"{kind.__module__}.{kind.__name__}", base)
    return None


def is_plain(value: object) -> bool:
    """Whether it is a value that cannot change and holds nothing that can, such as a number."""
    kind = type(value)
    if kind in PLAIN or issubclass(kind, np.generic | np.dtype):
        return kind is not np.void
    if kind is FunctionType:
        is_fixed = package_of(value) in TRUSTED and own_name(value) is not None
    elif _is_compiled_function(kind):
        is_fixed = isinstance(getattr(value, "__self__", None), ModuleType | None)
    else:
        is_fixed = issubclass(kind, type) and not is_written_in_python(value)
    return is_fixed and why_unknown(value) is None
