"""The worker process of a remote device."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..core.dispatch import Op
from ..core.execution import run_on
from ..core.tensor import wrap
from ..core.typing import Attributes, NumpyArray
from ..kernels.arrays.array import Array, from_numpy
from ..kernels.arrays.buffers import memory_stats
from ..kernels.arrays.planning import alias
from ..kernels.launchers.elementwise import copy
from ..tracing.device_replay import DeviceGraph

_workers: dict[str, Worker] = {}


class Worker:
    """Holds a device's arrays by key. In place of a result that failed, it holds the error."""

    def __init__(self) -> None:
        self.batches = 0
        self._held: dict[Any, Any] = {}
        self._fault: Exception | None = None  # the first since the last read

    def nothing(self) -> None:
        pass

    def close(self) -> None:
        self._held.clear()

    def free(self, key: int) -> None:
        self._held.pop(key, None)

    def stats(self) -> dict[str, int]:
        return memory_stats() | {
            "tensors": sum(type(x) is not DeviceGraph for x in self._held.values())
        }

    def put(self, key: int, values: NumpyArray | Exception) -> None:
        with self._noting_faults([key]):
            self._held[key] = copy(from_numpy(_unless_error(values)))

    def fetch(self, key: int) -> Any:
        """For another device, which then raises any error at its own next read."""
        held = self._held[key]
        return held if isinstance(held, Exception) else alias(held).numpy()

    def read(self, key: int) -> Any:
        fault, self._fault = self._fault, None
        return fault or self.fetch(key)

    def run(self, op: Op, keys: Sequence[Any], attrs: Attributes, results: Sequence[int]) -> None:
        with self._noting_faults(results):
            made = run_on(None, op, self._arrays(keys), attrs)
            self._held.update(zip(results, made if type(made) is tuple else [made], strict=True))

    def run_and_describe(self, call: bytes, keys: Sequence[int], first: int) -> Any:
        """For an op with data-dependent shapes. Results get the keys `(first, place)`."""
        try:
            op, attrs = pickle.loads(call)
            made = run_on(None, op, self._arrays(keys), attrs)
        except Exception as error:
            self._fault = None if error is self._fault else self._fault
            return _portable(error)
        arrays: Any = made if type(made) is tuple else [made]
        self._held.update({(first, place): x for place, x in enumerate(arrays)})
        return type(made) is tuple, [(x.shape, x.dtype) for x in arrays]

    def update(self, op: Op, keys: Sequence[int], attrs: Attributes, count: int) -> None:
        with self._noting_faults(()):
            made = run_on(None, op, self._arrays(keys, changing=True), attrs, count)
            self._held.update(zip(keys, made, strict=False))

    def define(self, key: int, pickled: bytes) -> None:
        with self._noting_faults([key]):
            self._held[key] = pickle.loads(pickled)

    def replay(
        self, key: int, variables: Sequence[int], inputs: Sequence[int], results: Sequence[int]
    ) -> None:
        with self._noting_faults(results):
            body: DeviceGraph = _unless_error(self._held[key])
            self._arrays(variables, changing=bool(body.written))
            arguments = [wrap(array) for array in self._arrays(inputs)]
            # Taken out, since a Variable is updated in place only if nothing else holds it.
            values = [self._held.pop(each) for each in variables]
            try:
                made = body.run_on_cpu(values, arguments)
            finally:
                self._held.update(zip(variables, map(alias, values), strict=True))
            self._held.update(zip(results, map(alias, made), strict=True))

    def _arrays(self, keys: Sequence[Any], changing: bool = False) -> list[Array | Any]:
        """No Variable changes between a fault and the read that raises it."""
        if changing and self._fault is not None:
            raise self._fault
        return [None if key is None else _unless_error(self._held[key]) for key in keys]

    @contextmanager
    def _noting_faults(self, keys: Sequence[int]) -> Iterator[None]:
        """If the block fails, `keys` hold its error."""
        try:
            yield
        except Exception as error:
            error = _portable(error)
            self._fault = self._fault or error
            self._held.update(dict.fromkeys(keys, error))


def _unless_error(held: Any) -> Any:
    if isinstance(held, Exception):
        raise held
    return held


def _portable(error: Exception) -> Exception:
    """The error without its frames, which hold arrays, in a form that survives pickling."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def serve(token: str, number: int, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Run one batch of a device's commands, and return their answers."""
    worker = _workers.setdefault(token, Worker())
    if worker.batches != number:
        raise RuntimeError("its executor must have exactly one worker, and keep it")
    worker.batches += 1
    if commands[-1] == ("close",):
        del _workers[token]
    return [getattr(worker, name)(*arguments) for name, *arguments in commands]


def follow_parent() -> None:
    """Leave Ctrl-C to the parent, and exit when it does, however it ends."""

    def watch() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
