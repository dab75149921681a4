"""Planning a scan, a while_loop or a cond as part of a recorded step.

A body is planned and fused once, on arrays that stay in place. Between its steps, one launch stores
the outputs, passes on the carries and fetches the next slices.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..control.buffers import copying_views, updated_carries
from ..control.loop_info import WHILE, LoopInfo
from ..control.staging import Body
from ..core.device import Device
from ..core.dispatch import peek
from ..core.tensor import wrap
from ..core.typing import Attributes
from ..graph.lowering import PlanOp, fills_storage, lower
from ..graph.passes import simplify
from ..kernels.arrays.array import Array, empty
from ..kernels.arrays.planning import Planning, add_to_plan
from ..kernels.cuda.fusion import run_fused
from ..kernels.cuda.kernels.moving import Move, mover
from ..kernels.cuda.runtime.costs import Work
from ..kernels.cuda.runtime.decisions import Decision
from ..kernels.cuda.runtime.gpu import CommandList, Gpu, GpuCall
from ..kernels.cuda.runtime.stream import Buffer
from ..kernels.cuda.stages import stages_of
from ..kernels.launchers.elementwise import copy


def _row_major(x: Array) -> Array:
    return x if x.contiguous and x.storage.planned else copy(x, empty(x.shape, x.dtype))


class _PlannedBody:
    """The first arrays are `carries`, which it may overwrite, and then `slices`.

    `moves` takes its results to the carries and the outputs. It also `reads` some other arrays.
    """

    def __init__(
        self,
        body: Body,
        arrays: Sequence[Array],
        device: Device,
        plan_op: PlanOp,
        carries: int = 0,
        slices: int = 0,
    ) -> None:
        body = replace(body, devices={}, target=device)
        graph = simplify(copying_views(body, updated_carries(body, carries)))
        lowered = lower(graph, list(map(wrap, arrays)), plan_op, graph.arguments[:carries])
        self._arrays, self._lowered, self._carries = arrays, lowered, carries
        self.reads = list(map(peek, graph.constants.values()))
        slots = {x.storage: at for at, x in enumerate(lowered.arguments[: carries + slices])}
        with Planning() as copies:
            for at, x in enumerate(lowered.results):
                # A move may read a slot that another one writes only as a whole, for an output.
                is_safe = x.storage not in slots or (
                    fills_storage(x) and (at >= carries or slots[x.storage] == at)
                )
                lowered.results[at] = _row_major(x) if is_safe else copy(x, empty(x.shape, x.dtype))
        lowered.steps += copies
        self.arguments = lowered.arguments

    def round_ahead(self, first: int) -> None:
        """Let the outer plan round the arrays from `first` on, which no step changes."""
        steps, pairs = self._lowered.steps, zip(self.arguments, self._arrays, strict=True)
        fixed = {twin.storage: (twin.start, array) for twin, array in list(pairs)[first:]}
        stages = [list(stages_of([step], self._lowered.only_read)) for step in steps]
        writers = Counter(x.storage for own in stages for stage in own for x in stage.written)
        self._lowered.steps = []
        for step, own in zip(steps, stages, strict=True):
            link = next((link for stage in own for link in stage.links if link.is_rounding), None)
            if link and link.inputs[0].storage in fixed and writers[link.out.storage] == 1:
                x, (start, array) = link.inputs[0], fixed[link.inputs[0].storage]
                copy(
                    array.view(x.shape, x.strides, (x.start - start) // x.dtype.itemsize), link.out
                )
                self.reads.append(link.out)
            else:
                self._lowered.steps.append(step)

    def place(self, gpu: Gpu) -> None:
        for twin, array in zip(self.arguments, self._arrays, strict=True):
            twin.storage.buffer = Buffer(gpu.address(array) - twin.start, None)

    def record(self, gpu: Gpu) -> None:
        run_fused(
            gpu, self._lowered.steps, self._lowered.results, self._lowered.only_read, batches=True
        )

    def moves(self, outputs: Sequence[Array]) -> list[Move]:
        results, count = self._lowered.results, self._carries
        stores = [Move(out, x, x.storage) for out, x in zip(outputs, results[count:], strict=True)]
        pairs = zip(self.arguments[:count], results, strict=False)
        return stores + [
            Move(old, x, old.storage) for old, x in pairs if x.storage is not old.storage
        ]

    def recorded_once(self, gpu: Gpu, outputs: Sequence[Array]) -> CommandList:
        """Its commands and its moves, which are not issued."""
        self.place(gpu)
        with gpu.aside() as recording:
            self.record(gpu)
            mover(gpu, moves := self.moves(outputs))(range(len(moves)), 0, 0)
        return recording


def _issue_decision(gpu: Gpu, condition: Array, *bodies: CommandList) -> None:
    """One body is a loop's. Only one pass through the costliest body can be counted ahead."""
    works = max((body.works for body in bodies), key=lambda works: sum(x.seconds for x in works))
    work = Work("a decision", sum(x.nbytes for x in works), sum(x.flops for x in works))
    if_true, if_false, *_ = *bodies, None
    gpu.issue(Decision(gpu.address(condition), if_true, if_false, if_false is None), work)


def _plan_loop(
    arrays: list[Array], body: Body, info: LoopInfo, device: Device, plan_op: PlanOp
) -> tuple[Array, ...]:
    init, xs, captured = info.parts(arrays)
    carries, xs = [copy(x, empty(x.shape, x.dtype)) for x in init], list(map(_row_major, xs))
    slices = [empty(x.shape[1:], x.dtype) for x in xs]
    specs = [body.specs[value] for value in body.results[info.carries :]]
    outputs = [empty((info.length, *spec.shape), spec.dtype) for spec in specs]
    planned = _PlannedBody(body, carries + slices + captured, device, plan_op, len(init), len(xs))
    planned.round_ahead(len(init) + len(xs))

    def repeat(gpu: Gpu) -> None:
        _issue_decision(gpu, carries[0], planned.recorded_once(gpu, []))

    def scan(gpu: Gpu) -> None:
        planned.place(gpu)
        for output in outputs:  # now, or it might get the memory of one of the body's temporaries
            gpu.address(output)
        with gpu.aside() as step:
            planned.record(gpu)
        moves, slots = planned.moves(outputs), planned.arguments[len(init) :]
        fetches = [Move(slot, x, slot.storage) for slot, x in zip(slots, xs, strict=False)]
        launch, end = mover(gpu, moves + fetches), len(moves) + len(fetches)
        order = range(info.length)[:: -1 if info.reverse else 1]
        launch(range(len(moves), end), 0, order[0])
        for at in order:
            for command, work in zip(step.commands, step.works, strict=True):
                gpu.issue(command, work)
            launch(range(len(moves) if at == order[-1] else end), at, at + order.step)

    read, written = xs + captured + planned.reads, carries + slices + outputs
    add_to_plan([GpuCall(repeat if info.length == WHILE else scan, read + carries, written)])
    return (*carries, *outputs)


def _plan_branch(
    arrays: list[Array], if_true: Body, if_false: Body, device: Device, plan_op: PlanOp
) -> tuple[Array, ...]:
    outputs = [empty(*if_true.specs[value]) for value in if_true.results]
    bodies = [_PlannedBody(x, arrays[1:], device, plan_op) for x in (if_true, if_false)]

    def choose(gpu: Gpu) -> None:
        for output in outputs:
            gpu.address(output)
        _issue_decision(gpu, arrays[0], *[body.recorded_once(gpu, outputs) for body in bodies])

    add_to_plan([GpuCall(choose, arrays + [x for body in bodies for x in body.reads], outputs)])
    return tuple(outputs)


_PLANNERS: dict[str, Callable[..., tuple[Array, ...]]] = {
    "scan": _plan_loop,
    "while_loop": _plan_loop,
    "cond": _plan_branch,
}


def plan_control(
    label: str, arrays: Sequence[Any], attrs: Attributes, device: Device, plan_op: PlanOp
) -> tuple[Array, ...] | None:
    """List an op's work and give its results, if it is a loop or a branch."""
    if label not in _PLANNERS or not isinstance(attrs[0] if attrs else None, Body):
        return None
    for array in arrays:
        array.donated = False
    given = [x if x.storage.planned else copy(x) for x in arrays]
    return _PLANNERS[label](given, *attrs, device, plan_op)
