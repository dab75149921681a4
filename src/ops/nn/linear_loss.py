"""The cross-entropy of a linear layer, without ever holding all of its logits.

Both gradients need the logits. To compute the logits only once, a sum of losses computes its
gradients in the forward pass, and the backward pass only scales them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ...core.device import CPU
from ...core.dispatch import Op, is_differentiated
from ...core.op import ANY_DTYPE, BY_DECOMPOSITION, in_place, with_activations
from ...core.promotion import as_tensor, promote_optional
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.arrays.array import is_bfloat16
from ...kernels.launchers.linear_loss import linear_loss
from ...kernels.launchers.reductions import total
from ...kernels.launchers.softmax import loss_options
from ..arguments import named
from ..basic import BROADCAST, MULTIPLY, RESHAPE
from ..linalg.matrix_products import LINEAR
from ..math.arithmetic import div_no_nan
from ..math.logic import where
from ..math.reductions import sum
from ..precision import may_round, narrowed, widened
from .class_losses import CROSS_ENTROPY

__all__ = ["linear_cross_entropy"]

# With fewer classes than fill a chunk or two, the kernel has nothing to share among threads, and
# the logits are small anyway.
FEWEST_CLASSES = 512

_T = TypeVar("_T")
_NAME = "linear_cross_entropy"
Wanted = tuple[bool, bool, bool]  # the gradients of x, of the weight and of the bias
_NONE = False, False, False
_DTYPES = with_activations("x", factors="x", base=ANY_DTYPE)  # the results are never bfloat16


def _kept(x: Tensor, labels: Tensor, ignored: int | None) -> Tensor:
    """`x` with zeros in the ignored rows, which may have held NaN."""
    return x if ignored is None else where((labels.astype("int64") != ignored)[:, None], x, 0)


def _unfused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scales: Tensor | None,
    ignored: int | None,
    smoothing: float,
    wanted: Wanted,
    name: str = _NAME,
    autocast: bool = False,
) -> tuple[Tensor, ...]:
    x, weight, bias = _kept(widened(x), labels, ignored), widened(weight), widened(bias)
    losses, slopes = CROSS_ENTROPY(LINEAR(x, weight, bias, autocast), labels, ignored, smoothing)
    if scales is not None:
        slopes = slopes * _kept(scales[:, None], labels, ignored)
    by_x = [slopes @ weight] if wanted[0] else []
    by_weight = [slopes.mT @ x] if wanted[1] else []
    by_bias = [sum(slopes, 0)] if wanted[2] else []
    return losses, *by_x, *by_weight, *by_bias


# It gives the rows' losses, and then the wanted gradients of `sum(scales * losses)`.
LINEAR_LOSS = Op(
    "linear_cross_entropy_grad",
    linear_loss,
    "x weight bias labels scales",
    "ignored smoothing wanted name autocast",
    vjp=BY_DECOMPOSITION,
    decomposition=_unfused,
    can_fail=True,
    dtypes=_DTYPES,
)


def _by_input(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _each_rule(
    needs: Sequence[bool],
    g: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int | None,
    smoothing: float,
    autocast: bool,
) -> list[Tensor | None]:
    wanted = tuple(needs[:3])
    _, *gradients = LINEAR_LOSS(
        x, weight, bias, labels, g, ignored, smoothing, wanted, _NAME, autocast
    )
    return _by_input(gradients, needs)


def _each(run: Callable[..., tuple[_T, ...]], *arguments: Any) -> _T:
    """The rows' losses alone. `run` is the kernel or its decomposition, as it is for `_summed`."""
    x, weight, bias, labels, ignored, smoothing, autocast = arguments
    return run(x, weight, bias, labels, None, ignored, smoothing, _NONE, _NAME, autocast)[0]


_each_unfused = partial(_each, _unfused)
# The loss of each row. Their upstream gradients are not known yet, so its rule remakes the logits.
_EACH = Op(
    "linear_cross_entropy_of_rows",
    partial(_each, linear_loss),
    "x weight bias labels",
    "ignored smoothing autocast",
    label=_NAME,
    backward=_each_rule,
    decomposition=_each_unfused,
    can_fail=True,
    dtypes=_DTYPES,
)


def _scaled_in_ops(
    gradient: Tensor,
    g: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int | None,
    smoothing: float,
    which: Wanted,
) -> Tensor:
    if any(each is not None and is_differentiated(each) for each in (x, weight, bias)):
        # No derivative passes through the kernel's gradients, so this one is made again.
        _, gradient = _unfused(x, weight, bias, labels, None, ignored, smoothing, which)
    return gradient * g


# One of the gradients that the forward pass made, times the upstream gradient.
_SCALED = Op(
    "linear_cross_entropy_scaling",
    lambda gradient, g, *_: MULTIPLY.cpu(gradient, g),
    "gradient g x weight bias labels",
    "ignored smoothing which",
    vjp=BY_DECOMPOSITION,
    decomposition=_scaled_in_ops,
    dtypes=_DTYPES,  # its kernel does not read x at all
    overwrites=True,
)


def _sum_rule(
    needs: Sequence[bool],
    g: Sequence[Tensor],
    out: tuple[Tensor, ...],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int | None,
    smoothing: float,
    wanted: Wanted,
    autocast: bool,
) -> list[Tensor | None]:
    problem = x, weight, bias, labels, ignored, smoothing
    made = _by_input(out[1:], (*wanted, False))
    if any(need and gradient is None for need, gradient in zip(needs, made, strict=True)):
        # The op was traced without a tape, and is now replayed under one.
        return _each_rule(needs, BROADCAST(g[0], labels.shape), *problem, autocast)
    return [
        _SCALED(gradient, g[0], *problem, (at == 0, at == 1, at == 2)) if needs[at] else None
        for at, gradient in enumerate(made)
    ]


def _summed(
    run: Callable[..., tuple[_T, ...]], add_up: Callable[..., _T], *arguments: Any
) -> tuple[_T, ...]:
    x, weight, bias, labels, ignored, smoothing, wanted, autocast = arguments
    losses, *made = run(x, weight, bias, labels, None, ignored, smoothing, wanted, _NAME, autocast)
    return add_up(losses, (0,), False), *made


# The sum of the losses, and then its wanted gradients, which only its own rule may use.
_SUM = Op(
    _NAME,
    partial(_summed, linear_loss, total),
    "x weight bias labels",
    "ignored smoothing wanted autocast",
    backward=in_place(_sum_rule),
    decomposition=partial(_summed, _unfused, sum),
    can_fail=True,
    dtypes=_DTYPES,
)


def _promoted(x: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """A bfloat16 weight is too large to be copied for the sake of a float32 x."""
    if isinstance(x, Tensor) and isinstance(weight, Tensor) and is_bfloat16(weight.dtype):
        wide, wide_bias = promote_optional(_NAME, x, bias)
        if x._is_float and wide.dtype == "float32":
            return wide, weight, wide_bias
    x, weight, bias = promote_optional(_NAME, x, weight, bias)
    return x, weight, bias


def _check_shapes(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> None:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"shape {x.shape} does not fit a weight of shape {weight.shape}")
    if weight.shape[0] == 0:
        raise ValueError(f"a weight of shape {weight.shape} has no classes")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"a bias of shape {bias.shape} does not fit a weight of shape {weight.shape}"
        )
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if labels.shape != x.shape[:-1]:
        raise ValueError(f"labels of shape {labels.shape} do not fit x of shape {x.shape}")


@named
def linear_cross_entropy(
    x: TensorLike,
    weight: TensorLike,
    labels: TensorLike,
    bias: TensorLike | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`softmax_cross_entropy(linear(x, weight, bias), labels)`, without holding all the logits.

    Labels are integers. Rows labelled `ignore_index` count for nothing and cost nothing. For a mean
    or a sum, the gradients that a tape could ask for are made in the same pass.
    """
    ignored, smoothing = loss_options(ignore_index, label_smoothing)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if weight is None:
        raise TypeError("the weight is None")
    x, weight, bias = _promoted(x, weight, bias)
    labels = as_tensor(_NAME, labels)
    _check_shapes(x, weight, bias, labels)
    dtype, flat = x.dtype, RESHAPE(labels, (labels.size,))
    autocast = may_round(x)
    if x.device is not CPU:  # where the dispatch would round the sum before it is divided
        x, autocast = widened(x), autocast or is_bfloat16(dtype)
    problem = RESHAPE(x, (labels.size, x.shape[-1])), weight, bias, flat, ignored, smoothing
    fuses = weight.shape[0] >= FEWEST_CLASSES and x.size > 0
    if reduction == "none":
        losses: Tensor = (_EACH if fuses else _each_unfused)(*problem, autocast)
        return narrowed(RESHAPE(losses, labels.shape), dtype)
    if fuses:
        wanted = tuple([each is not None and is_differentiated(each) for each in problem[:3]])
        loss: Tensor = _SUM(*problem, wanted, autocast)[0]
    else:
        loss = sum(_each_unfused(*problem, autocast))
    if reduction == "mean" and ignored is None:
        loss = loss / max(labels.size, 1)
    elif reduction == "mean":
        loss = div_no_nan(loss, sum(flat.astype("int64") != ignored).astype(loss.dtype))
    return narrowed(loss, dtype)
