"""Checking the parameters that an optimiser is given."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..core.tensor import Tensor, Variable


def as_list(name: str, params: object) -> list[Any]:
    if isinstance(params, Tensor | Mapping) or not isinstance(params, Iterable):
        raise TypeError(f"{name}: expected a list of Variables, got {type(params).__name__}")
    return list(params)


def checked_parameters(name: str, given: object) -> list[Variable]:
    """At least one float Variable, and none twice."""
    params, seen = as_list(name, given), set()
    if not params:
        raise ValueError(f"{name}: there are no parameters")
    for index, param in enumerate(params):
        if not isinstance(param, Variable):
            raise TypeError(
                f"{name}: parameter {index} is a {type(param).__name__}, not a Variable"
            )
        if not param._is_float:
            raise TypeError(f"{name}: parameter {index} is {param.dtype}, not a float")
        if param.id in seen:
            raise ValueError(f"{name}: parameter {index} is given twice")
        seen.add(param.id)
    return params
