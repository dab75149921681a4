"""The machine and the libraries: what they are, and the limits that no library can pass."""

import ctypes
import importlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np

PROBE_SOURCE = Path(__file__).with_name("limits.c")
PROBE_ROUNDS = 6
PROCESS_STATUS = Path("/proc/self/status")


def core_count():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def processor_name():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def largest_cache_bytes():
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().rstrip("K\n")) << 10 for size in sizes), default=32 << 20)


def describe(library):
    """A line about a library as this process finds it."""
    module = importlib.import_module(
        "torch" if library.startswith(("compile", "torch")) else library
    )
    if library == "hotgrad":
        return "{isa}, {threads} threads".format_map(module.get_config())
    if library == "numpy":
        from threadpoolctl import threadpool_info

        pools = [
            f"{pool['internal_api']} {pool['version']} with its {pool.get('architecture')} kernel"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ]
        return ", ".join([module.__version__, *pools])
    return module.__version__


def load_c(source, *flags):
    """A C file as a library."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        subprocess.run(
            [*compiler, "-O3", *flags, "-shared", "-fPIC", "-o", library, source], check=True
        )
        return ctypes.CDLL(str(library))


def _best_rate(function, arguments_per_core):
    """The most work a second that `function` does when it runs on every core at once."""
    function.restype = ctypes.c_double
    best = 0.0
    with ThreadPoolExecutor(len(arguments_per_core)) as pool:
        for _ in range(PROBE_ROUNDS):
            start = perf_counter()
            work = sum(pool.map(lambda arguments: function(*arguments), arguments_per_core))
            best = max(best, work / (perf_counter() - start))
    return best


def measure_limits():
    """Operations a second in float32 and in bfloat16, and bytes a second from and to memory."""
    cores, cache = core_count(), largest_cache_bytes()
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    probe = load_c(PROBE_SOURCE, native, "-ffp-contract=fast")
    repeats = [(ctypes.c_size_t(6_000_000),)] * cores
    flops, narrow = (_best_rate(f, repeats) for f in (probe.multiply_add, probe.multiply_add_pairs))
    memory = np.ones((cores, max(16 * cache // cores, 32 << 20) // 4), np.float32)
    parts = [(ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(part.nbytes)) for part in memory]
    bandwidth = max(_best_rate(probe.read_memory, parts), _best_rate(probe.scale_memory, parts))
    return {"flops": flops, "bfloat16_flops": narrow, "bandwidth": bandwidth, "cache": cache}


def resident_megabytes(peak=False):
    """This process's resident memory, now or at its highest. Linux only."""
    field = "VmHWM" if peak else "VmRSS"
    kibibytes = re.search(rf"{field}:\s*(\d+)", PROCESS_STATUS.read_text())[1]
    return int(kibibytes) * 1024 / 1e6
