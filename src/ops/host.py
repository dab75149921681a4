"""Work that reads values on the host: fallbacks for decompositions, and checks in replays."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..core.dispatch import Op, read
from ..core.tensor import Tensor, wrap
from ..kernels.arrays.array import Array

# Set during an export, which has no values to check. It takes a mask of the bad elements, and the
# exported model fails if any is set.
EXPORTED_CHECK = ContextVar[Callable[[Tensor], object] | None]("exported_check", default=None)


def is_exporting() -> bool:
    """During an export sizes may be symbolic, so arrays cannot be planned with them."""
    return EXPORTED_CHECK.get() is not None


def via_cpu(cpu: Callable[..., Any]) -> Callable[..., Tensor]:
    """The decomposition of an op that has no input but a random draw. The caller copies it in."""

    def make(*arguments: object) -> Tensor:
        return wrap(cpu(*(read(x, "") if isinstance(x, Tensor) else x for x in arguments)))

    return make


def refuse(bad: Tensor, cpu: Callable[..., Any], *arguments: object) -> None:
    """If any element is bad, run the op's CPU code, which raises an error that says why."""
    if (check := EXPORTED_CHECK.get()) is not None:
        check(bad)
    elif bad.size and bad.any().item():
        via_cpu(cpu)(*arguments)


def _expect(condition: Array, value: bool) -> Array:
    if bool(condition.numpy()) != value:
        raise RuntimeError("a loop or a branch goes another way than it did when it was traced")
    return condition


# Records which way a Python branch went. If a replay goes the other way, the function is called.
EXPECT = Op(
    "expect", _expect, "condition", "value", on_host=True, can_fail=True, ignores_device_block=True
)
