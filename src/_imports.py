"""Imports on first use, which a fork waits for.

A child that was forked in the middle of another thread's import would inherit a half-built module
and a held lock, and no thread would be left to finish the import.
"""

import ast
import sys
import threading
from importlib import import_module
from types import ModuleType

from ._forks import register_at_fork

# Another library's fork hook may hold a lock that the import needs, so the wait has an end.
_LONGEST_WAIT_SECONDS = 10

_condition = threading.Condition()  # guards the next two, and is held across a fork
_importing: list[int] = []  # a thread's id for each import under way
_forking: int | None = None
_finished: set[str] = set()


def import_late(name: str) -> ModuleType:
    """`importlib.import_module`, for any import that happens after `import hotgrad`."""
    if name in _finished and (module := sys.modules.get(name)) is not None:
        return module
    thread = threading.get_ident()
    # The newest hook runs first, and ours must wait before `logging`'s takes its lock.
    register_at_fork(before=_wait_for_imports)
    with _condition:
        _importing.append(thread)
    try:
        module = import_module(name)
    finally:
        with _condition:
            _importing.remove(thread)
            _condition.notify_all()
    _finished.add(name)
    return module


def names_in_stub(path: str) -> dict[str, str | None]:
    """The module that a stub imports each name from, or None if the name is itself a submodule."""
    with open(path, "rb") as stub:
        imports = [node for node in ast.parse(stub.read()).body if isinstance(node, ast.ImportFrom)]
    return {alias.name: node.module for node in imports for alias in node.names}


def _wait_for_imports() -> None:
    global _forking
    thread = threading.get_ident()
    if _forking != thread:
        _condition.acquire()
        try:
            _condition.wait_for(lambda: set(_importing) <= {thread}, _LONGEST_WAIT_SECONDS)
        finally:
            _forking = thread


def _resume_imports() -> None:
    global _forking
    _forking = None
    _condition.release()


register_at_fork(
    before=_wait_for_imports, after_in_parent=_resume_imports, after_in_child=_resume_imports
)
