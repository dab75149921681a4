"""Passing a gradient that has a flag for each element back through an op.

Such gradients come from a branch under vmap, which only some examples take. `conditional.py` says
why zeros cannot stand in for the others.
"""

from collections.abc import Sequence
from typing import Any

from ..core.context import changed
from ..core.dispatch import Op, Partial, moved
from ..core.tensor import Tensor
from ..core.typing import Attributes
from ..ops.basic import BROADCAST, SUM_TO, filled_like
from ..ops.math.logic import where
from ..ops.nn.embedding import RowSparse
from .conditional import VARIES_IF, Conditional, either, flag_of, masked, only_if, zero_unless

# These are linear piecewise or but for a constant, or have a rule of their own for forward mode.
_ALSO_LINEAR = "bias_add", "embedding", "pad", "scatter_extreme", "sparse_product"
_SOLVES = "solve", "solve_triangular"

# The ops that treat their leading axes as a batch of separate items. For each, how many of its
# first operands have those axes, and how many axes one item has. None: as its attributes say.
ITEMS: dict[str, tuple[int, int | None]] = {
    name: layout
    for names, layout in {
        "cumprod max min norm prod": (1, None),
        "layer_norm linear logsumexp rms_norm softmax": (1, 1),
        "cross_entropy_of_probabilities nll_loss softmax_cross_entropy": (2, 1),
        "cholesky cofactors det eigh inv pinv qr slogdet svd": (1, 2),
        "det_second_derivative solve solve_triangular": (2, 2),
        "over_gaps": (3, 0),
        "ctc_loss": (1, 2),
        "conv2d max_pool2d": (1, 3),
        "attention": (4, 3),
    }.items()
    for name in names.split()
}


def is_linear(op: Op) -> bool:
    return op.jvp in ("linear", "multilinear") or (op.cpu is not None and op.name in _ALSO_LINEAR)


def gradients_by_element(
    op: Op, needs: Sequence[bool], g: list[Any], out: Any, inputs: Any, attrs: Attributes
) -> list[Any]:
    """`op.gradients` of one term for each result. Each keeps as exact a flag as the op allows."""
    name = op.name if op.cpu is not None else None  # a custom rule may have any name
    flags: list[Any] = [None] * len(inputs)

    def pulled(terms: Sequence[Any], operands: Sequence[Any], wanted: Any = needs) -> list[Any]:
        upstream = terms if type(out) is tuple else terms[0]
        return list(op.gradients(wanted, upstream, out, tuple(operands), attrs))

    if name is None and any(attrs):  # a custom rule that `TakesFlags`
        return pulled(g, inputs)
    values = list(map(masked, g))
    if op.jvp == "elementwise" or op is VARIES_IF:
        return [
            _flagged(only_if(gradient, g[0].live), x) if need else None
            for gradient, x, need in zip(pulled(values, inputs), inputs, needs, strict=True)
        ]
    if is_linear(op):
        flags = _reached(op, needs, g, inputs, pulled)
        if op.jvp == "multilinear":  # each factor is in the other's gradient
            inputs = [
                zero_unless(_fitted(flags[at], x), x) if needs[1 - at] else x
                for at, x in enumerate(inputs)
            ]
    elif name in ITEMS and (items := _live_items(op, g, inputs, attrs)) is not None:
        count = ITEMS[op.name][0]
        flags[:count] = [items] * count
        # The gradient of an operand that the items share is a sum over them.
        if count == 1 and any(needs[1:]):
            inputs = [zero_unless(items, inputs[0]), *inputs[1:]]
        elif name in _SOLVES and needs[0]:
            out = zero_unless(items, out)

    found, at_all = pulled(values, inputs), either([flag_of(x) for x in g if x is not None])
    for at, (gradient, live, x) in enumerate(zip(found, flags, inputs, strict=True)):
        if gradient is None or not needs[at]:
            found[at] = None
        elif live is None or isinstance(gradient, RowSparse):
            found[at] = only_if(gradient, at_all)
        elif is_linear(op) and op.jvp != "multilinear":  # weights of both signs could cancel
            gradient = _whole(gradient)
            found[at] = _flagged(Conditional(gradient, live | (gradient != 0), True), x)
        elif _spans(gradient := _whole(gradient), live):
            found[at] = _flagged(only_if(gradient, live), x)
        else:
            found[at] = only_if(gradient, at_all)
    return found


def _whole(gradient: Any) -> Any:
    return gradient.alone() if isinstance(gradient, Partial) else gradient


def _spans(gradient: Tensor, items: Tensor) -> bool:
    """Whether a gradient has a part for each item. That of a broadcast operand may be their sum."""
    return gradient.ndim == items.ndim and all(
        size in (1, whole) for size, whole in zip(items.shape, gradient.shape, strict=True)
    )


def _fitted(live: Tensor, x: Tensor) -> Tensor:
    """The flags of `x`, from those of its broadcast."""
    if live.shape == x.shape:
        return live
    return SUM_TO(live.astype("float32"), x.shape) > 0


def _flagged(term: Any, x: Tensor) -> Conditional | None:
    """The gradient of `x`, which the tape has yet to sum to its shape."""
    if term is None:
        return None
    gradient, live = _whole(masked(term)), term.live
    if gradient.shape != x.shape:
        live = _fitted(BROADCAST(live, gradient.shape), x)
    return Conditional(gradient, live, True)


def element_flags(term: Any) -> Tensor:
    """One for each element."""
    value = term.value if type(term) is Conditional else term
    if type(term) is not Conditional:
        return filled_like(value, 1).astype(bool)
    flags: Tensor = BROADCAST(moved(term.live, value.device), value.shape)
    return flags


def _reached(op: Op, needs: Any, g: list[Any], inputs: Any, pulled: Any) -> list[Any]:
    """Where the rule of a linear op sends the live elements."""
    with changed(recorders=()):
        ones = [
            x if x is None else where(element_flags(x), 1, filled_like(masked(x), 0)) for x in g
        ]
        if op.jvp == "multilinear":
            needs, inputs = [True, True], [filled_like(x, 1) for x in inputs]
        return [
            None if x is None or not need or isinstance(x, RowSparse) else _whole(x) != 0
            for x, need in zip(pulled(ones, inputs, needs), needs, strict=True)
        ]


def _live_items(op: Op, g: list[Any], inputs: Any, attrs: Attributes) -> Tensor | None:
    """A flag for each item, with the operands' rank. None if the op has only one item."""
    count, item_axes = ITEMS[op.name]
    rank = max(x.ndim for x in inputs[:count] if x is not None)
    if item_axes is None:
        named = dict(zip(op.attributes, attrs, strict=False))
        leading = min(named["axes"], default=0) if "axes" in named else named["axis"]
    else:
        leading = rank - item_axes
    if leading <= 0:
        return None
    return with_rank(leading_flags(g, leading), rank)


def leading_flags(g: Sequence[Any], count: int) -> Any:
    """For each place along the first `count` axes, whether any of the terms is live there."""
    each = (element_flags(term) for term in g if term is not None)
    return either([x.any(tuple(range(count, x.ndim))) for x in each])


def with_rank(live: Tensor, rank: int) -> Tensor:
    return live.reshape((*live.shape, *[1] * (rank - live.ndim)))
