"""outer, tensordot and einsum, as transposes and batched matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from ...core.promotion import promote
from ...core.tensor import Tensor
from ...core.typing import Shape, TensorLike
from ..arguments import distinct_axes, integer, named
from ..basic import BROADCAST, PERMUTE, RESHAPE
from ..math.reductions import sum
from ..precision import rounded_once
from .matrix_products import matmul

__all__ = ["einsum", "outer", "tensordot"]

_Label = str | int  # a letter, or a number for an axis that has none
_MOST_BATCH_AXES = 4
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: list[_Label]

    def merged(self, *groups: list[_Label]) -> Tensor:
        """One axis for each group of labels."""
        sizes = dict(zip(self.labels, self.tensor.shape, strict=True))
        shape = tuple(math.prod(sizes[label] for label in group) for group in groups)
        return RESHAPE(self.ordered([label for group in groups for label in group]), shape)

    def ordered(self, labels: list[_Label]) -> Tensor:
        return PERMUTE(self.tensor, tuple(map(self.labels.index, labels)))

    def keeping(self, wanted: set[_Label]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        kept = [label for label in self.labels if label in wanted]
        return _Labelled(sum(self.tensor, axes), kept) if axes else self


def _contract(a: _Labelled, b: _Labelled, wanted: set[_Label]) -> _Labelled:
    a, b = a.keeping(wanted | set(b.labels)), b.keeping(wanted | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    sizes = dict(zip(a.labels + b.labels, a.tensor.shape + b.tensor.shape, strict=True))
    # Merging the batch's axes could take a copy, so they stay apart if there is room for them.
    apart = [[label] for label in batch] if len(batch) <= _MOST_BATCH_AXES else [batch]
    left, right = a.merged(*apart, rows, inner), b.merged(*apart, inner, columns)
    product, labels = matmul(left, right) if inner else left * right, batch + rows + columns
    return _Labelled(RESHAPE(product, tuple(sizes[label] for label in labels)), labels)


@named
def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """The product of each element of `a` with each element of `b`, as a matrix."""
    a, b = promote("outer", a, b)
    return RESHAPE(a, (a.size, 1)) * RESHAPE(b, (b.size,))


@named
def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[Shape] = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    a, b = promote("tensordot", a, b)
    if not isinstance(axes, tuple | list):
        count = integer("axes", axes, 0)
        axes = list(range(-count, 0)), list(range(count))
    ours, theirs = (distinct_axes("", each, x.ndim) for each, x in zip(axes, (a, b), strict=True))
    if [a.shape[axis] for axis in ours] != [b.shape[axis] for axis in theirs]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match on axes {axes}")
    labels: list[_Label] = [
        ours[theirs.index(at)] if at in theirs else a.ndim + at for at in range(b.ndim)
    ]
    wanted = set[_Label](range(a.ndim + b.ndim)) - set(ours)
    return _contract(_Labelled(a, list(range(a.ndim))), _Labelled(b, labels), wanted).tensor


def _labels(term: str, ndim: int | None, spread: int = 0) -> list[_Label] | None:
    """A letter for each axis, or for those under an ellipsis their place from its end."""
    if (match := _TERM.fullmatch(term)) is None:
        raise ValueError(f"{term!r} is not letters with at most one '...'")
    before, dots, after = match.groups()
    count = (spread if dots else 0) if ndim is None else ndim - len(before + after)
    return None if count < 0 or (count and not dots) else [*before, *range(-count, 0), *after]


def _on_diagonals(tensor: Tensor, labels: list[_Label]) -> _Labelled:
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, each in enumerate(labels) if each == label]
            rest = [axis for axis in range(len(labels)) if axis not in same]
            size, kept = tensor.shape[same[0]], [tensor.shape[axis] for axis in rest]
            if any(tensor.shape[axis] != size for axis in same):
                raise ValueError(f"the axes {label!r} of shape {tensor.shape} differ in size")
            flat = RESHAPE(PERMUTE(tensor, (*rest, *same)), (*kept, size**count))
            tensor = flat[..., :: int(math.fsum(size**power for power in range(count)))]
            labels = [*(labels[axis] for axis in rest), label]
    return _Labelled(tensor, labels)


def _parse(subscripts: str, tensors: tuple[Tensor, ...]) -> tuple[list[_Labelled], list[_Label]]:
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(tensors):
        raise ValueError(f"{subscripts!r} names {len(terms)} operands, not {len(tensors)}")
    operands, uses = [], Counter[_Label]()
    for term, tensor in zip(terms, tensors, strict=True):
        if (labels := _labels(term, tensor.ndim)) is None:
            raise ValueError(f"{term!r} does not fit shape {tensor.shape}")
        uses.update(labels)
        operands.append(_on_diagonals(tensor, labels))
    spread = len([label for label in uses if isinstance(label, int)])
    if not arrow:
        result = "..." + "".join(sorted(x for x in uses if isinstance(x, str) and uses[x] == 1))
    output = _labels(result, None, spread) or []
    for label in output:
        if label not in uses or output.count(label) > 1:
            raise ValueError(f"the output's {label!r} is repeated, or is in no operand")
    return operands, output


@named
@rounded_once
def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """Einstein summation, as `numpy.einsum`. The pair with the smallest result goes first."""
    if not isinstance(subscripts, str):
        raise TypeError(f"the subscripts must be a string, not {type(subscripts).__name__}")
    parsed, output = _parse(subscripts, promote("einsum", *operands))
    sizes: dict[_Label, int] = {}
    for tensor, labels in parsed:
        for label, size in zip(labels, tensor.shape, strict=True):
            if 1 not in (size, sizes.get(label, 1)) and size != sizes[label]:
                raise ValueError(f"{label!r} has sizes {sizes[label]} and {size}")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    left = [
        _Labelled(BROADCAST(x, tuple(sizes[a] for a in labels)), labels) for x, labels in parsed
    ]

    def wanted_after(pair: tuple[int, int]) -> set[_Label]:
        others = {label for at, each in enumerate(left) if at not in pair for label in each.labels}
        return (others | set(output)) & {label for at in pair for label in left[at].labels}

    while len(left) > 1:
        pairs = combinations(range(len(left)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(sizes[a] for a in wanted_after(pair)))
        left[i] = _contract(left[i], left[j], wanted_after((i, j)))
        del left[j]
    return left[0].keeping(set(output)).ordered(output)
