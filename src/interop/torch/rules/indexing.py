"""The rules for reading and writing by indices, and for sorting."""

from .... import ops
from ....core.tensor import Tensor
from ....kernels.launchers.indexing import REFUSED
from ....ops.shape.indexing import GATHER
from ..aten_rules import require, rule


@rule("index.Tensor", takes="any")
def _index(x: Tensor, keys: list[Tensor | None]) -> Tensor:
    require(all(key is None or key.dtype != "bool" for key in keys), "a mask")
    return x[tuple(slice(None) if key is None else key for key in keys)]


@rule("gather", takes="any")
def _gather(x: Tensor, axis: int, indices: Tensor, sparse: bool) -> Tensor:
    require(not sparse, "a sparse gradient")
    require(x.ndim == indices.ndim > 0, "indices with another number of axes, or none")
    sizes = [None if at == axis % x.ndim else size for at, size in enumerate(indices.shape)]
    return GATHER(x[tuple(map(slice, sizes))], indices, axis % x.ndim, True, REFUSED, "gather")


@rule("index_select", takes="any")
def _index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    require(x.size and x.ndim and indices.ndim <= 1, "these shapes")
    return GATHER(x, indices.reshape(-1), axis % x.ndim, False, REFUSED, "index_select")


@rule("embedding", takes="any")
def _embedding(
    weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    require(not (by_frequency or sparse), "a sparse gradient, or one scaled by frequency")
    return ops.embedding(ids, weight, padding_idx=None if padding < 0 else padding)
