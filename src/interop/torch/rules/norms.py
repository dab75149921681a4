"""The rules for the layers that normalise."""

import math
from collections.abc import Callable

from .... import ops
from ....core.tensor import Tensor, Variable
from ....ops.arguments import broadcast_shapes
from ....ops.nn.group_norm import group_norm
from ..aten_rules import Updated, require, rule


def _over_last_axes(
    op: Callable[..., Tensor], x: Tensor, shape: list[int], eps: float, *vectors: Tensor | None
) -> Tensor:
    fits = all(each is None or each.shape == tuple(shape) for each in vectors)
    require(fits and list(shape) == list(x.shape[-len(shape) :]) != [], "these shapes")
    if len(shape) == 1:
        return op(x, *vectors, eps)
    size = math.prod(shape)
    flat = [each if each is None else each.reshape(size) for each in vectors]
    return op(x.reshape(*x.shape[: -len(shape)], size), *flat, eps).reshape(x.shape)


@rule("layer_norm")
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    return _over_last_axes(ops.layer_norm, x, shape, eps, weight, bias)


@rule("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    epsilon = 2.0 ** (-52 if x.dtype.itemsize == 8 else -23)
    return _over_last_axes(ops.rms_norm, x, shape, epsilon if eps is None else eps, weight)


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


@rule("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    require(x.size, "an empty input")
    return group_norm(x, groups, weight, bias, eps)


@rule("instance_norm")
def _instance_norm(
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
    require(x.size and x.ndim > 2, "an empty input, or one without pixels")
    if not training:
        require(mean is not None, "evaluation without running statistics")
        return ops.batch_norm(x, mean, variance, weight, bias, eps=eps)
    out = group_norm(x, x.shape[1], weight, bias, eps)
    if mean is None or variance is None:
        return out
    require(mean.shape == variance.shape == x.shape[1:2], "running statistics of this shape")
    seen, pixels = ops.stop_gradient(x).astype(mean.dtype), tuple(range(2, x.ndim))
    own = ops.mean(seen, pixels), ops.var(seen, pixels, correction=1)
    pairs = enumerate(zip((mean, variance), own, strict=True), start=3)
    return Updated(out, {at: old + momentum * (ops.mean(new, 0) - old) for at, (old, new) in pairs})


@rule("cosine_similarity", "result")
def _cosine_similarity(a: Tensor, b: Tensor, axis: int, eps: float) -> Tensor:
    """PyTorch differentiates a norm below `eps` as if it had not been raised to that."""
    require(eps >= 0, "a negative eps")

    def unit(x: Tensor) -> Tensor:
        x = ops.broadcast_to(x, broadcast_shapes(a.shape, b.shape))
        length = ops.norm(x, axis, keepdims=True)
        return x / (length + ops.stop_gradient(ops.relu(eps - length)))

    return ops.sum(unit(a) * unit(b), axis)
