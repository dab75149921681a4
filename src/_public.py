"""What users see of the package: the names in `dir()` and in pickles, and warnings' lines."""

import os
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


def claim(member: object, module: str) -> None:
    """Set a class's or function's `__module__` to its public module, which pickles store."""
    if callable(member) and member.__module__ != module:
        member.__module__ = module


def public_members(namespace: dict[str, Any]) -> dict[str, Any]:
    """What a module's namespace holds under names with no leading underscore, except modules."""
    members = namespace.items()
    return {name: x for name, x in members if name[0] != "_" and not isinstance(x, ModuleType)}


def export(namespace: dict[str, Any], *others: str) -> None:
    """Give a module an `__all__` of its `public_members` and `others`, so none is listed twice."""
    namespace["__all__"] = sorted({*public_members(namespace), *others})


def export_functions(namespace: dict[str, Any]) -> None:
    """Give a module an `__all__` of the public functions that it defines, and not its imports."""
    module = namespace["__name__"]
    functions = {n: x for n, x in public_members(namespace).items() if type(x) is FunctionType}
    namespace["__all__"] = [n for n, x in functions.items() if x.__module__ == module]


def publish(namespace: dict[str, Any], *others: str) -> None:
    """Claim a module's public names, and keep the rest out of `dir()`.

    A module with no `__all__` is given one by `export`.
    """
    if "__all__" not in namespace:
        export(namespace, *others)
    for name in namespace["__all__"]:
        claim(namespace.get(name), namespace["__name__"])
    namespace["__dir__"] = lambda: [*namespace["__all__"], *(x for x in namespace if x[0] == "_")]


def own_name(wrapper: object) -> str | None:
    """The name that pickle can store for a decorated function, if its module holds it under one."""
    name = getattr(wrapper, "__qualname__", "")
    return name if getattr(sys.modules.get(wrapper.__module__), name, None) is wrapper else None


def user_frame() -> tuple[FrameType | None, int]:
    """The nearest frame outside hotgrad, and its `stacklevel` for the caller's `warnings.warn`."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return frame, level
