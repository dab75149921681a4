"""The device "cuda". Importing this imports Numba."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..core.device import Device, resolve
from ..core.op import WITHOUT_BFLOAT16, Dtypes, OpRecord
from ..core.operation import Operation
from ..core.typing import NumpyArray
from ..kernels.arrays.array import Array, from_numpy
from ..kernels.arrays.planning import Planning, on_device
from ..kernels.cuda.fusion import run_fused
from ..kernels.cuda.kernels import sorting
from ..kernels.cuda.planning import check_dtypes, templates_of
from ..kernels.cuda.runtime.exchange import CudaArray, borrow
from ..kernels.cuda.runtime.gpu import LAUNCHERS, can_run, gpu_at
from ..kernels.cuda.settings import float32_precision
from ..kernels.launchers.sorting import sorted_values, sorting_order
from ..tracing.device_replay import DeviceGraph
from ._cuda_dtypes import dtypes_on_gpu
from ._cuda_kept import count_export
from ._cuda_replay import Replayer, changeable

_IN_PLACE_OF_THE_HOST: dict[object, Callable[..., Any]] = {
    sorting_order: sorting.sorting_order,
    sorted_values: sorting.sorted_values,
}


class CudaDevice(Device):
    """A GPU. A handle is an array whose storage is there."""

    _checks_ops = _runs_ahead = _replays = _replays_host_arguments = _replays_loops = True

    def __init__(self, index: int) -> None:
        self._gpu, self._name, self._dlpack_device = gpu_at(index), f"cuda:{index}", (2, index)
        self._templates = templates_of(self._gpu)
        self.launchers, self._run_arrays = LAUNCHERS, self._templates.run
        self._planner = functools.cache(self._make_planner)  # templates are kept by its identity

    def copy_in(self, array: NumpyArray) -> Array:
        check_dtypes(self._gpu, array.dtype)
        with self._gpu as gpu:
            return gpu.upload(from_numpy(array))

    def copy_out(self, handle: Array) -> NumpyArray:
        with self._gpu as gpu:
            return gpu.download(handle)

    def execute(self, op: Operation, inputs: Sequence[Any]) -> Any:
        if (function := self._plannable(op._op)) is None:
            return NotImplemented
        if not op._updated:
            made = self._templates.run(function, tuple(inputs), op._attrs)
            return NotImplemented if made is None else made
        # An update is planned each time, since its launch holds its Variables' addresses.
        with Planning() as launches:
            made = op._call([*map(changeable, inputs[: op._updated]), *inputs[op._updated :]])
        if not can_run(launches):
            return NotImplemented
        with self._gpu as gpu:
            run_fused(gpu, launches, made)
        return made

    def close(self) -> None:
        """Wait for the GPU, and return its spare memory. It stays usable."""
        self.synchronize()
        self.empty_cache()

    def synchronize(self) -> None:
        """Wait for all queued work, and raise any fault that it met."""
        with self._gpu as gpu:
            gpu.wait()
            gpu.check()

    def empty_cache(self) -> None:
        """Return spare buffers to the driver."""
        with self._gpu as gpu:
            gpu.pool.empty()

    def memory_stats(self) -> dict[str, int]:
        """The bytes that are "in_use", and those that are spare and "cached"."""
        return self._gpu.pool.stats()

    def _dtypes(self, op: OpRecord) -> Dtypes:
        return dtypes_on_gpu(op) if self._gpu.has_bfloat16 else WITHOUT_BFLOAT16

    def _precision(self, autocast: bool) -> str:
        return "bfloat16" if autocast and self._gpu.has_bfloat16 else float32_precision()

    def _run(self, op: Operation, inputs: Sequence[Any]) -> Any:
        return self.execute(op, inputs)  # a launcher only lists work here, so it runs in a plan

    def _make_planner(self, op: OpRecord) -> Callable[..., Any]:
        """The op's launcher, called as its CPU code is. That does what the launcher declines."""

        def plan(*arguments: Any, **dtypes: Any) -> Any:
            arrays, attrs = arguments[: op.arity], arguments[op.arity :]
            made = self._launch(op, arrays, arrays, attrs, **dtypes)
            return op.cpu(*arguments, **dtypes) if made is NotImplemented else made

        return plan

    def _plannable(self, op: OpRecord) -> Callable[..., Any] | None:
        """The function that lists an op's launches, unless only the host can run the op."""
        if op.on_host:
            return _IN_PLACE_OF_THE_HOST.get(op.cpu)
        return self._planner(op) if op.name in self.launchers else op.cpu

    def _view(self, handle: Array) -> CudaArray:
        count_export(handle)
        return CudaArray(self._gpu, handle, writable=False)

    def _replayer(self, body: DeviceGraph) -> Replayer:
        return Replayer(self, self._gpu, body, self._plannable)


def share(name: str, data: Any, may_copy: bool) -> Array:
    shared = borrow(name, data, may_copy)
    check_dtypes(shared.gpu, shared.array.dtype)
    device = resolve(f"cuda:{shared.gpu.index}")
    return on_device(device, shared.array, shared.array.shape, shared.array.dtype)
