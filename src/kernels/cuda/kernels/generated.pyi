# The build makes this module from the definitions in src/ops, with tools/generate_formulas.py.
from collections.abc import Callable
from typing import Any

TAKE_A_PARAMETER: tuple[str, ...]

def float_formulas(
    real: Callable[[float], Any],
    device_function: Callable[[Any], Any],
    hand_written: dict[str, Callable[..., Any]],
) -> dict[str, Callable[[Any, Any, Any, Any], Any]]: ...
