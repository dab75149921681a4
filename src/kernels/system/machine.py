"""What the system grants this process: processors and cache sizes."""

import os
from collections.abc import Collection

MAX_THREADS = 1024

_MODEST_CACHES = {1: 32 << 10, 2: 256 << 10, 3: 8 << 20}
_SIZE_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


def _quota_of(folder: str) -> float | None:
    fields = _read(folder, "cpu.max").split() or [
        _read(folder, "cpu.cfs_quota_us"),
        _read(folder, "cpu.cfs_period_us"),
    ]
    try:
        quota, period = map(int, fields)
    except ValueError:  # "max", or no such controller
        return None
    return quota / period if quota > 0 and period > 0 else None


def cgroup_cpus(root: str = "/") -> float | None:
    """The tightest CPU quota on this process's cgroup or a parent, in either cgroup version."""
    quotas = []
    for line in _read(root, "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the mount point, whatever its path is outside.
        parts = group.strip("/").split("/")
        for mount in {controllers, "cpu"} if controllers else {""}:
            for depth in range(len(parts) + 1):
                quotas.append(_quota_of(os.path.join(root, "sys/fs/cgroup", mount, *parts[:depth])))
    return min((quota for quota in quotas if quota is not None), default=None)


def count_cores(cpus: Collection[int], root: str = "/") -> int:
    """Hardware threads of one core count once, since they share its vector units and caches."""
    folder = os.path.join(root, "sys/devices/system/cpu")
    if _read(folder, "smt/active") == "0":
        return len(cpus)
    return len({_read(folder, f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def usable_cpus(root: str = "/") -> int:
    """How many cores there are within the affinity mask and the cgroup's quota."""
    has_mask = hasattr(os, "sched_getaffinity")
    cpus = count_cores(os.sched_getaffinity(0), root) if has_mask else os.cpu_count()
    return max(1, min(cpus or 1, int(cgroup_cpus(root) or MAX_THREADS), MAX_THREADS))


def default_threads() -> int:
    """The thread count that the environment asks for, or else one for each usable core."""
    if ours := os.environ.get("HOTGRAD_NUM_THREADS", "").strip():
        if not ours.isdecimal() or not 1 <= int(ours) <= MAX_THREADS:
            raise ValueError(
                f"HOTGRAD_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {ours!r}"
            )
        return int(ours)
    # OpenMP allows a count for each level of nesting. A value it would ignore, we ignore too.
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp.isdecimal() and int(openmp) > 0:
        return min(int(openmp), MAX_THREADS)
    return usable_cpus()


def cache_sizes(root: str = "/") -> tuple[int, int, int]:
    """The bytes of data cache at levels 1, 2 and 3, with modest guesses where none is reported."""
    sizes = dict(_MODEST_CACHES)
    for index in range(4):
        folder = os.path.join(root, f"sys/devices/system/cpu/cpu0/cache/index{index}")
        level, size = _read(folder, "level"), _read(folder, "size")
        readable = level.isdecimal() and size[:-1].isdecimal() and size[-1] in _SIZE_UNITS
        if readable and int(size[:-1]) and _read(folder, "type") != "Instruction":
            sizes[int(level)] = int(size[:-1]) * _SIZE_UNITS[size[-1]]
    return sizes[1], sizes[2], sizes[3]
