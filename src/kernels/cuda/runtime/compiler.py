"""From a kernel's source to PTX, which is kept on disk for later processes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite
import numpy as np

from ...._imports import import_late
from ..kernels import generated
from ..language import Program, cuda
from .cache import cache_home, remembered

_lending_row_stack = threading.Lock()


def _numba_type(parameter: str) -> Any:
    if parameter == "*bfloat16":
        return import_late("hotgrad.kernels.cuda.intrinsics").BFLOAT16_POINTER
    name, _, count = parameter.strip("*]").partition("[")
    kind = getattr(cuda.types, name)
    if count:
        return cuda.types.UniTuple(kind, int(count))
    return cuda.types.CPointer(kind) if parameter.startswith("*") else kind


@functools.cache
def _import_array_support() -> None:
    """numba-cuda 0.30 reads `numpy.row_stack`, which NumPy 2.5 dropped, as it imports this."""
    with _lending_row_stack:
        if lent := not hasattr(np, "row_stack"):
            vars(np)["row_stack"] = np.vstack
        try:
            import_late("numba.cuda.np.arrayobj")
        finally:
            if lent:
                del vars(np)["row_stack"]


@contextlib.contextmanager
def _assuming(capability: tuple[int, int]) -> Iterator[None]:
    """Numba asks its own context for the capability of a device function, and may have none."""
    from numba.cuda import dispatcher
    from numba.cuda.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        usual = dispatcher.get_current_device
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
        try:
            yield
        finally:
            dispatcher.get_current_device = usual


def compile_ptx(program: Program, capability: tuple[int, int]) -> str:
    from numba.cuda.cudadrv import nvrtc

    _import_array_support()
    # PTX for an older GPU runs on one that the toolkit does not know yet.
    target = max((cc for cc in nvrtc.get_supported_ccs() if cc <= capability), default=capability)
    signature = tuple(map(_numba_type, program.parameters))
    with _assuming(target):
        options = {"cc": target, "launch_bounds": program.launch_bounds}
        ptx: str = cuda.compile_ptx(program.source, signature, **options)[0]
    return ptx


def entry_name(ptx: str) -> str:
    (name,) = re.findall(r"\.entry (\w+)", ptx)
    return str(name)


@functools.cache
def _cache_folder() -> Path:
    """One for each version of the kernels and of the compiler."""
    import numba_cuda
    from numba.cuda.cudadrv import nvvm

    # An editable install keeps the generated module apart from the others.
    paths = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(generated.__file__)]
    sources = [path.read_bytes() for path in paths]
    versions = numba_cuda.__version__, nvvm.NVVM().get_version(), llvmlite.__version__
    digest = hashlib.sha256(repr((sources, versions)).encode()).hexdigest()[:16]
    return cache_home() / digest


def cached_ptx(program: Program, capability: tuple[int, int]) -> str:
    path = _cache_folder() / hashlib.sha256(f"{program.name}{capability}".encode()).hexdigest()
    return remembered(path, lambda: compile_ptx(program, capability))
