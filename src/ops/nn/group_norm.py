"""Group normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.promotion import promote_optional
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.launchers import group_norm as _group_norm
from ..arguments import integer, named
from ..basic import RESHAPE
from ..math.reductions import sum
from ..shape.creation import zeros
from .normalization import LAYER_NORM, affine, check_vectors, column, rows_grad

__all__ = ["group_norm"]


def _as_rows(x: Tensor, groups: int) -> Tensor:
    return RESHAPE(x, (x.shape[0], groups, x.size // (x.shape[0] * groups)))


def _units(x: Tensor, groups: int, eps: float) -> Tensor:
    return RESHAPE(LAYER_NORM(_as_rows(x, groups), None, None, True, eps), x.shape)


def _in_ops(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    """The moments are left as zeros, since only the backward kernel reads them."""
    out = affine(_units(x, groups, eps), column(weight, x), column(bias, x))
    return out, zeros((x.shape[0], groups, 3), x.dtype, device=x.device)


def _gradients_in_ops(
    g: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    upstream, axes = affine(g, column(weight, x), None), (0, *range(2, x.ndim))
    by_rows = rows_grad(_as_rows(upstream, groups), _as_rows(x, groups), None, True, eps)[0]
    return RESHAPE(by_rows, x.shape), sum(g * _units(x, groups, eps), axes), sum(g, axes)


def _rule(
    g: Sequence[Tensor],
    out: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    groups: int,
    eps: float,
) -> list[Tensor]:
    return list(_GROUP_NORM_GRAD(g[0], x, out[1], weight, groups, eps))


_GROUP_NORM_GRAD = Op(
    "group_norm_grad",
    _group_norm.group_norm_grad,
    "g x moments weight",
    "groups eps",
    vjp=BY_DECOMPOSITION,
    decomposition=_gradients_in_ops,
)
# It gives the result, and the moments of each group.
_GROUP_NORM = Op(
    "group_norm",
    _group_norm.group_norm,
    "x weight bias",
    "groups eps",
    backward=_rule,
    decomposition=_in_ops,
)


@named
def group_norm(
    x: TensorLike,
    groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give each sample's `groups` runs of channels (axis 1) mean 0 and variance 1.

    Each channel is then scaled by its weight, and shifted by its bias.
    """
    x, weight, bias = promote_optional("group_norm", x, weight, bias)
    eps, groups = check_vectors(x, 1, eps, weight=weight, bias=bias), integer("groups", groups, 1)
    if x.shape[1] % groups:
        raise ValueError(f"{groups} groups do not divide the channels of shape {x.shape}")
    if not x.size:
        return affine(+x, column(weight, x), column(bias, x))
    return _GROUP_NORM(x, weight, bias, groups, eps)[0]
