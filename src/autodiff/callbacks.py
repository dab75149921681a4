"""Ops whose Python has effects of its own, such as a user's. They may only see real values.

Nothing tells their results' shapes but running them. Where there is nothing to run them on, as in
an empty batch, those of their last call have to do.
"""

from collections.abc import Sequence
from typing import Any

from ..core.dispatch import Op
from ..core.live import SET_ATTRIBUTE
from ..core.typing import Attributes, Inputs, TensorSpec
from ..ops.draws import ON_THE_STATE

Specs = TensorSpec | list[TensorSpec]
_last_calls: dict[str, tuple[object, Specs]] = {}


def is_callback(op: Op) -> bool:
    return op.on_host and op.result_specs is None and op not in (*ON_THE_STATE, SET_ATTRIBUTE)


def is_registered(op: Op) -> bool:
    """Only the ops of `register_op` have that attribute."""
    return op.attributes == ("options",)


def _call(inputs: Sequence[Any], options: dict[str, Any]) -> object:
    plain = int, float, str, tuple, type(None)
    shown = {
        key: x if isinstance(x, plain) else getattr(x, "shape", type(x))
        for key, x in options.items()
    }
    return [(x.shape, x.dtype) for x in inputs], repr(shown)


def note_results(name: str, inputs: Sequence[Any], options: dict[str, Any], made: Any) -> None:
    several = isinstance(made, tuple)
    specs = [TensorSpec(x.shape, x.dtype) for x in (made if several else (made,))]
    _last_calls[name] = _call(inputs, options), specs if several else specs[0]


def last_results(op: Op, inputs: Inputs, attrs: Attributes) -> Specs | None:
    """The shapes and dtypes that a registered op gave, if its last call was like this one."""
    call, specs = _last_calls.get(op.label, (None, None))
    return specs if specs is not None and call == _call(inputs, *attrs) else None


def unknown_results(name: str, op: Op) -> TypeError:
    return TypeError(
        f"{name}: there is nothing to run {op.label} on, and only running it tells the shapes of "
        "its results"
    )
