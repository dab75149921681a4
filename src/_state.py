"""Checks that modules and optimisers share when they load a state."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from .core.tensor import Tensor, Variable
from .core.typing import NumpyArray, TensorLike
from .ops import stop_gradient
from .ops.conversion import tensor

_KEYS_SHOWN = 8
_COUNT_LIMIT = 2**62  # counting on from below this cannot overflow int64


def check_keys(missing: Sequence[object], unexpected: Sequence[object]) -> None:
    """Raise an error that names the keys, if there are any."""
    faults = []
    for kind, keys in (("missing", missing), ("unexpected", unexpected)):
        if keys:
            rest = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
            faults.append(f"{kind} keys {', '.join(map(repr, keys[:_KEYS_SHOWN]))}{rest}")
    if faults:
        raise ValueError(f"load_state_dict: {'; '.join(faults)}")


def check_type(what: str, value: object, kind: type) -> None:
    """Raise unless a part of a state is of `kind`, which is Mapping or Sequence."""
    if not isinstance(value, kind):
        expected = "a dict" if kind is Mapping else "a list"
        raise TypeError(
            f"load_state_dict: expected {expected} as {what}, got {type(value).__name__}"
        )


def _as_ndarray(value: object) -> NumpyArray:
    is_bfloat16 = "bfloat16" in str(getattr(value, "dtype", ""))  # which PyTorch hides from NumPy
    return tensor(cast(TensorLike, value), np.float32).numpy() if is_bfloat16 else np.asarray(value)


def count_of(name: str, stored: TensorLike, round_down: bool = False) -> int:
    """A count from a state. Others store one as a float, or as a tensor of one element."""
    value: float
    if isinstance(stored, int):
        value = stored
    else:
        values = stored.numpy() if isinstance(stored, Tensor) else _as_ndarray(stored)
        if values.dtype.kind not in "iuf" and values.dtype.name != "bfloat16":
            raise TypeError(f"load_state_dict: {name!r} must be a count, got {stored!r:.60}")
        if values.size != 1:
            raise ValueError(f"load_state_dict: {name!r} has shape {values.shape}, expected ()")
        value = values.item()
    if not 0 <= value < _COUNT_LIMIT or not (round_down or value == int(value)):
        raise ValueError(
            f"load_state_dict: {name!r} must be a whole number from 0 to below 2**62, got {value}"
        )
    return int(value)


def fitted(name: str, value: TensorLike, variable: Variable) -> Tensor:
    """`value` as a tensor that `variable.assign` cannot refuse, or an error that names it."""
    try:
        if isinstance(value, Tensor):
            given = stop_gradient(value)
        else:
            given = tensor(value, dtype=variable.dtype if variable._is_float else None)
    except (TypeError, ValueError) as error:
        raise TypeError(f"load_state_dict: {name!r} is not a tensor: {error}") from error
    if given.shape != variable.shape:
        raise ValueError(
            f"load_state_dict: {name!r} has shape {given.shape}, expected {variable.shape}"
        )
    if given._is_float and not variable._is_float:
        raise TypeError(f"load_state_dict: {name!r} is {given.dtype}, expected {variable.dtype}")
    return given.astype(variable.dtype).to(variable.device)
