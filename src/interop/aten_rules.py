"""PyTorch's ATen ops in hotgrad's, with PyTorch's meaning.

A rule gets every argument of the op's schema, in order, and raises NotImplementedError for a call
that it does not cover. Its result is cast to the dtype that PyTorch would give.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import ops
from ..core.tensor import Tensor, Variable
from ..ops.arguments import along
from ..ops.attending import attention
from ..ops.images import conv1d, conv2d
from ..ops.pooling import avg_pool2d, max_pool2d
from ..ops.recurrent import Inputs, State, recur


class Rule(NamedTuple):
    function: Callable[..., Any]
    # "result": its tensors are first cast to the result's dtype. "common": to the one that PyTorch
    # promotes them to. "keyword": it is given the result's dtype as `dtype`.
    dtype: str | None


class Updated(NamedTuple):
    """The result of an op that also changes some of its arguments, by their places."""

    result: Tensor
    arguments: dict[int, Tensor]


RULES: dict[str, Rule] = {}


def rule(names: str, dtype: str | None = None) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        RULES.update(dict.fromkeys(names.split(), Rule(function, dtype)))

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def _axes(axes: Sequence[int] | None) -> tuple[int, ...] | None:
    return tuple(axes) if axes else None  # an empty list means all


# Elementwise.

for _name in (
    "abs ceil cos cosh erf exp expm1 floor log log1p reciprocal relu rsqrt sigmoid silu sin sinh "
    "sqrt square tan tanh maximum minimum"
).split():
    rule(_name, "result")(getattr(ops, _name))
for _name in "eq ne lt le gt ge".split():
    rule(f"{_name}.Tensor {_name}.Scalar", "common")(getattr(operator, _name))
for _name in "isnan isinf isfinite logical_not logical_and logical_or".split():
    rule(_name)(getattr(ops, _name))
rule("__and__.Tensor bitwise_and.Tensor")(operator.and_)  # these three refuse all but booleans
rule("__or__.Tensor bitwise_or.Tensor")(operator.or_)
rule("bitwise_not")(operator.invert)
rule("neg", "result")(ops.negative)
rule("add.Tensor add.Scalar", "result")(lambda a, b, alpha: a + (b if alpha == 1 else b * alpha))
rule("sub.Tensor sub.Scalar", "result")(lambda a, b, alpha: a - (b if alpha == 1 else b * alpha))
rule("rsub.Tensor rsub.Scalar", "result")(lambda a, b, alpha: b - (a if alpha == 1 else a * alpha))
rule("mul.Tensor mul.Scalar", "result")(ops.multiply)
rule("div.Tensor div.Scalar", "result")(ops.divide)
rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", "result")(ops.pow)
rule("min.other", "result")(ops.minimum)
rule("max.other", "result")(ops.maximum)
rule("clamp", "result")(ops.clip)
rule("gelu")(ops.gelu)
rule("leaky_relu")(ops.leaky_relu)
rule("where.self where.ScalarOther where.ScalarSelf where.Scalar", "keyword")(
    lambda condition, a, b, dtype: ops.where(condition, ops.astype(a, dtype), ops.astype(b, dtype))
)
rule("masked_fill.Scalar masked_fill.Tensor")(
    lambda x, mask, value: ops.where(mask, ops.astype(value, x.dtype), x)
)
rule("dropout")(lambda x, p, training: ops.dropout(x, p, training=bool(training)))

# Casts, copies and new tensors.

rule("to.dtype to.device to.dtype_layout to.other type_as _to_copy", "keyword")(
    lambda x, *_, dtype: ops.astype(x, dtype)
)
rule("clone contiguous alias lift_fresh_copy")(lambda x, *_: x)
rule("detach")(ops.stop_gradient)
rule("zeros", "keyword")(lambda shape, *_, dtype: ops.zeros(shape, dtype))
rule("ones", "keyword")(lambda shape, *_, dtype: ops.ones(shape, dtype))
rule("full", "keyword")(lambda shape, value, *_, dtype: ops.full(shape, value, dtype))
rule("scalar_tensor", "keyword")(lambda value, *_, dtype: ops.full((), value, dtype))
rule("zeros_like", "keyword")(lambda x, *_, dtype: ops.zeros(x.shape, dtype))
rule("ones_like", "keyword")(lambda x, *_, dtype: ops.ones(x.shape, dtype))
rule("full_like", "keyword")(lambda x, value, *_, dtype: ops.full(x.shape, value, dtype))
rule("new_zeros", "keyword")(lambda x, shape, *_, dtype: ops.zeros(shape, dtype))
rule("new_ones", "keyword")(lambda x, shape, *_, dtype: ops.ones(shape, dtype))
rule("arange", "keyword")(lambda stop, *_, dtype: ops.arange(stop, dtype=dtype))
rule("arange.start", "keyword")(lambda start, stop, *_, dtype: ops.arange(start, stop, 1, dtype))
rule("arange.start_step", "keyword")(lambda a, b, step, *_, dtype: ops.arange(a, b, step, dtype))

# Shapes and indexing.

rule("view reshape _unsafe_view")(ops.reshape)
rule("permute")(ops.permute_dims)
rule("transpose.int")(ops.swapaxes)
rule("t")(ops.permute_dims)
rule("unsqueeze")(ops.expand_dims)
rule("squeeze")(ops.squeeze)
rule("squeeze.dim")(lambda x, axis: ops.squeeze(x, axis) if x.shape[axis] == 1 else +x)
rule("expand_as")(lambda x, other: ops.broadcast_to(x, other.shape))
rule("repeat")(ops.tile)
rule("repeat_interleave.self_int")(lambda x, count, axis, _: ops.repeat(x, count, axis))
rule("stack", "result")(ops.stack)
rule("unbind.int")(ops.unstack)
rule("tril")(ops.tril)
rule("triu")(ops.triu)
rule("select.int")(lambda x, axis, index: x[along(axis % x.ndim, index)])
rule("index_select")(lambda x, axis, indices: ops.take(x, indices.reshape(-1), axis))
rule("index.Tensor")(lambda x, keys: x[tuple(slice(None) if k is None else k for k in keys)])


@rule("cat", "result")
def _cat(tensors: list[Tensor], axis: int) -> Tensor:
    """PyTorch passes over an empty vector, whatever the others' shape."""
    return ops.concat([x for x in tensors if x.shape != (0,)] or tensors, axis)


@rule("slice.Tensor")
def _slice(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return x[along(axis % x.ndim, slice(start, stop, step))]


@rule("expand")
def _expand(x: Tensor, sizes: list[int], implicit: bool) -> Tensor:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return ops.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


@rule("flatten.using_ints")
def _flatten(x: Tensor, first: int, last: int) -> Tensor:
    first, end = first % max(x.ndim, 1), last % max(x.ndim, 1) + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])


@rule("split.Tensor")
def _split(x: Tensor, size: int, axis: int) -> list[Tensor]:
    return ops.split(x, list(range(size, x.shape[axis], size)), axis)


@rule("split_with_sizes")
def _split_with_sizes(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    return ops.split(x, [sum(sizes[:count]) for count in range(1, len(sizes))], axis)


@rule("gather")
def _gather(x: Tensor, axis: int, indices: Tensor, sparse: bool) -> Tensor:
    _require(not sparse)
    sizes = [None if at == axis % x.ndim else size for at, size in enumerate(indices.shape)]
    return ops.take_along_axis(x[tuple(map(slice, sizes))], indices, axis)


@rule("constant_pad_nd")
def _pad(x: Tensor, widths: list[int], value: float) -> Tensor:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return ops.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, constant_values=value)


@rule("embedding")
def _embedding(
    weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    _require(not (by_frequency or sparse))
    return ops.embedding(ids, weight, padding_idx=None if padding < 0 else padding)


# Reductions.

rule("sum", "result")(lambda x, _: ops.sum(x))
rule("mean", "result")(lambda x, _: ops.mean(x))
rule("sum.dim_IntList", "result")(lambda x, axes, keep, _: ops.sum(x, _axes(axes), keep))
rule("mean.dim", "result")(lambda x, axes, keep, _: ops.mean(x, _axes(axes), keep))
rule("amax")(lambda x, axes, keep: ops.max(x, _axes(axes), keep))
rule("amin")(lambda x, axes, keep: ops.min(x, _axes(axes), keep))
rule("cumsum", "result")(lambda x, axis, _: ops.cumulative_sum(x, axis))
rule("softmax.int _softmax", "result")(lambda x, axis, _: ops.softmax(x, axis))
rule("log_softmax.int _log_softmax", "result")(lambda x, axis, _: ops.log_softmax(x, axis))

# Layers.

rule("matmul mm bmm")(ops.matmul)
rule("linear")(ops.linear)


@rule("addmm")
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    _require(beta == alpha == 1)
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
    _require(set(gaps) == {1} and not ceil)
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
    _require(not ceil and divisor is None and (counts_padding or not any(padding)))
    return avg_pool2d(x, size, stride=stride or None, padding=padding)


@rule("adaptive_avg_pool2d")
def _global_pool(x: Tensor, size: list[int]) -> Tensor:
    _require(list(size) == [1, 1])
    return ops.mean(x, (-2, -1), keepdims=True)


@rule("layer_norm")
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    _require(len(shape) == 1)
    return ops.layer_norm(x, weight, bias, eps)


@rule("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    _require(len(shape) == 1)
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
    _require(len(weights) == layers * (1 + bidirectional) * count)  # or it has projections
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


@rule("cross_entropy_loss")
def _cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    _require(weight is None and not labels._is_float)
    how = ("none", "mean", "sum")[reduction]
    loss = ops.softmax_cross_entropy(
        ops.moveaxis(logits, 1, -1) if logits.ndim > 2 else logits,
        labels,
        reduction=how,
        ignore_index=ignore_index,
        label_smoothing=smoothing,
    )
    # Our mean over nothing is zero. PyTorch's is NaN, with a gradient of zero.
    return ops.where(ops.any(labels != ignore_index), loss, math.nan) if how == "mean" else loss
