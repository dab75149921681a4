"""Replacing a file atomically, and cleaning up after writers that were killed.

A writer works in a hidden folder beside its target, so any temporary file that a library makes is
in there too. It holds a lock on a file in that folder, which the system releases when it exits.
"""

import contextlib
import os
import re
import secrets
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_PARTIAL_NAME = re.compile(r"\..+\.(?P<host>[0-9a-f]{8}-)[0-9a-f]{12}\.partial", re.DOTALL)
# On some shared file systems a host cannot see another's locks. So another host's folder is only
# removed once it has been idle for this long.
_IDLE_SECONDS = 3600
_WAIT_FOR_READERS_SECONDS = 10

_Result = TypeVar("_Result")


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Give a path to write, which replaces `target` once it is whole and on disk."""
    _clear_dead_partials(target.parent)
    folder, lock = _new_partial(target)
    try:
        with lock:
            mode = (target.stat() if target.exists() else os.fstat(lock.fileno())).st_mode
            yield (written := folder / "new")
            with open(written, "rb+") as file:
                os.fsync(file.fileno())
            written.chmod(mode)
            when_not_busy(lambda: os.replace(written, target), _WAIT_FOR_READERS_SECONDS)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    _sync_folder(target.parent)


def when_not_busy(action: Callable[[], _Result], seconds: float) -> _Result:
    """Windows can neither replace a file that is open, nor open one that is being replaced."""
    deadline = time.monotonic() + seconds
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()


def _this_host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _new_partial(target: Path) -> tuple[Path, BinaryIO]:
    """A new folder and its lock. Until it is locked it looks dead, so it may be cleared away."""
    while True:
        name = f".{target.name[:50]}.{_this_host()}{secrets.token_hex(6)}.partial"
        (folder := target.with_name(name)).mkdir()
        try:
            return folder, _locked(folder)
        except (BlockingIOError, FileNotFoundError):
            shutil.rmtree(folder, ignore_errors=True)
        except OSError:  # this file system has no locks, so nobody can clear the folder either
            return folder, open(folder / "lock", "ab")


def _take_lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(*error.args) from error
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _locked(folder: Path) -> BinaryIO:
    """The folder's lock file, held until it is closed. Raises if another holds or removed it."""
    with contextlib.ExitStack() as on_failure:
        lock = on_failure.enter_context(open(folder / "lock", "ab"))
        _take_lock(lock)
        if not os.path.samestat(os.fstat(lock.fileno()), os.stat(folder / "lock")):
            raise FileNotFoundError(folder / "lock")
        on_failure.pop_all()
    return lock


def _clear_dead_partials(parent: Path) -> None:
    """Whatever cannot be listed, locked or removed stays: the save matters more."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if match := _PARTIAL_NAME.fullmatch(name):
                with contextlib.suppress(OSError):
                    _clear_if_dead(parent / name, match["host"])


def _clear_if_dead(partial: Path, host: str) -> None:
    if partial.is_symlink():
        return
    if host != _this_host():
        touched = max(path.stat().st_mtime for path in (partial, *partial.glob("*")))
        if time.time() - touched < _IDLE_SECONDS:
            return
    with _locked(partial):
        shutil.rmtree(partial, ignore_errors=True)
    if sys.platform == "win32":
        (partial / "lock").unlink()  # which is refused while anyone has it open
    partial.rmdir()  # NFS keeps a folder for as long as a file in it is open


def _sync_folder(folder: Path) -> None:
    # The file is already in place, and Windows and some file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":  # where fsync leaves data in the drive's own cache
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)
