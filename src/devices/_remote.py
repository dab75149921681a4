"""A device whose tensors live in another process."""

from __future__ import annotations

import multiprocessing
import pickle
import weakref
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

from ..core.device import Device
from ..core.dispatch import give_up_shared, peek
from ..core.operation import Operation
from ..core.placement import rebind
from ..core.tensor import Tensor, Variable, wrap
from ..core.typing import NumpyArray
from ..kernels.arrays.array import Array
from ..kernels.arrays.planning import on_device
from ..tracing.device_replay import DeviceGraph
from ._channel import Channel
from ._worker import follow_parent


class _Key:
    """A handle: the name of something that the worker holds until this is dropped."""

    def __init__(self, channel: Channel, shape: Any = (), dtype: Any = None, key: Any = None):
        self.channel, self.shape, self.dtype = channel, shape, dtype
        self.key = next(channel.keys) if key is None else key

    def __del__(self) -> None:
        self.channel.free(self.key)


def _keys(handles: Sequence[_Key | None]) -> list[Any]:
    return [handle and handle.key for handle in handles]


class RemoteDevice(Device):
    """Keeps tensors in another process, and runs ops there in order, without waiting for them.

    `executor` is a `concurrent.futures` executor with one worker, which stays the caller's to
    shut down. By default the device starts a local process.
    """

    _checks_ops = _runs_ahead = _replays = True

    def __init__(self, executor: Executor | None = None) -> None:
        if not (executor is None or hasattr(executor, "submit")):
            raise TypeError(f"RemoteDevice: expected an executor, not {executor!r}")
        if getattr(executor, "_max_workers", 1) != 1:
            raise ValueError("RemoteDevice: the executor must have exactly one worker")
        spawning = multiprocessing.get_context("spawn")
        chosen = executor or ProcessPoolExecutor(1, spawning, follow_parent)
        self._channel = Channel(str(self), chosen, owned=executor is None)
        self._finalizer = weakref.finalize(self, self._channel.close)

    def copy_in(self, array: NumpyArray) -> _Key:
        handle = _Key(self._channel, array.shape, array.dtype)
        self._channel.send("put", handle.key, array, nbytes=array.nbytes)
        return handle

    def copy_out(self, handle: _Key) -> NumpyArray:
        values: NumpyArray = self._channel.ask("read", handle.key).result()
        return values

    def execute(self, op: Operation, inputs: Sequence[Any]) -> Any:
        if op._op.on_host and op._op.can_fail:
            return self._run_and_wait(op, inputs)
        specs = op.results
        if op._updated:
            self._channel.send("update", op._op, _keys(inputs), op._attrs, op._updated)
            return tuple(inputs[: op._updated])
        results = tuple([_Key(self._channel, *spec) for spec in specs])
        self._channel.send("run", op._op, _keys(inputs), op._attrs, _keys(results))
        return results if type(op._planned) is tuple else results[0]

    def memory_stats(self) -> dict[str, int]:
        """The worker's `hotgrad.memory_stats()`, and how many "tensors" it holds. This waits."""
        stats: dict[str, int] = self._channel.ask("stats").result()
        return stats

    def close(self) -> None:
        """Finish the queued work, free every tensor, and stop the process if it is the device's."""
        super().close()
        self._finalizer()

    def _run_and_wait(self, op: Operation, inputs: Sequence[Any]) -> Any:
        """A user's op, whose shapes are not known until it has run."""
        try:
            call = pickle.dumps((op._op, op._attrs))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"{op.name}: cannot send its function to {self}: {error}") from None
        first = next(self._channel.keys)
        several, specs = self._channel.ask("run_and_describe", call, _keys(inputs), first).result()
        results = [_Key(self._channel, x[0], x[1], (first, at)) for at, x in enumerate(specs)]
        return tuple(results) if several else results[0]

    def _adopt(self, array: Array) -> Any:
        if not isinstance(array.device, RemoteDevice):
            return super()._adopt(array)
        handle = _Key(self._channel, array.shape, array.dtype)
        coming = array.device._channel.ask("fetch", array.handle.key)
        self._channel.send("put", handle.key, coming, nbytes=array.size * array.dtype.itemsize)
        return handle

    def _replayer(self, body: DeviceGraph) -> _Replayer:
        return _Replayer(self, body)


class _Replayer:
    """Sends a traced function's ops once. The worker plans them, and each call is one command."""

    def __init__(self, device: RemoteDevice, body: DeviceGraph) -> None:
        self._device, self._key = device, _Key(device._channel)
        portable, self._constants = body.without_devices()
        self._specs = [body.graph.specs[value] for value in body.graph.results]
        self._written = body.written
        device._channel.send("define", self._key.key, pickle.dumps(portable))

    def __call__(self, variables: list[Variable], arguments: list[Tensor]) -> list[Tensor]:
        channel, written = self._key.channel, [variables[at] for at in self._written]
        inputs = [peek(tensor).handle for tensor in (*arguments, *self._constants)]
        give_up_shared(written)
        handles = [peek(variable).handle for variable in variables]
        results = [_Key(channel, *spec) for spec in self._specs]
        channel.send("replay", self._key.key, _keys(handles), _keys(inputs), _keys(results))
        for variable in written:
            rebind(variable, peek(variable))
        return [wrap(on_device(self._device, x, x.shape, x.dtype)) for x in results]
