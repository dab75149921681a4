"""Turning the code that runs in a traced call into names for the walk to follow."""

from __future__ import annotations

import gc
import importlib.util
import os
import sys
from types import CodeType, FrameType, FunctionType, ModuleType

from ..core.containers import is_structure
from . import objects
from .bytecode import WHOLE, Use, inner_code, names_in
from .reach import Reach

# These, and all that they call, run only while tracing.
_SILENT = frozenset({"logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib"})
# Parts of Python's library that read the user's objects for them. The rest is taken to read none.
_READ_OBJECTS = frozenset({"collections", "copy", "dataclasses", "os", "weakref", "configparser"})
_CONCURRENT = frozenset({"queue", "concurrent", "multiprocessing", "asyncio"})
_MEMBERS = frozenset({Use.MEMBERS})


def _is_user_object(value: object) -> bool:
    if isinstance(value, ModuleType):
        # Every attribute of an installed package, such as torch, would lead to all of it.
        installed = "site-packages" in str(vars(value).get("__file__")).split(os.sep)
        return not (installed or objects.is_library(value.__name__))
    return objects.is_layer(value) or not objects.is_hotgrad_class(type(value))


class Listener:
    """What a `CodeWatcher` reports to."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._closures: set[CodeType] = set()  # whose functions the call itself can have made
        self._not_imported = {"numpy.random"} - sys.modules.keys()
        self.handles_errors = False

    @property
    def imported_a_module(self) -> bool:
        """Whether the call loaded a module that it uses, and that the walk has therefore missed."""
        return not self._not_imported.isdisjoint(sys.modules)

    def refuse(self, cause: str) -> None:
        self._reach.causes.append(cause)

    def note_random_draw(self) -> None:
        self.refuse("it draws from Python's random module. Use hotgrad.random")

    def note_code(self, frame: FrameType) -> bool:
        """Follow what the frame's code names. False says that its callees do not matter."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package in _SILENT or (code.co_name == "<module>" and "__spec__" in frame.f_globals):
            return False
        if not objects.is_library(module):
            self._note_user_code(frame)
        elif package in _CONCURRENT or code.co_qualname == "Thread.start":
            self.refuse("it works with other threads or processes")
        elif module.startswith("hotgrad.nn.") or package in _READ_OBJECTS:
            self._note_library_code(frame, package)
        elif module == "hotgrad.core.containers" and code.co_name == "open_structure":
            self._reach.name_every_attribute(is_structure, WHOLE)
        return True

    def _note_library_code(self, frame: FrameType, package: str) -> None:
        names = names_in(frame.f_code)
        self._reach.name_attributes(names.attributes)
        if names.computes_names and package == "hotgrad":
            self._reach.name_every_attribute(objects.is_layer, _MEMBERS)
        elif names.computes_names and package in ("copy", "dataclasses"):
            self._reach.name_every_attribute(_is_user_object, WHOLE)
        if package == "os" and "environ" in names.globals:
            self._reach.name_globals(frame.f_globals, {"environ": WHOLE})

    def _note_user_code(self, frame: FrameType) -> None:
        code, scope, reach = frame.f_code, frame.f_globals, self._reach
        names = names_in(code)
        self.handles_errors |= names.handles_errors or code.co_name == "__exit__"
        for imported in names.imports:
            self._note_import(imported, scope.get("__package__"))
        reach.name_globals(scope, names.globals)
        if "globals" in names.globals:
            reach.name_globals(scope, {name: WHOLE for name in scope if name[:2] != "__"})
        reach.name_attributes(names.attributes)
        if names.computes_names:
            reach.name_every_attribute(_is_user_object, WHOLE)
        reach.name_closure(code, names.closure)
        self._closures.update(inner_code(code))
        is_known = code in reach.functions or code in self._closures
        if names.closure.keys() - {"__class__"} and not is_known:
            # A frame does not tell its function. This search is slow, but seldom needed.
            for each in gc.get_referrers(code):
                if isinstance(each, FunctionType):
                    reach.reach(each, code.co_name)

    def _note_import(self, name: str, package: str | None) -> None:
        if name.startswith(".") and package:
            name = importlib.util.resolve_name(name, package)
        for each in (name, name.partition(".")[0]):
            if each in sys.modules:
                self._reach.reach(sys.modules[each], each)
            else:
                self._not_imported.add(each)
