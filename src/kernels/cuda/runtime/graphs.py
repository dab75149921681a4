"""Commands as one CUDA graph, whose branches are captured on several streams."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Sequence

from .commands import issue
from .driver import CONSTANTS, DriverError
from .gpu import CommandList, Gpu

# For each stage, its stream's number, and the earlier stages of other streams that it waits for.
Turns = Sequence[tuple[int, Sequence[int]]]


def _destroy(gpu: Gpu, executable: int) -> None:
    with contextlib.suppress(RuntimeError), gpu:
        gpu.driver.call("cuGraphExecDestroy", executable)


def _issue_branches(
    gpu: Gpu, recording: CommandList, turns: Turns, slots: bytes, events: dict[int, int]
) -> None:
    """A stream enters the capture by waiting for the first one, which must wait for it in turn."""
    streams, call = gpu.capture_streams, gpu.driver.call
    branches = [streams[number] for number in sorted({number for number, _ in turns} - {0})]
    for branch in branches:
        gpu.order(streams[0], branch)
    for at, (stage, (number, waits)) in enumerate(zip(recording.stages, turns, strict=True)):
        for earlier in waits:
            call("cuStreamWaitEvent", streams[number], events[earlier], 0)
        issue(gpu, recording.commands[stage.commands], streams[number], slots)
        if at in events:
            call("cuEventRecord", events[at], streams[number])
    for branch in branches:
        gpu.order(branch, streams[0])


class CudaGraph:
    """`handle` can be launched for as long as this lives."""

    def __init__(self, gpu: Gpu, recording: CommandList, turns: Turns, slots: bytes) -> None:
        call, origin, graph = gpu.driver.call, gpu.capture_streams[0], ctypes.c_uint64()
        with contextlib.ExitStack() as cleanup:
            events = dict[int, int]()
            for awaited in {at for _, waits in turns for at in waits}:
                events[awaited] = gpu.new_event()
                cleanup.callback(call, "cuEventDestroy_v2", events[awaited])
            cleanup.callback(lambda: graph.value and call("cuGraphDestroy", graph.value))
            call("cuStreamBeginCapture_v2", origin, CONSTANTS["STREAM_CAPTURE_MODE_RELAXED"])
            try:
                _issue_branches(gpu, recording, turns, slots, events)
            except BaseException:
                with contextlib.suppress(DriverError):  # it ends even with branches left open
                    call("cuStreamEndCapture", origin, ctypes.addressof(graph))
                raise
            call("cuStreamEndCapture", origin, ctypes.addressof(graph))
            self.handle = gpu.driver.ask("cuGraphInstantiateWithFlags", graph.value, 0)
        weakref.finalize(self, _destroy, gpu, self.handle).atexit = False
