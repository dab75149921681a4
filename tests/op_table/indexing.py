"""Subscripts, gathers, scatters and sorting."""

import operator

import numpy as np

from .record import BAD_AXIS, DISCRETE, INTEGERS, Bad, Call, Row, fixed, index, real

s_ = np.s_


def scatter_add(x, indices, updates, axis=0):
    result = x.copy()
    if indices.ndim == x.ndim:
        key = list(np.indices(x.shape, sparse=True))
        key[axis] = indices
    else:
        key = [slice(None)] * (axis % x.ndim) + [indices]
    np.add.at(result, tuple(key), updates)
    return result


def argsort(x, axis=-1, descending=False):
    return np.argsort(-x.astype(np.float64) if descending else x, axis, kind="stable")


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


def top_k(x, k, axis=-1, largest=True):
    indices = np.take(argsort(x, axis, largest), range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


SORTS = [
    Call(real(3, 5)),
    Call(real(4, 3, 2), axis=0),
    Call(real(3, 9), descending=True),
    Call(real(0, 3)),
    Call(fixed([2, 1, 2, 1, 2]), descending=True),
]
BAD_SORTS = [Bad(Call(real(2, 3), axis=2), BAD_AXIS, "2")]
BASIC_KEYS = [
    *(1, -1, s_[1:], s_[::-2], s_[..., 2], s_[:, None, 1:3], s_[1, 2, 3], s_[5:2], ()),
    s_[None, ..., ::-1, 1],
]
ADVANCED_KEYS = [
    index(3, 5, low=-3),
    [2, 0, 2],
    s_[:, index(4, 2, 3)],
    s_[index(3, 6), index(4, 6)],
    s_[index(3, 2, 1), :, index(5, 3, dtype="int32")],
    s_[1, :, index(5, 2)],
    s_[:, 1, index(5, 2)],
    s_[..., None, index(5, 0)],
    s_[::-1, index(4, 3), None, index(5, 3, low=-5)],
    s_[index(3), 1:],
    s_[:, np.array([True, False, True, True])],
    np.arange(12).reshape(3, 4) % 5 > 1,
]

ROWS = [
    Row(
        "index",
        operator.getitem,
        [
            *(Call(real(3, 4, 5), key) for key in BASIC_KEYS + ADVANCED_KEYS),
            Call(real(), None),
            Call(real(0, 2), s_[:, 1]),
        ],
        [
            Bad(Call(real(3, 4), 3), IndexError, "3"),
            Bad(Call(real(3, 4), s_[0, -5]), IndexError, "-5"),
            Bad(Call(real(3), s_[0, 0]), IndexError),
            Bad(Call(real(3), s_[..., ...]), IndexError),
            Bad(Call(real(3), 2**70), IndexError),
            Bad(Call(real(3), s_[::0]), ValueError),
            Bad(Call(real(3), 1.0), (IndexError, TypeError)),
            Bad(Call(real(3), real(2)), (IndexError, TypeError), "float32"),
            Bad(Call(real(3), fixed([0, 7], "int64")), IndexError, "7"),
            Bad(Call(real(3, 4), s_[fixed([0], "int64"), fixed([4], "int64")]), IndexError, "4"),
            Bad(Call(real(3), np.array([True, False])), IndexError, r"\(2,\)"),
            Bad(Call(real(3, 4), s_[[0, 1], [0, 1, 2]]), IndexError, r"\(2,\).*\(3,\)"),
        ],
        keeps=DISCRETE,
        op=operator.getitem,
    ),
    Row(
        "take",
        np.take,
        [
            Call(real(3, 4), index(12, 2, 5)),
            Call(real(3, 4), index(3, 7, low=-3), axis=0),
            Call(real(2, 4, 3), index(4, 2, 3, dtype="uint8"), axis=1),
            Call(real(3, 4), index(4), axis=-1),
            Call(real(3, 4), index(3, 0), axis=0),
            Call(real(), index(1, 2)),
        ],
        [
            Bad(Call(real(3), fixed([1, 3], "int64")), IndexError, "3"),
            Bad(Call(real(3), fixed([-4], "int32")), IndexError, "-4"),
            Bad(Call(real(0), fixed([0], "int64")), IndexError),
            Bad(Call(real(3), real(2)), TypeError, "float32"),
        ],
        large=[Call(real(301, 257), index(257, 300), axis=axis) for axis in (None, 0, 1)],
        keeps=DISCRETE,
    ),
    Row(
        "take_along_axis",
        lambda x, indices, axis=-1: np.take_along_axis(x, indices, axis),
        [
            Call(real(3, 4), index(4, 3, 6, low=-4)),
            Call(real(3, 4, 2), index(3, 5, 4, 2), axis=0),
            Call(real(3, 4), index(4, 1, 2), axis=1),
            Call(real(1, 4), index(4, 3, 2), axis=1),
            Call(real(0, 4), index(4, 0, 2)),
        ],
        [
            Bad(Call(real(2, 3), fixed([[0], [3]], "int64")), IndexError, "3"),
            Bad(Call(real(2, 3), index(3, 2)), ValueError, r"\(2,\)"),
            Bad(Call(real(2, 3), index(3, 4, 1)), (ValueError, IndexError), r"\(4, 1\)"),
        ],
        large=[Call(real(301, 257), index(257, 301, 257))],
        keeps=DISCRETE,
    ),
    Row(
        "scatter_add",
        scatter_add,
        [
            Call(real(4), index(4, 9, low=-4), real(9)),
            Call(real(4, 3), index(4, 6), real(6, 3)),
            Call(real(2, 4), index(4, 5), real(5), axis=1),
            Call(real(3, 4), index(4, 3, 6), real(3, 6), axis=-1),
            Call(real(4, 3), index(4, 0), real(0, 3)),
            Call(real(4), index(4, 7), 1),
        ],
        [
            Bad(Call(real(3), fixed([3], "int64"), real(1)), IndexError, "3"),
            Bad(Call(real(4, 3), index(4, 2), real(2, 5)), ValueError, r"\(2, 5\)"),
        ],
        large=[Call(real(301, 257), index(301, 400), real(400, 257))],
        keeps=("int32", "int64"),
    ),
    Row("sort", sort, SORTS, BAD_SORTS, keeps=DISCRETE),
    Row("argsort", argsort, SORTS, BAD_SORTS, keeps=DISCRETE, differentiable=False),
    Row(
        "top_k",
        top_k,
        [
            Call(real(3, 7), 2),
            Call(real(5, 3), 5, axis=0),
            Call(real(3, 7), 3, largest=False),
            Call(real(2, 3), 0),
            Call(fixed([1, 3, 3, 3, 0] * 9), 2),
        ],
        [Bad(Call(real(3), 4), ValueError, "4"), Bad(Call(real(3), -1), ValueError, "-1")],
        large=[Call(real(31, 2570), 5), Call(real(2570, 31), 5, axis=0, largest=False)],
        keeps=INTEGERS,
    ),
]
