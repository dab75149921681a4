"""Helpers for decompositions that leave some of their work to the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..core.dispatch import read
from ..core.tensor import Tensor, wrap

# An export turns this off, since it has no values to check.
CHECKING_VALUES = ContextVar("checking_values", default=True)


def via_cpu(cpu: Callable[..., Any]) -> Callable[..., Tensor]:
    """The decomposition of an op that has no input but a random draw. The caller copies it in."""

    def make(*arguments: object) -> Tensor:
        return wrap(cpu(*(read(x, "") if isinstance(x, Tensor) else x for x in arguments)))

    return make


def refuse(bad: Tensor, cpu: Callable[..., Any], *arguments: object) -> None:
    """If any element is bad, run the op's CPU code, which raises an error that says why."""
    if bad.size and CHECKING_VALUES.get() and bad.any().item():
        via_cpu(cpu)(*arguments)
