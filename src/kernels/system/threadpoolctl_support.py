"""Lets threadpoolctl limit our thread pool, under the API name "hotgrad".

threadpoolctl has no plugins: a library must call its `register`. Importing it for that would slow
every start down and set KMP_DUPLICATE_LIB_OK. So if it is installed but not yet imported, a finder
waits for its import, and then takes itself out of `sys.meta_path`.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from .threads import get_num_threads, set_num_threads

_NAME = "threadpoolctl"


def offer_pool(version: str) -> None:
    """Register the pool now, or as soon as the program imports threadpoolctl."""
    if (threadpoolctl := sys.modules.get(_NAME)) is not None:
        _register(threadpoolctl, version)
    elif PathFinder.find_spec(_NAME) is not None:
        sys.meta_path.insert(0, _RegisterOnImport(version))


def _register(threadpoolctl: ModuleType, version: str) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return
    members = {
        "user_api": "hotgrad",
        "internal_api": "hotgrad",
        "filename_prefixes": ("threads.",),
        "check_symbols": ("hotgrad_thread_pool",),
        "get_num_threads": lambda self: get_num_threads(),
        "set_num_threads": lambda self, num_threads: set_num_threads(num_threads),
        "get_version": lambda self: version,
    }
    threadpoolctl.register(type("HotgradController", (threadpoolctl.LibController,), members))


class _RegisterOnImport:
    def __init__(self, version: str) -> None:
        self._version = version

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _NAME else None
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            del vars(loader)["exec_module"]
            # A new list, since another thread's import may be walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            _register(module, self._version)

        vars(loader)["exec_module"] = execute_and_register
        return spec
