"""Products and contractions."""

import numpy as np

from .record import BAD_AXIS, Bad, Call, Row, fixed, real


def bias_add(x, bias, axis=-1):
    return np.moveaxis(np.moveaxis(x, axis, -1) + bias, -1, axis)


def grouped_matmul(x, weights, ends):
    *groups, rest = np.split(x, ends)
    zeros = np.zeros((len(rest), weights.shape[2]), x.dtype)
    return np.concatenate([*map(np.matmul, groups, weights), zeros])


def ends(*values):
    return fixed(values, "int64")


def linear(x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


MATMUL_SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4, 5)),
    ((3, 4), (4,)),
    ((4,), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((3, 0), (0, 2)),
    ((0, 3), (3, 2)),
]
EINSUMS = [
    ("ij,jk->ik", (3, 4), (4, 5)),
    ("ij,kj", (3, 4), (5, 4)),
    ("bhqd,bhkd->bhqk", (2, 3, 4, 2), (2, 3, 5, 2)),
    ("...ij,...jk->...ik", (2, 1, 3, 4), (3, 4, 2)),
    ("i...,i", (3, 2), (3,)),
    ("ij,ij->i", (3, 4), (1, 4)),
    ("i,j->ji", (3,), (4,)),
    ("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
    ("ij,k->", (2, 3), (4,)),
    ("ba", (2, 3)),
    ("ii", (3, 3)),
    ("iji->ij", (3, 2, 3)),
    (" , i -> i", (), (3,)),
    ("ij,jk->ik", (3, 0), (0, 2)),
]

ROWS = [
    Row(
        "matmul",
        np.matmul,
        [Call(real(*a), real(*b)) for a, b in MATMUL_SHAPES],
        [
            Bad(Call(real(2, 3), real(4, 5)), ValueError, r"\(2, 3\).*\(4, 5\)"),
            Bad(Call(real(2, 3, 4), real(3, 4, 5)), ValueError, r"\(2, 3, 4\)"),
            Bad(Call(real(), real(3))),
        ],
        large=[Call(real(97, 203), real(203, 61))],
    ),
    Row(
        "tensordot",
        np.tensordot,
        [
            Call(real(2, 3, 4), real(3, 4, 5)),
            Call(real(2, 3), real(3, 4), axes=1),
            Call(real(2), real(3), axes=0),
            Call(real(2, 3, 4), real(4, 5, 2), axes=([2, 0], [0, -1])),
            Call(real(2, 3), real(2, 4), axes=(0, 0)),
            Call(real(), real(), axes=0),
            Call(real(2, 0), real(0, 3), axes=1),
        ],
        [
            Bad(Call(real(2, 3), real(4, 5), axes=1), ValueError, r"\(2, 3\).*\(4, 5\)"),
            Bad(Call(real(2), real(2), axes=2), BAD_AXIS),
        ],
    ),
    Row(
        "einsum",
        np.einsum,
        [Call(spec, *(real(*shape) for shape in shapes)) for spec, *shapes in EINSUMS],
        [
            Bad(Call("ij,jk", real(2, 3), real(4, 5)), ValueError, "'j'"),
            Bad(Call("ij->k", real(2, 3)), ValueError, "'k'"),
            Bad(Call("ij->ii", real(2, 3))),
            Bad(Call("ii", real(2, 3))),
            Bad(Call("ijk", real(2, 3)), ValueError, r"\(2, 3\)"),
            Bad(Call("i,j", real(2))),
            Bad(Call("i1", real(2, 3))),
            Bad(Call(real(2), real(2)), TypeError),
        ],
    ),
    Row(
        "bias_add",
        bias_add,
        [
            Call(real(3, 5), real(5)),
            Call(real(2, 3, 4, 5), real(3), axis=1),
            Call(real(4), real(4)),
            Call(real(0, 3), real(3)),
        ],
        [
            Bad(Call(real(3, 5), real(3)), ValueError, r"\(3,\)"),
            Bad(Call(real(3, 5), real(1, 5)), ValueError, r"\(1, 5\)"),
            Bad(Call(real(3, 5), real(5), axis=2), BAD_AXIS),
        ],
        large=[Call(real(301, 257), real(257))],
    ),
    Row(
        "broadcast_mul",
        np.multiply,
        [
            Call(real(3, 1), real(3, 5)),
            Call(real(2, 1, 4), real(3, 1)),
            Call(real(), real()),
            Call(real(0, 3), real(3)),
        ],
        [Bad(Call(real(3), real(3, 5)), ValueError, r"\(3,\).*\(3, 5\)")],
    ),
    Row(
        "grouped_matmul",
        grouped_matmul,
        [
            Call(real(6, 4), real(3, 4, 5), ends(2, 3, 6)),
            Call(real(5, 3), real(4, 3, 2), ends(0, 3, 3, 4)),
            Call(real(0, 4), real(1, 4, 5), ends(0)),
            Call(real(3, 0), real(2, 0, 5), ends(1, 3)),
        ],
        [
            Bad(Call(real(6, 4), real(2, 5, 4), ends(2, 6)), ValueError, r"\(2, 5, 4\)"),
            Bad(Call(real(6, 4), real(2, 4, 5), ends(4, 2)), ValueError, "group"),
            Bad(Call(real(6, 4), real(2, 4, 5), ends(4, 7)), ValueError, "group"),
        ],
        large=[Call(real(301, 70), real(3, 70, 130), ends(1, 200, 290))],
    ),
    Row(
        "linear",
        linear,
        [
            Call(real(3, 4), real(5, 4), real(5)),
            Call(real(2, 3, 4), real(5, 4)),
            Call(real(4), real(5, 4), real(5)),
            Call(real(0, 4), real(5, 4), real(5)),
        ],
        [
            Bad(Call(real(3, 4), real(4, 5)), ValueError, r"\(4, 5\)"),
            Bad(Call(real(3, 4), real(5, 4), real(4)), ValueError, r"\(4,\)"),
        ],
    ),
]
