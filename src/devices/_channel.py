"""Sending commands to an executor's worker in order, in batches, without waiting for them."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import threading
import uuid
from concurrent.futures import Executor, Future
from typing import Any

from ._worker import serve

# How far the caller may run ahead of the worker. It waits at about twice this.
_AHEAD_BYTES = 1 << 27
_COMMAND_BYTES = 1 << 15  # what any command counts as


class Channel:
    """A command is a method of `Worker` and its arguments. The last may be a Future to wait for."""

    def __init__(self, name: str, executor: Executor, owned: bool) -> None:
        self.keys = itertools.count()
        self._name, self._executor, self._owned = name, executor, owned
        self._token, self._batches = uuid.uuid4().hex, itertools.count()
        # This queue may be written from a finaliser, at any point of any thread.
        self._queue = queue.SimpleQueue[tuple[tuple[Any, ...], Future[Any] | None]]()
        self._ended: str | None = None
        self._process = os.getpid()  # a forked child has no sender, and may find the lock held
        self._lock = threading.Lock()
        self._ahead = 0
        self._milestone: Future[Any] | None = None
        self._sender = threading.Thread(target=self._send_batches, name=name, daemon=True)
        self._sender.start()

    def send(self, *command: Any, nbytes: int = 0) -> None:
        self._put(command, None)
        self._ahead += nbytes + _COMMAND_BYTES
        if self._ahead > _AHEAD_BYTES:
            self._ahead, earlier, self._milestone = 0, self._milestone, self.ask("nothing")
            if earlier is not None:
                earlier.result()

    def ask(self, *command: Any) -> Future[Any]:
        self._put(command, answer := Future[Any]())
        return answer

    def free(self, key: int) -> None:
        if self._ended is None and os.getpid() == self._process:
            self._queue.put((("free", key), None))

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._ended = self._ended or "is closed"
            self._queue.put((("close",), None))
        if threading.current_thread() is not self._sender:
            self._sender.join()

    def _put(self, command: tuple[Any, ...], answer: Future[Any] | None) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"a forked process cannot use its parent's device {self._name}; "
                "move the tensors that it needs to 'cpu' before the fork"
            )
        with self._lock:
            if self._ended is not None:
                raise RuntimeError(f"the device {self._name} {self._ended}")
            self._queue.put((command, answer))

    def _send_batches(self) -> None:
        """Whatever is queued while the worker is busy goes as the next batch."""
        batch: list[tuple[tuple[Any, ...], Future[Any] | None]] = []
        command: tuple[Any, ...] = ()
        failure = None
        while command != ("close",):
            command, answer = self._queue.get()
            if isinstance(awaited := command[-1], Future):
                # The other device may itself be waiting for an answer from this batch.
                if not awaited.done():
                    failure = self._flush(batch, failure)
                command = *command[:-1], awaited.exception() or awaited.result()
            batch.append((command, answer))
            command = command[:1]
            del awaited, answer
            if command == ("close",) or self._queue.empty():
                failure = self._flush(batch, failure)
        if self._owned:
            with contextlib.suppress(RuntimeError):
                self._executor.shutdown()

    def _flush(self, batch: list[Any], failure: BaseException | None) -> BaseException | None:
        """Run and empty a batch. Once the worker is lost, every answer is that error."""
        replies = []
        if batch and failure is None:
            commands = [command for command, _ in batch]
            try:
                sent = self._executor.submit(serve, self._token, next(self._batches), commands)
                replies = sent.result()
            except BaseException as error:
                failure = error
                self._ended = self._ended or f"has lost its worker: {error}"
        for (_, answer), reply in itertools.zip_longest(batch, replies):
            if answer is None:
                continue
            if failure is not None:
                reply = RuntimeError(f"the device {self._name} has lost its worker: {failure}")
                reply.__cause__ = failure
            (answer.set_exception if isinstance(reply, Exception) else answer.set_result)(reply)
        batch.clear()
        return failure
