"""The rules for padding. Its widths come in pairs, from the last axis backwards."""

import functools

from .... import ops
from ....core.tensor import Tensor
from ....ops.arguments import along
from ..aten_rules import require, rule


def _pairs(x: Tensor, widths: list[int]) -> list[tuple[int, int]]:
    """One for each axis."""
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs


@rule("constant_pad_nd", takes="any")
def _with_constant(x: Tensor, widths: list[int], value: float) -> Tensor:
    """A negative width crops."""
    if min(widths, default=0) < 0:
        sizes = zip(_pairs(x, widths), x.shape, strict=True)
        ends = [(max(-before, 0), size + min(after, 0)) for (before, after), size in sizes]
        require(all(start <= stop for start, stop in ends), "cropping more than there is")
        x = x[tuple(slice(*pair) for pair in ends)]
    return ops.pad(x, _pairs(x, [max(each, 0) for each in widths]), constant_values=value)


def _margins(mode: str, x: Tensor, axis: int, before: int, after: int) -> list[Tensor]:
    size = x.shape[axis]
    if mode == "replicate":
        edges = (x[along(axis, slice(1))], before), (x[along(axis, slice(-1, None))], after)
        return [ops.repeat(edge, count, axis) for edge, count in edges]
    require(max(before, after) <= size - (mode == "reflect"), "padding that is wider than its axis")
    if mode == "circular":
        return [x[along(axis, part)] for part in (slice(size - before, None), slice(after))]
    parts = slice(1, before + 1), slice(size - 1 - after, size - 1)
    return [ops.flip(x[along(axis, part)], axis) for part in parts]


def _with_own_elements(mode: str, x: Tensor, widths: list[int]) -> Tensor:
    require(x.size and x.ndim - len(widths) // 2 in (1, 2), "this shape")
    require(min(widths) >= 0 and len(widths) <= 6, "these widths")
    require(x.dtype != "bool", "booleans here")
    for axis, (before, after) in enumerate(_pairs(x, widths)):
        if before or after:
            first, last = _margins(mode, x, axis, before, after)
            x = ops.concat([first, x, last], axis)
    return x


for _mode, _name in ("reflect", "reflection"), ("replicate", "replication"):
    rule(f"{_name}_pad1d {_name}_pad2d {_name}_pad3d", takes="any")(
        functools.partial(_with_own_elements, _mode)
    )


@rule("pad", "result", "any")
def _pad(x: Tensor, widths: list[int], mode: str, value: float | None) -> Tensor:
    if mode != "constant":
        return _with_own_elements(mode, x, widths)
    return _with_constant(x, widths, value or 0)
