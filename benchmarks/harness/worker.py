"""A long-lived process that holds one library and runs the functions that it is sent."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parents[2]
# These would hold OpenBLAS to a kernel that was not made for the processor.
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class WorkerError(Exception):
    """A function raised inside a worker, or the worker died."""


def environment(**overrides):
    """The environment of every process that is measured."""
    return {name: value for name, value in os.environ.items() if name not in HANDICAPS} | overrides


class Worker:
    """Frozen between calls, so that its spinning threads take nothing from the one being timed."""

    def __init__(self, **variables):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # In a group of its own: helpers that it starts freeze with it, and the system wakes
            # and hangs up a frozen group whose parent has died.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=ROOT,
                env=environment(**variables),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    @property
    def alive(self):
        return self._process.poll() is None

    def call(self, function, *args):
        """Returns `function(*args)`, computed in the worker."""
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((function, args))
            result, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"the worker died with status {self._process.wait()}") from None
        except BaseException:
            self.close()  # or its late answer would be taken for the next call's
            raise
        self._signal(signal.SIGSTOP)
        if failure:
            raise WorkerError(failure)
        return result

    def close(self):
        if self.alive:
            self._signal(signal.SIGKILL)
            self._process.wait()
        self._connection.close()

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def call_in_new_process(function, *args, **variables):
    """For measurements that earlier work would distort: memory, and first calls."""
    with contextlib.closing(Worker(**variables)) as worker:
        return worker.call(function, *args)


def _serve(connection):
    while True:
        function, args = connection.recv()
        try:
            reply = function(*args), None
        except Exception:
            reply = None, traceback.format_exc()
        connection.send(reply)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
