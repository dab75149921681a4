"""NumPy's everyday functions, and segment reductions."""

import numpy as np

from .record import BAD_AXIS, DISCRETE, INTEGERS, Bad, Call, Row, between, fixed, index, real


def segment_sum(x, ids, count):
    return np.array([x[np.equal(ids, each)].sum(0) for each in range(count)])


def segment_max(x, ids, count):
    lowest = -np.inf if x.dtype.kind == "f" else x.dtype != bool and np.iinfo(x.dtype).min
    return np.array([x[np.equal(ids, each)].max(0, initial=lowest) for each in range(count)])


def segment_row(name, reference, more):
    samples = [
        Call(real(7), fixed([2, 0, 2, 1, 2, 2, 0], "int64"), 3),
        Call(real(5, 2, 3), fixed([1, 0, 1, 1, 0], "int32"), 2),
        Call(fixed([[1.0, -2.0], [3.0, -4.0]]), fixed([2, 2], "int64"), 4),
        *more,
    ]
    bad = [
        Bad(Call(real(3), index(2, 4), 2), ValueError, r"\(4,\).*\(3,\)"),
        Bad(Call(real(2), fixed([0, 5], "int64"), 2), IndexError, "5"),
        Bad(Call(real(2), fixed([0, -1], "int64"), 2), IndexError, "-1"),
        Bad(Call(real(2), real(2), 2), TypeError, "float32"),
        Bad(Call(real(2), index(2, 2), -3), ValueError, "-3"),
    ]
    large = [Call(real(3000, 33), index(50, 3000), 50)]
    return Row(name, reference, samples, bad, large=large, keeps=DISCRETE)


def joining_row(name, reference, samples):
    bad = [
        Bad(Call([real(2, 3), real(4, 5)]), ValueError, r"\(2, 3\).*\(4, 5\)"),
        Bad(Call([]), ValueError, "at least one"),
    ]
    return Row(name, reference, [Call(parts) for parts in samples], bad, keeps=DISCRETE)


near_one = between(0.99, 1.01)

not_finite = fixed([1.5, np.nan, np.inf, -np.inf])

ROWS = [
    Row(
        "nan_to_num",
        np.nan_to_num,
        [
            Call(real(3, 4)),
            Call(real()),
            Call(fixed([np.nan, -2.0])),
            Call(not_finite, nan=2, posinf=3.0, neginf=-4.0),
        ],
        [Bad(Call(real(2), nan="zero"), TypeError, "zero")],
        large=[Call(real(301, 257))],
        keeps=DISCRETE,
    ),
    Row(
        "diag",
        np.diag,
        [
            *(Call(real(3), k) for k in (0, 2, -1)),
            *(Call(real(3, 5), k) for k in (0, 3, -1, 9, -9)),
            Call(real(5, 2)),
            Call(real(0)),
            Call(fixed([np.inf, np.nan])),
        ],
        [Bad(Call(real(2, 3, 4)), ValueError, r"\(2, 3, 4\)"), Bad(Call(real(2), 0.5), TypeError)],
        keeps=DISCRETE,
    ),
    Row(
        "trace",
        np.trace,
        [
            *(Call(real(3, 5), offset) for offset in (0, 3, -1, 9)),
            Call(real(4, 3, 2)),
            Call(real(2, 4, 3), offset=1, axis1=-1, axis2=1),
        ],
        [Bad(Call(real(3)), ValueError, r"\(3,\)"), Bad(Call(real(3, 3), 0, 0, 2), BAD_AXIS, "2")],
        keeps=DISCRETE,
    ),
    Row(
        "outer",
        np.outer,
        [Call(real(3), real(5)), Call(real(2, 2), real()), Call(real(0), real(3))],
        [Bad(Call(real(2), "text"), TypeError)],
        keeps=INTEGERS,
    ),
    Row(
        "atleast_2d",
        np.atleast_2d,
        [Call(real(*shape)) for shape in [(), (3,), (3, 2), (2, 1, 3)]],
        [Bad(Call("text"), TypeError)],
        keeps=DISCRETE,
    ),
    joining_row(
        "hstack",
        np.hstack,
        [[real(2), real(), real(3)], [real(2, 3), real(2, 1)], [real(2, 1, 3), real(2, 2, 3)]],
    ),
    joining_row(
        "vstack",
        np.vstack,
        [[real(3), real(2, 3)], [real(), real()], [real(1, 2, 3), real(2, 2, 3)]],
    ),
    Row(
        "array_split",
        np.array_split,
        [Call(real(7), 3), Call(real(2, 3), 5, 1), Call(real(5, 2), [1, 4]), Call(real(4), 1)],
        [Bad(Call(real(4), 0), ValueError, "0"), Bad(Call(real(4), 2, 1), BAD_AXIS, "1")],
        keeps=DISCRETE,
    ),
    Row(
        "diff",
        np.diff,
        [
            *(Call(real(3, 5), n) for n in (0, 1, 2, 7)),
            Call(real(4, 3), axis=0),
            Call(real(2, 3), prepend=real(), append=real(2, 2)),
        ],
        [Bad(Call(real(4), -1), ValueError, "-1"), Bad(Call(real()), BAD_AXIS)],
        keeps=DISCRETE,
    ),
    Row(
        "cumprod",
        np.cumprod,
        [
            *(Call(real(length)) for length in (0, 1, 2, 7, 12)),
            *(Call(real(3, 5), axis) for axis in (None, 0, -1)),
            Call(fixed([2.0, 0.0, 3.0, 4.0])),
        ],
        [Bad(Call(real(2, 3), 2), BAD_AXIS, "2")],
        large=[Call(near_one(301, 257), 0)],
        keeps=DISCRETE,
    ),
    segment_row("segment_sum", segment_sum, [Call(real(0, 2), index(1, 0), 2)]),
    segment_row("segment_max", segment_max, []),
]
