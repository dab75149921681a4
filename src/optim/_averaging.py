"""An exponential moving average of weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import ops
from .._state import check_keys, check_type, fitted
from ..core.claims import Claim
from ..core.context import changed
from ..core.device import CPU
from ..core.dispatch import Op, assign, moved, update
from ..core.promotion import promote_floats
from ..core.tensor import Tensor, Variable
from ..kernels.arrays.array import promote_types
from ..kernels.launchers.optimizers import average_step
from ..ops.arguments import probability
from ..ops.math.moving_average import COMPENSATED_RESIDUAL, COMPENSATED_SUM, SCALED_DIFFERENCE
from ._parameters import checked_parameters


def _averaged(variables: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The next average and its residual. The target may be wider, or on another device."""
    (average, residual), (target, rate) = variables, inputs
    step = SCALED_DIFFERENCE(*promote_floats("EMA", target, average, rate))
    step = moved(ops.astype(step, average.dtype), average.device)
    return [each(average, residual, step) for each in (COMPENSATED_SUM, COMPENSATED_RESIDUAL)]


_AVERAGE = Op("moving_average", average_step, "*tensors", decomposition=_averaged, module=__name__)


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
        self._start_residuals()

    def _start_residuals(self) -> None:
        """Each average's rounding error is kept, so that the smallest steps still add up."""
        self._residuals = [Variable(ops.zeros_like(x), trainable=False) for x in self.averages]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_residuals" not in state:  # a pickle of 0.2.0
            self._start_residuals()

    def update(self) -> None:
        """Move each average by `1 - decay` of its distance from its parameter."""
        with changed(recorders=(), device=None):
            for param, average, residual in zip(
                self.params, self.averages, self._residuals, strict=True
            ):
                target, _, rate = promote_floats("EMA", param, average, 1 - self.decay)
                is_on_cpu = param.device is average.device is residual.device is CPU
                if is_on_cpu and target.dtype == average.dtype == residual.dtype:
                    update(_AVERAGE, (average, residual), (target, rate))
                    continue
                total, lost = _averaged((average, residual), (target, rate))
                # The checks of `Variable.assign` would cost more than a small update does.
                with Claim((average, residual)):
                    assign(residual, lost)
                    assign(average, total)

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

    def _variables(self) -> dict[str, Variable]:
        averages = {str(place): x for place, x in enumerate(self.averages)}
        return averages | {f"{place}.residual": x for place, x in enumerate(self._residuals)}

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the averages and their rounding errors, keyed by the parameter's index."""
        return {key: ops.stop_gradient(x) for key, x in self._variables().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict`, or the averages alone. A refused state changes nothing."""
        check_type("the state", state, Mapping)
        own = self._variables()
        given = {key: ops.zeros_like(x) for key, x in own.items() if "." in key} | dict(state)
        check_keys([x for x in own if x not in given], [x for x in given if x not in own])
        values = [fitted(key, given[key], variable) for key, variable in own.items()]
        for variable, value in zip(own.values(), values, strict=True):
            variable.assign(value)
