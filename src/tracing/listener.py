"""Turning the code that runs in a traced call into names for the walk to follow."""

import abc
import gc
import importlib.util
import os
import re
import sys
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ..core.containers import is_structure
from ..core.tensor import Tensor
from . import known, objects
from .bytecode import KNOWN_BUILTINS, AnyUse, Dot, SourceLine, Use, inner_code, lines_of
from .reach import MODE, Reach

# These, and all that they call, run only while tracing.
_SILENT = frozenset({"logging", "warnings", "_py_warnings", "_frozen_importlib"})
_IMPORTING = frozenset({"importlib", "importlib._bootstrap", "importlib._bootstrap_external"})
# What these call, such as Numba, is for hotgrad's own ends.
_DRIVERS = "hotgrad.kernels.", "hotgrad.devices.", "hotgrad._mpi"
# These only pass a call on: a repr's test for cycles, and what `contextmanager` makes.
_PLUMBING = re.compile(r"recursive_|^contextmanager|^_GeneratorContextManager.*__$")
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
# They lead out of what the walk can see.
_INTERNALS = frozenset({"__globals__", "__closure__", "__builtins__", "gi_frame", "tb_frame"})


def _is_standard(module: str, file: str) -> bool:
    """Whether code is Python's own. Its name cannot tell, since a user's package may share that."""
    package = module.partition(".")[0]
    is_frozen = file.startswith("<frozen ")
    return is_frozen or (
        package in sys.stdlib_module_names and file.startswith(_STANDARD_FOLDER + package)
    )


def _asks_for_a_level(code: CodeType, is_logging: bool, caller_is_watched: bool) -> bool:
    """Logging is not watched, but the user's code can branch on what it answers."""
    if is_logging:
        return caller_is_watched and code.co_name in ("isEnabledFor", "getEffectiveLevel")
    return "getLogger" in code.co_names and "level" in code.co_names


def _logging_levels() -> tuple[object, ...]:
    """All that decides which messages are logged. A new logger changes nothing until it is set."""
    import logging  # the code that asks has imported it already

    root = logging.root
    loggers = [
        x for x in (root, *root.manager.loggerDict.values()) if isinstance(x, logging.Logger)
    ]
    changed = [(x.name, x.level, x.disabled) for x in loggers if x.level or x.disabled]
    return root.manager.disable, *changed


class Listener:
    """What a `CodeWatcher` reports to."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._outer: dict[CodeType, CodeType] = {}  # of the functions that the call can have made
        self.handles_errors = False

    def refuse(self, cause: str) -> None:
        self._reach.causes.append(cause)

    def note_compiled(self, function: Any) -> None:
        """Watched code calls this compiled function."""
        if cause := known.why_unknown(function):
            self.refuse(cause)

    def note_code(
        self, frame: FrameType, caller_is_watched: bool
    ) -> dict[int | None, SourceLine] | bool:
        """The lines to report if the code is watched, or else whether its callees matter."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package == "hotgrad":
            self._note_library_code(code, module)
            return not module.startswith(_DRIVERS)
        is_standard = _is_standard(module, code.co_filename)
        if _asks_for_a_level(code, is_standard and package == "logging", caller_is_watched):
            self._reach.guard_answer(_logging_levels, "a logger's level")
        if is_standard and module == "abc" and caller_is_watched:
            self._reach.guard_answer(abc.get_cache_token, "the classes registered with an ABC")
        if is_standard and (package in _SILENT or module in _IMPORTING):
            return False
        # What hotgrad calls for its own ends does not matter.
        is_the_user_s = caller_is_watched or code in self._reach.functions
        if package == "typing_extensions" and not is_the_user_s:  # it patches `typing`
            return True
        if is_standard or package == "numpy" or module.startswith("namedtuple_"):
            if not is_the_user_s or _PLUMBING.search(code.co_qualname):
                self._note_library_code(code, module)
                return True
            if package == "copy":
                self._reach.name_every_attribute(objects.is_the_user_s)
            if not is_standard or package in known.TRUSTED:
                return {}
        lines = lines_of(code, KNOWN_BUILTINS.intersection(frame.f_globals))
        self._outer |= dict.fromkeys(inner_code(code), code)
        for name in tuple(self._reach.method_names.get(code, ())):  # an operator does not name it
            self._reach.name_attribute(name, Use.CALL)
        self._reach.name_closure(code)
        has_handler = lines[None].handles_errors and not is_standard
        self.handles_errors |= has_handler or code.co_name == "__exit__"
        if not (is_standard or code in self._reach.functions or code in self._outer):
            self._note_unreached_function(frame)
        self.note_line(frame, lines[None])
        return dict(lines)

    def note_line(self, frame: FrameType, line: SourceLine) -> None:
        """Follow what a line names, before it first runs."""
        reach, scope = self._reach, frame.f_globals
        if reach.is_over:
            return
        for imported in line.imports:
            self._note_import(imported, scope.get("__package__"))
        for name, use in line.globals:
            reach.name_global(scope, name, use)
            builtin = frame.f_builtins.get(name)
            if name not in scope and not (callable(builtin) and known.is_plain(builtin)):
                reach.name_global(frame.f_builtins, name, use)
            self._note_attributes(use, scope.get(name))
        for name, use in line.closure:
            code: CodeType | None = frame.f_code
            while code is not None and name in code.co_freevars:
                reach.name_closure(code, (name, use))
                code = self._outer.get(code)
            self._note_attributes(use)
        for use in line.attributes:
            self._note_attributes(use)
        if line.computes_names or any(map(objects.computes_names, line.texts)):
            is_hook = frame.f_code.co_name in ("__getattribute__", "__setattr__")
            is_hook &= {"getattr", "setattr"}.isdisjoint(frame.f_code.co_names)
            of = objects.intercepts_attributes if is_hook else objects.is_the_user_s
            reach.name_every_attribute(of)
        if line.compares or line.formats:  # which a SimpleNamespace does in compiled code
            count = sum(objects.is_simple_namespace(each.owner) for each in reach.namespaces)
            if count > (not line.formats):
                reach.name_every_attribute(objects.is_simple_namespace)

    def _note_attributes(self, use: AnyUse, owner: object = None) -> None:
        """Those of a module are followed from it, so that `hg.random` does not name `np.random`."""
        while isinstance(use, Dot):
            if use.name in _INTERNALS:
                self.refuse(f"it reads {use.name}")
            if type(owner) is not ModuleType:
                self._reach.name_attribute(use.name, use.use)
            owner, use = vars(owner).get(use.name) if type(owner) is ModuleType else None, use.use
        if use is Use.ANY_NAME:
            self._reach.name_every_attribute(
                lambda x: objects.is_the_user_s(x) and (x is owner or type(owner) is not ModuleType)
            )

    def _note_library_code(self, code: CodeType, module: str) -> None:
        """Layers, structures and Python's collections read the attributes of the user's objects."""
        if module == "hotgrad.core.containers" and code.co_name == "open_structure":
            self._reach.name_every_attribute(is_structure, Use.COPY)
        elif module.startswith(("hotgrad.nn.", "collections")):
            for line in lines_of(code, frozenset()).values():
                for use in (*line.attributes, *(use for _, use in line.closure)):
                    if not (isinstance(use, Dot) and use.name == MODE):
                        self._note_attributes(use)
                if line.computes_names and module.startswith("hotgrad"):
                    self._reach.name_every_attribute(objects.is_layer, Use.MEMBERS)

    def _note_unreached_function(self, frame: FrameType) -> None:
        """hotgrad holds it for the user, as it does a registered op's gradient."""
        code, reach = frame.f_code, self._reach
        if set(code.co_freevars) - {"__class__"}:
            # A frame does not tell its function. This search is slow, but seldom needed.
            for each in gc.get_referrers(code):
                if isinstance(each, FunctionType):
                    reach.reach(each, code.co_name)
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value = frame.f_locals.get(name)  # a method or a partial brings its own arguments
            items = value if type(value) is tuple else [value]
            if not all(isinstance(x, Tensor) or known.is_plain(x) for x in items):
                reach.reach(value, f"{code.co_name}'s argument {name!r}")

    def _note_import(self, name: str, package: str | None) -> None:
        if name.startswith(".") and package:
            name = importlib.util.resolve_name(name, package)
        for each in (name, name.partition(".")[0]):
            # If it is not loaded yet, its guard fails at the next call, which then walks it.
            self._reach.name_global(sys.modules, each, Use.WHOLE)
