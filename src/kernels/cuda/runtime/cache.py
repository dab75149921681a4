"""Text that is slow to make, kept on disk for later processes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hotgrad")


def remembered(path: Path, make: Callable[[], str]) -> str:
    """A file that is damaged, or that cannot be read or written, costs only time."""
    with contextlib.suppress(OSError, ValueError):
        checksum, text = path.read_text("utf-8").split("\n", 1)
        if checksum == hashlib.sha256(text.encode()).hexdigest():
            return text
    text = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(f"{hashlib.sha256(text.encode()).hexdigest()}\n{text}")
        os.replace(file.name, path)
    return text
