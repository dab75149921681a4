"""Reductions and running sums."""

import numpy as np
from scipy import special

from .record import BAD_AXIS, DISCRETE, INTEGERS, Bad, Call, Row, between, fixed, real

ONE_AXIS = [
    Call(real(3, 5)),
    Call(real()),
    Call(real(3, 5), axis=0),
    Call(real(2, 37), axis=-1),
    Call(real(2, 3, 4), axis=1, keepdims=True),
    Call(real(2, 3), keepdims=True),
    Call(real(0, 3), axis=1),
    Call(real(4, 1), axis=1),
]
MANY_AXES = [
    Call(real(2, 3, 4), axis=(0, 2)),
    Call(real(2, 3, 4), axis=(-1, 1), keepdims=True),
    Call(real(2, 3), axis=()),
]
OVER_NOTHING = [Call(real(0, 3), axis=0), Call(real(0))]
LARGE = [Call(real(301, 257), axis=axis) for axis in (None, 0, 1)]
NO_SUCH_AXIS = Bad(Call(real(2, 3), axis=-3), BAD_AXIS, "-3")
BAD_AXES = [
    NO_SUCH_AXIS,
    Bad(Call(real(2, 3), axis=(1, -1)), ValueError),
    Bad(Call(real(2, 3), axis=1.5), TypeError),
]
NOTHING_TO_PICK = Bad(Call(real(0, 3), axis=0), ValueError, r"\(0, 3\)")


def reduction(name, reference, more=(), bad=(), large=LARGE, **fields):
    samples = [*ONE_AXIS, *MANY_AXES, *more]
    return Row(name, reference, samples, [*BAD_AXES, *bad], large=large, **fields)


def spread(name, reference):
    more = [Call(real(3, 5), axis=1, correction=1), Call(real(3, 5), ddof=1)]
    more += [Call(fixed([1e4, 1e4 + 1, 1e4 + 2]))]
    return reduction(name, reference, more)


def position(name, reference):
    samples = [*ONE_AXIS, Call(fixed([[1, 4, 4], [0, 0, 2]]), axis=1)]
    bad = [NO_SUCH_AXIS, NOTHING_TO_PICK]
    return Row(name, reference, samples, bad, LARGE, keeps=DISCRETE, differentiable=False)


def norm(x, axis=None, keepdims=False, ord=2):
    if ord == np.inf:
        return np.max(np.abs(x), axis, keepdims=keepdims)
    return np.sum(np.abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def logsumexp(x, axis=None, keepdims=False):
    shape = np.sum(x, axis, keepdims=keepdims).shape
    return np.reshape(special.logsumexp(x, axis) if x.size else np.full(shape, -np.inf), shape)


def cumulative_sum(x, axis=None, include_initial=False):
    sums = np.cumsum(x, axis)
    return np.insert(sums, 0, 0, axis) if include_initial else sums


unbounded = fixed([[-np.inf, -np.inf], [np.inf, 0], [1e4, 1e4], [-np.inf, 2], [np.nan, 0]])
truths = [*OVER_NOTHING, Call(fixed([[0, 0], [0, 2], [3, 1]]), axis=1)]

ROWS = [
    reduction("sum", np.sum, OVER_NOTHING, keeps=DISCRETE),
    reduction("mean", np.mean, promotes=DISCRETE),
    reduction("max", np.max, bad=[NOTHING_TO_PICK], keeps=DISCRETE),
    reduction("min", np.min, bad=[NOTHING_TO_PICK], keeps=DISCRETE),
    reduction(
        "prod",
        np.prod,
        OVER_NOTHING,
        large=[Call(between(0.9, 1.1)(2001, 37), axis=1)],
        keeps=("int32", "int64"),
    ),
    spread("var", np.var),
    spread("std", np.std),
    reduction("logsumexp", logsumexp, [Call(unbounded, axis=1), Call(fixed(np.ones(0)))]),
    reduction(
        "norm",
        norm,
        [
            *OVER_NOTHING,
            *(Call(real(3, 5), axis=1, ord=order) for order in (1, 3, np.inf)),
        ],
        bad=[Bad(Call(real(2), ord="nuc"), (TypeError, ValueError), "nuc")],
        promotes=INTEGERS,
    ),
    Row(
        "cumulative_sum",
        cumulative_sum,
        [
            Call(real(7)),
            Call(real()),
            Call(real(0, 3), axis=0),
            *(Call(real(3, 4, 2), axis=axis) for axis in (0, 1, -1)),
            Call(real(3, 4), axis=1, include_initial=True),
        ],
        [NO_SUCH_AXIS, Bad(Call(real(2, 3)), ValueError, "axis")],
        large=LARGE[1:],
        keeps=DISCRETE,
    ),
    Row(
        "cumsum",
        np.cumsum,
        [Call(real()), Call(real(3, 4)), Call(real(0, 3), axis=0), Call(real(3, 4, 2), axis=-2)],
        [NO_SUCH_AXIS],
        large=LARGE[1:],
        keeps=DISCRETE,
    ),
    reduction(
        "median",
        np.median,
        [
            Call(real(3, 4), axis=1),
            Call(fixed([[1, np.nan, 0], [2, 2, 1], [np.inf, 0, -np.inf]]), 1),
        ],
        promotes=INTEGERS,
    ),
    position("argmax", np.argmax),
    position("argmin", np.argmin),
    reduction("all", np.all, truths, keeps=DISCRETE, differentiable=False),
    reduction("any", np.any, truths, keeps=DISCRETE, differentiable=False),
]
