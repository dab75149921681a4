from collections.abc import Sequence

from ..arrays.array import Array

def optimizer_step(
    variables: tuple[Array, ...],
    inputs: tuple[Array, ...],
    groups: tuple[tuple[str, tuple[bool, ...], tuple[tuple[int, bool], ...]], ...],
) -> None: ...
def average_step(variables: tuple[Array, ...], inputs: tuple[Array, ...]) -> None: ...
def global_norm(arrays: Sequence[Array], shrink: float) -> Array: ...
