"""Derivatives that may turn out not to exist, such as that of a tensor which one branch uses.

Zeros cannot stand in for them, since zero times an infinite slope is NaN. So such a derivative
carries a flag through the rules, and becomes zeros only where it joins another or is handed out.

Under vmap a branch is taken by some examples only, so a gradient may have a flag for each element.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from ..core.dispatch import Op, Partial, is_differentiated, moved
from ..core.op import ANY_DTYPE
from ..core.tensor import Tensor
from ..ops.math.logic import where
from ..ops.nn.embedding import RowSparse

# The ops whose rules take such derivatives as they are.
TAKES_CONDITIONALS: set[Op] = set()


class Conditional:
    """`value` if the boolean `live` is true. If not, `value` is garbage, unless it `is_masked`."""

    __slots__ = ("is_masked", "live", "value")

    def __init__(self, value: Any, live: Tensor, is_masked: bool = False) -> None:
        self.value, self.live, self.is_masked = value, live, is_masked


def _any(live: Tensor | None) -> Tensor | None:
    return live.any() if live is not None and live.ndim else live


def live_of(term: Any) -> Tensor | None:
    """Where the derivative exists, or None if it always does."""
    return term.live if type(term) is Conditional else None


def flag_of(term: Any) -> Tensor | None:
    """Whether any of the derivative exists, or None if it always does."""
    return _any(live_of(term))


def has_element_flags(term: Any) -> bool:
    return type(term) is Conditional and term.live.ndim > 0


def value_of(term: Any) -> Any:
    return term.value if type(term) is Conditional else term


def only_if(term: Any, live: Tensor | None, is_masked: bool = False) -> Any:
    if term is None or live is None:
        return term
    if type(term) is Conditional:
        return Conditional(term.value, term.live & moved(live, term.live.device))
    return Conditional(term, live, is_masked)


def either(flags: Sequence[Any]) -> Tensor | None:
    """The flag of a sum, from those of its terms. None stands for one that always exists."""
    if not flags or any(flag is None for flag in flags):
        return None
    found: Tensor = reduce(lambda a, b: a if a is b else a | moved(b, a.device), flags)
    return found


def _mark_in_batch(batch: Any, op: Op, inputs: Any, attrs: dict[str, Any]) -> Any:
    x, live = inputs
    return op(batch.whole(x), batch.aligned(live, x.ndim))


def _mark_tangent(inputs: Sequence[Tensor], tangents: Sequence[Any]) -> list[Any]:
    tangent = only_if(tangents[0], inputs[1])
    return [masked(tangent) if inputs[1].ndim else tangent]  # forward mode has only whole flags


# Tells derivatives that `x` is a constant except where `live`.
VARIES_IF = Op(
    "only_if",
    lambda x, live: x,
    "x live",
    vjp=[lambda g, live: Conditional(g, live), None],
    jvp=_mark_tangent,
    batch=_mark_in_batch,
    decomposition=lambda x, live: x,
    dtypes=ANY_DTYPE,
    module=__name__,
)


TAKES_CONDITIONALS.add(VARIES_IF)


def zero_unless(live: Tensor, x: Any) -> Any:
    if x is None or not x._is_float:
        return x
    x = where(live := moved(live, x.device), x, 0)
    return VARIES_IF(x, live) if is_differentiated(x) else x


def masked(term: Any) -> Any:
    """An ordinary derivative, which is zero if this one does not exist."""
    if type(term) is not Conditional or term.is_masked:
        return value_of(term)
    value, live = term.value, term.live
    if isinstance(value, Partial):
        return Partial(value.op, *(zero_unless(live, x) for x in value.inputs), *value.attrs)
    if isinstance(value, RowSparse):
        ids = where(moved(live, value.ids.device), value.ids, -1)
        return RowSparse(value, ids, zero_unless(live, value.rows))
    return zero_unless(live, value)


def unwrapped(
    terms: Sequence[Any], by_element: bool = False
) -> tuple[list[Any], Tensor | None, bool]:
    """Ordinary derivatives for a linear function, the flag of its result, and if that is masked."""
    found = [term for term in terms if term is not None]
    flags = list(map(live_of, found))
    live = flags[0]
    # What goes into a masked buffer is masked first, or the whole buffer would have to be again.
    if (
        live is not None
        and not live.ndim
        and all(
            flag is live and not (x.is_masked or isinstance(x.value, Partial))
            for x, flag in zip(found, flags, strict=True)
        )
    ):
        return list(map(value_of, terms)), live, False
    live = either(flags)
    return list(map(masked, terms)), live if by_element else _any(live), True
