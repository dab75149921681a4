"""A Griffe extension that gives mkdocstrings the public names of the installed hotgrad.

Reading the source would miss much of them. Some are compiled, some are made by decorators, and
Tensor gets its methods on import. So this describes the live objects instead.
"""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import griffe

import hotgrad as hg

# A plain value cannot have a docstring of its own.
CONSTANTS = {
    "NOT_DIFFERENTIABLE": "Pass this to `register_op` as the gradient of an op that has none.",
    "PRIMITIVES": "The names of the ops that a device must run itself.",
    "bfloat16": "The bfloat16 dtype. It needs the `bfloat16` extra.",
    "bool": "The boolean dtype. `from hotgrad import *` leaves it out.",
    **{name: f"The {name} dtype." for name in ("float32", "float64", "int32", "int64", "uint8")},
    "moments": "The names of the tensors that the optimiser keeps for each parameter.",
}
MADE_ONLY_BY_HOTGRAD = hg.Tensor, hg.devices.LogEntry, hg.devices.Operation


def docstring(text: str | None) -> griffe.Docstring | None:
    return griffe.Docstring(text) if text else None


def default_text(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    return getattr(parameter.default, "__name__", repr(parameter.default))


def function(name: str, live: Any, text: str | None) -> griffe.Function:
    """Annotations are left out, since they name private aliases."""
    parameters = [
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=default_text(each),
        )
        for each in inspect.signature(live).parameters.values()
    ]
    return griffe.Function(
        name, parameters=griffe.Parameters(*parameters), docstring=docstring(text)
    )


def is_public(kind: type) -> bool:
    return kind.__name__ in getattr(inspect.getmodule(kind), "__all__", ())


def can_be_documented(member: Any) -> bool:
    """A plain value cannot: its `__doc__` is that of its type."""
    return callable(member) or inspect.isdatadescriptor(member)


def own_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Those that no public base class describes, and a layer's own `forward`."""
    bases = [base for base in kind.__mro__[1:] if is_public(base) or base is str]
    for name in dir(kind):
        member = getattr(kind, name)
        inherited = [getattr(base, name) for base in bases if hasattr(base, name)]
        says_more = member not in inherited and (name == "forward" or member.__doc__)
        if name.startswith("_") or not (can_be_documented(member) or name in CONSTANTS):
            continue
        if not inherited or (callable(member) and says_more):
            yield name, member


def described_class(name: str, kind: type, has_constructor: bool) -> griffe.Class:
    bases = [base.__name__ for base in kind.__mro__[1:] if is_public(base)]
    result = griffe.Class(name, bases=bases[:1], docstring=docstring(kind.__doc__))
    if has_constructor:
        result.set_member("__init__", function("__init__", kind, None))
    for key, member in own_members(kind):
        entry = described(key, member)
        if isinstance(entry, griffe.Function):
            entry.parameters[0].name = "self"  # it is `x` where an op serves as a method
        result.set_member(key, entry)
    return result


def described_module(name: str, module: ModuleType) -> griffe.Module:
    result = griffe.Module(name, docstring=docstring(module.__doc__))
    for key in module.__all__:
        result.set_member(key, described(key, getattr(module, key)))
    return result


def described(name: str, live: Any) -> griffe.Object:
    if inspect.ismodule(live):
        return described_module(name, live)
    if inspect.isclass(live):
        return described_class(name, live, live not in MADE_ONLY_BY_HOTGRAD)
    if name in CONSTANTS:
        return griffe.Attribute(name, docstring=docstring(CONSTANTS[name]))
    if callable(live):
        return function(name, live, live.__doc__)
    return griffe.Attribute(name, docstring=docstring(live.__doc__))


def returned_types() -> griffe.Module:
    """The classes that have no name to import, under names for `reference/returned.md`."""
    traced = hg.function(hg.exp)
    with hg.profile() as profile:
        graph, picked = traced.graph(hg.ones(1)), hg.ones(1).at[0]
    result = griffe.Module("returned")
    for name, value in {"traced": traced, "graph": graph, "profile": profile, "at": picked}.items():
        result.set_member(name, described_class(name, type(value), has_constructor=False))
    return result


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        pkg.members.clear()
        pkg.imports.clear()
        for name in hg.__all__:
            pkg.set_member(name, described(name, getattr(hg, name)))
        pkg.set_member("bfloat16", described("bfloat16", None))
        pkg.set_member("returned", returned_types())
        pkg.exports = list(pkg.members)
