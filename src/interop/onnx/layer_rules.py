"""The ONNX rules of products, convolution, pooling, norms and recurrent layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx.numpy_helper import to_array

from ...kernels.launchers.pooling import Slides
from .builder import Builder, Value
from .rules import count_up, nan_where, nans_of, reduced, rule

rule("matmul")(lambda g, out, a, b, _: g("MatMul", a, b))


@rule("linear")
def _linear(g: Builder, out: Value, x: Value, weight: Value, bias: Value | None, _: bool) -> str:
    product = g("MatMul", x, g("Transpose", weight))
    return product if bias is None else g("Add", product, bias)


def _window(slides: Slides) -> dict[str, list[int]]:
    return {
        "kernel_shape": [slide.size for slide in slides],
        "strides": [slide.stride for slide in slides],
        "pads": [x.padding for x in slides] + [x.padding + x.overhang for x in slides],
    }


def _refuse_non_finite(g: Builder, weight: Value) -> None:
    """Some kernels skip the zeros of padding, and others multiply them, which would give NaN."""
    name = weight.name
    for node in reversed(g.nodes):
        if name in node.output and node.op_type in ("Reshape", "Transpose", "Cast"):
            name = node.input[0]
    if any(x.name == name and not np.isfinite(to_array(x)).all() for x in g.initializers):
        raise ValueError("export_onnx: the weights of a convolution hold NaN or an infinity")


@rule("conv2d")
def _conv(
    g: Builder,
    out: Value,
    x: Value,
    weight: Value,
    bias: Value | None,
    slides: Slides,
    groups: int,
    *_: bool,
) -> str:
    _refuse_non_finite(g, weight)
    gaps = [slide.dilation for slide in slides]
    return g("Conv", x, weight, bias, group=groups, dilations=gaps, **_window(slides))


@rule("conv2d_input_grad")
def _conv_transpose(
    g: Builder,
    out: Value,
    x: Value,
    weight: Value,
    shape: Sequence[Any],
    slides: Slides,
    groups: int,
    _: bool,
) -> str:
    """It is computed whole, and then cut to a shape that may be free."""
    _refuse_non_finite(g, weight)
    gaps, strides = [slide.dilation for slide in slides], [slide.stride for slide in slides]
    whole = g("ConvTranspose", x, weight, group=groups, dilations=gaps, strides=strides)
    margins = [0, 0, *(slide.padding for slide in slides)]
    extras = [0, 0, 0, 0, 0, 0, *(slide.stride for slide in slides)]
    ends = [margin + size for margin, size in zip(margins, shape, strict=True)]
    return g("Slice", g("Pad", whole, g.sizes(extras)), g.sizes(margins), g.sizes(ends))


@rule("max_pool2d")
def _max_pool(g: Builder, out: Value, x: Value, slides: Slides) -> str:
    largest, has_nan = (g("MaxPool", each, **_window(slides)) for each in (x, nans_of(g, x)))
    return nan_where(g, has_nan, largest, out)


rule("avg_pool2d")(
    lambda g, out, x, slides: g("AveragePool", x, count_include_pad=1, **_window(slides))
)


@rule("layer_norm rms_norm")
def _row_norm(
    g: Builder,
    out: Value,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    centered: bool,
    eps: float,
) -> str:
    # A row whose squares would overflow is scaled down, and any other is divided by one.
    last = [len(x.shape) - 1]  # ONNX Runtime ignores a negative axis of an empty tensor
    largest = reduced("ReduceMax", g, g("Abs", x), last, True)
    limits = (g.constant(n, x.dtype) for n in (1, float(np.finfo(x.dtype).max) * 2.0**-40))
    zoom = g("Clip", g("Mul", largest, g.constant(2.0**-40, x.dtype)), *limits)
    rows = g("Div", x, zoom)
    for _ in range(2 if centered else 0):  # the second pass takes off the first mean's rounding
        rows = g("Sub", rows, reduced("ReduceMean", g, rows, last, True))
    variance = reduced("ReduceMean", g, g("Mul", rows, rows), last, True)
    unit = g("Div", rows, g("Sqrt", g("Add", variance, g.constant(eps, x.dtype))))
    scaled = unit if weight is None else g("Mul", unit, weight)
    return scaled if bias is None else g("Add", scaled, bias)


@rule("batch_norm")
def _batch_norm(
    g: Builder,
    out: Value,
    x: Value,
    mean: Value,
    variance: Value,
    _: Value | None,
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> str:
    ones, zeros = (g.expand(g.constant(value, x.dtype), mean.shape) for value in (1, 0))
    return g("BatchNormalization", x, weight or ones, bias or zeros, mean, variance, epsilon=eps)


@rule("recurrent")
def _recurrent(g: Builder, out: Value, x: Value, *rest: Any) -> list[str]:
    """ONNX has its gates in another order, its steps first, and an axis for the direction."""
    weight_ih, weight_hh, bias_ih, bias_hh, hidden, cell, lengths, reverse, _ = rest
    units, first_axis = hidden.shape[1], g.sizes([0])
    gates = np.array([1, 0, 2] if cell is None else [0, 3, 1, 2])
    order = g.constant((units * gates[:, None] + np.arange(units)).ravel())
    zeros = np.zeros(len(gates) * units)
    biases = [
        g("Gather", b, order) if b else g.constant(zeros, x.dtype) for b in (bias_ih, bias_hh)
    ]
    weights = (
        g("Gather", weight_ih, order),
        g("Gather", weight_hh, order),
        g("Concat", *biases, axis=0),
    )
    states = [hidden] if cell is None else [hidden, cell]
    outputs, *ends = g.several(
        "GRU" if cell is None else "LSTM",
        1 + len(states),
        g("Transpose", g.after_checks(x), perm=[1, 0, 2]),
        *(g("Unsqueeze", each, first_axis) for each in weights),
        lengths and g.cast(lengths, np.int32),
        *(g("Unsqueeze", each, first_axis) for each in states),
        hidden_size=units,
        direction="reverse" if reverse else "forward",
        **({"linear_before_reset": 1} if cell is None else {}),
    )
    outputs = g("Transpose", g("Squeeze", outputs, g.sizes([1])), perm=[1, 0, 2])
    steps, sequences = _reached_by_nan(g, x, hidden, cell, lengths, reverse)
    ends = [nan_where(g, sequences, g("Squeeze", end, first_axis), out) for end in ends]
    return [nan_where(g, steps, outputs, out), "", "", *ends]


def _reached_by_nan(
    g: Builder, x: Value, hidden: Value, cell: Value | None, lengths: Value | None, reverse: bool
) -> tuple[str, str]:
    """Marks for the steps, and for the last states. ONNX Runtime's gates make a number of NaN."""

    def in_rows(marks: str, like: Value) -> str:
        return reduced("ReduceMax", g, g.cast(marks, np.float32), [len(like.shape) - 1], True)

    given, first = in_rows(nans_of(g, x), x), in_rows(nans_of(g, hidden), hidden)
    # These would reach only some of the units at first, which cannot be told from outside.
    partial = [in_rows(g("IsInf", each), each) for each in (x, hidden)]
    partial += [g("Greater", in_rows(nans_of(g, cell), cell), first)] if cell else []
    for marks in partial:
        g.fail_if_any(marks, "a recurrent layer is given an infinity, or NaN in its cell alone")
    running = g.constant(1, np.float32)
    if lengths is not None:
        places = g.reshape(count_up(g, x.shape[1]), (x.shape[1], 1))
        running = g.cast(g("Less", places, g.reshape(lengths, (x.shape[0], 1, 1))), np.float32)
    given = g("Mul", given, running)
    so_far = g("CumSum", given, g.constant(1), reverse=int(reverse))
    steps = g("Mul", g("Add", so_far, g("Unsqueeze", first, g.sizes([1]))), running)
    return steps, reduced("ReduceMax", g, steps, [1], False)
