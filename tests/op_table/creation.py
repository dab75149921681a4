"""Ops that make tensors, and those that only steer gradients."""

import numpy as np

from .record import DISCRETE, Bad, Call, Row, fixed, index, real

BAD_SHAPES = [(-1, ValueError), ((2, 1.5), TypeError), ((2**40, 2**40), (ValueError, MemoryError))]


def making(name, reference, samples, bad, **fields):
    return Row(name, reference, samples, bad, differentiable=False, **fields)


def filled(name, reference, *value):
    samples = [Call(shape, *value) for shape in (3, (2, 3), (), (0, 2))]
    samples += [Call([2, 3], *value, dtype=dtype) for dtype in ("float64", *DISCRETE)]
    bad = [Bad(Call(shape, *value), error) for shape, error in BAD_SHAPES]
    bad += [Bad(Call(2, *value, dtype="complex64"), TypeError, "complex64")]
    return making(name, reference, samples, bad)


def filled_like(name, reference, *value):
    samples = [Call(real(*shape), *value) for shape in ((2, 3), (), (0, 2))]
    samples += [Call(real(2), *value, dtype="int32")]
    return making(name, reference, samples, [Bad(Call("text", *value), TypeError)], keeps=DISCRETE)


def one_hot(indices, num_classes, dtype="float32"):
    return np.eye(num_classes, dtype=dtype)[np.asarray(indices)]


ROWS = [
    filled("zeros", np.zeros),
    filled("ones", np.ones),
    filled("full", np.full, 2.5),
    filled_like("zeros_like", np.zeros_like),
    filled_like("ones_like", np.ones_like),
    filled_like("full_like", np.full_like, 3),
    making(
        "arange",
        np.arange,
        [
            *(Call(*bounds) for bounds in [(5,), (2, 9, 3), (4, -3, -2), (0,), (0.0, 1.0, 0.3)]),
            Call(4, dtype="float64"),
        ],
        [Bad(Call(0, 5, 0), ValueError, "step"), Bad(Call(np.inf)), Bad(Call("5"), TypeError)],
    ),
    making(
        "linspace",
        np.linspace,
        [
            *(Call(-1, 2, count) for count in (0, 1, 7)),
            Call(0, 1, 4, endpoint=False),
            Call(0.1, 0.7, 5, dtype="float64"),
        ],
        [Bad(Call(0, 1, -1), ValueError, "-1"), Bad(Call(0, 1, 2.5), TypeError)],
    ),
    making(
        "eye",
        np.eye,
        [Call(3), Call(0), Call(2, 4, k=1), Call(4, 2, k=-3), Call(2, dtype="int32")],
        [Bad(Call(-1), ValueError, "-1")],
    ),
    making(
        "one_hot",
        one_hot,
        [
            Call(index(4, 2, 3), 4),
            Call(index(4), 4),
            Call(index(4, 0), 4),
            Call(index(3, 5, dtype="uint8"), 300, dtype="float64"),
        ],
        [
            Bad(Call(fixed([0, 3], "int64"), 3), (ValueError, IndexError), "3"),
            Bad(Call(fixed([-1], "int64"), 3), (ValueError, IndexError), "-1"),
            Bad(Call(real(2), 3), TypeError, "float32"),
        ],
    ),
    making(
        "stop_gradient",
        lambda x: x,
        [Call(real(2, 3)), Call(real()), Call(real(0))],
        [Bad(Call("text"), TypeError)],
        keeps=DISCRETE,
    ),
    Row(
        "identity_n",
        list,
        [Call([real(2, 3), real(), real(0)]), Call([real(2), index(3, 2)])],
        [Bad(Call([real(2), "text"]), TypeError)],
        keeps=DISCRETE,
    ),
    Row(
        "add_n",
        lambda items: sum(item for item in items if item is not None),
        [
            Call([real(2, 3), real(2, 3), real(2, 3)]),
            Call([real(), None, real()]),
            Call([real(0)]),
        ],
        [Bad(Call([real(2, 3), real(3)]), ValueError, r"\(2, 3\).*\(3,\)"), Bad(Call([]))],
    ),
]
