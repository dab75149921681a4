"""Derivatives of functions, with JAX's conventions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..core.context import changed, context
from ..core.dispatch import IDENTITY
from ..core.promotion import as_tensor
from ..core.structure import flatten, flatten_like, unflatten
from ..core.tensor import Tensor
from ..core.typing import Structure
from ..ops.basic import filled_like
from ..ops.draws import ADVANCE, RESTORE
from ..ops.shape.manipulation import moveaxis, reshape
from .conditional import masked
from .forward import MissingRule, Tangents
from .gradient_tape import seed_for, zeros_for
from .mapping import ELEMENTS_AT_ONCE, for_each_direction, jacobians
from .tape import Tape

Function = Callable[..., Any]
Argnums = int | Sequence[int]
_MOST_DIRECTIONS = 256  # at once in forward mode, where the sizes of intermediates are unknown


class TensorTree:
    """The tensors of a nested structure, whose Nones stay where they are."""

    def __init__(self, name: str, tree: Structure) -> None:
        self._name = name
        self._leaves, self._structure = flatten(name, tree)
        self.tensors = [as_tensor(name, leaf) for leaf in self._leaves if leaf is not None]

    @classmethod
    def of_inputs(cls, name: str, tree: Structure) -> TensorTree:
        """Each gets a new id, to tell it from the same tensor used elsewhere."""
        inputs = cls(name, tree)
        for tensor in inputs.tensors:
            if not tensor._is_float:
                raise TypeError(f"{name}: can only differentiate by floats, not {tensor.dtype}")
        inputs.tensors = [IDENTITY(tensor) for tensor in inputs.tensors]
        return inputs

    def holding(self, values: Sequence[Any]) -> Structure:
        rest = iter(values)
        return unflatten(self._structure, [x if x is None else next(rest) for x in self._leaves])

    def or_zeros(self, values: Sequence[Tensor | None]) -> Structure:
        pairs = zip(self.tensors, values, strict=True)
        return self.holding([filled_like(x, 0) if value is None else value for x, value in pairs])

    def matching(self, tree: Structure, what: str) -> list[Tensor]:
        given = flatten_like(self._name, self._structure, tree, what)
        given = [each for each, leaf in zip(given, self._leaves, strict=True) if leaf is not None]
        return [
            filled_like(x, 0) if each is None else seed_for(self._name, x, each)
            for x, each in zip(self.tensors, given, strict=True)
        ]


def _record(
    name: str, f: Function, argument: Structure, has_aux: bool
) -> tuple[Tape, TensorTree, Any, Any]:
    inputs, tape = TensorTree.of_inputs(name, argument), Tape()
    for tensor in inputs.tensors:
        tape.follow(tensor)
    with changed(recorders=(*context().recorders, tape), may_read=False):
        result = f(inputs.holding(inputs.tensors))
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{name}: with has_aux=True the function must return (result, aux)")
    result, aux = result if has_aux else (result, None)
    return tape, inputs, result, aux


def _of_chosen(
    name: str, f: Function, argnums: Argnums, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Function, Any]:
    """`f` as a function of one argument that holds the chosen ones, and that argument."""
    single = not isinstance(argnums, Sequence)
    numbers: Any = [argnums] if single else argnums
    if not all(isinstance(n, int) and -len(args) <= n < len(args) for n in numbers) or (
        len({n % len(args) for n in numbers}) < len(numbers)
    ):
        raise ValueError(f"{name}: argnums {argnums} does not pick from {len(args)} arguments")

    def of_chosen(chosen: Structure) -> Structure:
        replaced = list(args)
        for number, value in zip(numbers, [chosen] if single else chosen, strict=True):
            replaced[number] = value
        return f(*replaced, **kwargs)

    return of_chosen, args[numbers[0]] if single else tuple(args[n] for n in numbers)


def _value_and_grad(name: str, f: Function, argnums: Argnums, has_aux: bool) -> Function:
    @functools.wraps(f, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        tape, inputs, value, aux = _record(
            name, *_of_chosen(name, f, argnums, args, kwargs), has_aux
        )
        if value is None or isinstance(value, tuple | list | dict):
            raise TypeError(f"{name}: the result must be a scalar, not {type(value).__name__}")
        value = as_tensor(name, value)
        if value.shape or not value._is_float:
            raise TypeError(
                f"{name}: the result must be a float scalar, not {value.dtype} {value.shape}"
            )
        found = tape.backward([value], [filled_like(value, 1)], inputs.tensors, False)
        return (value, aux) if has_aux else value, inputs.or_zeros(found)

    return both


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives `(f's result, gradient)`. See `grad`."""
    return _value_and_grad("value_and_grad", f, argnums, has_aux)


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function by the arguments `argnums`, which may be nested.

    With `has_aux`, `f` returns `(result, aux)` and the new function `(gradient, aux)`.
    """
    both = _value_and_grad("grad", f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `f(*primals)` and a function from its cotangent to a tuple of theirs, then any aux."""
    tape, inputs, result, aux = _record("vjp", lambda given: f(*given), primals, has_aux)
    outputs = TensorTree("vjp", result)

    def pull_back(cotangent: Structure) -> Structure:
        seeds = outputs.matching(cotangent, "the cotangent")
        return inputs.or_zeros(tape.backward(outputs.tensors, seeds, inputs.tensors, True))

    result = outputs.holding(outputs.tensors)
    return (result, pull_back, aux) if has_aux else (result, pull_back)


def _jvp(
    name: str, f: Function, primals: Sequence[Structure], tangents: Sequence[Structure]
) -> tuple[Structure, Structure]:
    inputs, level = TensorTree.of_inputs(name, primals), Tangents()
    for tensor, tangent in zip(
        inputs.tensors, inputs.matching(tangents, "the tangents"), strict=True
    ):
        level.give(tensor, IDENTITY(tangent))
    with changed(recorders=(*context().recorders, level), may_read=False):
        outputs = TensorTree(name, f(*inputs.holding(inputs.tensors)))
    with changed(device=None):
        found = [masked(level.of(output)) for output in outputs.tensors]
    for tangent in found:
        if isinstance(tangent, MissingRule):
            raise tangent
    return outputs.holding(outputs.tensors), outputs.or_zeros(found)


def jvp(
    f: Function, primals: Sequence[Structure], tangents: Sequence[Structure]
) -> tuple[Structure, Structure]:
    """Forward mode: `f(*primals)`, and its derivative in the direction `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp: primals and tangents must each be a tuple or list of arguments")
    return _jvp("jvp", f, primals, tangents)


def hvp(f: Function, x: Structure, v: Structure) -> Structure:
    """The Hessian of the scalar function `f` at `x`, times `v`, without forming the Hessian."""
    return _jvp("hvp", grad(f), (x,), (v,))[1]


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """For each result and within it each input, derivatives of shape `result + input`."""

    @functools.wraps(f, updated=())
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        chosen = _of_chosen("jacobian", f, argnums, args, kwargs)
        tape, inputs, result, aux = _record("jacobian", *chosen, has_aux)
        outputs, blocks = TensorTree("jacobian", result), []
        for y in outputs.tensors:
            pairs = zip(inputs.tensors, jacobians(tape, y, inputs.tensors), strict=True)
            blocks.append(
                inputs.holding([zeros_for(y.shape, x) if d is None else d for x, d in pairs])
            )
        return (outputs.holding(blocks), aux) if has_aux else outputs.holding(blocks)

    return derivatives


def jacrev(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """`jacobian`, by reverse mode. It suits a function with fewer results than inputs."""
    return jacobian(f, argnums, has_aux)


def jacfwd(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """`jacobian`, by forward mode. It suits a function with fewer inputs than results.

    `f` runs for its results, and again for each batch of directions, on the same random numbers.
    """

    @functools.wraps(f, updated=())
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        of_chosen, chosen = _of_chosen("jacfwd", f, argnums, args, kwargs)
        inputs, random_state = TensorTree.of_inputs("jacfwd", chosen), ADVANCE(0)
        result = of_chosen(inputs.holding(inputs.tensors))
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("jacfwd: with has_aux=True the function must return (result, aux)")
        outputs = TensorTree("jacfwd", result[0] if has_aux else result)

        def pushed(place: int, direction: Tensor) -> list[Tensor]:
            def of_one(x: Tensor) -> list[Tensor]:
                RESTORE(random_state)
                made = of_chosen(
                    inputs.holding([*inputs.tensors[:place], x, *inputs.tensors[place + 1 :]])
                )
                return TensorTree("jacfwd", made[0] if has_aux else made).tensors

            return list(_jvp("jacfwd", of_one, [inputs.tensors[place]], [direction])[1])

        def blocks_by(place: int, x: Tensor) -> list[Tensor]:
            if not x.size:
                return [zeros_for(y.shape, x) for y in outputs.tensors]
            size = x.size + sum(y.size for y in outputs.tensors)
            at_once = min(max(ELEMENTS_AT_ONCE // size, 1), _MOST_DIRECTIONS)
            found: Any = for_each_direction(functools.partial(pushed, place), x, at_once)
            return [reshape(moveaxis(d, 0, -1), d.shape[1:] + x.shape) for d in found]

        columns = [blocks_by(place, x) for place, x in enumerate(inputs.tensors)]
        rows = [inputs.holding([x[at] for x in columns]) for at in range(len(outputs.tensors))]
        return (outputs.holding(rows), result[1]) if has_aux else outputs.holding(rows)

    return derivatives


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Jacobian of the Jacobian of `f`."""
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)
