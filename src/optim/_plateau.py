"""Lowering the learning rate when a metric stops improving."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .._state import check_keys, check_type, count_of
from ..core.context import changed
from ..core.promotion import convert
from ..core.typing import TensorLike
from ..ops.arguments import integer, real
from ._lbfgs import LBFGS
from ._optimizer import Group

_NAME = "ReduceLROnPlateau"
_OPTIONS = "mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr", "eps"
_COUNTS = "num_bad_epochs", "cooldown_counter", "last_epoch"
_KEYS = *_OPTIONS, "best", *_COUNTS


class HasGroups(Protocol):
    """An `Optimizer`, or a `DistributedOptimizer` around one."""

    param_groups: list[Group]


class ReduceLROnPlateau:
    """Multiplies each group's learning rate by `factor` when a metric stops improving.

    That is after more than `patience` calls of `step` in a row in which the metric has not beaten
    its `best` by `threshold`, which is a fraction ("rel") or an amount ("abs"). The next `cooldown`
    calls then do not count. `min_lr` is a floor for all groups, or a list of one for each. A change
    of no more than `eps` is skipped. The rates must be numbers, and not schedules.
    """

    def __init__(
        self,
        optimizer: HasGroups | LBFGS,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if not (isinstance(optimizer, LBFGS) or hasattr(optimizer, "param_groups")):
            raise TypeError(f"{_NAME}: expected an optimiser, got {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.mode = _one_of("mode", mode, "min", "max")
        self.factor = _from_zero("factor", factor, below=1)
        self.patience = integer(f"{_NAME}: patience", patience, 0)
        self.threshold = _from_zero("threshold", threshold)
        self.threshold_mode = _one_of("threshold_mode", threshold_mode, "rel", "abs")
        self.cooldown = integer(f"{_NAME}: cooldown", cooldown, 0)
        self.min_lr = (
            [_from_zero("min_lr", each) for each in min_lr]
            if isinstance(min_lr, list | tuple)
            else _from_zero("min_lr", min_lr)
        )
        self.eps = _from_zero("eps", eps)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = self.last_epoch = 0
        self._lowered_rates()

    def step(self, metric: TensorLike) -> None:
        """Take the latest value of the metric. Call this outside the traced training step.

        With a `DistributedOptimizer`, every rank must make the call. The metric is averaged over
        the ranks, so that they all keep the same rate.
        """
        lowered, value = self._lowered_rates(), self._value_of(metric)
        self.last_epoch += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group, rate in zip(self._groups(), lowered, strict=True):
                group["lr"] = rate

    def get_last_lr(self) -> list[float]:
        """Each group's learning rate."""
        for group in self._groups():
            if callable(group["lr"]):
                raise ValueError(
                    f"{_NAME}: cannot lower a learning rate that is a schedule, "
                    f"{group['lr']!r}. Set the optimiser's `lr` to a number"
                )
        return [real(f"{_NAME}: lr", group["lr"]) for group in self._groups()]

    def state_dict(self) -> dict[str, Any]:
        """The options, the best value and the counts. The rates are in the optimiser's state."""
        state = {key: getattr(self, key) for key in _KEYS}
        return state | {"min_lr": [*self.min_lr]} if isinstance(self.min_lr, list) else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict`, or PyTorch's. A state that is refused changes nothing."""
        check_type("the state", state, Mapping)
        if "min_lrs" in state:  # PyTorch's, which also has values that follow from the others
            floor = state.get("default_min_lr")
            state = {key: state[key] for key in _KEYS if key in state} | {
                "min_lr": state["min_lrs"] if floor is None else floor
            }
        check_keys([x for x in _KEYS if x not in state], [x for x in state if x not in _KEYS])
        loaded = ReduceLROnPlateau(self.optimizer, **{key: state[key] for key in _OPTIONS})
        loaded.best = real("load_state_dict: 'best'", state["best"])
        if math.isnan(loaded.best):
            raise ValueError("load_state_dict: 'best' is NaN, which no metric could beat")
        vars(self).update(vars(loaded) | {key: count_of(key, state[key]) for key in _COUNTS})

    def _groups(self) -> list[Group]:
        """L-BFGS has no groups, and keeps its one rate in an attribute."""
        optimizer = self.optimizer
        return [vars(optimizer)] if isinstance(optimizer, LBFGS) else optimizer.param_groups

    def _lowered_rates(self) -> list[float]:
        """What a plateau would make the rates. It raises if they cannot be lowered."""
        rates = self.get_last_lr()
        floors = self.min_lr if isinstance(self.min_lr, list) else [self.min_lr] * len(rates)
        if len(floors) != len(rates):
            raise ValueError(f"{_NAME}: min_lr has {len(floors)} values for {len(rates)} groups")
        lower = [max(rate * self.factor, floor) for rate, floor in zip(rates, floors, strict=True)]
        return [new if old - new > self.eps else old for old, new in zip(rates, lower, strict=True)]

    def _value_of(self, metric: TensorLike) -> float:
        name = f"{_NAME}.step: the metric"
        with changed(recorders=(), device=None):
            value = convert(name, metric, "float64")
            if value.size != 1:
                raise ValueError(f"{name} must be one number, got shape {value.shape}")
            if averaged := getattr(self.optimizer, "_averaged_over_ranks", None):
                value = averaged(value)
            return float(value.item())

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar


def _one_of(key: str, value: str, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{_NAME}: {key} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def _from_zero(key: str, value: object, below: float = math.inf) -> float:
    if not 0 <= (number := real(f"{_NAME}: {key}", value)) < below:
        raise ValueError(f"{_NAME}: {key} must be from 0 to below {below}, got {value}")
    return number
