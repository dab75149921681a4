"""Replaying a traced function on a GPU, from commands that are planned and fused once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.context import changed
from ..core.device import Device
from ..core.dispatch import Op, Runner, give_up_shared, moved, peek
from ..core.execution import decompose
from ..core.placement import rebind
from ..core.tensor import Tensor, Variable, wrap
from ..core.typing import Attributes, DType, Inputs, Results
from ..graph.branches import Branches, Task, plan_branches
from ..graph.interpreter import interpret
from ..graph.lowering import Commit, Lowered, fills_storage, lower
from ..graph.passes import simplify
from ..kernels.arrays.array import Array, empty
from ..kernels.arrays.planning import Planning, add_to_plan, on_device, planned
from ..kernels.cuda import settings
from ..kernels.cuda.fusion import run_fused
from ..kernels.cuda.kernels.delivery import deliver
from ..kernels.cuda.runtime.gpu import CommandList, Gpu, can_run
from ..kernels.cuda.runtime.memory import ArenaPool, slot_of
from ..kernels.cuda.runtime.stream import Buffer
from ..kernels.launchers.elementwise import copy
from ..tracing.device_replay import DeviceGraph
from ._cuda_kept import KeptCopies
from ._cuda_loops import plan_control
from ._cuda_step import RecordedStep

# The function that lists an op's launches, if there is one.
_Plannable = Callable[[Op], Callable[..., Any] | None]


def changeable(array: Array) -> Array:
    """While planning: the array, or a copy if anything else can see its memory."""
    storage = array.storage
    is_own = storage.holders == 1 and type(storage.buffer) is Buffer
    return array if is_own and fills_storage(array) else copy(array)


def _branches_of(gpu: Gpu, recording: CommandList, pool: ArenaPool) -> Branches:
    """A slot is known by its number, and other memory by its negated address."""

    def numbers(addresses: set[int]) -> set[int]:
        return {slot[0] if (slot := slot_of(x)) else ~x for x in addresses}

    works = [recording.works[stage.commands] for stage in recording.stages]
    assert sum(map(len, works)) == len(recording.commands), "a command is outside every stage"
    tasks = [
        Task(sum(work.seconds for work in own), numbers(stage.read), numbers(stage.written))
        for stage, own in zip(recording.stages, works, strict=True)
    ]
    streams = len(gpu.capture_streams) if settings.current["graphs"] else 1
    return plan_branches(tasks, dict(enumerate(pool.sizes)), streams)


class _NeedsValues(Exception):
    """An op's decomposition looks at values, so its launches may differ from call to call."""


class _Decomposing(Runner):
    """Plans ops on arrays without memory. One that needs a kernel that GPUs lack is decomposed."""

    def __init__(self, device: Device, plannable: _Plannable) -> None:
        super().__init__()
        self.device, self.plannable = device, plannable

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        made = self.plan(op, [x if x is None else peek(x) for x in inputs], attrs)
        return tuple(map(wrap, made)) if type(made) is tuple else wrap(made)

    def reading(self, tensor: Tensor, how: str) -> None:
        raise _NeedsValues

    def plan(self, op: Op, arrays: Sequence[Any], attrs: Attributes, **dtypes: DType) -> Any:
        """The Variables of an update come as one tuple, and its inputs as another."""
        if results := plan_control(op.label, arrays, attrs, self.device, self.plan):
            return results
        if function := self.plannable(op):
            with Planning() as launches:
                made = function(*arrays, *attrs, **dtypes)
            if can_run(launches):
                add_to_plan(launches)
                return made
        assert not dtypes, f"{op.name} lists activations, so the GPU must have a kernel for it"
        if op.decomposition is None:
            raise _NeedsValues
        updated = arrays[0] if arrays and type(arrays[0]) is tuple else ()
        operands = [*updated, *arrays[1]] if updated else arrays
        for array in filter(None, operands):
            array.donated = False
        with changed(runner=self):
            made = decompose(op, [x and wrap(x) for x in operands], attrs, len(updated))
        for new, old in zip(made, updated, strict=True) if updated else ():
            copy(peek(new), old)
        return tuple(map(peek, made)) if type(made) is tuple else peek(made)


class Replayer:
    """Records a traced function's commands, and repeats them while the Variables stay in place.

    Arguments are copied to where the recording reads them. Each Variable's new value is left in its
    old memory.
    """

    def __init__(self, device: Device, gpu: Gpu, body: DeviceGraph, plannable: _Plannable) -> None:
        self._device, self._gpu, self._body, self._plannable = device, gpu, body, plannable
        anywhere, constants = body.without_devices()
        self._constants = [wrap(peek(x).handle or peek(x)) for x in constants]
        self._graph = simplify(replace(anywhere.graph, target=device))
        self._step: RecordedStep | None = None
        self._needs_values = False

    def __call__(self, variables: list[Variable], arguments: list[Tensor]) -> list[Tensor]:
        while not self._needs_values:
            if self._step and (results := self._step.run(variables, arguments)) is not None:
                return results
            with self._gpu, changed(recorders=(), runner=None, device=None):
                self._step = None
                self._make_changeable([variables[at] for at in self._body.written])
                try:
                    self._step = self._record([peek(x).handle for x in variables], arguments)
                except _NeedsValues:
                    self._needs_values = True
        return self._interpret(variables, [moved(x, self._device) for x in arguments])

    def _interpret(self, variables: list[Variable], arguments: list[Tensor]) -> list[Tensor]:
        real = dict(zip([x.id for x in self._body.stand_ins], variables, strict=True))
        nodes = [
            node._replace(variables=tuple(real[x.id] for x in node.variables))
            for node in self._body.graph.nodes
        ]
        return interpret(replace(self._body.graph, nodes=nodes), arguments)

    def _make_changeable(self, variables: list[Variable]) -> None:
        give_up_shared(variables)
        with self._gpu.planned():
            handles = [changeable(peek(variable).handle) for variable in variables]
        for variable, handle in zip(variables, handles, strict=True):
            rebind(variable, on_device(self._device, handle, handle.shape, handle.dtype))

    def _record(self, homes: list[Array], arguments: list[Tensor]) -> RecordedStep:
        gpu, body, given = self._gpu, self._body, [peek(x).handle or peek(x) for x in arguments]
        with Planning():
            inputs = [empty(x.shape, x.dtype, x.strides) for x in given]
        sources = [*inputs, *(gpu.resident(peek(x)) for x in self._constants)]
        with body.holding(list(homes)):
            lowered = lower(
                self._graph,
                list(map(wrap, sources)),
                _Decomposing(self._device, self._plannable).plan,
            )
        twins = [*lowered.arguments, *map(lowered.variables.get, body.stand_ins)]
        for twin, array in zip(twins, sources + homes, strict=True):
            if twin is not None:
                twin.storage.buffer = Buffer(gpu.address(array) - twin.start, None)
        targets = planned((len(lowered.results),), np.int64)
        gpu.address(targets)
        copies = KeptCopies(gpu, twins[len(sources) :])
        with gpu.recording(pool := ArenaPool()) as recording:
            recording.pool.kept += sources
            outputs = self._launch(lowered, targets, copies)
        branches = _branches_of(gpu, recording, pool)
        pool.kept.append(arena := gpu.pool.allocate_arena(branches.nbytes))
        addresses = [arena.address + branches.offsets.get(at, 0) for at in range(len(pool.sizes))]
        slots = gpu.fill_slots(pool, addresses)
        step = RecordedStep(
            self._device,
            recording,
            branches.turns,
            slots,
            homes,
            body.written,
            inputs,
            outputs,
            targets,
        )
        step.copies = copies
        return step

    def _launch(self, lowered: Lowered, targets: Array, copies: KeptCopies) -> list[Array]:
        """Record the launches. Returns the results, before they are copied to `targets`."""
        gpu, starts = self._gpu, {array.storage for array in lowered.variables.values()}
        finals = {step.variable: step.array for step in lowered.steps if type(step) is Commit}
        with Planning() as last:
            # A new value that is a view of an old one must be copied before that is overwritten.
            saved = {x: copy(new) if new.storage in starts else new for x, new in finals.items()}
            outputs = [
                x
                if fills_storage(x) and x.storage.planned and x.storage.buffer is None
                else copy(x)
                for x in lowered.results
            ]
            for variable, array in saved.items():
                copy(array, lowered.variables[variable])
        launches = [step for step in lowered.steps if type(step) is not Commit] + last
        run_fused(gpu, launches, outputs, lowered.only_read, keep=copies.keep, batches=True)
        words = [-(-x.size * x.dtype.itemsize // 4) for x in outputs]
        with gpu.stage(outputs, [targets]):
            sources = gpu.table([*zip(map(gpu.address, outputs), words, strict=True)])
            gpu.launch_over(deliver(), max(words, default=0), targets, sources, len(words))
        return outputs
