"""outer, tensordot and einsum, as transposes and batched matrix products.

The steps depend only on the subscripts and the shapes, so they are planned once for those.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from operator import itemgetter, mul
from typing import Any, NamedTuple

from ...core.promotion import promote
from ...core.ragged import identity_of
from ...core.tensor import Tensor
from ...core.typing import Shape, Sizes, TensorLike
from ..arguments import distinct_axes, integer, named
from ..basic import BROADCAST, PERMUTE, RESHAPE
from ..math.reductions import sum
from ..precision import rounded_once
from ..remembering import remembered
from ..shape.slicing import SUBSCRIPT
from .matrix_products import matmul

__all__ = ["einsum", "outer", "tensordot"]

_Label = str | int  # a letter, or a number for an axis that has none
_Plan = Callable[[tuple[Tensor, ...]], Tensor]  # computes a tensor from the operands
_MOST_BATCH_AXES = 4
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    """A tensor that is yet to be computed."""

    plan: _Plan
    shape: Sizes
    labels: list[_Label]

    def then(self, op: Callable[[Tensor, Any], Tensor], attribute: object) -> _Plan:
        plan = self.plan
        return lambda operands: op(plan(operands), attribute)

    def shaped(self, op: Callable[[Tensor, Any], Tensor], shape: Sizes) -> _Plan:
        """Reshaped or broadcast, unless it is certain to have that shape."""
        return self.plan if identity_of(shape) == identity_of(self.shape) else self.then(op, shape)

    def ordered(self, axes: Sequence[int]) -> _Labelled:
        axes = tuple(axes)
        plan = self.plan if axes == tuple(range(len(axes))) else self.then(PERMUTE, axes)
        return _Labelled(plan, tuple(self.shape[a] for a in axes), [self.labels[a] for a in axes])

    def merged(self, *groups: list[_Label]) -> _Plan:
        """One axis for each group of labels."""
        sizes = dict(zip(self.labels, self.shape, strict=True))
        shape = tuple(math.prod(sizes[label] for label in group) for group in groups)
        axes = [self.labels.index(label) for group in groups for label in group]
        return self.ordered(axes).shaped(RESHAPE, shape)

    def keeping(self, wanted: set[_Label]) -> _Labelled:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        shape = tuple(size for axis, size in enumerate(self.shape) if axis not in axes)
        kept = [label for label in self.labels if label in wanted]
        return _Labelled(self.then(sum, axes), shape, kept) if axes else self


def _contract(a: _Labelled, b: _Labelled, wanted: set[_Label]) -> _Labelled:
    a, b = a.keeping(wanted | set(b.labels)), b.keeping(wanted | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    sizes = dict(zip(a.labels + b.labels, a.shape + b.shape, strict=True))
    # Merging the batch's axes could take a copy, so they stay apart if there is room for them.
    apart = [[label] for label in batch] if len(batch) <= _MOST_BATCH_AXES else [batch]
    left, right = a.merged(*apart, rows, inner), b.merged(*apart, inner, columns)
    product, labels = matmul if inner else mul, batch + rows + columns
    shape = tuple(sizes[label] for label in labels)
    return _Labelled(lambda xs: RESHAPE(product(left(xs), right(xs)), shape), shape, labels)


@named
def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """The product of each element of `a` with each element of `b`, as a matrix."""
    a, b = promote("outer", a, b)
    return RESHAPE(a, (a.size, 1)) * RESHAPE(b, (b.size,))


@remembered
def _plan_tensordot(a: Sizes, b: Sizes, axes: int | Sequence[Shape]) -> _Plan:
    if not isinstance(axes, tuple | list):
        count = integer("axes", axes, 0)
        axes = list(range(-count, 0)), list(range(count))
    ours, theirs = (distinct_axes("", each, len(x)) for each, x in zip(axes, (a, b), strict=True))
    if [a[axis] for axis in ours] != [b[axis] for axis in theirs]:
        raise ValueError(f"shapes {a} and {b} do not match on axes {axes}")
    labels: list[_Label] = [
        ours[theirs.index(at)] if at in theirs else len(a) + at for at in range(len(b))
    ]
    wanted = set[_Label](range(len(a) + len(b))) - set(ours)
    first = _Labelled(itemgetter(0), a, list(range(len(a))))
    return _contract(first, _Labelled(itemgetter(1), b, labels), wanted).plan


@named
def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[Shape] = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    a, b = promote("tensordot", a, b)
    return _plan_tensordot(a.shape, b.shape, axes)((a, b))


def _labels(term: str, ndim: int | None, spread: int = 0) -> list[_Label] | None:
    """A letter for each axis, or for those under an ellipsis their place from its end."""
    if (match := _TERM.fullmatch(term)) is None:
        raise ValueError(f"{term!r} is not letters with at most one '...'")
    before, dots, after = match.groups()
    count = (spread if dots else 0) if ndim is None else ndim - len(before + after)
    return None if count < 0 or (count and not dots) else [*before, *range(-count, 0), *after]


def _on_diagonals(x: _Labelled) -> _Labelled:
    for label, count in Counter(x.labels).items():
        if count > 1:
            same = [axis for axis, each in enumerate(x.labels) if each == label]
            rest = [axis for axis in range(len(x.labels)) if axis not in same]
            size = x.shape[same[0]]
            if any(x.shape[axis] != size for axis in same):
                raise ValueError(f"the axes {label!r} of shape {x.shape} differ in size")
            x = x.ordered(rest + same)
            kept, labels = x.shape[:-count], [*x.labels[:-count], label]
            shape, step = (*kept, size**count), int(math.fsum(size**n for n in range(count)))
            flat = _Labelled(x.then(RESHAPE, shape), shape, labels)
            x = _Labelled(
                flat.then(SUBSCRIPT, (..., slice(None, None, step))), (*kept, size), labels
            )
    return x


def _parse(subscripts: str, shapes: Sequence[Sizes]) -> tuple[list[_Labelled], list[_Label]]:
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(shapes):
        raise ValueError(f"{subscripts!r} names {len(terms)} operands, not {len(shapes)}")
    operands, uses = [], Counter[_Label]()
    for place, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        if (labels := _labels(term, len(shape))) is None:
            raise ValueError(f"{term!r} does not fit shape {shape}")
        uses.update(labels)
        operands.append(_on_diagonals(_Labelled(itemgetter(place), shape, labels)))
    spread = len([label for label in uses if isinstance(label, int)])
    if not arrow:
        result = "..." + "".join(sorted(x for x in uses if isinstance(x, str) and uses[x] == 1))
    output = _labels(result, None, spread) or []
    for label in output:
        if label not in uses or output.count(label) > 1:
            raise ValueError(f"the output's {label!r} is repeated, or is in no operand")
    return operands, output


@remembered
def _plan_einsum(subscripts: str, shapes: Sequence[Sizes]) -> _Plan:
    parsed, output = _parse(subscripts, shapes)
    sizes: dict[_Label, int] = {}
    for x in parsed:
        for label, size in zip(x.labels, x.shape, strict=True):
            if 1 not in (size, sizes.get(label, 1)) and size != sizes[label]:
                raise ValueError(f"{label!r} has sizes {sizes[label]} and {size}")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    left = []
    for x in parsed:
        shape = tuple(sizes[label] for label in x.labels)
        left.append(_Labelled(x.shaped(BROADCAST, shape), shape, x.labels))

    def wanted_after(pair: tuple[int, int]) -> set[_Label]:
        others = {label for at, each in enumerate(left) if at not in pair for label in each.labels}
        return (others | set(output)) & {label for at in pair for label in left[at].labels}

    while len(left) > 1:
        pairs = combinations(range(len(left)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(sizes[a] for a in wanted_after(pair)))
        left[i] = _contract(left[i], left[j], wanted_after((i, j)))
        del left[j]
    result = left[0].keeping(set(output))
    return result.then(PERMUTE, tuple(map(result.labels.index, output)))  # never the operand itself


@named
@rounded_once
def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """Einstein summation, as `numpy.einsum`. The pair with the smallest result goes first."""
    if not isinstance(subscripts, str):
        raise TypeError(f"the subscripts must be a string, not {type(subscripts).__name__}")
    tensors = promote("einsum", *operands)
    return _plan_einsum(subscripts, [x.shape for x in tensors])(tensors)
