"""How an elementwise function on floats is defined: once, for the CPU, the GPU and other devices.

A definition is a decorated function at the top level of a file under ops/:

    @float_function(cost=5, vjp=[lambda g, out: g * out * (1 - out)])
    def logistic(x: Tensor) -> Tensor:
        return 1 / (1 + exp(-x))

The build reads its body (tools/generate_formulas.py), and makes a vector loop and a GPU function of
it. Run on tensors, the same body serves any other device. It may assign to names and then return,
using only:

- its parameters, numbers, the file's constants, and constant expressions of `math`;
- `+ - * /`, single comparisons, `& | ~` between comparisons, and `where`;
- `polynomial(name, COEFFICIENTS)`, with a tuple that is one of the file's constants. A second,
  shorter tuple may follow, for float32;
- calls of other definitions, by position. Case and leading underscores do not count, so `square`
  means the definition `_SQUARE`.

A back end may have a function of its own to use in place of a body: see hand_written.pxi in
kernels/cpu/elementwise, and formulas.py in kernels/cuda/kernels. A body of `return hand_written()`
says that both do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar, cast

from ..core.dispatch import Op
from ..core.op import in_place
from ..core.operation import ELEMENTWISE_PRIMITIVES
from ..core.promotion import apply_to_float
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from .basic import elementwise

Body = Callable[..., Tensor]
Rules = Sequence[Callable[..., Any] | in_place | None]
_Function = TypeVar("_Function", bound=Body)


class FloatFunction(Protocol):
    """A public function of one operand, which is converted to a float tensor first."""

    op: Op

    def __call__(self, x: TensorLike) -> Tensor: ...


def formula(*, cost: int, vjp: Rules, label: str | None = None) -> Callable[[Body], Op]:
    """Make an op of a definition. Its tensors are the inputs, and a last `float` an attribute.

    `cost` is roughly the time that an element takes, counted in additions. It decides when threads
    are worth waking. `vjp` and `label` are as for any `Op`; with `BY_DECOMPOSITION` the body is
    differentiated. Every device runs the primitives itself, so their bodies never run on tensors.
    """

    def define(body: Body) -> Op:
        name = body.__name__.strip("_").lower()
        parameters = body.__code__.co_varnames[: body.__code__.co_argcount]
        attributes = [each for each in parameters if body.__annotations__.get(each) == "float"]
        inputs = [each for each in parameters if each not in attributes]
        return elementwise(
            name,
            " ".join(inputs),
            vjp,
            attributes=" ".join(attributes),
            label=label,
            decomposition=None if name in ELEMENTWISE_PRIMITIVES else body,
        )

    return define


def float_function(*, cost: int, vjp: Rules) -> Callable[[Body], FloatFunction]:
    """Like `formula`, but give the op's public function, with the definition's docstring."""

    def define(body: Body) -> FloatFunction:
        op = formula(cost=cost, vjp=vjp)(body)

        def function(x: TensorLike) -> Tensor:
            return apply_to_float(op, x)

        function.__name__ = function.__qualname__ = body.__name__
        function.__doc__, function.__module__ = body.__doc__, body.__module__
        vars(function)["op"] = op
        return cast(FloatFunction, function)

    return define


def inlined(body: _Function) -> _Function:
    """Mark a definition that is only a part of others. It has no op and no loop."""
    return body


def loop_only(*, cost: int) -> Callable[[_Function], _Function]:
    """Mark a definition that gets its loops, but whose op is made elsewhere, if it has one."""
    return inlined


def hand_written() -> NoReturn:
    """Stand for the body of a definition that each back end has in its own code."""
    raise TypeError("this formula has no body to run on tensors")


@inlined
def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """`a * b + c`, which a processor with a fused multiply-add rounds only once."""
    return a * b + c


def polynomial(
    x: Tensor, coefficients: Sequence[float], for_float32: Sequence[float] | None = None
) -> Tensor:
    """By Horner's rule, with the constant term first. In a formula, the build unrolls this."""
    if for_float32 is not None and x.dtype != "float64":
        coefficients = for_float32
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


# The ops of these four are in basic.pyx, since the tape needs them.
@loop_only(cost=1)
def _add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@loop_only(cost=1)
def _subtract(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@loop_only(cost=1)
def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@loop_only(cost=1)
def _negative(x: Tensor) -> Tensor:
    return -x


# Only the kernels' launchers use these two.
@loop_only(cost=1)
def _copy(x: Tensor) -> Tensor:
    return x


@loop_only(cost=1)
def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return fma(a, b, c)
