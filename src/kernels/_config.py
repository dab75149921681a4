"""What is in use, for people and for threadpoolctl."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .arrays.buffers import memory_stats
from .arrays.launch import ISA, available_isas
from .system.machine import cache_sizes
from .system.threads import get_num_threads, set_num_threads

VERSION = "0.1.0"


def get_config() -> dict[str, Any]:
    """The version, instruction set, thread count and cache sizes that are in use."""
    return {
        "version": VERSION,
        "isa": ISA,
        "available_isas": available_isas(),
        "threads": get_num_threads(),
        "cache_bytes": cache_sizes(),
        "buffer_cache_limit": memory_stats()["cache_limit"],
    }


def show_config() -> None:
    """Print what `get_config` returns."""
    config = get_config()
    caches = ", ".join(f"L{n} {size >> 10} kB" for n, size in enumerate(config["cache_bytes"], 1))
    print(
        f"hotgrad {VERSION}\n"
        f"instruction set: {ISA} (available: {', '.join(config['available_isas'])})\n"
        f"threads: {config['threads']}\n"
        f"processor caches: {caches}\n"
        f"buffer cache: at most {config['buffer_cache_limit'] >> 20} MB"
    )


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return
    members = {
        "user_api": "hotgrad",
        "internal_api": "hotgrad",
        "filename_prefixes": ("threads.",),
        "check_symbols": ("hotgrad_thread_pool",),
        "get_num_threads": lambda self: get_num_threads(),
        "set_num_threads": lambda self, num_threads: set_num_threads(num_threads),
        "get_version": lambda self: VERSION,
    }
    threadpoolctl.register(type("HotgradController", (threadpoolctl.LibController,), members))


class _RegisterOnImport:
    """Waits for threadpoolctl, since importing it here would slow every start down."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "threadpoolctl" else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            loader.exec_module = execute_and_register
        return spec


if "threadpoolctl" in sys.modules:
    _register(sys.modules["threadpoolctl"])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
