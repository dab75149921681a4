"""Convolution over one axis or two."""

from __future__ import annotations

import math
from typing import Any

from ...core.batching import merging_batches, one_by_one
from ...core.dispatch import Op
from ...core.op import with_activations
from ...core.promotion import promote_optional
from ...core.tensor import Tensor
from ...core.typing import Shape, Sizes, TensorLike
from ...kernels.arrays.array import Array, is_bfloat16
from ...kernels.launchers import convolution as _convolution
from ...kernels.launchers.pooling import Slides, channels_first, channels_last
from ..arguments import integer, named
from ..linalg.contractions import einsum
from ..math.reductions import SUM
from ..precision import may_round
from ..shape.creation import add_n
from ..shape.manipulation import expand_dims, moveaxis, pad, reshape, squeeze, stack
from .activations import relu
from .windows import padded, sizes_for, slides_of, spread_taps, taps_of

__all__ = ["conv1d", "conv2d"]

# PyTorch's padding modes, and their names in `pad`.
PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _convolve_by_taps(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slides: Slides,
    groups: int,
    rectified: bool,
    autocast: bool,
) -> Tensor:
    image, (outputs, channels) = padded(x, slides), weight.shape[:2]
    image = _by_groups(image, groups)
    grouped = reshape(weight, (groups, outputs // groups, channels, math.prod(weight.shape[2:])))
    taps = enumerate(taps_of(x.shape, slides))
    total = add_n([einsum("ngchw,goc->ngohw", image[key], grouped[..., tap]) for tap, key in taps])
    out = reshape(total, (x.shape[0], outputs, *total.shape[3:]))
    out = out if bias is None else out + bias[:, None, None]
    return relu(out) if rectified else out


def _fused_in_ops(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    addend: Tensor | None,
    slides: Slides,
    groups: int,
    rectified: bool,
    autocast: bool,
) -> Tensor:
    out = CONVOLVE(x, weight, None, slides, groups, False, autocast)
    out = out * scale[:, None, None] + bias[:, None, None]
    out = out if addend is None else out + addend
    return relu(out) if rectified else out


def _fold_in_ops(
    offset: Tensor | None,
    center: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    scale = (1 if weight is None else weight) / (variance + eps).sqrt()
    shift = ((0 if offset is None else offset) - center) * scale
    return scale, shift if bias is None else shift + bias


def _by_groups(x: Tensor, groups: int) -> Tensor:
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _input_grad_by_taps(
    g: Tensor, w: Tensor, shape: Sizes, slides: Slides, groups: int, autocast: bool
) -> Tensor:
    count = math.prod(w.shape[2:])
    grouped = reshape(w, (groups, w.shape[0] // groups, w.shape[1], count))
    parts = (
        einsum("ngohw,goc->ngchw", _by_groups(g, groups), grouped[..., tap]) for tap in range(count)
    )
    return spread_taps((reshape(x, (*shape[:2], *g.shape[2:])) for x in parts), shape, slides)


def _weight_grad_by_taps(
    x: Tensor, g: Tensor, slides: Slides, groups: int, autocast: bool
) -> Tensor:
    image, grouped = _by_groups(padded(x, slides), groups), _by_groups(g, groups)
    taps = [einsum("ngohw,ngchw->goc", grouped, image[key]) for key in taps_of(x.shape, slides)]
    window = slides[0].size, slides[1].size
    return reshape(stack(taps, -1), (g.shape[1], x.shape[1] // groups, *window))


def _forward_suits(x: Array, weight: Array, *rest: Any) -> bool:
    *_, slides, groups, _, autocast = rest
    sides = [slide.positions(side) for slide, side in zip(slides, x.shape[2:], strict=True)]
    out = x.shape[0], weight.shape[0], *sides
    return _convolution.reads_bfloat16_well(x, out, x.shape[1], slides, groups, autocast)


# The three convolutions are each other's derivatives. Only a trace's plan asks for the relu.
CONVOLVE: Op = Op(
    "conv2d",
    _convolution.convolve,
    "x weight bias",
    "slides groups relu autocast",
    defaults={"relu": False, "autocast": False},
    vjp=[
        lambda g, x_shape, weight, slides, groups, autocast: CONVOLVE_TRANSPOSED(
            g, weight, x_shape, slides, groups, autocast
        ),
        lambda g, x, slides, groups, autocast: _BY_WEIGHT(x, g, slides, groups, autocast),
        lambda g: SUM(g, (0, 2, 3)),
    ],
    decomposition=_convolve_by_taps,
    dtypes=with_activations("x", factors="x", suits=_forward_suits, dtype=[0]),
    batch=merging_batches(1, one_by_one),
)
# `relu(convolution * scale + bias + addend)`, which only a trace's plan makes.
FUSED_CONVOLVE = Op(
    "fused_conv2d",
    _convolution.convolve_and_finish,
    "x weight scale bias addend",
    "slides groups relu autocast",
    label="conv2d",
    decomposition=_fused_in_ops,
    dtypes=with_activations("x addend", factors="x", suits=_forward_suits, dtype=[0]),
)
# Its scale and bias, for a convolution whose own bias is `offset`, and then a batch norm.
FOLD_NORM = Op(
    "fold_batch_norm",
    _convolution.fold_norm,
    "offset center variance weight bias",
    "eps",
    label="batch_norm",
    decomposition=_fold_in_ops,
)
CONVOLVE_TRANSPOSED: Op = Op(
    "conv2d_input_grad",
    _convolution.convolve_input_grad,
    "upstream weight",
    "shape slides groups autocast",
    vjp=[
        lambda g, weight, slides, groups, autocast: CONVOLVE(
            g, weight, None, slides, groups, False, autocast
        ),
        lambda g, upstream, slides, groups, autocast: _BY_WEIGHT(
            g, upstream, slides, groups, autocast
        ),
    ],
    jvp="multilinear",
    decomposition=_input_grad_by_taps,
    dtypes=with_activations(
        "upstream",
        factors="upstream",
        suits=lambda g, _, shape, *attrs: _convolution.reads_bfloat16_well(
            g, shape, g.shape[1], *attrs
        ),
        dtype=[0],
    ),
    batch=merging_batches(1, one_by_one),
)
_BY_WEIGHT: Op = Op(
    "conv2d_weight_grad",
    _convolution.convolve_weight_grad,
    "x upstream",
    "slides groups autocast",
    vjp=[
        lambda g, x_shape, upstream, slides, groups, autocast: CONVOLVE_TRANSPOSED(
            upstream, g, x_shape, slides, groups, autocast
        ),
        lambda g, x, slides, groups, autocast: CONVOLVE(
            x, g, None, slides, groups, False, autocast
        ),
    ],
    jvp="multilinear",
    decomposition=_weight_grad_by_taps,
    dtypes=with_activations(
        "x upstream",
        factors="x upstream",
        suits=lambda x, g, *attrs: _convolution.reads_bfloat16_well(x, g.shape, x.shape[1], *attrs),
    ),
    batch=one_by_one,
)

# Copies its input, and its gradient, to a channels-last layout. Sequences arrive channels-first,
# and without this each of the two kernels that read one would make its own copy.
CHANNELS_LAST: Op = Op(
    "channels_last",
    lambda x: channels_first(channels_last(x)),
    label="identity",
    vjp=[lambda g: CHANNELS_LAST(g)],
    jvp="linear",
    decomposition=lambda x: x,
    batch=merging_batches(1),
)


def may_round_factors(x: Tensor, bias: Tensor | None = None) -> bool:
    """The `autocast` attribute. Factors that are bfloat16 already lose nothing by being rounded.

    A device may round the sums too, so a bias that followed would be a second rounding.
    """
    return may_round(x) or (is_bfloat16(x.dtype) and (bias is None or x.device == "cpu"))


def check_weight(x: Tensor, weight: Tensor | None, axes: int) -> Tensor:
    if weight is None or weight.ndim != axes + 2:
        raise ValueError(
            f"the weight needs {axes + 2} axes, not shape {getattr(weight, 'shape', None)}"
        )
    if x.ndim not in (axes + 1, axes + 2):
        raise ValueError(f"expected (batch, channels) and {axes} more axes, not shape {x.shape}")
    return weight


def checked_padding_mode(mode: object) -> str:
    if not isinstance(mode, str) or mode not in PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {', '.join(PADDING_MODES)}, not {mode!r}")
    return mode


def padded_by_mode(x: Tensor, margins: Sizes, mode: str) -> tuple[Tensor, Sizes]:
    """The input, and the margins that are still to be added. Zeros are left to the kernel."""
    if checked_padding_mode(mode) == "zeros":
        return x, margins
    channels = -len(margins) - 1
    widths = [(0, 0)] * (x.ndim + channels) + [(each, each) for each in margins] + [(0, 0)]
    x = pad(moveaxis(x, channels, -1), widths, PADDING_MODES[mode])
    return moveaxis(x, -1, channels), (0,) * len(margins)


def _convolve(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    padding_mode: str,
) -> Tensor:
    x, weight, bias = promote_optional("conv", x, weight, bias)
    weight = check_weight(x, weight, axes)
    if padding_mode != "zeros":
        x, padding = padded_by_mode(x, sizes_for("padding", padding, axes, 0), padding_mode)
    slides = slides_of(x.shape, axes, weight.shape[2:], stride, padding, dilation, False)
    groups, (outputs, channels) = integer("groups", groups, 1), weight.shape[:2]
    if x.shape[-axes - 1] != channels * groups or outputs % groups:
        raise ValueError(
            f"shape {x.shape} does not fit a weight of {weight.shape} in {groups} groups"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"a bias of shape {bias.shape} does not fit a weight of {weight.shape}")
    batched = x.ndim == axes + 2
    x, attributes = x if batched else x[None], (slides, groups, False, may_round_factors(x, bias))
    if axes == 1:
        x, weight = CHANNELS_LAST(expand_dims(x, 2)), expand_dims(weight, 2)
        out = squeeze(CHANNELS_LAST(CONVOLVE(x, weight, bias, *attributes)), 2)
    else:
        out = CONVOLVE(x, weight, bias, *attributes)
    return out if batched else out[0]


@named
def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Shape = 1,
    padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """Correlate (batch, channels, height, width) with (out, in / groups, rows, columns).

    The padding modes are "zeros", "reflect", "replicate" and "circular".
    """
    return _convolve(2, x, weight, bias, stride, padding, dilation, groups, padding_mode)


@named
def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Shape = 1,
    padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """Correlate (batch, channels, length) with a weight of (out, in / groups, taps)."""
    return _convolve(1, x, weight, bias, stride, padding, dilation, groups, padding_mode)
