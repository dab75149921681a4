"""Dividing by the gaps between eigenvalues or singular values, as their vectors' derivatives do.

Vectors whose values are equal have no derivative, and where the values are nearly equal, rounding
swamps it. That must not harm a result that never reads those vectors, nor go unseen in one that
does. So a gradient raises an error, and a tangent is NaN for those vectors alone.
"""

import math

import numpy as np

from ...core.context import changed, context
from ...core.dispatch import Op, is_differentiated, peek
from ...core.tensor import Tensor
from ...core.typing import NumpyArray
from ...kernels.arrays.array import float_info
from ...kernels.launchers.elementwise import Formula
from ..math.arithmetic import abs, div_no_nan
from ..math.logic import CHECK_RANGE, isnan, where
from ..math.variance import norm
from ..shape.creation import eye, stop_gradient, zeros_like

_DIVIDE = Formula("div_no_nan", 2)
_MATRIX = -2, -1

# `x / gaps`, or zero where a gap is. Its derivatives divide by `trusted`, which is NaN there.
_OVER_GAPS = Op(
    "over_gaps",
    lambda x, gaps, trusted: _DIVIDE(x, gaps),
    "x gaps trusted",
    vjp=[lambda g, trusted: g / trusted, None, lambda g, out, trusted: -g * out / trusted],
    decomposition=lambda x, gaps, trusted: div_no_nan(x, gaps),
    module=__name__,
)


def _is_final() -> bool:
    """Whether ops just run, with no trace or transform to record them for later."""
    state = context()
    return not (state.runner or state.transform)


def _epsilon(x: Tensor) -> float:
    return float(float_info(x.dtype).eps)


def _tolerance(x: Tensor) -> float:
    """The relative error at which a derivative is refused: 0.005 in float32, 6e-6 in float64."""
    return float(_epsilon(x) ** (1 / 3))


def _diagonal(values: Tensor) -> Tensor:
    return eye(values.shape[-1], dtype=bool, device=values.device)


def _gaps(values: Tensor) -> Tensor:
    return where(_diagonal(values), math.inf, values[..., None, :] - values[..., None])


def _pair_sums(values: Tensor) -> Tensor:
    return values[..., None, :] + values[..., None]


def perturb_ties(values: NumpyArray, *bases: NumpyArray) -> None:
    """Add noise the size of rounding error, in place, to the columns of tied or zero values.

    A column counts as unread if its gradient and its value's are zero. In a basis as special as the
    identity, that happens by coincidence too, as in `logm(I)[0, 1]`. With noise it does not.
    """
    size = 4 * np.finfo(values.dtype).eps
    close = np.abs(values[..., 1:] - values[..., :-1]) <= size * np.abs(values[..., 1:])
    tied = values == 0 if len(bases) > 1 else np.zeros(values.shape, bool)  # only svd has two
    if not (np.count_nonzero(close) or np.count_nonzero(tied)):
        return
    tied[..., 1:] |= close
    tied[..., :-1] |= close
    for seed, basis in enumerate(bases):
        columns = basis[..., : values.shape[-1]]
        noise = np.random.default_rng(seed).uniform(-size, size, columns.shape[-2:])
        columns += noise * tied[..., None, :]


def over_sizes(x: Tensor, sizes: Tensor) -> Tensor:
    """`x / sizes`, for singular values, which may be zero."""
    return _OVER_GAPS(x, sizes, where(sizes == 0, math.nan, sizes))


def over_sums(x: Tensor, values: Tensor) -> Tensor:
    """Element (i, j) over `values[j] + values[i]`. The diagonal is zero."""
    return over_sizes(x, where(_diagonal(values), math.inf, _pair_sums(values)))


def over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """Element (i, j) over `values[j] - values[i]`. The diagonal is zero."""
    if _is_final() and not context().recorders:  # nothing will differentiate it
        return div_no_nan(x, values[..., None, :] - values[..., None])
    gaps, least = _gaps(values), abs(values) * (_epsilon(values) / _tolerance(values))
    return _OVER_GAPS(x, gaps, where(abs(gaps) <= _pair_sums(least), math.nan, gaps))


def _relative_error(
    turns: Tensor, values: Tensor, by_values: Tensor, by_vectors: list[Tensor]
) -> Tensor:
    """How much of each matrix's gradient may be rounding error. It is infinite at a tie."""
    gaps, sizes = abs(_gaps(values)), abs(values)
    # The size of the terms that cancel in each gap's numerator. A function of a value may be zero
    # where its slope is not, as the logarithm is at one, so the slope counts too.
    weights = abs(by_values) * sizes
    for g in by_vectors:
        weights = weights + norm(g, -2) / math.sqrt(g.shape[-2])
    is_read, tied = (weights > 0) | (by_values != 0), (gaps == 0).any(-1)
    if any(g.shape[-2] > g.shape[-1] for g in by_vectors):  # zero ties with the vectors left out
        tied = tied | (values == 0)
    noise = div_no_nan(
        (_pair_sums(weights) + abs(turns) * _pair_sums(sizes)) * _epsilon(turns), gaps
    )
    # The last term keeps a gradient that is rightly zero from looking like noise.
    whole = norm(turns, _MATRIX) + norm(by_values, -1) + div_no_nan(weights.max(-1), sizes.max(-1))
    error = where((is_read & tied).any(-1), math.inf, div_no_nan(norm(noise, _MATRIX), whole))
    return where(isnan(error), 0, error)  # a NaN spreads by itself


def _are_far_apart(values: Tensor) -> bool:
    """Whether the gaps alone keep `_relative_error` within the tolerance, if they can be read."""
    if not _is_final() or type(values) is not Tensor or values.device != "cpu":
        return False
    found = peek(values).numpy()
    sizes, gaps = np.abs(found), np.abs(found[..., 1:] - found[..., :-1])
    least = float(sizes.max()) * 2 * found.shape[-1] * _epsilon(values) / _tolerance(values)
    return bool(np.count_nonzero(found) == found.size and float(gaps.min(initial=math.inf)) > least)


def checked(
    name: str, turns: Tensor, values: Tensor, by_values: Tensor | None, by_vectors: list[Tensor]
) -> Tensor:
    """`turns`, which `over_gaps` made from those gradients, if it can be relied on."""
    if not turns.size or _are_far_apart(values):
        return turns
    with changed(recorders=()):
        slopes = zeros_like(values) if by_values is None else by_values
        error = _relative_error(turns, values, slopes, by_vectors)
    limit = _tolerance(turns)
    # Forward mode runs this rule on a made-up gradient, which reads every vector.
    if any(map(is_differentiated, by_vectors)):
        return turns + where(stop_gradient(error) > limit, math.nan, 0)[..., None, None]
    demand = (
        "the result reads vectors whose values are equal or nearly so, and these have no "
        f"derivative. The gradient's estimated relative error must be at most {limit:.1g}"
    )
    CHECK_RANGE(error, 0, limit, f"the gradient of {name}", demand)
    return turns
