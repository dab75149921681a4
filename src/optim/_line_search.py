"""Finding how far to go along a direction, by the strong Wolfe conditions."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.typing import NumpyArray

# The usual constants for a quasi-Newton method (Nocedal and Wright, section 3.1).
_DECREASE, _FLATNESS = 1e-4, 0.9
_MOST_TRIALS = 25


class SearchPoint(NamedTuple):
    length: float
    loss: float
    gradient: NumpyArray


def _between(best: SearchPoint, other: SearchPoint, direction: NumpyArray) -> float:
    """The minimum of a parabola with best's loss and slope and other's loss, away from the ends."""
    width = other.length - best.length
    slope = float(best.gradient @ direction) * width
    bend = other.loss - best.loss - slope
    share = -slope / (2 * bend) if 0 < bend < math.inf else 0.5
    return best.length + width * min(max(share, 0.1), 0.9)


def strong_wolfe(
    try_length: Callable[[float], SearchPoint],
    start: SearchPoint,
    direction: NumpyArray,
    length: float,
) -> SearchPoint:
    """A point where the loss has fallen and its slope flattened, or else the best one seen."""
    first_slope = float(start.gradient @ direction)
    best, other = start, None  # once there is another, a good length lies between them
    for _ in range(_MOST_TRIALS):
        trial = try_length(length)
        slope = float(trial.gradient @ direction)
        if not trial.loss < min(start.loss + _DECREASE * length * first_slope, best.loss):
            other = trial
        elif abs(slope) <= -_FLATNESS * first_slope:
            return trial
        else:
            has_passed = slope * (length - best.length) >= 0
            best, other = trial, best if has_passed else other
        length = 4 * length if other is None else _between(best, other, direction)
    return best
