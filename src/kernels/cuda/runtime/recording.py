"""Work that was issued once, to issue again: command by command, or as one CUDA graph."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref

from .. import settings
from .driver import CONSTANTS
from .gpu import STREAM, Command, Gpu
from .memory import PrivatePool


@functools.cache
def _capture_stream(gpu: Gpu) -> int:
    """The usual stream cannot be captured. Nothing ever runs on this one."""
    return gpu.driver.ask("cuStreamCreate", CONSTANTS["STREAM_NON_BLOCKING"])


def _destroy(gpu: Gpu, executable: int) -> None:
    with contextlib.suppress(RuntimeError), gpu:
        gpu.driver.call("cuGraphExecDestroy", executable)


class Recording:
    def __init__(self, gpu: Gpu, commands: list[Command], pool: PrivatePool) -> None:
        self._gpu, self._commands, self._pool = gpu, commands, pool
        self._executable: int | None = None

    def replay(self) -> None:
        self._gpu.may_have_failed = True
        if not settings.current["graphs"]:
            for command in self._commands:
                command(STREAM)
        elif self._commands:
            self._executable = self._executable or self._capture()
            self._gpu.driver.call("cuGraphLaunch", self._executable, STREAM)

    def _capture(self) -> int:
        driver, stream, graph = self._gpu.driver, _capture_stream(self._gpu), ctypes.c_uint64()
        driver.call("cuStreamBeginCapture_v2", stream, CONSTANTS["STREAM_CAPTURE_MODE_RELAXED"])
        try:
            for command in self._commands:
                command(stream)
        finally:
            driver.call("cuStreamEndCapture", stream, ctypes.addressof(graph))
        try:
            executable = driver.ask("cuGraphInstantiateWithFlags", graph.value, 0)
        finally:
            driver.call("cuGraphDestroy", graph.value)
        weakref.finalize(self, _destroy, self._gpu, executable).atexit = False
        return executable
