"""The device "cuda". Importing this imports Numba."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.device import Device, resolve
from ..core.dispatch import give_up_shared, peek
from ..core.operation import Operation
from ..core.placement import rebind
from ..core.tensor import Tensor, Variable, wrap
from ..core.typing import NumpyArray
from ..graph.passes import simplify
from ..kernels.arrays.array import Array, empty, from_numpy
from ..kernels.arrays.planning import Planning, alias, on_device
from ..kernels.cuda import settings
from ..kernels.cuda.kernels import variants  # noqa: F401 (importing registers them)
from ..kernels.cuda.runtime.exchange import CudaArray, Shared
from ..kernels.cuda.runtime.gpu import gpu_at
from ..kernels.cuda.runtime.memory import Buffer, PrivatePool
from ..kernels.cuda.runtime.recording import Recording
from ..kernels.launchers.elementwise import copy
from ..tracing.bodies import Body


def _changeable(array: Array) -> Array:
    """While planning: the array, or a copy if anything else can see its memory."""
    storage = array.storage
    return (
        array
        if storage.holders == 1 and type(storage.buffer) is Buffer and array.dense
        else copy(array)
    )


def _refuse_bfloat16(arrays: Sequence[Array | NumpyArray]) -> None:
    if any(array.dtype.kind == "V" for array in arrays):
        raise TypeError("a GPU cannot hold bfloat16 tensors. Use float32 there")


class CudaDevice(Device):
    """A GPU. A handle is an array whose storage is there."""

    _checks_ops = _runs_ahead = _replays = True

    def __init__(self, index: int) -> None:
        self._gpu, self._name, self._dlpack_device = gpu_at(index), f"cuda:{index}", (2, index)

    def copy_in(self, array: NumpyArray) -> Array:
        _refuse_bfloat16([array])
        with self._gpu as gpu:
            return gpu.upload(from_numpy(array))

    def copy_out(self, handle: Array) -> NumpyArray:
        with self._gpu as gpu:
            return gpu.download(handle)

    def execute(self, op: Operation, inputs: Sequence[Any]) -> Any:
        if op._op.on_host:
            return NotImplemented
        with Planning() as launches:
            changed = map(_changeable, inputs[: op._updated])
            made = op._call([*changed, *inputs[op._updated :]])
        _refuse_bfloat16(made if type(made) is tuple else [made])
        if not self._gpu.can_run(launches):
            return NotImplemented
        with self._gpu as gpu:
            gpu.run(launches)
            if type(made) is not tuple:
                return alias(gpu.resident(made))
            return made if op._updated else tuple([alias(gpu.resident(x)) for x in made])

    def close(self) -> None:
        """Wait for the GPU, and return its spare memory. It stays usable."""
        self.synchronize()
        self.empty_cache()

    def synchronize(self) -> None:
        """Wait for all queued work, and raise any fault that it met."""
        with self._gpu as gpu:
            gpu.synchronize()

    def empty_cache(self) -> None:
        """Return spare buffers to the driver."""
        with self._gpu as gpu:
            gpu.pool.empty()

    def memory_stats(self) -> dict[str, int]:
        """The bytes that are "in_use", and those that are spare and "cached"."""
        return self._gpu.pool.stats()

    def _view(self, handle: Array) -> CudaArray:
        return CudaArray(self._gpu, handle)

    def _holding(self, handle: Array) -> Array:
        return on_device(self, handle, handle.shape, handle.dtype)

    def _replayer(self, body: Body) -> _Replayer:
        return _Replayer(self, body)


def share(name: str, data: Any, may_copy: bool) -> Array:
    shared = Shared(name, data, may_copy)
    device: Any = resolve(f"cuda:{shared.gpu.index}")
    return on_device(device, shared.array, shared.array.shape, shared.array.dtype)


class _Replayer:
    """Records a traced function's launches, and repeats them while the Variables stay in place.

    Arguments are copied to where the recording reads them, and results from where it leaves them.
    """

    def __init__(self, device: CudaDevice, body: Body) -> None:
        self._device, self._gpu = device, device._gpu
        self._body = replace(body, graph=simplify(body.graph))
        self._recorded: tuple[Any, Recording, list[Array], list[Array]] | None = None

    def __call__(self, variables: list[Variable], arguments: list[Tensor]) -> list[Tensor]:
        given = [peek(tensor).handle for tensor in arguments]
        with self._gpu as gpu:
            self._make_changeable([variables[at] for at in self._body.written])
            homes = [peek(variable).handle for variable in variables]
            key = [(gpu.address(x), x.strides) for x in homes], dict(settings.current)
            if self._recorded is None or self._recorded[0] != key:
                self._recorded = None
                self._recorded = key, *self._record(variables, given)
            else:
                self._copy(given, self._recorded[2])
                self._recorded[1].replay()
            with gpu.planned():
                results = [copy(array) for array in self._recorded[3]]
        return [wrap(self._device._holding(array)) for array in results]

    def _make_changeable(self, variables: list[Variable]) -> None:
        give_up_shared(variables)
        with self._gpu.planned():
            handles = [_changeable(peek(variable).handle) for variable in variables]
        for variable, handle in zip(variables, handles, strict=True):
            array = peek(variable)
            rebind(variable, array if handle is array.handle else self._device._holding(handle))

    def _copy(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        with self._gpu.planned():
            for source, target in zip(sources, targets, strict=True):
                copy(source, target)

    def _record(
        self, variables: list[Variable], given: list[Array]
    ) -> tuple[Recording, list[Array], list[Array]]:
        """This run takes effect, and leaves each Variable's new value in its old memory."""
        gpu, holding, written = self._gpu, self._device._holding, self._body.written
        with gpu.planned():
            inputs = [copy(array, empty(array.shape, array.dtype)) for array in given]
        homes = [peek(variable).handle for variable in variables]
        values, pool = list(map(holding, homes)), PrivatePool(gpu.pool)
        with gpu.recording(pool) as commands:
            with self._body.holding(values):
                results = self._body.graph.interpret([wrap(holding(alias(x))) for x in inputs])
            moved = [at for at in written if values[at].handle is not homes[at]]
            outputs = [peek(tensor).handle for tensor in results]
            # What views a Variable's memory must be saved before that is overwritten, and must
            # not go on holding it.
            kept = {id(home.storage) for home in homes}
            with gpu.planned():
                outputs = [copy(x) if id(x.storage) in kept else x for x in outputs]
                finals = [values[at].handle for at in moved]
                finals = [copy(x) if id(x.storage) in kept else x for x in finals]
            self._copy(finals, [homes[at] for at in moved])
        return Recording(gpu, commands, pool), inputs, outputs
