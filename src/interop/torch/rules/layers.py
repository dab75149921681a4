"""The rules for PyTorch's products, layers and losses."""

import functools
import math
from collections.abc import Callable
from typing import Any

from .... import ops
from ....core.tensor import Tensor, Variable
from ....ops.nn.attention import attention
from ....ops.nn.convolution import conv1d, conv2d
from ....ops.nn.pooling import avg_pool2d, max_pool2d
from ....ops.nn.recurrent import Inputs, State, recur
from ....ops.nn.resizing import interpolate
from ..aten_rules import Updated, require, rule

_REDUCTIONS = "none", "mean", "sum"

rule("matmul mm bmm mv dot")(ops.matmul)


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require(weight.ndim == 2 and (bias is None or bias.ndim == 1), "a weight or bias of this shape")
    return ops.linear(x, weight, bias)


@rule("addmm baddbmm")
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    require(beta == alpha == 1, "factors other than 1")
    return a @ b + bias


def _convolve(op: Callable[..., Tensor], *arguments: Any) -> Tensor:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return op(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


rule("conv1d")(functools.partial(_convolve, conv1d))
rule("conv2d")(functools.partial(_convolve, conv2d))


@rule("max_pool2d")
def _max_pool(
    x: Tensor, size: list[int], stride: list[int], padding: list[int], gaps: list[int], ceil: bool
) -> Tensor:
    require(set(gaps) == {1} and not ceil, "dilation or ceil_mode")
    return max_pool2d(x, size, stride=stride or None, padding=padding)


@rule("avg_pool2d")
def _avg_pool(
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    require(not ceil and divisor is None, "ceil_mode or a divisor")
    require(counts_padding or not any(padding), "padding that does not count")
    return avg_pool2d(x, size, stride=stride or None, padding=padding)


@rule("adaptive_avg_pool2d")
def _global_pool(x: Tensor, size: list[int]) -> Tensor:
    require(list(size) == [1, 1] and x.size, "a size other than 1, or an empty image")
    return ops.mean(x, (-2, -1), keepdims=True)


@rule("upsample_nearest2d.vec")
def _enlarge(x: Tensor, size: list[int] | None, factors: list[float] | None) -> Tensor:
    """At other factors, PyTorch's gradient may go to other pixels than its values came from."""
    factors = factors or [new / old for new, old in zip(size or (), x.shape[2:], strict=True)]
    require(set(factors) <= {1, 2, 4, 8}, "a factor other than 1, 2, 4 or 8")
    return interpolate(x, scale_factor=factors)


@rule("layer_norm")
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    require(list(shape) == list(x.shape[-1:]) != [], "a norm over other axes than the last")
    return ops.layer_norm(x, weight, bias, eps)


@rule("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    require(list(shape) == list(x.shape[-1:]) != [], "a norm over other axes than the last")
    epsilon = 2.0 ** (-52 if x.dtype.itemsize == 8 else -23)
    return ops.rms_norm(x, weight, epsilon if eps is None else eps)


@rule("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Tensor | Updated:
    require((mean is None) == (variance is None), "one running statistic without the other")
    if mean is None or variance is None or not training:
        return ops.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    running = Variable(mean, trainable=False), Variable(variance, trainable=False)
    out = ops.batch_norm(x, *running, weight, bias, True, momentum, eps)
    return Updated(out, {place: +each for place, each in enumerate(running, start=3)})


@rule("scaled_dot_product_attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    require(mask is None or not causal, "a mask as well as is_causal")
    return attention(q, k, v, causal=causal, mask=mask, scale=scale, dropout=dropout)


@rule("lstm.input gru.input", "result")
def _recurrent(
    x: Tensor,
    start: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """An LSTM's state is a pair. The weights come layer by layer, and direction by direction."""
    starts, count = start if isinstance(start, list) else [start], 4 if has_biases else 2
    require(len(weights) == layers * (1 + bidirectional) * count, "projections")
    x, ends = x if batch_first else x.swapaxes(0, 1), list[State]()
    for layer in range(layers):
        x, outputs = ops.dropout(x, dropout, training=bool(training and layer)), []
        for reverse in (False, True)[: 1 + bidirectional]:
            own = [*weights[len(ends) * count :][:count], None, None][:4]
            state = [*(each[len(ends)] for each in starts), None][:2]
            output, end = recur("rnn", Inputs._make([x, *own, *state, None]), reverse)
            outputs.append(output)
            ends.append(end)
        x = ops.concat(outputs, -1) if bidirectional else outputs[0]
    return [x if batch_first else x.swapaxes(0, 1), *map(ops.stack, zip(*ends, strict=True))]


def _class_loss(
    op: Callable[..., Tensor],
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    **options: float,
) -> Tensor:
    require(weight is None, "weights for the classes")
    require(labels.dtype == "int64", f"targets of {labels.dtype}")
    how, rows = _REDUCTIONS[reduction], ops.moveaxis(scores, 1, -1) if scores.ndim > 2 else scores
    loss = op(rows, labels, reduction=how, ignore_index=ignore_index, **options)
    # Our mean over nothing is zero. PyTorch's is NaN, with a gradient of zero.
    return ops.where(ops.any(labels != ignore_index), loss, math.nan) if how == "mean" else loss


@rule("cross_entropy_loss")
def _cross_entropy(*arguments: Any) -> Tensor:
    return _class_loss(ops.softmax_cross_entropy, *arguments[:-1], label_smoothing=arguments[-1])


rule("nll_loss_nd")(functools.partial(_class_loss, ops.nll_loss))


def _loss(
    op: Callable[..., Tensor], x: Tensor, target: Tensor, reduction: int, **options: float
) -> Tensor:
    require(x.size and target._is_float, "an empty batch, or targets that are not floats")
    return op(x, target, reduction=_REDUCTIONS[reduction], **options)


rule("mse_loss")(functools.partial(_loss, ops.mse_loss))
rule("huber_loss")(lambda x, y, how, delta: _loss(ops.huber_loss, x, y, how, delta=delta))
rule("smooth_l1_loss")(lambda x, y, how, beta: _loss(ops.huber_loss, x, y, how, delta=beta) / beta)


@rule("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    require(weight is None and positive is None, "weights")
    return _loss(ops.sigmoid_cross_entropy, x, target, reduction)
