"""scan, cond and while_loop, on nested structures."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..autodiff.transforms import TensorTree
from ..core.dispatch import IDENTITY, moved
from ..core.promotion import as_tensor, convert
from ..core.structure import flatten, flatten_like
from ..core.tensor import Tensor
from ..core.typing import Structure, TensorLike
from ..ops.arguments import integer
from .branches import branch
from .loop_info import WHILE
from .loops import loop
from .staging import Staging


class _Tree(TensorTree):
    @property
    def has_numbers(self) -> bool:
        return any(type(leaf) in (int, float) for leaf in self._leaves)

    def take_dtypes(self, other: _Tree) -> None:
        """Give Python's numbers the dtypes of the floats at their places in another tree."""
        leaves = [x for x in self._leaves if x is not None]
        for at, (leaf, like) in enumerate(zip(leaves, other.tensors, strict=False)):
            if type(leaf) in (int, float) and like._is_float:
                self.tensors[at] = convert(self._name, leaf, like.dtype)

    def matching(self, tree: Structure, what: str) -> list[Tensor]:
        """The tensors of a tree like this one. A Python number takes the dtype of its place."""
        leaves = flatten_like(self._name, self._structure, tree, what)
        same_gaps = [x is None for x in leaves] == [x is None for x in self._leaves]
        if not same_gaps or len(flatten(self._name, tree)[0]) != len(leaves):
            raise ValueError(f"{self._name}: the structure of {what} does not match")
        found = []
        for leaf, like in zip([x for x in leaves if x is not None], self.tensors, strict=True):
            is_weak = type(leaf) in (int, float) and like._is_float
            tensor = convert(self._name, leaf, like.dtype if is_weak else None)
            if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                raise TypeError(
                    f"{self._name}: {what} has {tensor.dtype} of shape {tensor.shape}, "
                    f"where {like.dtype} of shape {like.shape} is needed"
                )
            found.append(moved(tensor, like.device))
        return found


def _predicate(name: str, value: TensorLike) -> Tensor:
    predicate = as_tensor(name, value)
    if predicate.shape or predicate.dtype != bool:
        given = f"{predicate.dtype} of shape {predicate.shape}"
        raise TypeError(f"{name}: the condition must be one boolean, not {given}")
    return predicate


def _check_callable(name: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"{name}: expected a function, not {type(function).__name__}")


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Structure,
    xs: Structure = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Structure, Structure]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`. Give the last carry and all `y`.

    The Python of `f` runs once, so it cannot read its tensors' values. The carry keeps its
    structure, shapes and dtypes. Without `xs`, give a `length`.
    """
    _check_callable("scan", f)
    carry, sequences, outputs = _Tree("scan", init), _Tree("scan", xs), list[_Tree]()
    if any(not x.ndim for x in sequences.tensors):
        raise ValueError("scan: a tensor in xs has no axis to scan along")
    lengths = {len(x) for x in sequences.tensors}
    lengths |= set() if length is None else {integer("scan: length", length, 0)}
    if len(lengths) != 1:
        raise ValueError(f"scan: xs and length must give one length, not {sorted(lengths)}")

    def step(carries: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = f(carry.holding(carries), sequences.holding(slices))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("scan: the function must return (carry, y)")
        outputs[:] = [_Tree("scan", result[1])]
        return carry.matching(result[0], "the next carry"), outputs[0].tensors

    last, stacked = loop(step, carry.tensors, sequences.tensors, lengths.pop(), bool(reverse))
    return carry.holding(last), outputs[0].holding(stacked)


def while_loop(
    keep_going: Callable[[Any], TensorLike], body: Callable[[Any], Any], init: Structure
) -> Structure:
    """Run `value = body(value)` for as long as `keep_going(value)`, and give the last value.

    The value keeps its structure, shapes and dtypes. It has derivatives in forward mode only.
    """
    _check_callable("while_loop", keep_going, body)
    carry = _Tree("while_loop", init)

    def with_verdict(tensors: list[Tensor]) -> list[Tensor]:
        return [_predicate("while_loop", keep_going(carry.holding(tensors))), *tensors]

    def step(carries: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return with_verdict(carry.matching(body(carry.holding(carries[1:])), "the next value")), []

    return carry.holding(loop(step, with_verdict(carry.tensors), [], WHILE)[0][1:])


def cond(
    pred: TensorLike,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Structure,
) -> Structure:
    """`if_true(*operands) if pred else if_false(*operands)`, in a form that a trace can follow.

    The Python of both runs once, but only the ops of one. They give the same shapes and dtypes.
    """
    _check_callable("cond", if_true, if_false)
    predicate, given, results = _predicate("cond", pred), _Tree("cond", operands), list[_Tree]()

    def arguments() -> Structure:
        return given.holding(list(map(IDENTITY, given.tensors)))

    def first() -> list[Tensor]:
        result = if_true(*arguments())
        results.extend([] if results else [_Tree("cond", result)])
        return results[0].matching(result, "the result of if_true")

    def second() -> list[Tensor]:
        result = if_false(*arguments())
        if not results:  # the first could not be staged, and is not taken
            results.append(_Tree("cond", result))
            if results[0].has_numbers:
                with suppress(Exception), Staging("cond", never_runs=True).active():
                    results[0].take_dtypes(_Tree("cond", if_true(*arguments())))
        return results[0].matching(result, "the result of if_false")

    chosen = branch(predicate, first, second)
    return results[0].holding(chosen)
