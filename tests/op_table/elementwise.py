"""Elementwise ops and activations."""

import numpy as np
from scipy import special

from .record import (
    BAD_AXIS,
    DISCRETE,
    INTEGERS,
    Bad,
    Call,
    Row,
    between,
    fixed,
    mask,
    positive,
    real,
)

SHAPES = [(3, 5), (), (0, 3), (2, 1, 35)]
PAIRS = [((3, 5), (3, 5)), ((), ()), ((2, 1, 4), (3, 1)), ((37,), ()), ((0, 3), (3,))]
LARGE = (301, 257)
EXTREMES = fixed([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5])
MISFIT = Bad(Call(real(2, 3), real(4)), ValueError, r"\(2, 3\).*\(4,\)")


def unary(name, reference, domain=real, more=(), bad=(), **fields):
    if "keeps" not in fields:
        fields["promotes"] = INTEGERS
    samples = [*(Call(domain(*shape)) for shape in SHAPES), *more]
    bad = [Bad(Call("text"), TypeError), *bad]
    return Row(name, reference, samples, bad, large=[Call(domain(*LARGE))], **fields)


def binary(name, reference, left=real, right=real, more=(), **fields):
    samples = [Call(left(*a), right(*b)) for a, b in PAIRS]
    samples += [Call(left(2, 3), 2), Call(3, right(2, 3)), *more]
    large = [Call(left(*LARGE), right(*LARGE)), Call(left(*LARGE), right(LARGE[0], 1))]
    bad = [MISFIT, Bad(Call(real(2), None), TypeError)]
    return Row(name, reference, samples, bad, large=large, **fields)


def predicate(name, reference):
    return unary(name, reference, more=[Call(EXTREMES)], keeps=DISCRETE, differentiable=False)


def relation(name, reference):
    more = [Call(EXTREMES, fixed([[np.nan], [0.0], [1.0], [np.inf]]))]
    return binary(name, reference, more=more, keeps=DISCRETE, differentiable=False)


def gelu(x, approximate="none"):
    if approximate == "none":
        return x * special.ndtr(x)
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def softmax_row(name, reference):
    def on_empty_too(x, axis=-1):
        return reference(x, axis=axis) if x.size else x

    samples = [Call(real(3, 5)), Call(real(7)), Call(real(0, 4)), Call(real(2, 37))]
    samples += [Call(real(3, 4, 2), axis=axis) for axis in (0, 1, -1)]
    samples += [Call(fixed([[1e4, 1e4], [-1e4, 0], [0, -np.inf]]))]
    bad = [Bad(Call(real(2, 3), axis=2), BAD_AXIS, "2")]
    large = [Call(real(*LARGE)), Call(real(*LARGE), axis=0)]
    return Row(name, on_empty_too, samples, bad, large=large)


edges = [Call(EXTREMES)]
wide = between(-6, 6)

ROWS = [
    unary(
        "elu",
        lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
        more=[Call(real(5), 0.3)],
    ),
    unary("relu6", lambda x: np.clip(x, 0, 6), between(-3, 9)),
    unary("hardswish", lambda x: x * np.clip(x + 3, 0, 6) / 6, between(-5, 5)),
    unary("mish", lambda x: x * np.tanh(np.logaddexp(0, x)), between(-25, 25)),
    binary("add", np.add, keeps=INTEGERS),
    binary("subtract", np.subtract, keeps=INTEGERS),
    binary("multiply", np.multiply, keeps=INTEGERS),
    binary("divide", np.divide, right=positive, promotes=INTEGERS),
    binary(
        "div_no_nan",
        lambda a, b: np.where(b == 0, 0.0, np.divide(a, b)),
        right=positive,
        more=[Call(real(2, 3), fixed([0.0, 2.0, -0.0]))],
        promotes=INTEGERS,
    ),
    binary("pow", np.power, left=positive, right=positive, keeps=INTEGERS),
    Row(
        "pow",
        np.power,
        [
            *(Call(real(2, 3), exponent) for exponent in (0, 1, 2, 3, 4.0, 7)),
            *(Call(positive(2, 3), exponent) for exponent in (-1, -2, 0.5, -0.5, 1.5)),
            Call(fixed([[-2.0], [0.0], [1.0], [3.0], [np.inf], [np.nan]]), EXTREMES),
        ],
        [MISFIT],
    ),
    binary("logaddexp", np.logaddexp, more=[Call(EXTREMES, EXTREMES)], promotes=INTEGERS),
    binary("floor_divide", np.floor_divide, wide, between(1, 3), keeps=INTEGERS),
    binary("remainder", np.remainder, wide, between(-3, -1), keeps=INTEGERS),
    binary("maximum", np.maximum, keeps=INTEGERS),
    binary("minimum", np.minimum, keeps=INTEGERS),
    unary("negative", np.negative, keeps=INTEGERS),
    unary("square", np.square, keeps=INTEGERS),
    unary("abs", np.abs, more=edges, keeps=INTEGERS),
    unary("sign", np.sign, more=edges, keeps=INTEGERS),
    unary("floor", lambda x: np.floor(x).astype(x.dtype), wide, more=edges, keeps=INTEGERS),
    unary("ceil", lambda x: np.ceil(x).astype(x.dtype), wide, more=edges, keeps=INTEGERS),
    unary("round", np.round, wide, more=edges, keeps=INTEGERS),
    unary("sqrt", np.sqrt, positive, more=edges),
    unary("rsqrt", lambda x: 1 / np.sqrt(x), positive, more=edges),
    unary("reciprocal", np.reciprocal, positive, more=edges),
    unary("exp", np.exp, more=edges),
    unary("expm1", np.expm1, more=edges),
    unary("log", np.log, positive, more=edges),
    unary("log1p", np.log1p, positive, more=edges),
    unary("sin", np.sin, wide, more=edges),
    unary("cos", np.cos, wide, more=edges),
    unary("tan", np.tan, between(-1.3, 1.3), more=edges),
    unary("sinh", np.sinh, more=edges),
    unary("cosh", np.cosh, more=edges),
    unary("tanh", np.tanh, more=edges),
    unary("erf", special.erf, more=edges),
    Row(
        "clip",
        lambda x, min=None, max=None: np.clip(x, min, max),
        [
            *(Call(real(*shape), 0, 1) for shape in SHAPES),
            Call(real(3, 4), min=0),
            Call(real(3, 4), max=1),
            Call(real(3, 4), real(4), real(3, 1)),
        ],
        [MISFIT],
        large=[Call(real(*LARGE), -0.5, 0.5)],
        keeps=INTEGERS,
    ),
    Row(
        "where",
        np.where,
        [
            *(Call(mask(*a), real(*a), real(*b)) for a, b in PAIRS),
            Call(mask(4, 1, 1), real(2, 1), real(3)),
        ],
        [Bad(Call(mask(2), real(3), real(3)), ValueError, r"\(2,\).*\(3,\)")],
        large=[Call(mask(*LARGE), real(*LARGE), 0.0)],
        keeps=DISCRETE,
    ),
    Row(
        "astype",
        lambda x, dtype: x.astype(dtype),
        [
            Call(positive(*shape), dtype=dtype)
            for shape in SHAPES
            for dtype in ("float32", "float64", *DISCRETE)
        ],
        [Bad(Call(real(2), dtype="complex64"), TypeError, "complex64")],
        keeps=DISCRETE,
        differentiable=False,  # Rounding to float32 defeats differences: test_tensor has it.
    ),
    relation("equal", np.equal),
    relation("not_equal", np.not_equal),
    relation("less", np.less),
    relation("less_equal", np.less_equal),
    relation("greater", np.greater),
    relation("greater_equal", np.greater_equal),
    relation("logical_and", np.logical_and),
    relation("logical_or", np.logical_or),
    relation("logical_xor", np.logical_xor),
    predicate("logical_not", np.logical_not),
    predicate("isnan", np.isnan),
    predicate("isinf", np.isinf),
    predicate("isfinite", np.isfinite),
    unary("relu", lambda x: np.maximum(x, 0), more=edges, keeps=INTEGERS),
    unary(
        "leaky_relu",
        lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
        more=[*edges, Call(real(2, 3), 0.3), Call(real(2, 3), negative_slope=2.0)],
    ),
    unary("sigmoid", special.expit, wide, more=edges),
    unary("silu", lambda x: x * special.expit(x), wide),
    unary("softplus", lambda x: np.logaddexp(x, 0), wide, more=edges),
    unary(
        "gelu",
        gelu,
        more=[Call(wide(3, 5), approximate="tanh")],
        bad=[Bad(Call(real(2), approximate="fast"), ValueError, "fast")],
    ),
    softmax_row("softmax", special.softmax),
    softmax_row("log_softmax", special.log_softmax),
]
