"""outer, tensordot and einsum, as transposes and batched matrix products."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from itertools import combinations
from typing import NamedTuple

from ...core.promotion import promote
from ...core.tensor import Tensor
from ...core.typing import Axes, Shape, TensorLike
from ..arguments import distinct_axes, integer, named
from ..basic import BROADCAST, PERMUTE, RESHAPE
from ..math.reductions import sum
from ..precision import rounded_once
from .matrix_products import matmul

__all__ = ["einsum", "outer", "tensordot"]

_Label = str | int  # a letter, or a number for an axis that has none
_Labels = tuple[_Label, ...]
_MOST_BATCH_AXES = 4
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: _Labels

    def keeping(self, wanted: Container[_Label]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        if not axes:
            return self
        return _Labelled(sum(self.tensor, axes), tuple(x for x in self.labels if x in wanted))


class _Product(NamedTuple):
    """How two operands become (batch, rows, inner) and (batch, inner, columns)."""

    left_order: Axes
    right_order: Axes
    batch: int  # the number of such axes
    inner: int
    labels: _Labels  # of the result


@functools.lru_cache(maxsize=1024)
def _product_of(a: _Labels, b: _Labels, wanted: frozenset[_Label]) -> _Product:
    batch = [label for label in a if label in b and label in wanted]
    inner = [label for label in a if label not in wanted]
    rows = [label for label in a if label not in b]
    columns = [label for label in b if label not in a]
    orders = tuple(map(a.index, batch + rows + inner)), tuple(map(b.index, batch + inner + columns))
    return _Product(*orders, len(batch), len(inner), (*batch, *rows, *columns))


def _contract(a: _Labelled, b: _Labelled, wanted: frozenset[_Label]) -> _Labelled:
    a, b = a.keeping(wanted.union(b.labels)), b.keeping(wanted.union(a.labels))
    plan = _product_of(a.labels, b.labels, wanted)
    left, right = PERMUTE(a.tensor, plan.left_order), PERMUTE(b.tensor, plan.right_order)
    batch, rows = left.shape[: plan.batch], left.shape[plan.batch : left.ndim - plan.inner]
    depth = math.prod(left.shape[left.ndim - plan.inner :])
    columns = right.shape[plan.batch + plan.inner :]
    # Merging the batch's axes could take a copy, so they stay apart if there is room for them.
    apart = batch if len(batch) <= _MOST_BATCH_AXES else (math.prod(batch),)
    left = RESHAPE(left, (*apart, math.prod(rows), depth))
    right = RESHAPE(right, (*apart, depth, math.prod(columns)))
    product = matmul(left, right) if plan.inner else left * right
    return _Labelled(RESHAPE(product, batch + rows + columns), plan.labels)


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
    labels = [ours[theirs.index(at)] if at in theirs else a.ndim + at for at in range(b.ndim)]
    wanted: frozenset[_Label] = frozenset(range(a.ndim + b.ndim)).difference(ours)
    return _contract(_Labelled(a, tuple(range(a.ndim))), _Labelled(b, tuple(labels)), wanted).tensor


@functools.lru_cache(maxsize=1024)
def _labels(term: str, ndim: int | None, spread: int = 0) -> _Labels | None:
    """A letter for each axis, or for those under an ellipsis their place from its end."""
    if (match := _TERM.fullmatch(term)) is None:
        raise ValueError(f"{term!r} is not letters with at most one '...'")
    before, dots, after = match.groups()
    count = (spread if dots else 0) if ndim is None else ndim - len(before + after)
    return None if count < 0 or (count and not dots) else (*before, *range(-count, 0), *after)


def _on_diagonals(tensor: Tensor, labels: _Labels) -> _Labelled:
    if len(set(labels)) == len(labels):
        return _Labelled(tensor, labels)
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, each in enumerate(labels) if each == label]
            rest = [axis for axis in range(len(labels)) if axis not in same]
            size, kept = tensor.shape[same[0]], [tensor.shape[axis] for axis in rest]
            if any(tensor.shape[axis] != size for axis in same):
                raise ValueError(f"the axes {label!r} of shape {tensor.shape} differ in size")
            flat = RESHAPE(PERMUTE(tensor, (*rest, *same)), (*kept, size**count))
            tensor = flat[..., :: int(math.fsum(size**power for power in range(count)))]
            labels = (*(labels[axis] for axis in rest), label)
    return _Labelled(tensor, labels)


@functools.lru_cache(maxsize=1024)
def _output_labels(result: str | None, terms: tuple[_Labels, ...]) -> _Labels:
    uses = Counter(label for labels in terms for label in labels)
    spread = len([label for label in uses if isinstance(label, int)])
    if result is None:
        result = "..." + "".join(sorted(x for x in uses if isinstance(x, str) and uses[x] == 1))
    output = _labels(result, None, spread) or ()
    for label in output:
        if label not in uses or output.count(label) > 1:
            raise ValueError(f"the output's {label!r} is repeated, or is in no operand")
    return output


def _parse(subscripts: str, tensors: tuple[Tensor, ...]) -> tuple[list[_Labelled], _Labels]:
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(tensors):
        raise ValueError(f"{subscripts!r} names {len(terms)} operands, not {len(tensors)}")
    operands, labelled = [], []
    for term, tensor in zip(terms, tensors, strict=True):
        if (labels := _labels(term, tensor.ndim)) is None:
            raise ValueError(f"{term!r} does not fit shape {tensor.shape}")
        labelled.append(labels)
        operands.append(_on_diagonals(tensor, labels))
    return operands, _output_labels(result if arrow else None, tuple(labelled))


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
        _Labelled(BROADCAST(x, tuple([sizes[a] for a in labels])), labels) for x, labels in parsed
    ]

    def wanted_after(pair: tuple[int, int]) -> frozenset[_Label]:
        others = {label for at, each in enumerate(left) if at not in pair for label in each.labels}
        return frozenset(left[pair[0]].labels + left[pair[1]].labels) & others.union(output)

    while len(left) > 2:
        pairs = combinations(range(len(left)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(sizes[a] for a in wanted_after(pair)))
        left[i] = _contract(left[i], left[j], wanted_after((i, j)))
        del left[j]
    last = _contract(left[0], left[1], frozenset(output)) if len(left) == 2 else left[0]
    tensor, labels = last.keeping(output)
    return PERMUTE(tensor, tuple(map(labels.index, output)))
