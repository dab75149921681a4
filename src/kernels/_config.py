"""What is in use, for people and for threadpoolctl."""

from typing import TypedDict

from ._version import VERSION
from .arrays.buffers import memory_stats
from .arrays.launch import ISA, available_isas
from .launchers import microkernels
from .system.machine import cache_sizes
from .system.threadpoolctl_support import offer_pool
from .system.threads import get_num_threads


class Config(TypedDict):
    """What `get_config` returns."""

    version: str
    isa: str
    available_isas: list[str]
    autocast: str
    threads: int
    cache_bytes: tuple[int, int, int]
    buffer_cache_limit: int


def get_config() -> Config:
    """The version, instruction sets, thread count and cache sizes that are in use."""
    return {
        "version": VERSION,
        "isa": ISA,
        "available_isas": available_isas(),
        "autocast": microkernels.describe(),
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
        f"autocast: {config['autocast']}\n"
        f"threads: {config['threads']}\n"
        f"processor caches: {caches}\n"
        f"buffer cache: at most {config['buffer_cache_limit'] >> 20} MB"
    )


offer_pool(VERSION)
