"""Ops that rearrange elements."""

import numpy as np

from .record import BAD_AXIS, DISCRETE, Bad, Call, Row, real


def moving(name, reference, samples, bad, large=()):
    return Row(name, reference, samples, bad, large=large, keeps=DISCRETE)


def triangle(name, reference):
    samples = [Call(real(3, 5)), Call(real(2, 4, 3), k=1), Call(real(4, 4), -2), Call(real(0, 3))]
    return moving(name, reference, samples, [Bad(Call(real(3)), ValueError, r"\(3,\)")])


ROWS = [
    moving(
        "reshape",
        np.reshape,
        [
            Call(real(3, 4), (2, -1, 3)),
            Call(real(2, 3, 4), (6, 4)),
            Call(real(2, 3), -1),
            Call(real(), (1, 1)),
            Call(real(1), ()),
            Call(real(0, 3), (3, 0, 2)),
        ],
        [
            Bad(Call(real(2, 3), (4, 2)), ValueError, r"\(2, 3\).*\(4, 2\)"),
            Bad(Call(real(2, 3), (-1, -1))),
            Bad(Call(real(2, 3), (-2, -3))),
            Bad(Call(real(0), (0, -1))),
            Bad(Call(real(1), (1,) * 17), ValueError, "16"),
            Bad(Call(real(2), (2.0,)), TypeError),
        ],
    ),
    moving(
        "permute_dims",
        np.transpose,
        [
            Call(real(2, 3, 4), (1, 2, 0)),
            Call(real(2, 3, 4), (-1, 0, 1)),
            Call(real(2, 3)),
            Call(real(), ()),
            Call(real(0, 2), (1, 0)),
        ],
        [Bad(Call(real(2, 3), (0, 0))), Bad(Call(real(2, 3), (0,)))],
    ),
    moving(
        "swapaxes",
        np.swapaxes,
        [Call(real(2, 3, 4), 0, -1), Call(real(2, 3), 1, 1), Call(real(0, 2), 0, 1)],
        [Bad(Call(real(2, 3), 0, 2), BAD_AXIS, "2")],
    ),
    moving(
        "moveaxis",
        np.moveaxis,
        [Call(real(2, 3, 4), 0, -1), Call(real(2, 3, 4), (0, 1), (2, 0)), Call(real(0, 2), 1, 0)],
        [Bad(Call(real(2, 3), 0, 2), BAD_AXIS, "2"), Bad(Call(real(2, 3), (0, 1), 0))],
    ),
    moving(
        "expand_dims",
        np.expand_dims,
        [Call(real(2, 3), 1), Call(real(2, 3), (0, -1)), Call(real(), 0), Call(real(0), -1)],
        [Bad(Call(real(2, 3), 3), BAD_AXIS, "3")],
    ),
    moving(
        "squeeze",
        np.squeeze,
        [Call(real(1, 3, 1)), Call(real(1, 3, 1), -1), Call(real(1, 1), (0, 1)), Call(real(0, 1))],
        [Bad(Call(real(2, 3), 0), ValueError, r"\(2, 3\)")],
    ),
    moving(
        "broadcast_to",
        np.broadcast_to,
        [Call(real(3, 1), (2, 3, 4)), Call(real(), (2,)), Call(real(1), (0,)), Call(real(2), 2)],
        [
            Bad(Call(real(2, 3), (3,)), ValueError, r"\(2, 3\).*\(3,\)"),
            Bad(Call(real(2), (3,))),
            Bad(Call(real(1), (-1,))),
            Bad(Call(real(1), (2**40, 2**40)), (ValueError, MemoryError)),
        ],
    ),
    moving(
        "concat",
        np.concatenate,
        [
            Call([real(2, 3), real(1, 3), real(4, 3)]),
            Call((real(2, 3), real(2, 0), real(2, 5)), axis=-1),
            Call([real(2, 3), real()], axis=None),
            Call([real(3)]),
        ],
        [
            Bad(Call([real(2, 3), real(2, 4)]), ValueError, r"\(2, 3\).*\(2, 4\)"),
            Bad(Call([real(2, 3), real(3)])),
            Bad(Call([])),
            Bad(Call([real(), real()]), BAD_AXIS),
        ],
        large=[Call([real(301, 257), real(301, 99)], axis=1)],
    ),
    moving(
        "stack",
        np.stack,
        [
            Call([real(2, 3), real(2, 3)]),
            Call([real(2, 3), real(2, 3), real(2, 3)], axis=-1),
            Call([real(), real()]),
            Call([real(0, 2)], axis=1),
        ],
        [Bad(Call([real(2), real(3)]), ValueError, r"\(2,\).*\(3,\)"), Bad(Call([]))],
    ),
    moving(
        "unstack",
        lambda x, axis=0: list(np.moveaxis(x, axis, 0)),
        [Call(real(3, 2)), Call(real(2, 3, 4), axis=-2), Call(real(2)), Call(real(2, 0))],
        [Bad(Call(real()), BAD_AXIS)],
    ),
    moving(
        "split",
        np.split,
        [
            Call(real(6, 2), 3),
            Call(real(2, 7), [1, 4], axis=1),
            Call(real(5), [3, 2, 9]),
            Call(real(0, 2), 2),
        ],
        [Bad(Call(real(5), 2), ValueError, "5"), Bad(Call(real(4), 0))],
    ),
    moving(
        "pad",
        np.pad,
        [
            Call(real(2, 3), 1),
            Call(real(2, 3), (1, 2)),
            Call(real(2, 3), ((0, 2), (1, 0)), constant_values=1),
            Call(real(0, 2), 1),
            *(
                Call(real(3, 4), ((2, 1), (0, 5)), mode=mode)
                for mode in ("reflect", "edge", "wrap", "symmetric")
            ),
        ],
        [
            Bad(Call(real(2), -1), ValueError, "-1"),
            Bad(Call(real(2), 1, mode="mirror"), ValueError, "mirror"),
            Bad(Call(real(2), ((1, 1), (1, 1)))),
            Bad(Call(real(0), 1, mode="edge")),
        ],
        large=[Call(real(301, 257), 2)],
    ),
    moving(
        "flip",
        np.flip,
        [
            Call(real(2, 3)),
            Call(real(2, 3, 4), axis=(0, -1)),
            Call(real(2, 3), 1),
            Call(real()),
            Call(real(0, 2)),
        ],
        [Bad(Call(real(2), 1), BAD_AXIS, "1")],
    ),
    moving(
        "roll",
        np.roll,
        [
            Call(real(2, 3), 1),
            Call(real(3, 5), -7, axis=1),
            Call(real(3, 5), (1, 2), axis=(0, 1)),
            Call(real(3, 5), 1, axis=(0, 1)),
            Call(real(0, 2), 1, axis=0),
            Call(real(), 1),
        ],
        [Bad(Call(real(2), 1, axis=1), BAD_AXIS), Bad(Call(real(2, 3), (1, 2, 3), axis=(0, 1)))],
    ),
    moving(
        "tile",
        np.tile,
        [
            Call(real(2, 3), 2),
            Call(real(2, 3), (2, 1, 3)),
            Call(real(), (2,)),
            Call(real(2, 3), (0, 2)),
        ],
        [Bad(Call(real(2), -1), ValueError, "-1")],
    ),
    moving(
        "repeat",
        np.repeat,
        [
            Call(real(2, 3), 2),
            Call(real(2, 3), 3, axis=0),
            Call(real(2, 3), [2, 0, 1], axis=-1),
            Call(real(), 2),
            Call(real(2, 3), 0, axis=1),
        ],
        [Bad(Call(real(2), -1), ValueError, "-1"), Bad(Call(real(2), [1, 2, 3]))],
    ),
    triangle("tril", np.tril),
    triangle("triu", np.triu),
]
