"""Learning-rate schedules: functions of the number of steps already taken."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

Schedule = Callable[[int], float]


class _Picklable:
    """A schedule that is pickled as the public call that made it, which will always work."""

    def __init__(self, rate: Schedule, made_by: functools.partial[Schedule]) -> None:
        self._rate, self._made_by = rate, made_by

    def __call__(self, step: int) -> float:
        return self._rate(step)

    def __reduce__(self) -> tuple[functools.partial[Schedule], tuple[()]]:
        return self._made_by, ()

    def __repr__(self) -> str:
        call = self._made_by
        options = (f"{name}={value!r}" for name, value in call.keywords.items())
        return f"{call.func.__name__}({', '.join([*map(repr, call.args), *options])})"


def cosine_decay(lr: float, steps: int, *, final: float = 0.0) -> Schedule:
    """Fall from `lr` to `final` along half a cosine over `steps` steps, and stay there."""
    _check_steps("cosine_decay", steps, least=1)
    return _Picklable(
        lambda step: _along_cosine(lr, final, step / steps),
        functools.partial(cosine_decay, lr, steps, final=final),
    )


def step_decay(lr: float, steps: int, *, gamma: float = 0.1) -> Schedule:
    """Start at `lr`, and multiply by `gamma` after every `steps` steps."""
    _check_steps("step_decay", steps, least=1)
    return _Picklable(
        lambda step: lr * gamma ** (step // steps),
        functools.partial(step_decay, lr, steps, gamma=gamma),
    )


def warmup(lr: float | Schedule, steps: int) -> Schedule:
    """Climb evenly to `lr` over `steps` steps, none of them zero.

    If `lr` is a schedule, the climb ends at its first value, and it runs from there.
    """
    _check_steps("warmup", steps, least=0)
    after = lr if callable(lr) else lambda step: lr
    return _Picklable(
        lambda step: after(0) * (step + 1) / steps if step < steps else after(step - steps),
        functools.partial(warmup, lr, steps),
    )


def one_cycle(
    lr: float,
    steps: int,
    *,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Rise from `lr / div_factor` to `lr`, then fall far below the start, along two half cosines.

    These are the rates of PyTorch's OneCycleLR. The rise takes `pct_start` of the steps. Momentum
    does not cycle.
    """
    _check_steps("one_cycle", steps, least=1)
    if not (0 <= pct_start <= 1 and div_factor > 0 and final_div_factor > 0):
        raise ValueError("one_cycle: pct_start must be from 0 to 1, and the factors positive")
    first, peak = lr / div_factor, pct_start * steps - 1

    def rate(step: int) -> float:
        if step < peak:
            return _along_cosine(first, lr, step / peak)
        length = steps - 1 - peak
        return _along_cosine(lr, first / final_div_factor, (step - peak) / length if length else 0)

    options = {"div_factor": div_factor, "final_div_factor": final_div_factor}
    return _Picklable(rate, functools.partial(one_cycle, lr, steps, pct_start=pct_start, **options))


def _along_cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(share, 1))) / 2


def _check_steps(name: str, steps: int, least: int) -> None:
    if not steps >= least:
        raise ValueError(f"{name}: steps must be at least {least}, got {steps}")
