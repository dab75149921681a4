"""What a batch norm does to each channel, as numbers that a thread keeps in registers."""

from __future__ import annotations

import functools

import numpy as np

from ....arrays.array import Array
from ....launchers.elementwise import contiguous
from ...common.aliases import DeviceFunction, Pointer, Real, Sizes
from ...language import device_function, maths

# The `Scaling` if the moments are the input's own, or else the mean. Then the variance, the weight,
# the bias, epsilon and the `Layout`.
Channels = tuple[Pointer, Pointer, Pointer, Pointer, Real, Sizes]
# A `Layout` is the channels, the inner places, and whether there is a Scaling, a weight and a bias.
CHANNELS = "*{0} *{0} *{0} *{0} {0} int64[5]"


def channels_of(
    x: Array,
    center: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> tuple[object, ...]:
    """The `Channels` of a launch, for an input of (outer, channels, inner)."""
    vectors = [each and contiguous(each) for each in (own or center, variance, weight, bias)]
    return *vectors, eps, (*x.shape[1:], *[each is not None for each in (own, weight, bias)])


@functools.cache
def scaling_functions(dtype: str) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Device functions. A thread's table has four numbers for each of its columns."""
    real = np.dtype(dtype).type
    zero, one = real(0), real(1)

    @device_function
    def scaling_of(given: Channels, at: int) -> tuple[Real, ...]:
        """A channel's zoom, center, residual, deviation, weight and bias."""
        rows, variances, weights, biases, eps, (channels, _, own, weighted, biased) = given
        weight, bias = weights[at] if weighted else one, biases[at] if biased else zero
        if not own:
            return one, rows[at], zero, maths.sqrt(variances[at] + eps), weight, bias
        residual, deviation = rows[2 * channels + at], rows[3 * channels + at]
        return rows[at], rows[channels + at], residual, deviation, weight, bias

    @device_function
    def enter(
        table: Pointer, lane: int, scaling: Sizes, slope: Real, shift: Real, own: int
    ) -> None:
        table[4 * lane], table[4 * lane + 1], table[4 * lane + 2] = scaling[0], scaling[1], slope
        table[4 * lane + 3] = shift - scaling[2] * slope if own else shift

    @device_function
    def mixed(table: Pointer, lane: int, value: Real) -> Real:
        centered = value * table[4 * lane] - table[4 * lane + 1]
        return centered * table[4 * lane + 2] + table[4 * lane + 3]

    return scaling_of, enter, mixed
