"""Where the time goes, op by op."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any, NamedTuple

from ..core.context import changed
from ..core.dispatch import Op, Runner
from ..core.tensor import Variable
from ..core.typing import Attributes, Inputs


class OpTime(NamedTuple):
    """The calls of one op, and their time together."""

    name: str
    calls: int
    seconds: float


class Profile:
    """The ops that ran inside `with hotgrad.profile()`. Print it for a table."""

    def __init__(self) -> None:
        self._events: list[tuple[str, int, int]] = []

    def totals(self) -> list[OpTime]:
        """The `name`, `calls` and `seconds` of each op, the most costly first."""
        spans = defaultdict[str, list[int]](list)
        for name, start, end in self._events:
            spans[name].append(end - start)
        rows = [OpTime(name, len(each), sum(each) / 1e9) for name, each in spans.items()]
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self) -> str:
        """The totals, as text."""
        rows = self.totals()
        width, whole = max([2, *(len(row.name) for row in rows)]), sum(row.seconds for row in rows)
        lines = [f"{'op':{width}}    calls   total ms    each µs  share"]
        lines += [
            f"{name:{width}} {calls:8} {seconds * 1e3:10.3f} {seconds / calls * 1e6:10.2f} "
            f"{seconds / (whole or 1):6.1%}"
            for name, calls, seconds in rows
        ]
        return "\n".join(lines)

    __repr__ = table

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every call as JSON, for Perfetto or chrome://tracing."""
        events = [
            {
                "name": name,
                "ph": "X",
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "pid": 0,
                "tid": 0,
            }
            for name, start, end in self._events
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)


class Profiler(Runner):
    def __init__(self, results: Profile) -> None:
        super().__init__()
        self._events = results._events

    def report(self, name: str, start: int, end: int) -> None:
        self._events.append((name, start, end))

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Any:
        start = perf_counter_ns()
        result = super().run(op, inputs, attrs)
        self.report(op.label, start, perf_counter_ns())
        return result

    def update(
        self,
        op: Op,
        variables: tuple[Variable, ...],
        inputs: Inputs,
        attrs: Attributes,
    ) -> None:
        start = perf_counter_ns()
        super().update(op, variables, inputs, attrs)
        self.report(op.label, start, perf_counter_ns())


@contextmanager
def profile() -> Iterator[Profile]:
    """Time the ops that this thread runs in the block. A traced function shows its kernel calls."""
    results = Profile()
    with changed(runner=Profiler(results)):
        yield results
