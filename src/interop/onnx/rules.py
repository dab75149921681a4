"""hotgrad's ops in ONNX's. Any op that is not here is exported through its decomposition.

A rule gets the graph, the shape and dtype of the op's first result, and then its inputs and its
attributes. It gives the name of its result, or a list of them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.dispatch import Op
from ...core.typing import Inputs
from ...kernels.launchers.indexing import FROM_THE_END, REFUSED, SKIPPED
from .builder import Builder, Operand, Value
from .shapes import entering, picked_shape, spelled_out
from .sizes import FreeSize, Size

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}
_END = 2**63 - 1
# ONNX Runtime has these for float32 alone.
_NOT_FOR_FLOAT64 = "erf", "conv2d", "conv2d_input_grad", "avg_pool2d", "recurrent"


def rule_for(op: Op, inputs: Inputs = ()) -> Rule | None:
    """Users' own ops may have any name, and have no rule."""
    is_wide = any(x is not None and x.dtype == np.float64 for x in inputs)
    return None if op.on_host or (is_wide and op.name in _NOT_FOR_FLOAT64) else _RULES.get(op.name)


rule = functools.partial(entering, _RULES)


def _is_small(x: Value) -> bool:
    """ONNX, or its usual runtime, lacks most arithmetic on booleans and bytes."""
    return x.dtype.itemsize == 1


def _wide(g: Builder, x: Value) -> Operand:
    return g.cast(x, np.int32) if _is_small(x) else x


def _narrowed(g: Builder, name: str, out: Value) -> str:
    return g.cast(name, out.dtype) if _is_small(out) else name


# Elementwise.


def _elementwise(kind: str, g: Builder, out: Value, *operands: Value) -> str:
    return _narrowed(g, g(kind, *(_wide(g, x) for x in operands)), out)


for _name, _kind in {
    **{name: name.title() for name in "abs ceil cos erf exp floor log relu round".split()},
    **{name: name.title() for name in "sigmoid sin sqrt tanh equal less".split()},
    **{"add": "Add", "subtract": "Sub", "multiply broadcast_mul": "Mul", "divide": "Div"},
    **{"negative": "Neg", "maximum": "Max", "minimum": "Min"},
    **{"less_equal": "LessOrEqual"},
}.items():
    rule(_name)(functools.partial(_elementwise, _kind))
rule("logical_and")(lambda g, out, a, b: g("And", g.cast(a, bool), g.cast(b, bool)))
rule("logical_or")(lambda g, out, a, b: g("Or", g.cast(a, bool), g.cast(b, bool)))
rule("identity stop_gradient tensor")(lambda g, out, x: x.name)
rule("astype")(lambda g, out, x, dtype: g.cast(x, dtype))


@rule("silu")
def _silu(g: Builder, out: Value, x: Value) -> str:
    """Minus infinity must not meet the zero of its sigmoid."""
    return g("Mul", g("Max", x, g.constant(-1000, x.dtype)), g("Sigmoid", x))


@rule("pow")
def _pow(g: Builder, out: Value, base: Value, exponent: Value) -> str:
    """ONNX Runtime takes powers of integers in float64, which cannot hold the large ones."""
    if out.dtype.kind not in "iub":
        return g("Pow", base, exponent)
    one, two = g.constant(1), g.constant(2)
    square, rest, power = g.cast(base, np.int64), g.cast(exponent, np.int64), one
    is_fraction = g(
        "And", g("Less", rest, g.constant(0)), g("Not", g("Equal", g("Abs", square), one))
    )
    for _ in range(8 * out.dtype.itemsize):
        bit = g("Mod", rest, two)
        power = g("Where", g.cast(bit, bool), g("Mul", power, square), power)
        square, rest = g("Mul", square, square), g("Div", g("Sub", rest, bit), two)
    return g.cast(g("Where", is_fraction, g.constant(0), power), out.dtype)


@rule("check")
def _check(g: Builder, out: Value, bad: Value) -> str:
    g.fail_if_any(bad, "an index, a label or a length is out of range")
    return ""


@rule("leaky_relu")
def _leaky_relu(g: Builder, out: Value, x: Value, slope: float) -> str:
    if x.dtype != np.float64:
        return g("LeakyRelu", x, alpha=float(slope))
    is_negative = g("Less", x, g.constant(0, x.dtype))
    return g("Where", is_negative, g("Mul", x, g.constant(slope, x.dtype)), x)


@rule("where")
def _where(g: Builder, out: Value, condition: Value, a: Value, b: Value) -> str:
    return _narrowed(g, g("Where", g.cast(condition, bool), _wide(g, a), _wide(g, b)), out)


@rule("expm1")
def _expm1(g: Builder, out: Value, x: Value) -> str:
    """`tanh(x / 2) * (exp(x) + 1)` has no difference to cancel near zero."""
    half, one = g.constant(0.5, x.dtype), g.constant(1, x.dtype)
    return g("Mul", g("Tanh", g("Mul", x, half)), g("Add", g("Exp", x), one))


@rule("log1p")
def _log1p(g: Builder, out: Value, x: Value) -> str:
    """Near zero, what rounding took from `1 + x` is put back."""
    one = g.constant(1, x.dtype)
    total = g("Add", one, x)
    rough, lost = g("Log", total), g("Sub", x, g("Sub", total, one))
    return g("Where", g("Less", g("Abs", x), one), g("Add", rough, g("Div", lost, total)), rough)


def _divide_integers(g: Builder, out: Value, a: Value, b: Value) -> tuple[str, str]:
    """The quotient and the remainder. A processor traps on a divisor of 0, and may on -1."""
    x, y, zero = g.cast(a, np.int64), g.cast(b, np.int64), g.constant(0)
    is_trap = g("Or", g("Equal", y, zero), g("Equal", y, g.constant(-1)))
    safe = g("Where", is_trap, g.constant(1), y)
    rest, toward_zero = g("Mod", x, safe), g("Div", x, safe)
    is_above = g("Not", g("Equal", g("Sub", x, g("Mul", toward_zero, safe)), rest))
    whole = g("Where", is_trap, g("Mul", x, y), g("Sub", toward_zero, g.cast(is_above, np.int64)))
    return g.cast(whole, out.dtype), g.cast(rest, out.dtype)


def _divide_floats(g: Builder, out: Value, a: Value, b: Value) -> tuple[str, str]:
    rest, zero = g("Mod", a, b, fmod=1), g.constant(0, a.dtype)  # it has the sign of a
    is_opposed = g("Less", g("Mul", g("Sign", rest), b), zero)
    whole = g("Sub", g("Round", g("Div", g("Sub", a, rest), b)), g.cast(is_opposed, a.dtype))
    return (
        g("Where", g("Equal", b, zero), g("Div", a, b), whole),
        g("Where", is_opposed, g("Add", rest, b), rest),
    )


def _division(part: int, g: Builder, out: Value, a: Value, b: Value) -> str:
    return (_divide_integers if out.dtype.kind in "iub" else _divide_floats)(g, out, a, b)[part]


rule("floor_divide")(functools.partial(_division, 0))
rule("remainder")(functools.partial(_division, 1))

# New tensors, shapes and indexing.

rule("full")(lambda g, out, shape, value, dtype: g.expand(g.number(value, dtype), shape))
rule("reshape")(lambda g, out, x, _: g.reshape(x, out.shape))
rule("broadcast_to")(lambda g, out, x, _: g.expand(x, out.shape))
rule("permute_dims")(lambda g, out, x, axes: g("Transpose", x, perm=axes) if axes else x.name)
rule("concat")(lambda g, out, *given: g("Concat", *given[:-1], axis=given[-1]))


def count_up(g: Builder, count: Size) -> str:
    return g("Range", g.constant(0), g.size(count), g.constant(1))


@rule("arange")
def _arange(g: Builder, out: Value, count: Size, start: Any, step: Any, _: object) -> str:
    is_exact = isinstance(start, int) and isinstance(step, int) and out.dtype.kind in "iu"
    dtype = np.int64 if is_exact else np.float64
    steps = g("Mul", g.cast(count_up(g, count), dtype), g.number(step, dtype))
    return g.cast(g("Add", steps, g.number(start, dtype)), out.dtype)


@rule("diagonals eye")
def _diagonals(
    g: Builder, out: Value, rows: Size, columns: Size, low: Size, high: Size, _: object
) -> str:
    offsets = g("Sub", count_up(g, columns), g.reshape(count_up(g, rows), (rows, 1)))
    inside = g("GreaterOrEqual", offsets, g.size(low)), g("Less", offsets, g.size(high))
    return g.cast(g("And", *inside), out.dtype)


@rule("index")
def _index(g: Builder, out: Value, x: Value, key: Sequence[Any]) -> str:
    result, axis, lengths = x.name, 0, iter(out.shape)
    for part in spelled_out(key, len(x.shape)):
        if isinstance(part, slice):
            result = _slice(g, result, axis, part, next(lengths))
        elif part is None:
            next(lengths)
        else:
            result = g("Gather", result, g.sizes([part]), axis=axis)
        axis += part is not None
    return g.reshape(result, out.shape)


def _slice(g: Builder, x: str, axis: int, part: slice, length: Size) -> str:
    def sliced(x: str, start: Size, stop: Size, step: Size) -> str:
        bounds = start, stop, axis, step
        fitted = (n if isinstance(n, FreeSize) else min(max(n, -_END), _END) for n in bounds)
        return g("Slice", x, *(g.sizes([n]) for n in fitted))

    given = part.start, part.stop, part.step
    if all(bound is None for bound in given):
        return x
    if isinstance(part.step, FreeSize):
        raise NotImplementedError("export_onnx: the step of a slice cannot be a free size")
    is_back = part.step is not None and part.step < 0
    usual = (-1, -_END, 1) if is_back else (0, _END, 1)
    x = sliced(x, *(other if own is None else own for own, other in zip(given, usual, strict=True)))
    # Going back from before the first element gives nothing in Python, and that element in ONNX.
    return sliced(x, 0, length, 1) if is_back else x


@rule("pad")
def _pad(g: Builder, out: Value, x: Value, widths: Sequence[Sequence[Size]], value: float) -> str:
    sizes = [pair[side] for side in (0, 1) for pair in widths]
    return g("Pad", x, g.sizes(sizes), g.constant(value, x.dtype)) if sizes else x.name


def _places(g: Builder, indices: Value, negatives: int) -> str:
    """ONNX counts a negative index from the end, so one that is an error must go beyond that."""
    if negatives == FROM_THE_END:
        return indices.name
    lowest = g.constant(-1 if negatives == SKIPPED else 0)
    return g("Where", g("Less", indices, lowest), g.constant(-_END), indices)


def _without_skipped(g: Builder, picks: str, like: Value, indices: Value, inner: int) -> str:
    """`picks`, with zeros where the index is -1. They have `inner` axes after the indices' own."""
    skipped = g.reshape(g("Less", indices, g.constant(0)), (*indices.shape, *[1] * inner))
    dtype = np.int32 if _is_small(like) else like.dtype
    return _narrowed(g, g("Where", skipped, g.constant(0, dtype), g.cast(picks, dtype)), like)


@rule("take")
def _take(
    g: Builder, out: Value, x: Value, indices: Value, axis: int, each: bool, negatives: int, _: str
) -> str:
    picks = g("GatherElements" if each else "Gather", x, _places(g, indices, negatives), axis=axis)
    if negatives != SKIPPED:
        return picks
    return _without_skipped(g, picks, out, indices, 0 if each else len(x.shape) - axis - 1)


rule("embedding")(lambda g, out, weight, ids, *_: _take(g, out, weight, ids, 0, False, REFUSED, ""))


@rule("scatter_add")
def _scatter_add(
    g: Builder,
    out: Value,
    base: Value | None,
    indices: Value,
    values: Value,
    shape: tuple[Size, ...],
    axis: int,
    each: bool,
    negatives: int,
    name: str,
) -> str:
    picked = picked_shape(shape, indices.shape, axis, each)
    places, terms = _places(g, indices, negatives), g.expand(values, picked)
    if negatives == SKIPPED:
        terms = _without_skipped(g, terms, out, indices, 0 if each else len(shape) - axis - 1)
    if not each:
        column = math.prod(indices.shape), *[1] * (len(shape) - axis - 1)
        flat = picked_shape(shape, column[:1], axis, False)
        places, terms = g.expand(g.reshape(places, column), flat), g.reshape(terms, flat)
    start = base or g.expand(g.constant(0, out.dtype), shape)
    return g("ScatterElements", start, places, terms, axis=axis, reduction="add")


# Reductions.


def reduced(kind: str, g: Builder, x: Operand, axes: Sequence[int], keepdims: bool) -> str:
    return g(kind, x, g.sizes(axes), keepdims=int(keepdims), noop_with_empty_axes=1)


def nans_of(g: Builder, x: Value) -> str:
    """Ones where it is NaN. ONNX leaves open what the largest of such elements is."""
    return g.cast(g("IsNaN", x), np.float32)


def nan_where(g: Builder, marks: str, x: str, out: Value) -> str:
    return g("Where", g.cast(marks, bool), g.constant(math.nan, out.dtype), x)


def _extreme(kind: str, g: Builder, out: Value, x: Value, axes: Sequence[int], keep: bool) -> str:
    found = _narrowed(g, reduced(kind, g, _wide(g, x), axes, keep), out)
    if x.dtype.kind in "iub":
        return found
    return nan_where(g, reduced("ReduceMax", g, nans_of(g, x), axes, keep), found, out)


rule("max")(functools.partial(_extreme, "ReduceMax"))
rule("min")(functools.partial(_extreme, "ReduceMin"))
rule("cumulative_sum")(lambda g, out, x, axis: g("CumSum", g.cast(x, out.dtype), g.constant(axis)))


@rule("softmax")
def _softmax(g: Builder, out: Value, x: Value, logarithm: bool) -> str:
    if not logarithm:
        return g("Softmax", x)
    # ONNX Runtime's own loses a NaN in float64.
    last = [len(x.shape) - 1]
    shifted = g("Sub", x, reduced("ReduceMax", g, x, last, True))
    return g("Sub", shifted, g("Log", reduced("ReduceSum", g, g("Exp", shifted), last, True)))


def _sum_integers(g: Builder, out: Value, x: Value, axes: Sequence[int]) -> str:
    """As the last of the running sums, since ONNX Runtime's own sum goes through float64."""
    total, end = g.cast(x, np.int64), g.sizes([_END])
    for axis in axes:
        sums = g(
            "CumSum", g("Pad", total, g.sizes([1, 0]), None, g.sizes([axis])), g.constant(axis)
        )
        total = g("Slice", sums, g.sizes([-1]), end, g.sizes([axis]))
    return g.reshape(total, out.shape)


@rule("sum")
def _sum(g: Builder, out: Value, x: Value, axes: Sequence[int], keep: bool, divisor: Size) -> str:
    if out.dtype.kind in "iu":
        return _sum_integers(g, out, x, axes)
    total = reduced("ReduceSum", g, x if x.dtype == out.dtype else g.cast(x, out.dtype), axes, keep)
    if not isinstance(divisor, FreeSize) and divisor == 1:
        return total
    return g("Div", total, g.number(divisor, out.dtype))


@rule("argmax")
def _argmax(g: Builder, out: Value, x: Value, axis: int, keep: bool, largest: bool) -> str:
    found = g("ArgMax" if largest else "ArgMin", _wide(g, x), axis=axis)
    if x.dtype.kind not in "iub":
        nans = nans_of(g, x)
        has_nan = g.cast(reduced("ReduceMax", g, nans, [axis], True), bool)
        found = g("Where", has_nan, g("ArgMax", nans, axis=axis), found)
    return g.reshape(found, out.shape)
