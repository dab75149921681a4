"""Transforms, which rewrite a function's ops before the tapes around them see any."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

from ..kernels.arrays.planning import on_device
from .context import changed, context
from .device import CPU, Device
from .dispatch import Op, apply, is_differentiated, note_assignment, record
from .ragged import code_of
from .tensor import Tensor, Transformed, Variable, array_of, wrap
from .typing import Attributes, DType, Inputs, Results, Sizes


def described(shape: Sizes, dtype: DType, device: Device) -> Tensor:
    """A tensor without values, which gives a `Transformed` its shape and dtype."""
    if device is CPU and type(sum(shape)) is not int:  # an export has left a size free
        shape = tuple(map(code_of, shape))
    return wrap(on_device(None if device is CPU else device, None, shape, dtype))


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def active_transforms() -> Iterator[Transform]:
    """From the innermost to the outermost."""
    transform = context().transform
    while transform is not None:
        yield transform
        transform = transform._outside["transform"]


class CustomRule(NamedTuple):
    """A user's gradient, as `backward(upstream, outputs, inputs)`, for the first inputs.

    Any others are those that the function only captured, and they must need no gradient.
    """

    name: str
    backward: Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Sequence[Tensor | None]]
    count_given: int
    sees_none: bool = False  # it can tell an output that was not used
    is_staged: bool = False  # it is a graph, and none of the user's Python


class TakesFlags(partial[Any]):
    """A `backward` whose gradients may have flags, as in `autodiff/element_flags.py`."""


def attach(
    rule: CustomRule, inputs: Inputs, outputs: tuple[Tensor, ...], reads: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """Give the rule to outputs that have no gradient yet. It `reads` some tensors, if not all."""

    def backward(needs: list[bool], g: Any, abstract_out: Any, abstract_inputs: Any) -> list[Any]:
        if any(needs[rule.count_given :]):
            raise ValueError(
                f"{rule.name}: a gradient is wanted for a tensor or Variable that it only "
                "captured; pass that as a positional argument, and return its gradient too"
            )
        found = rule.backward(g, abstract_out, abstract_inputs[: rule.count_given])
        return [*found, *[None] * (len(needs) - rule.count_given)]

    if (transform := context().transform) is not None:
        outputs = transform.attach(rule, inputs, outputs, reads)
    op = Op(rule.name, None, "*inputs", "takes_flags", backward=backward)
    record(op, inputs, (isinstance(rule.backward, TakesFlags),), outputs)
    return outputs


class Transform:
    """Rewrites ops before the tapes that were recording when it became active see them.

    Inside `active()`, an op that is given a `Transformed` tensor goes to `rewrite`, and those tapes
    record the ops that it runs instead. A tape that starts inside sees the ops as they were called.
    So a transform composes with differentiation in either order, and with other transforms.
    """

    _outside: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed)

    @contextmanager
    def active(self) -> Iterator[Self]:
        state, earlier = context(), self._outside
        try:
            self._outside = {"transform": state.transform, "recorders": state.recorders}
            with changed(transform=self, recorders=()):
                yield self
        finally:
            self._outside = earlier

    def outside(self) -> changed:
        """A block whose ops the tapes and transforms around this one see."""
        return changed(**self._outside)

    def owns(self, tensor: Tensor | None) -> bool:
        """Whether the tensor is this transform's, and not that of one around it."""
        return isinstance(tensor, Transformed) and getattr(tensor, "transform", None) is self

    def takes(self, op: Op, inputs: Inputs) -> bool:
        return any(map(self.owns, inputs))

    def rewrite(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        """Compute the op with other ops, on the values behind its transformed inputs."""
        raise NotImplementedError

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        for tensor in inputs:
            if tensor is not None:  # a tape outside may want it, or the rewritten ops twice
                array_of(tensor).donated = False
        with self.outside():
            if self.takes(op, inputs):
                return self.rewrite(op, inputs, attrs)
            results: Results = apply(op, inputs, attrs)
            return results

    def attach(
        self, rule: CustomRule, inputs: Inputs, outputs: tuple[Tensor, ...], reads: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Give the rule to the tapes outside. The results replace the outputs."""
        with self.outside():
            return attach(rule, inputs, outputs, reads)

    def differentiates(self, tensor: Tensor) -> bool:
        """Whether an enclosing tape or transform differentiates through the tensor."""
        with self.outside():
            return is_differentiated(tensor)

    def assigning(self, variable: Variable) -> None:
        """Called before a Variable changes."""
        with self.outside():
            note_assignment(variable)
