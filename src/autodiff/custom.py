"""The user's own derivative rules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from .. import ops
from ..core.context import changed, context
from ..core.dispatch import IDENTITY, Op, Runner, apply, is_differentiated, peek
from ..core.promotion import as_tensor, convert
from ..core.structure import flatten, unflatten
from ..core.tensor import Tensor, Transformed, Variable
from ..core.transform import CustomRule, attach
from ..kernels.arrays.array import Array
from ..ops.basic import filled_like
from .callbacks import note_results
from .captures import Captures, held_by, rewound
from .forward import MissingRule

Function = Callable[..., Any]


class _NotDifferentiable:
    def __repr__(self) -> str:
        return "NOT_DIFFERENTIABLE"

    __module__, __reduce__ = "hotgrad", __repr__  # so that a copy is the constant itself


NOT_DIFFERENTIABLE = _NotDifferentiable()
_registered: dict[str, Op] = {}


def _checked(name: str, returned: Any, inputs: Sequence[Any]) -> list[Tensor | None]:
    """What a rule returned, as one gradient or None for each input."""
    gradients = flatten(name, returned)[0]
    if len(gradients) != len(inputs):
        raise ValueError(
            f"{name}: the rule gave {len(gradients)} gradients for {len(inputs)} inputs"
        )
    for place, (gradient, given) in enumerate(zip(gradients, inputs, strict=True)):
        if gradient is None or given is None or not given._is_float:
            gradients[place] = None
            continue
        gradients[place] = gradient = convert(name, gradient, given.dtype)
        if gradient.shape != given.shape:
            raise ValueError(
                f"{name}: the rule gave a gradient of shape {gradient.shape} for input {place}, "
                f"which has shape {given.shape}"
            )
    return gradients


class _Reads(Runner):
    """Notes the differentiated tensors whose values Python takes."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def refuse(self, cause: str) -> None:
        if hasattr(self, "tensors"):  # its own presence does not keep a trace from replaying
            super().refuse(cause)

    def reading(self, tensor: Tensor, how: str) -> None:
        if is_differentiated(tensor):
            self.tensors.append(tensor)
        super().reading(tensor, how)


def _gradients(name: str, rule: Callable[[], Any], inputs: Sequence[Any]) -> list[Tensor | None]:
    """A rule's results. If it read values, their own derivatives would lack terms, and so raise."""
    if not context().recorders and context().transform is None:  # which hides the tapes outside it
        return _checked(name, rule(), inputs)
    with changed(runner=(reads := _Reads())):
        returned = rule()
    gradients = _checked(name, returned, inputs)
    if not reads.tensors:
        return gradients

    def refuse(*_: object) -> list[Tensor | None]:
        raise MissingRule(
            f"{name}: for forward mode and higher derivatives, its gradient rule must be written "
            "in hotgrad's ops, and read no values"
        )

    trap = CustomRule(name, refuse, len(reads.tensors))
    return [
        x if x is None else x + attach(trap, tuple(reads.tensors), (filled_like(x, 0),))[0]
        for x in gradients
    ]


def _or_zeros(upstream: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> list[Tensor]:
    return [filled_like(y, 0) if g is None else g for g, y in zip(upstream, outputs, strict=True)]


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor | float | np.ndarray | np.number)


def _with_own_arrays(options: dict[str, Any]) -> dict[str, Any]:
    """The rule reads keyword arguments later, when the caller may have written to them."""
    return {key: x.copy() if isinstance(x, np.ndarray) else x for key, x in options.items()}


def _closure_of(function: Function) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is not bound yet
            yield cell.cell_contents


def _run_custom(f: Function, materialize: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    name, state, captures = getattr(f, "__name__", repr(f)), context(), Captures()
    leaves, structure = flatten(name, args, only_builtin=True)
    given = [as_tensor(name, leaf) if _is_data(leaf) else None for leaf in leaves]
    inputs = [x if x is None else IDENTITY(x) for x in given]
    args = unflatten(
        structure, [a if x is None else x for a, x in zip(leaves, inputs, strict=True)]
    )
    # The tapes see the function's own ops too: higher derivatives of the rule may lead into them.
    with changed(recorders=(*state.recorders, captures), may_read=True):
        returned = f(*args, **_with_own_arrays(kwargs))
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(f"{name}: a function with a custom gradient returns (result, backward)")
    results, shape = flatten(name, returned[0])
    outputs = tuple(ops.stop_gradient(as_tensor(name, each)) for each in results)
    known = {x.id for x in given if x is not None and not isinstance(x, Variable)}
    hidden = [x for x in captures.tensors.values() if x.id not in known and is_differentiated(x)]
    rule, count = returned[1], len(inputs)
    reachable = *captures.tensors.values(), *kwargs.values()
    values = {x: held_by(x) for x in reachable if isinstance(x, Variable)}

    def backward(g: Any, outputs: Any, inputs: Any) -> list[Tensor | None]:
        with rewound({x: then for x, then in values.items() if peek(x) is not peek(then)}):
            upstream = _or_zeros(g, outputs) if materialize else g
            return _gradients(name, lambda: rule(*upstream), inputs)

    custom = CustomRule(name, backward, count, sees_none=not materialize and len(outputs) > 1)
    reads = [x for x in (*reachable, *_closure_of(rule)) if isinstance(x, Transformed)]
    return unflatten(shape, attach(custom, (*inputs, *hidden), outputs, reads))


@overload
def custom_gradient(f: Function, *, materialize: bool = True) -> Function: ...
@overload
def custom_gradient(*, materialize: bool = True) -> Callable[[Function], Function]: ...
def custom_gradient(f: Function | None = None, *, materialize: bool = True) -> Function:
    """Decorate a function that returns `(result, backward)`, to replace its gradient.

    `backward(*upstream)` returns a gradient or None for each positional input. An output that was
    not used has zeros for its upstream gradient, or None without `materialize`.
    """
    if f is None:
        return functools.partial(custom_gradient, materialize=materialize)

    @functools.wraps(f)
    def with_rule(*args: Any, **kwargs: Any) -> Any:
        return _run_custom(f, materialize, args, kwargs)

    return with_rule


def _numpy_op(name: str, forward: Function, rule: Function | None = None) -> Op:
    def on_arrays(*arguments: Any) -> Array | tuple[Array, ...]:
        *arrays, options = arguments
        with changed(recorders=(), runner=None, device=None):
            result = forward(*(array.numpy() for array in arrays), **options)
            made: Array | tuple[Array, ...]
            if isinstance(result, tuple):
                made = tuple(peek(convert(name, np.asarray(each))) for each in result)
            else:
                made = peek(convert(name, np.asarray(result)))
        note_results(name, arrays, options, made)
        return made

    recipe = _numpy_op, (name, forward)
    return Op(
        f"registered {name}",  # so that no pass takes it for one of our ops of the same name
        on_arrays,
        "*inputs",
        "options",
        label=name,
        backward=rule,
        on_host=True,
        can_fail=True,
        recipe=recipe,
    )


def register_op(name: str, forward: Function, gradient: Any = None) -> Function:
    """Make an op of `forward`, a function from read-only NumPy arrays to one or a tuple of them.

    `gradient(inputs, outputs, upstream)` gets tensors and returns a gradient for each input.
    `outputs` and `upstream` are tuples only if `forward` returns one. Keyword arguments of a call
    go to both, and hold no tensors. Give NOT_DIFFERENTIABLE for an op that has no gradient.
    """
    if not isinstance(name, str) or not callable(forward):
        raise TypeError("register_op: expected a name and a function")
    if not (gradient is None or gradient is NOT_DIFFERENTIABLE or callable(gradient)):
        raise TypeError(f"register_op: the gradient of {name} must be a function, not {gradient!r}")

    def backward(g: Any, out: Any, inputs: Any, options: dict[str, Any]) -> Any:
        if gradient is None:
            raise MissingRule(
                f"{name}: registered with no gradient; give it one, or NOT_DIFFERENTIABLE"
            )
        upstream = tuple(_or_zeros(g, out)) if isinstance(out, tuple) else g
        return _gradients(name, lambda: gradient(inputs, out, upstream, **options), inputs)

    rule = None if gradient is NOT_DIFFERENTIABLE else backward
    op = _numpy_op(name, forward, rule)
    if _registered.setdefault(name, op) is not op:
        raise ValueError(f"register_op: there is already an op named {name!r}")

    def call(*inputs: Any, **options: Any) -> Any:
        if options and any(isinstance(x, Tensor) for x in flatten(name, options, True)[0]):
            raise TypeError(f"{name}: a tensor must be a positional argument, to be an input")
        options = _with_own_arrays(options)
        return apply(op, tuple(as_tensor(name, each) for each in inputs), (options,))

    call.__name__ = call.__qualname__ = name
    call.__doc__ = forward.__doc__
    return call
