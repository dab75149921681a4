"""L-BFGS, for smooth losses on a whole data set."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from .._state import check_keys, check_type, count_of
from ..autodiff.gradient_tape import GradientTape
from ..core.tensor import Tensor, Variable
from ..core.typing import NumpyArray
from ..ops.arguments import integer, real
from ..ops.conversion import tensor
from ..ops.precision import widened
from ._line_search import SearchPoint, strong_wolfe
from ._parameters import checked_parameters

_LEAST_CURVATURE = 1e-10  # a pair with less would make the estimate of the Hessian singular


class _History(NamedTuple):
    """What earlier iterations left. Vectors hold all the parameters, end to end, in float64."""

    moves: tuple[NumpyArray, ...] = ()
    changes: tuple[NumpyArray, ...] = ()  # of the gradient, over each of those moves
    last: tuple[NumpyArray, ...] = ()  # the latest move, and the gradient before it
    iterations: int = 0


def _direction(gradient: NumpyArray, memory: _History) -> NumpyArray:
    """Minus the gradient, times the estimate of the inverse Hessian, by the two-loop recursion."""
    pairs, direction, weights = list(zip(memory.moves, memory.changes, strict=True)), -gradient, []
    for move, change in reversed(pairs):
        weights.append(move @ direction / (move @ change))
        direction -= weights[-1] * change
    for move, change in pairs[-1:]:
        direction *= move @ change / (change @ change)
    for (move, change), weight in zip(pairs, reversed(weights), strict=True):
        direction += (weight - change @ direction / (move @ change)) * move
    return direction


class LBFGS:
    """Limited-memory BFGS, with PyTorch's options. `line_search_fn` is None or "strong_wolfe".

    Its decisions need the loss's value, so trace the closure, and not the step.
    """

    def __init__(
        self,
        params: Iterable[Variable],
        lr: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        self.params = checked_parameters("LBFGS", params)
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: there is no line search {line_search_fn!r}")
        if not real("LBFGS: lr", lr) > 0:
            raise ValueError(f"LBFGS: lr must be positive, got {lr}")
        self.lr = lr
        self.max_iter = integer("LBFGS: max_iter", max_iter, 1)
        max_eval = self.max_iter * 5 // 4 if max_eval is None else max_eval
        self.max_eval = integer("LBFGS: max_eval", max_eval, 1)
        self.tolerance_grad = real("LBFGS: tolerance_grad", tolerance_grad)
        self.tolerance_change = real("LBFGS: tolerance_change", tolerance_change)
        self.history_size = integer("LBFGS: history_size", history_size, 1)
        self.line_search_fn = line_search_fn
        self._memory = tuple(_History())  # a plain tuple, since pickles hold it

    def step(self, closure: Callable[[], Tensor]) -> Tensor:
        """Take up to `max_iter` iterations, and return the loss from before them.

        `closure()` gives the loss, and is run under a tape. If it raises, nothing has changed.
        """
        if not callable(closure):
            raise TypeError("LBFGS.step: expected a function that gives the loss, not gradients")
        before = [ops.stop_gradient(param) for param in self.params]
        try:
            loss, gradient = self._evaluate(closure)
            self._memory = tuple(self._iterate(closure, SearchPoint(0.0, loss.item(), gradient)))
        except BaseException:
            for param, value in zip(self.params, before, strict=True):
                param.assign(value)
            raise
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the history."""
        return {
            name: part if name == "iterations" else list(map(tensor, part))
            for name, part in _History._make(self._memory)._asdict().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict`, ours or PyTorch's. A refused state changes nothing."""
        check_type("the state", state, Mapping)
        if "param_groups" in state:
            state = _from_pytorch(next(iter(state["state"].values()), {}))
        fields, size = _History._fields, sum(param.size for param in self.params)
        check_keys([x for x in fields if x not in state], [x for x in state if x not in fields])
        moves, changes, last = (
            tuple(tensor(row, "float64").numpy() for row in state[name]) for name in fields[:3]
        )
        shapes = {row.shape for row in moves + changes + last}
        if shapes - {(size,)} or len(moves) != len(changes) or len(last) not in (0, 2):
            raise ValueError(f"load_state_dict: the state is not for {size} weights")
        self._memory = moves, changes, last, count_of("iterations", state["iterations"])

    def _evaluate(self, closure: Callable[[], Tensor]) -> tuple[Tensor, NumpyArray]:
        with GradientTape() as tape:
            loss = closure()
        if not isinstance(loss, Tensor) or loss.size != 1:
            given = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"LBFGS.step: the closure must give the loss alone, got {given}")
        gradients = tape.gradient(loss, self.params)
        if all(gradient is None for gradient in gradients):
            raise ValueError("LBFGS.step: the loss does not depend on any trainable parameter")
        pairs = zip(gradients, self.params, strict=True)
        return loss, _joined([ops.zeros_like(x) if g is None else g for g, x in pairs])

    def _place(self, weights: NumpyArray) -> None:
        ends = np.cumsum([param.size for param in self.params])
        for param, part in zip(self.params, np.split(weights, ends[:-1]), strict=True):
            param.assign(part.reshape(param.shape))

    def _remembering(self, memory: _History, gradient: NumpyArray) -> _History:
        if not memory.last:
            return memory
        move, change, kept = memory.last[0], gradient - memory.last[1], -self.history_size
        if not move @ change > _LEAST_CURVATURE:
            return memory
        return memory._replace(
            moves=(*memory.moves, move)[kept:], changes=(*memory.changes, change)[kept:]
        )

    def _iterate(self, closure: Callable[[], Tensor], here: SearchPoint) -> _History:
        memory, evaluations = _History._make(self._memory), 1

        def try_length(length: float) -> SearchPoint:
            nonlocal evaluations
            self._place(start + length * direction)
            loss, gradient = self._evaluate(closure)
            evaluations += 1
            return SearchPoint(length, loss.item(), gradient)

        for iteration in range(1, self.max_iter + 1):
            if not np.abs(here.gradient).max(initial=0) > self.tolerance_grad:
                break
            memory = self._remembering(memory, here.gradient)
            start, direction = _joined(self.params), _direction(here.gradient, memory)
            length = self.lr * (1 if memory.iterations else min(1, 1 / np.abs(here.gradient).sum()))
            is_downhill = here.gradient @ direction <= -self.tolerance_change
            if not is_downhill:
                there = here._replace(length=0.0)
            elif self.line_search_fn:
                there = strong_wolfe(try_length, here._replace(length=0.0), direction, length)
            elif iteration < self.max_iter:
                there = try_length(length)
            else:  # the next step would only evaluate it again
                there = SearchPoint(length, math.nan, here.gradient)
            move = there.length * direction
            self._place(start + move)
            memory = memory._replace(last=(move, here.gradient), iterations=memory.iterations + 1)
            progress = min(np.abs(move).max(), abs(there.loss - here.loss))
            if evaluations >= self.max_eval or progress < self.tolerance_change:
                break
            here = there
        return memory


def _joined(tensors: Iterable[Tensor]) -> NumpyArray:
    return np.concatenate([widened(each).numpy().ravel() for each in tensors], dtype=np.float64)


def _from_pytorch(entry: Mapping[str, Any]) -> dict[str, Any]:
    has_moved = entry.get("prev_flat_grad") is not None
    return {
        "moves": entry.get("old_stps", []),
        "changes": entry.get("old_dirs", []),
        "last": [entry["d"] * entry["t"], entry["prev_flat_grad"]] if has_moved else [],
        "iterations": entry.get("n_iter", 0),
    }
