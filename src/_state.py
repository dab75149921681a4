"""Checks that modules and optimisers share when they load a state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .autodiff import Tensor, Variable, stop_gradient, tensor

_KEYS_SHOWN = 8


def check_keys(missing: Sequence[Any], unexpected: Sequence[Any]) -> None:
    """Raise an error that names the keys, if there are any."""
    faults = []
    for kind, keys in (("missing", missing), ("unexpected", unexpected)):
        if keys:
            rest = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
            faults.append(f"{kind} keys {', '.join(map(repr, keys[:_KEYS_SHOWN]))}{rest}")
    if faults:
        raise ValueError(f"load_state_dict: {'; '.join(faults)}")


def fitted(name: str, value: Any, variable: Variable) -> Tensor:
    """`value` as a tensor that `variable.assign` cannot refuse, or an error that names it."""
    try:
        if isinstance(value, Tensor):
            given = stop_gradient(value)
        else:
            given = tensor(value, dtype=variable.dtype if variable.dtype.kind == "f" else None)
    except (TypeError, ValueError) as error:
        raise TypeError(f"load_state_dict: {name!r} is not a tensor: {error}") from error
    if given.shape != variable.shape:
        raise ValueError(
            f"load_state_dict: {name!r} has shape {given.shape}, expected {variable.shape}"
        )
    if given.dtype.kind == "f" and variable.dtype.kind != "f":
        raise TypeError(f"load_state_dict: {name!r} is {given.dtype}, expected {variable.dtype}")
    return given.astype(variable.dtype).to(variable.device)
