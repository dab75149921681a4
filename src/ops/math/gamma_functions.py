"""The logarithm of the gamma function, and its derivatives.

From 1 to 9 they are polynomials, and beyond that Stirling's series. A smaller number is first moved
up by one, and a negative one reflected.
"""

from __future__ import annotations

import math

from ...core.op import BY_DECOMPOSITION
from ...core.tensor import Tensor
from ..formulas import float_function, fma, formula, inlined, polynomial
from .arithmetic import abs, log, round, square
from .logic import where

_FAR = 9
# Chebyshev fits in t = (y - 3) / (y + 3), for y from 1 to 9. The zeros are divided out, so that the
# results keep their digits near them. This one is lgamma(y) (y + 3) / ((y - 1) (y - 2)).
_LGAMMA_SERIES = (
    2.0794415416798357, -0.02541430166627947, 0.7099243046698444, -0.033178588693829315,
    0.43904768624017376, -0.03356644966120625, 0.32127495439405435, -0.03160120491165022,
    0.2543498137939164, -0.029053959014748304, 0.21082383641989036, -0.026554170205154555,
    0.18011218242017707, -0.024335176839761934, 0.1575769970189662, -0.021991125551401845,
    0.1369199344515524, -0.022993209636717814, 0.14338119923490822, -0.007509646743954046,
    0.032424978232930515, -0.055235342378789104, 0.3538068584639659, 0.05778073691898735,
    -0.37586858796629347, -0.09122274352603717, 0.5473973178526002,
)  # fmt: skip
# digamma(y) y / (y - root). Of the root's parts, float32 holds the first exactly, and float64 two.
_DIGAMMA_SERIES = (
    1.7995390349848854, 1.201458414451566, 0.3477811765178616, 0.3542543802476899,
    0.216499422227302, 0.20096352436152118, 0.15565432854621902, 0.14062727788669355,
    0.12023788197018939, 0.10886506340172587, 0.09738754673548335, 0.08913010073000008,
    0.08162830323779506, 0.07565252037945201, 0.07033080332319293, 0.06481376370038454,
    0.060436018941578094, 0.0638078678856854, 0.06234892296224978, 0.02374698082581371,
    0.015000734452794434, 0.1382311621299112, 0.15011008044459004, -0.13851171085257588,
    -0.157974534560184, 0.22449968077629487, 0.23143809730138873,
)  # fmt: skip
_ROOT_HIGH = 1.4616321325302124
_ROOT_MIDDLE = 1.2438149843418955e-08
_ROOT_LOW = 9.549995429965697e-17
# A Chebyshev fit of sin(pi r) / (pi r) in r**2, for r up to 1 / 2.
_SINC_SERIES = (
    1.0, -1.6449340668482264, 0.8117424252833394, -0.19075182412149658, 0.026147847805557536,
    -0.0023460808955200734, 0.0001484278416841416, -6.972100313670779e-06, 2.4503008901533465e-07,
)  # fmt: skip
# Stirling's series and its two derivatives, in 1 / y**2. Their terms come of the Bernoulli numbers.
_LGAMMA_TAIL = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156
_DIGAMMA_TAIL = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12, -3617 / 8160
_TRIGAMMA_TAIL = (
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798,
    -174611 / 330,
)  # fmt: skip


@inlined
def _sin_over_pi(r: Tensor) -> Tensor:
    """`sin(pi r) / pi`, for `r` from -1 / 2 to 1 / 2."""
    squared = r * r
    return r * polynomial(squared, _SINC_SERIES)


@inlined
def _two_squares(y: Tensor) -> Tensor:
    """`trigamma(y) - trigamma(y + 2)`."""
    return square(1 / y) + square(1 / (y + 1))


@formula(cost=20, vjp=BY_DECOMPOSITION)
def _DIGAMMA_GRAD(g: Tensor, x: Tensor) -> Tensor:
    y = where(x < 0, 1 - x, x)
    steps = _two_squares(y + 6) + _two_squares(y + 4) + _two_squares(y + 2) + _two_squares(y)
    inverse = 1 / (y + 8)
    squared = inverse * inverse
    upright = steps + fma(fma(inverse, polynomial(squared, _TRIGAMMA_TAIL), 0.5), squared, inverse)
    # The side that is not taken must stay finite, or its gradient would be NaN.
    poles = square(1 / _sin_over_pi(where(x < 0, x - round(x), 0.5)))
    return g * where(x < 0, poles - upright, upright)


@float_function(cost=24, vjp=[_DIGAMMA_GRAD])
def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`. It is NaN at the negative whole numbers."""
    size = abs(x)
    moves_up = (size < 1) | (x < 0)
    y = where(moves_up, size + 1, size)
    t = (y - 3) / (y + 3)
    near = (y - _ROOT_HIGH - _ROOT_MIDDLE - _ROOT_LOW) / y * polynomial(t, _DIGAMMA_SERIES)
    inverse = 1 / y
    squared = inverse * inverse
    far = log(y) - fma(squared, polynomial(squared, _DIGAMMA_TAIL), 0.5 * inverse)
    upright = where(y < _FAR, near, far)
    r = x - round(x)
    cotangent = where(r == 0, math.nan, math.pi * _sin_over_pi(0.5 - abs(r)) / _sin_over_pi(r))
    return upright - where(x < 0, cotangent, where(moves_up, 1 / x, 0))


@float_function(cost=26, vjp=[lambda g, x: g * digamma(x)])
def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    size = abs(x)
    logarithm = log(size)
    y = where(size < 1, size + 1, size)
    t = (y - 3) / (y + 3)
    zeros = (size - 1) * where(size < 1, size, size - 2)
    near = zeros / (y + 3) * polynomial(t, _LGAMMA_SERIES) - where(size < 1, logarithm, 0)
    inverse = 1 / size
    squared = inverse * inverse
    rest = fma(inverse, polynomial(squared, _LGAMMA_TAIL), 0.5 * math.log(2 * math.pi) - 0.5)
    upright = where(size < _FAR, near, fma(size - 0.5, logarithm - 1, rest))
    sine = _sin_over_pi(abs(x - round(x)))
    reflected = -(upright + logarithm) - log(sine)
    is_infinite = (size == math.inf) | ((x < 0) & (sine == 0))
    return where(is_infinite, math.inf, where(x < 0, reflected, upright))
