"""The attribute of a loop op that says how it goes through its inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .staging import Body

WHILE = -1  # as a length: for as long as the first carry, a boolean, is true


class LoopInfo(NamedTuple):
    """How many of a loop's inputs are of each kind, and its steps."""

    carries: int
    sequences: int
    length: int
    reverse: bool = False
    kept: int = 0  # the number of the body's last results that are only saved for the gradient

    @property
    def name(self) -> str:
        return "while_loop" if self.length == WHILE else "scan"

    def parts(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.carries + self.sequences
        return list(inputs[: self.carries]), list(inputs[self.carries : end]), list(inputs[end:])

    def with_reached_carries(self, body: Body, marks: list[bool]) -> list[bool]:
        """Also mark each carry that a marked input leads to, after any number of steps."""
        while True:
            reached = body.reached_by(marks)[: self.carries]
            more = [mark or (at < len(reached) and reached[at]) for at, mark in enumerate(marks)]
            if more == marks:
                return marks
            marks = more
