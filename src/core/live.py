"""Setting an attribute that traces follow, such as a module's mode."""

from __future__ import annotations

import weakref
from typing import Any

from ..kernels.arrays.array import Array, scalar
from .context import context
from .dispatch import Op


def _set(reference: weakref.ref[Any], name: str, value: Any) -> Array:
    if (owner := reference()) is not None:
        setattr(owner, name, value)
    return scalar(0, bool)


# It takes a weak reference, so that a trace keeps no model alive.
SET_ATTRIBUTE = Op(
    "set_attribute", _set, "", "owner name value", on_host=True, can_fail=True, handles_devices=True
)


def set_live(owner: Any, name: str, value: Any) -> None:
    """`setattr`, which a trace repeats in its place. Read the attribute with `guard_attribute`."""
    if (runner := context().runner) is None:
        setattr(owner, name, value)
    else:
        runner.notice((id(owner), name))
        SET_ATTRIBUTE(weakref.ref(owner), name, value)
