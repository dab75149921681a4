"""Where tensors live."""

from __future__ import annotations

from typing import Any


class _Cpu:
    def __str__(self) -> str:
        return "cpu"

    def __repr__(self) -> str:
        return "device('cpu')"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == "cpu")

    def __hash__(self) -> int:
        return hash("cpu")

    def __reduce__(self) -> str:
        return "CPU"


CPU = _Cpu()


def check_device(device: Any) -> None:
    if device is not None and device != CPU:
        raise ValueError(f"there is no device {device!r}: the only one is 'cpu'")
