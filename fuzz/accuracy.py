"""How far a result may be from the right one.

Operands, upstream gradients and tangents are all about 1 in size. With `n` elements in a case's
largest array, no sum has more than about `n` terms, and each addition rounds by at most `u` times
the running total. Such errors are as often up as down, so they grow as the root of their number:

    error <= 2 * u * (STEPS + sqrt(n)) * scale

The 2 is for the two libraries. `scale` is the size of a running total: the result's largest
element, plus what the terms behind one element come to if they happen to cancel.
"""

import math

import numpy as np

STEPS = 16  # roundings of a formula and of its derivatives, outside any sum


def error_bound(expected, dtype, largest_size, unit):
    roundoff = np.finfo(dtype).eps.item() / 2
    cancelled = unit * math.sqrt(largest_size / expected.size)
    scale = np.abs(expected).max().item() + cancelled
    return 2 * roundoff * (STEPS + math.sqrt(largest_size)) * scale


def share_of_bound(what, actual, expected, dtype, largest_size, unit):
    """The largest error over its bound, which is at most 1, or else this raises AssertionError."""
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    wanted = dtype if expected.dtype.kind == "f" else expected.dtype
    assert actual.dtype == wanted, f"{what}: dtype {actual.dtype}, not {wanted}"
    if expected.dtype.kind != "f" or expected.size == 0:
        np.testing.assert_array_equal(actual, expected, what)
        return 0.0
    assert np.isfinite(expected).all(), f"{what}: the reference is not finite, so mend the entry"
    errors = np.abs(actual - expected.astype(np.float64, copy=False))
    bound = error_bound(expected, dtype, largest_size, unit)
    if not errors.max() <= bound:
        worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        raise AssertionError(
            f"{what}: {np.count_nonzero(~(errors <= bound))} of {errors.size} elements are off by "
            f"more than {bound:.2g}. At {worst} it is {actual[worst]}, not {expected[worst]}"
        )
    return errors.max().item() / bound
