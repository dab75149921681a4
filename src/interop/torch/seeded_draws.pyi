from collections.abc import Callable

from ...core.dispatch import Runner
from ...core.tensor import Tensor

class Seeded(Runner):
    def __init__(self, seed: Callable[[], Tensor]) -> None: ...
    @property
    def draws(self) -> int: ...
