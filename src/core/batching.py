"""What an op's rule for `vmap` works with, and the rules that many ops share.

The `batch` of an op's record is called as `rule(batch, op, inputs, attributes by name)`. An input
that the batch `owns` has the shape of one example, and its `value` holds them all along a first
axis. The rule returns the results with that first axis too, or NotImplemented for operands that it
does not cover. An op with no rule is decomposed, or else run once for each example.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .dispatch import Op

Attrs = dict[str, Any]


class Batch(Protocol):
    """The part of `autodiff.batching.Batching` that rules use."""

    size: int

    def owns(self, tensor: Any) -> bool: ...
    def whole(self, x: Any) -> Any: ...
    def aligned(self, x: Any, rank: int) -> Any: ...
    def active(self) -> AbstractContextManager[Any]: ...
    def loop_over_examples(self, op: Op, inputs: Any, attrs: Attrs) -> Any: ...


BatchRule = Callable[[Batch, "Op", Any, Attrs], Any]


def by_broadcasting(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """For an op that broadcasts its operands' leading axes. Every formula has this rule."""
    rank = max(x.ndim for x in inputs if x is not None)
    return op(*(batch.aligned(x, rank) for x in inputs), **attrs)


def with_leading_axis(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """Every operand gets the batch axis, and the attributes `axis` and `axes` move up by one."""
    shifted = {"axis": attrs["axis"] + 1} if "axis" in attrs else {}
    if "axes" in attrs:
        shifted["axes"] = tuple(axis + 1 for axis in attrs["axes"])
    return op(*map(batch.whole, inputs), **attrs | shifted)


def by_rows(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """For an op on the last axis of its first operand, if the examples share the other operands."""
    x, *parameters = inputs
    return NotImplemented if any(map(batch.owns, parameters)) else op(x.value, *parameters, **attrs)


def one_by_one(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """For an op that is better run once for each example than decomposed."""
    return batch.loop_over_examples(op, inputs, attrs)


def merging_batches(count: int, otherwise: BatchRule | None = None) -> BatchRule:
    """The first `count` operands have a batch axis of their own, which vmap's is merged into.

    `otherwise` is the rule for when the other operands differ among the examples.
    """

    def rule(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
        if any(map(batch.owns, inputs[count:])):
            return otherwise(batch, op, inputs, attrs) if otherwise else NotImplemented
        own = inputs[0].shape[0]
        merged = [
            x if x is None else batch.whole(x).reshape((batch.size * own, *x.shape[1:]))
            for x in inputs[:count]
        ]
        if "shape" in attrs:
            attrs = attrs | {"shape": (batch.size * own, *attrs["shape"][1:])}
        made: Any = op(*merged, *inputs[count:], **attrs)
        if isinstance(made, tuple):
            return tuple(y.reshape((batch.size, own, *y.shape[1:])) for y in made)
        return made.reshape((batch.size, own, *made.shape[1:]))

    return rule
