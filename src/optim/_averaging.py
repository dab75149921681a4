"""An exponential moving average of weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import ops
from .._state import check_keys, check_type, fitted
from ..core.context import changed
from ..core.tensor import Variable
from ..kernels.arrays.array import promote_types
from ..ops.noise import probability
from ._parameters import checked_parameters


class EMA:
    """Moving averages of parameters, which start at their values. Call `update` after each step.

    `averages` has a Variable for each of `params`, in float32 for a bfloat16 one.
    """

    def __init__(self, params: Iterable[Variable], decay: float = 0.999) -> None:
        self.params = checked_parameters("EMA", params)
        self.decay = probability("EMA: decay", decay)
        self.averages = [
            Variable(ops.astype(x, promote_types(x.dtype, np.float32)), trainable=False)
            for x in self.params
        ]

    def update(self) -> None:
        """Move each average by `1 - decay` of its distance from its parameter."""
        with changed(recorders=()):
            for average, param in zip(self.averages, self.params, strict=True):
                average.assign(average + (param - average) * (1 - self.decay))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the parameters hold their averages, for evaluating or saving."""
        own = [ops.stop_gradient(param) for param in self.params]
        try:
            for param, average in zip(self.params, self.averages, strict=True):
                param.assign(average)
            yield
        finally:
            for param, value in zip(self.params, own, strict=True):
                param.assign(value)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the averages, by their places."""
        return {str(place): ops.stop_gradient(x) for place, x in enumerate(self.averages)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what `state_dict` gave. A refused state changes nothing."""
        check_type("the state", state, Mapping)
        own = {str(place): average for place, average in enumerate(self.averages)}
        check_keys([x for x in own if x not in state], [x for x in state if x not in own])
        values = [fitted(key, state[key], average) for key, average in own.items()]
        for average, value in zip(self.averages, values, strict=True):
            average.assign(value)
