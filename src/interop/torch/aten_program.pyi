from collections.abc import Callable, Iterable
from typing import Any, final

from torch import fx

@final
class AtenStep:
    def __init__(
        self,
        node: fx.Node,
        function: Callable[..., Any],
        arguments: Iterable[Any],
        takes: str | None = None,
        makes: Iterable[str | None] = (),
        autocast: bool = False,
        copied: Iterable[fx.Node] = (),
    ) -> None: ...
    def run(self, values: dict[fx.Node, Any]) -> Any: ...

@final
class Program:
    def __init__(self, graph: fx.Graph, step_of: Callable[[fx.Node], AtenStep]) -> None: ...
    def __len__(self) -> int: ...
    def __call__(self, *inputs: Any) -> Any: ...
    def run(self, inputs: list[Any], are_lent: bool) -> tuple[list[Any], list[Any], int]: ...
