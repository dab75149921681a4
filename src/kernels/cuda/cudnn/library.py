"""Loading cuDNN, and its handles."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from ...._imports import import_late
from .. import settings
from ..language import SIMULATED
from ..runtime.gpu import Gpu
from ..runtime.stream import STREAM


@functools.cache
def frontend() -> Any:
    """NVIDIA's module `cudnn`, or the error that loading it gave."""
    try:
        if SIMULATED:
            raise OSError("the simulator has no cuDNN")
        load = import_late("cuda.pathfinder").load_nvidia_dynamic_lib
        # cuDNN opens these by name, which does not find them in a wheel.
        for name in ("cudart", "nvrtc", "cublasLt"):
            with contextlib.suppress(RuntimeError):
                load(name)
        load("cudnn")
        return import_late("cudnn")
    except (ImportError, OSError, RuntimeError) as error:
        return RuntimeError(str(error))  # its traceback would keep the callers' tensors alive


def refuse(what: str, reason: str) -> None:
    """Leave some work to our own kernels, unless the settings forbid that."""
    if settings.current["cudnn"] == "always":
        raise RuntimeError(f"cuDNN cannot run this {what}: {reason}. Use cudnn='auto'")


def is_chosen(what: str, obstacle: str | None, is_faster: bool) -> bool:
    """Whether to give cuDNN some work. An `obstacle` says why it could not do it."""
    choice = settings.current["cudnn"]
    if choice == "never" or (choice == "auto" and (obstacle or not is_faster)):
        return False
    if isinstance(error := frontend(), Exception):
        obstacle = f"it cannot be loaded ({error}). It comes with: pip install 'hotgrad[cuda]'"
    if obstacle:
        refuse(what, obstacle)
    return not obstacle


@functools.cache
def handles_of(gpu: Gpu) -> dict[int, Any]:
    """One for each stream. They are all made at once, so that none is made during a capture."""
    handles = {stream: frontend().create_handle() for stream in (STREAM, *gpu.capture_streams)}
    for stream, handle in handles.items():
        frontend().set_stream(handle, stream)
    return handles
