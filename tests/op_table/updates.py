"""Indexed updates, slices at a tensor's position, and rotary positions."""

import numpy as np

from .record import INTEGERS, Bad, Call, Row, fixed, index, real


def update(way, combine):
    def reference(x, key, values):
        out = np.array(x)
        combine(out, key, np.asarray(values).astype(out.dtype))
        return out

    whole = slice(None)
    samples = [
        Call(real(4, 5), (slice(1, 3), slice(None, None, -2)), real(3)),
        Call(real(4, 5), (None, 2), 2),
        Call(real(2, 4, 3), (whole, index(4, low=-4)), real(2, 3)),
        Call(real(4, 3), index(4, 7, low=-4), real(7, 3)),
        Call(real(2, 3, 4), (..., index(4, 2, 3)), real(3)),
        Call(real(4, 5), (index(4, 6), index(5, 6)), real(6)),
        Call(real(3, 4, 2), (1, index(4, 5)), real(5, 1)),
        Call(real(4, 3), index(4, 0), real(3)),
    ]
    bad = [
        Bad(Call(real(4, 3), fixed([4], "int64"), 1), IndexError, "4"),
        Bad(Call(real(4, 3), 0, real(2)), ValueError, r"\(2,\)"),
        Bad(Call(index(4, 3), 0, 0.5), TypeError, "int64"),
    ]
    large = [Call(real(301, 257), index(301, 200), real(200, 257))]
    return Row(
        "at",
        reference,
        samples,
        bad,
        large,
        INTEGERS,
        op=lambda x, key, values: getattr(x.at[key], way)(values),
    )


def dynamic_slice(x, start, size, axis=0):
    return np.take(x, start % x.shape[axis] + np.arange(size), axis)


def rope(x, positions, base=10000.0, interleaved=False):
    pairs = x.shape[-1] // 2
    turns = np.exp(1j * np.asarray(positions)[..., None] * base ** -(np.arange(pairs) / pairs))
    if interleaved:
        turned = (x[..., ::2] + 1j * x[..., 1::2]) * turns
        return np.stack([turned.real, turned.imag], -1).reshape(x.shape)
    turned = (x[..., :pairs] + 1j * x[..., pairs:]) * turns
    return np.concatenate([turned.real, turned.imag], -1)


ROWS = [
    update("set", np.ndarray.__setitem__),
    update("add", np.add.at),
    update("multiply", np.multiply.at),
    update("min", np.minimum.at),
    update("max", np.maximum.at),
    Row(
        "dynamic_slice",
        dynamic_slice,
        [
            Call(real(6, 3), index(4), 3),
            Call(real(2, 5), -3, 2, -1),
            Call(real(4), 1, 0),
            Call(real(2, 5), 2, 3, 1),
        ],
        [
            Bad(Call(real(4), fixed(3, "int64"), 2), IndexError, "4"),
            Bad(Call(real(4), 3, 2), IndexError, "4"),
            Bad(Call(real(4), -1, 2), IndexError, "4"),
            Bad(Call(real(4), 0, 5), ValueError, r"\(4,\)"),
        ],
        keeps=INTEGERS,
    ),
    Row(
        "rope",
        rope,
        [
            Call(real(2, 3, 5, 8), index(100_000, 5)),
            Call(real(2, 2, 3, 38), index(50, 2, 1, 3), base=100.0, interleaved=True),
            Call(real(2, 1, 2, 3, 4), index(9)),
            Call(real(3, 4), real(3)),
            Call(real(6), 2),
            Call(real(0, 4), index(9, 0)),
        ],
        [
            Bad(Call(real(2, 3), index(9, 2)), ValueError, r"\(2, 3\)"),
            Bad(Call(real(2, 4), index(9, 3)), ValueError, r"\(3,\)"),
            Bad(Call(real(2, 4), 1, base=0), ValueError, "base"),
        ],
        large=[Call(real(3, 5, 101, 64), index(999, 101))],
    ),
]
