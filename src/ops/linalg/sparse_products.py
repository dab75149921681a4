"""Products in which indices say what is multiplied: over groups of rows, and over edges."""

from __future__ import annotations

import math

from ...core.context import context
from ...core.dispatch import Op, Partial
from ...core.op import BY_DECOMPOSITION, PASS
from ...core.promotion import as_indices, promote_floats
from ...core.tensor import Tensor, array_of
from ...core.typing import TensorLike
from ...kernels.launchers import sparse as _sparse
from ...kernels.launchers.indexing import REFUSED, SKIPPED
from ..arguments import named
from ..basic import CONCAT, FULL, RESHAPE
from ..math.logic import CHECK_RANGE, where
from ..shape.indexing import GATHER, SCATTER_ADD
from ..shape.manipulation import stack
from ..shape.ranges import positions
from .matrix_products import MATMUL

__all__ = ["grouped_matmul"]

# Of a sparse product. A scatter takes narrower rows, and sums them in float64 if many meet.
NARROWEST_ROW = 8


def _grouped_in_ops(a: Tensor, b: Tensor, ends: Tensor, autocast: bool) -> Tensor:
    """A whole product for each group, with the other groups' rows zeroed."""
    length, starts = a.shape[3 - b.ndim], CONCAT(FULL((1,), 0, ends.dtype), ends, 0)
    sizes = CONCAT(ends, FULL((1,), length, ends.dtype), 0) - starts
    CHECK_RANGE(sizes, 0, math.inf, "grouped_matmul", "a group's size must be zero or more")
    rows = positions(length)[:, None]
    masks = [(starts[at] <= rows) & (rows < ends[at]) for at in range(ends.size)]
    if b.ndim == 2:
        return stack([MATMUL(where(x.mT, a, 0), where(x, b, 0), autocast) for x in masks])
    total = FULL((length, b.shape[2]), 0, a.dtype)
    for at, mask in enumerate(masks):
        total = where(mask, MATMUL(where(mask, a, 0), b[at], autocast), total)
    return total


def _left_rule(g: Tensor, b: Tensor, ends: Tensor, autocast: bool) -> Tensor:
    if b.ndim == 3:
        return GROUPED(g, b.mT, ends, autocast)
    return GROUPED(b, g.mT, ends, autocast).mT


def _right_rule(g: Tensor, a: Tensor, abstract_b: Tensor, ends: Tensor, autocast: bool) -> Tensor:
    if abstract_b.ndim == 2:
        return GROUPED(a.mT, g, ends, autocast)
    if array_of(abstract_b).strides[-2] == 1:  # transposed weights get a gradient in their layout
        return GROUPED(g.mT, a, ends, autocast).mT
    return GROUPED(a.mT, g, ends, autocast)


GROUPED: Op = Op(
    "grouped_matmul",
    _sparse.grouped_product,
    "a b ends",
    "autocast",
    vjp=[_left_rule, _right_rule, None],
    decomposition=_grouped_in_ops,
    can_fail=True,
)


def _sparse_product_in_ops(
    base: Tensor | None,
    x: Tensor,
    targets: Tensor,
    sources: Tensor,
    scales: Tensor | None,
    rows: int,
    name: str,
) -> Tensor:
    picked = GATHER(x, sources, 0, False, SKIPPED, name)
    if scales is not None:
        picked = RESHAPE(picked.reshape(*scales.shape, -1) * scales[..., None], picked.shape)
    return SCATTER_ADD(base, targets, picked, (rows, *x.shape[1:]), 0, False, SKIPPED, name)


def _edge_dots_in_ops(a: Tensor, b: Tensor, a_rows: Tensor, b_rows: Tensor, heads: int) -> Tensor:
    a, b = (GATHER(*end, 0, False, REFUSED, "edge_dots") for end in ((a, a_rows), (b, b_rows)))
    return (a * b).reshape(len(a), heads, -1).sum(-1)


# These two stand in for ops that would store a row for each edge.
SPARSE_PRODUCT: Op = Op(
    "sparse_product",
    _sparse.sparse_product,
    "base x targets sources scales",
    "rows name",
    vjp=[
        PASS,
        lambda g, x_shape, targets, sources, scales, name: Partial(
            SPARSE_PRODUCT, g, sources, targets, scales, x_shape[0], name
        ),
        None,
        None,
        lambda g, x, targets, sources, scales_shape: EDGE_DOTS(
            g, x, targets, sources, scales_shape[1]
        ),
    ],
    decomposition=_sparse_product_in_ops,
    can_fail=True,
    overwrites=True,
)
EDGE_DOTS: Op = Op(
    "edge_dots",
    _sparse.edge_dots,
    "a b a_rows b_rows",
    "heads",
    vjp=BY_DECOMPOSITION,
    decomposition=_edge_dots_in_ops,
    can_fail=True,
)


@named
def grouped_matmul(x: TensorLike, weights: TensorLike, ends: TensorLike) -> Tensor:
    """Multiply each group of a matrix's rows by a matrix of its own, as a mixture of experts does.

    Group `i` is `x[ends[i - 1]:ends[i]] @ weights[i]`, and rows after the last group give zeros.
    `ends` is a tensor, so a trace stays valid when the groups change.
    """
    name = "grouped_matmul"
    (x, weights), ends = promote_floats(name, x, weights), as_indices(name, ends)
    if (x.ndim, ends.ndim) != (2, 1) or weights.shape[:-1] != (ends.size, x.shape[1]):
        raise ValueError(
            "expected shapes (rows, depth), (groups, depth, columns) and (groups,), "
            f"got {x.shape}, {weights.shape} and {ends.shape}"
        )
    if not ends.size:
        raise ValueError("there must be at least one group")
    return GROUPED(x, weights, ends, context().autocast or x.dtype == "bfloat16")
