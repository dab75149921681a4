"""tcmalloc for every measured process.

The C library's allocator gives large blocks back to the system, so a library without a cache of
its own spends much of a step on page faults. Its careful users preload tcmalloc, and so do we.
"""

import ctypes.util
import os
import sys

PRELOAD = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"


class MissingAllocator(Exception):
    """tcmalloc is not installed."""


def is_preloaded():
    return "tcmalloc" in os.environ.get(PRELOAD, "")


def preload_in_children():
    """Every process that this one starts from now on runs on tcmalloc."""
    if is_preloaded():
        return
    if not (library := ctypes.util.find_library("tcmalloc_minimal")):
        raise MissingAllocator(
            "the benchmarks run every library on tcmalloc, which is not installed. Install it "
            "(libtcmalloc-minimal4 on Debian, gperftools elsewhere), or pass --system-allocator"
        )
    os.environ[PRELOAD] = ":".join(filter(None, [library, os.environ.get(PRELOAD)]))
