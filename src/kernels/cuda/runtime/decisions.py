"""Recorded commands that run only if a boolean on the GPU says so, which the host reads.

What lies between two such decisions is one CUDA graph, and so is each body.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .. import settings
from .commands import Command, issue
from .gpu import CommandList, Gpu, Stage
from .graphs import CudaGraph, Turns
from .memory import slot_of
from .stream import STREAM

_FEWEST_FOR_A_GRAPH = 3  # commands
_Run = Callable[[], None]


class Decision(Command):
    """Runs one of two bodies. If it `repeats`, it decides again each time the boolean was true."""

    def __init__(
        self, address: int, if_true: CommandList, if_false: CommandList | None, repeats: bool
    ) -> None:
        self.address, self.bodies, self.repeats = address, (if_false, if_true), repeats


def _pieces(whole: CommandList, turns: Turns) -> Iterator[Decision | tuple[CommandList, Turns]]:
    """A piece starts when all before it has ended, so it drops the waits for earlier ones."""
    piece, own, numbers = CommandList(whole.pool), list[tuple[int, list[int]]](), dict[int, int]()
    for at, (stage, (stream, waits)) in enumerate(zip(whole.stages, turns, strict=True)):
        for command in whole.commands[stage.commands]:
            if isinstance(command, Decision):
                if own:
                    yield piece, own
                yield command
                piece, own, numbers = CommandList(whole.pool), [], {}
                continue
            if at not in numbers:
                numbers[at], start = len(own), len(piece.commands)
                own.append((stream, [numbers[x] for x in waits if x in numbers]))
                piece.stages.append(stage)
            piece.commands.append(command)
            piece.stages[-1] = stage._replace(commands=slice(start, len(piece.commands)))
    if own:
        yield piece, own


def _run_piece(gpu: Gpu, work: CudaGraph | list[Command], slots: bytes, can_fail: bool) -> None:
    gpu.may_have_failed |= can_fail
    if isinstance(work, CudaGraph):
        gpu.driver.call("cuGraphLaunch", work.handle, STREAM)
    else:
        issue(gpu, work, STREAM, slots)


def _decide(gpu: Gpu, address: int, bodies: Sequence[Sequence[_Run]], repeats: bool) -> None:
    flag = np.zeros(1, np.uint8)
    while True:
        gpu.check()  # as any read does. After a fault, a loop might never end
        gpu.driver.call("cuMemcpyDtoH_v2", flag.ctypes.data, address, 1)
        for run in bodies[bool(flag[0])]:
            run()
        if not (repeats and flag[0]):
            return


def runs_of(gpu: Gpu, recording: CommandList, turns: Turns, slots: bytes) -> list[_Run]:
    """What to call in turn for a recording that has decisions. Empty for any other."""
    if not any(isinstance(command, Decision) for command in recording.commands):
        return []

    def of_body(body: CommandList | None) -> list[_Run]:
        if body is None:
            return []
        body.stages = [Stage(slice(0, len(body.commands)), set(), set())]
        return list(runs(body, [(0, [])]))

    @functools.cache  # a scan has the same decision at each step
    def of_decision(decision: Decision) -> _Run:
        address = decision.address
        if slot := slot_of(address):
            address = struct.unpack_from("Q", slots, 8 * slot[0])[0] + slot[1]
        bodies = list(map(of_body, decision.bodies))
        return functools.partial(_decide, gpu, address, bodies, decision.repeats)

    def runs(whole: CommandList, turns: Turns) -> Iterator[_Run]:
        for piece in _pieces(whole, turns):
            if isinstance(piece, Decision):
                yield of_decision(piece)
                continue
            commands = piece[0].commands
            is_graph = settings.current["graphs"] and len(commands) >= _FEWEST_FOR_A_GRAPH
            work = CudaGraph(gpu, *piece, slots) if is_graph else commands
            yield functools.partial(_run_piece, gpu, work, slots, whole.can_fail)

    try:
        return [gpu.check, *runs(recording, turns)]  # an earlier fault must not stop it halfway
    finally:
        of_decision.cache_clear()  # these functions form a cycle, which must not hold the graphs
