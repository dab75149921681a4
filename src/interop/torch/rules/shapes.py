"""The rules that move elements about: views, joins, splits and diagonals."""

import math

from .... import ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ....ops.arguments import along, distinct_axes
from ....ops.shape.diagonals import diagonal_of
from ..aten_rules import RULES, require, rule

rule("view reshape _unsafe_view", takes="any")(ops.reshape)
rule("permute", takes="any")(ops.permute_dims)
rule("transpose.int", takes="any")(ops.swapaxes)
rule("t", takes="any")(ops.permute_dims)
rule("unsqueeze", takes="any")(ops.expand_dims)
rule("squeeze", takes="any")(ops.squeeze)
rule("squeeze.dim", takes="any")(lambda x, axis: ops.squeeze(x, axis) if x.shape[axis] == 1 else +x)
rule("expand_as", takes="any")(lambda x, other: ops.broadcast_to(x, other.shape))
rule("repeat", takes="any")(ops.tile)
rule("repeat_interleave.self_int", takes="any")(
    lambda x, count, axis, _: ops.repeat(x, count, axis)
)
rule("stack", "result", "any")(ops.stack)
rule("unbind.int", takes="any")(ops.unstack)
rule("tril", takes="any")(ops.tril)
rule("triu", takes="any")(ops.triu)
rule("select.int", takes="any")(lambda x, axis, index: x[along(axis % x.ndim, index)])
rule("flip", takes="any")(lambda x, axes: ops.flip(x, tuple(axes)))


@rule("cat", "result", "any")
def _cat(tensors: list[Tensor], axis: int) -> Tensor:
    """PyTorch passes over an empty vector, whatever the others' shape, but for its gradient."""
    shape = list(next((x.shape for x in tensors if x.shape != (0,)), (0,)))
    shape[axis] = 0
    kept = [x for x in tensors if x.shape != (0,) or is_differentiated(x)] or tensors
    return ops.concat([x.reshape(shape) if x.shape == (0,) else x for x in kept], axis)


@rule("slice.Tensor", takes="any")
def _slice(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return x[along(axis % x.ndim, slice(start, stop, step))]


@rule("expand", takes="any")
def _expand(x: Tensor, sizes: list[int], implicit: bool) -> Tensor:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return ops.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


@rule("flatten.using_ints", takes="any")
def _flatten(x: Tensor, first: int, last: int) -> Tensor:
    first, end = first % max(x.ndim, 1), last % max(x.ndim, 1) + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])


@rule("split.Tensor unsafe_split.Tensor", takes="any")
def _split(x: Tensor, size: int, axis: int) -> list[Tensor]:
    return ops.split(x, list(range(size, x.shape[axis], size)), axis)


@rule("split_with_sizes unsafe_split_with_sizes", takes="any")
def _split_with_sizes(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    return ops.split(x, [sum(sizes[:count]) for count in range(1, len(sizes))], axis)


@rule("roll", takes="any")
def _roll(x: Tensor, shifts: list[int], axes: list[int]) -> Tensor:
    require(len(shifts) == max(len(axes), 1), "shifts that do not match the axes")
    return ops.roll(x, tuple(shifts), tuple(axes)) if axes else ops.roll(x, shifts[0])


@rule("squeeze.dims", takes="any")
def _squeeze(x: Tensor, axes: list[int]) -> Tensor:
    named = distinct_axes("squeeze", tuple(axes), x.ndim)
    return ops.squeeze(x, tuple(axis for axis in named if x.shape[axis] == 1))


@rule("rot90", takes="any")
def _rotate(x: Tensor, turns: int, axes: list[int]) -> Tensor:
    first, second = distinct_axes("rot90", tuple(axes), x.ndim)
    flipped = ops.flip(x, ((), (second,), (first, second), (first,))[turns % 4])
    return ops.swapaxes(flipped, first, second) if turns % 2 else flipped


@rule("unfold", takes="any")
def _patches(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    require(size == step, "windows that overlap or leave gaps")
    axis, count = axis % x.ndim, x.shape[axis] // size
    whole = x[along(axis, slice(count * size))]
    return ops.moveaxis(
        whole.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis + 1, -1
    )


@rule("diagonal", takes="any")
def _diagonal(x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    return diagonal_of(ops.moveaxis(x, (rows, columns), (-2, -1)), offset)


@rule("diag_embed", takes="any")
def _on_diagonal(x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    row = ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(max(offset, 0), max(-offset, 0))])
    matrices = ops.where(ops.eye(row.shape[-1], k=offset, dtype=bool), row[..., None, :], False)
    return ops.moveaxis(matrices, (-2, -1), (rows, columns))


@rule("block_diag", "result", "any")
def _block_diag(tensors: list[Tensor]) -> Tensor:
    blocks = list(map(ops.atleast_2d, tensors))
    require(all(x.ndim == 2 for x in blocks), "blocks of more than two axes")
    widths = [x.shape[1] for x in blocks]
    margins = [(sum(widths[:at]), sum(widths[at + 1 :])) for at in range(len(blocks))]
    return ops.concat([ops.pad(x, [(0, 0), pair]) for x, pair in zip(blocks, margins, strict=True)])


# Each view has a twin that copies, such as `permute_copy`. On hotgrad they are the same.
for _view in (
    "diagonal expand permute select.int slice.Tensor split.Tensor split_with_sizes squeeze "
    "squeeze.dim squeeze.dims t transpose.int unbind.int unfold unsqueeze view"
).split():
    _name, _dot, _overload = _view.partition(".")
    RULES[f"{_name}_copy{_dot}{_overload}"] = RULES[_view]
