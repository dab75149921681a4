"""The tails of the normal distribution, and the inverse of the error function."""

from __future__ import annotations

import math

from ...core.op import BY_DECOMPOSITION
from ...core.promotion import as_float
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..formulas import float_function, formula, inlined, polynomial
from ..precision import rounded_once
from .arithmetic import abs, floor, log, minimum, sqrt, square
from .logic import where
from .transcendental import exp, log1p

_ROOT_OF_TWO_PI = math.sqrt(2 * math.pi)
_BEYOND_ANY_TAIL = 40
# A Chebyshev fit of (a + 4) times the excess below, in t = (a - 4) / (a + 4), for any a >= 0.
_EXCESS_SERIES = (
    1.8048571559157687, -1.1822045015192792, 0.40195670380623527, 0.06751792792276659,
    -0.13822449147915367, 0.03370366765351547, 0.031656527489777486, -0.02080045431159896,
    -0.004488589890605869, 0.007961411150203152, -0.00037358596952200143, -0.00248579224219354,
    0.0005948559918031812, 0.0006654957847153117, -0.0002892918027857523, -0.0001503312905080569,
    0.00010488754870985674, 2.5598410718239395e-05, -3.170859414881326e-05, -1.4565187827615587e-06,
    8.114172816411628e-06, -1.1267471643798478e-06, -1.6905634592427578e-06, 5.605918542801535e-07,
    2.5569143808187903e-07, -1.3529413081994808e-07, -2.071114283078507e-08, 1.4804154022563544e-08,
)  # fmt: skip
# With w = -log(1 - x**2), a Chebyshev fit of erfinv(x) / x in w - 3, for w up to 6.
_NEAR_SERIES = (
    1.6235420064648298, 0.2416304041661583, -0.005738135221005945, -0.0008361817769094989,
    0.00019506132441363052, -1.2716422638192975e-05, -1.748002096534859e-06, 4.499854247525893e-07,
    -2.3688726413848473e-08, -5.467178461610081e-09, 1.110797500171456e-09, -3.142578803605201e-11,
    -1.7328563538941474e-11, 2.6990340969813607e-12, 6.195917605823847e-15, -5.2942848513333265e-14,
    6.338319125043601e-15, 2.7569081918015037e-16, -1.6249087563903368e-16, 1.274711679665735e-17,
    2.038492755460311e-18, -3.859543802372078e-19, -1.0155409963159694e-20, 4.227077916434551e-21,
)  # fmt: skip
# With s = sqrt(w), one of erfinv(x) / (x s) in (s - 4) / (s + 4), for w from 6 to 37.
_FAR_SERIES = (
    0.9599459493528884, 0.09909460778506633, -0.07893705151159398, -0.012136343265304817,
    0.13848996261321161, -0.4315997352526599, 1.7653013167352385, -7.491780427990142,
    23.119696022101234, -31.169401413263824, -96.25908524107204, 578.6325910847756,
    -755.2940821713659, -2865.949655067002, 11291.49382650136, 2003.0914015895446,
    -78397.54646895378, 65702.8684513932, 421166.9145277325, -526152.5100698988,
    -2101925.1986393654, 2094145.331386301, 9106459.9626118, -2102737.0867575994,
    -22879609.569604713, -14107224.750058271,
)  # fmt: skip


@formula(cost=8, label="log_ndtr", vjp=[lambda g, out, a: g * ((a + out) * out - 1)])
def _NORMAL_EXCESS(a: Tensor) -> Tensor:
    """By how much a standard normal exceeds `a >= 0` on average, if it does.

    The tail probability is `density(a) / (a + excess)`, which has no cancellation.
    """
    inverse = 1 / (a + 4)
    t = 1 - 8 * inverse
    return inverse * polynomial(t, _EXCESS_SERIES)


@inlined
def _scaled_erfc(x: Tensor, rate: float, stretch: float) -> Tensor:
    """`erfc(x * sqrt(rate))`, without rounding that product. `stretch` is `sqrt(2 * rate)`."""
    size = minimum(abs(x), _BEYOND_ANY_TAIL)
    # exp would magnify the rounding of the square, so that is worked out from a short head.
    head = floor(size * 64) * (1 / 64)
    rest = (size - head) * (size + head)
    squared = head * head + rest
    bell = exp(-rate * squared) * (1 - rate * (head * head - squared + rest))
    a = size * stretch
    tail = bell * ((2 / _ROOT_OF_TWO_PI) / (a + _NORMAL_EXCESS(a)))
    return where(x < 0, 2 - tail, tail)


@float_function(cost=16, vjp=[lambda g, x: g * (exp(-square(x)) * (-2 / math.sqrt(math.pi)))])
def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate where it is tiny."""
    return _scaled_erfc(x, 1, math.sqrt(2))


@float_function(cost=16, vjp=[lambda g, x: g * (exp(-0.5 * square(x)) * (1 / _ROOT_OF_TWO_PI))])
def ndtr(x: Tensor) -> Tensor:
    """The chance that a standard normal is below `x`."""
    return 0.5 * _scaled_erfc(-x, 0.5, 1)


@formula(cost=36, vjp=BY_DECOMPOSITION)
def _LOG_NDTR(x: Tensor) -> Tensor:
    # Each side gets zero where it is not taken, so that its gradient stays finite there.
    is_low = x < 0
    a = where(is_low, -x, 0)
    low = -0.5 * a * a - (log(a + _NORMAL_EXCESS(a)) + math.log(_ROOT_OF_TWO_PI))
    high = log1p(-ndtr(-where(is_low, 0, x)))
    return where(is_low, low, high)


@rounded_once
def log_ndtr(x: TensorLike) -> Tensor:
    """`log(ndtr(x))`, accurate in both tails, as is its gradient."""
    return _LOG_NDTR(as_float("log_ndtr", x))


@float_function(cost=22, vjp=[lambda g, out: g * (exp(square(out)) * (math.sqrt(math.pi) / 2))])
def erfinv(x: Tensor) -> Tensor:
    """The inverse of `erf`, for `x` from -1 to 1."""
    w = -log((1 - x) * (1 + x))
    shifted = w - 3
    root = sqrt(w)
    t = (root - 4) / (root + 4)
    ratio = where(w < 6, polynomial(shifted, _NEAR_SERIES), root * polynomial(t, _FAR_SERIES))
    return x * where(w == math.inf, w, ratio)
