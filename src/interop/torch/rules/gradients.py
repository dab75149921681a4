"""Giving a function PyTorch's gradient, where hotgrad's own differs at some points."""

from collections.abc import Callable
from typing import Any

from .... import ops
from ....autodiff.custom import custom_gradient
from ....core.dispatch import is_differentiated
from ....core.promotion import promote
from ....core.tensor import Tensor
from ....ops.arguments import broadcast_shapes


def with_gradients(
    function: Callable[..., Tensor], *formulas: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """An elementwise function, with a `formula(g, out, *operands)` for each operand's gradient."""

    def call(*given: Any) -> Tensor:
        operands = promote("gradient", *given)
        if not any(map(is_differentiated, operands)):
            return function(*operands)
        shape = broadcast_shapes(*(x.shape for x in operands))
        result: Tensor = overridden(*(ops.broadcast_to(x, shape) for x in operands))
        return result

    @custom_gradient
    def overridden(*operands: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        out = function(*operands)
        return out, lambda g: [formula(g, out, *operands) for formula in formulas]

    return call


def flat(g: Tensor, *_: Tensor) -> Tensor:
    """The formula of a function that is constant between its steps."""
    return ops.zeros_like(g)
