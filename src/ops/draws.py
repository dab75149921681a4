"""The ops on the random generator's state."""

from collections.abc import Callable
from typing import Any

from ..core.batching import Attrs, Batch, one_by_one
from ..core.device import CPU
from ..core.dispatch import Op
from ..core.tensor import Tensor
from ..kernels.arrays.array import Array
from ..kernels.launchers.random import integers
from ..kernels.launchers.random_state import advance, give_back, restore
from .host import via_cpu

# Ops, so that a trace repeats them in their place.
ADVANCE = Op(
    "random_state", advance, "", "draws", on_host=True, can_fail=True, handles_devices=True
)
RESTORE = Op(
    "set_random_state", restore, "state", on_host=True, can_fail=True, ignores_device_block=True
)
GIVE_BACK = Op(
    "give_back_draws",
    give_back,
    "start end",
    "reserved",
    on_host=True,
    can_fail=True,
    ignores_device_block=True,
)
ON_THE_STATE = ADVANCE, RESTORE, GIVE_BACK


def _draw_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """Each example's numbers depend only on its own draw, and not on the batch."""
    if inputs[0].device is not CPU:
        return one_by_one(batch, op, inputs, attrs)
    return op(inputs[0].value, **attrs | {"shape": (batch.size, *attrs["shape"])})


def drawing(name: str, cpu: Callable[..., Array], attributes: str, module: str | None = None) -> Op:
    """An op that makes random numbers from a draw."""
    return Op(
        name,
        cpu,
        "draw",
        attributes,
        decomposition=via_cpu(cpu),
        module=module,
        batch=_draw_in_batch,
    )


INTEGERS = drawing("randint", integers, "shape lowest highest")


def next_draw() -> Tensor:
    """A key from which one random op makes all its numbers. No two calls get the same one."""
    return ADVANCE(1)
