"""Whether one recording can do the work of another, which was made at other sizes."""

from collections import deque
from typing import Any

import numpy as np

from ...core.tensor import Tensor
from ...graph.graph import Node
from .recording import ExportGraph
from .sizes import Condition, FreeSize, Point, evaluated

_VIEWS = "reshape", "broadcast_to", "identity", "index", "sum"


def arithmetic(recording: ExportGraph) -> list[str]:
    """The names of the ops that a comparison never skips."""
    return [node.op.name for node in recording.nodes if node.op.name not in _VIEWS]


def _is_whole(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


class Comparison:
    """Of two recordings, at the sizes of `point`. Ops and constants must be the same.

    `difference` names the first thing that is not. If there is none, the recordings are also the
    same at any other sizes that meet the `conditions`.
    """

    def __init__(self, first: ExportGraph, second: ExportGraph, point: Point) -> None:
        self.conditions: list[Condition] = []
        self._sides, self._point = (first, second), point
        # For the values of each side, a label shared by those with the same elements in order.
        self._labels: list[dict[int, object]] = [
            {number: name for name, number in side.inputs.items()} for side in self._sides
        ]
        self._constants: list[dict[int, Any]] = [{**side.constants} for side in self._sides]
        self.difference = self._compare_nodes() or self._compare_outputs()

    def _compare_nodes(self) -> str | None:
        queues = [deque(side.nodes) for side in self._sides]
        while any(queues):
            if all(queues) and self._match(queues[0][0], queues[1][0]):
                label = object()
                for labels, queue in zip(self._labels, queues, strict=True):
                    labels.update({n: (label, at) for at, n in enumerate(queue.popleft().outputs)})
            elif not any(
                skip(side, queue)
                for skip in (self._skip, self._skip_reshape)
                for side, queue in enumerate(queues)
                if queue
            ):
                names = sorted({repr(queue[0].op.label) for queue in queues if queue})
                if len(names) == 1 and all(queues):
                    return f"an argument of {names[0]}"
                return f"the choice of ops, at {' or '.join(names)},"
        return None

    def _compare_outputs(self) -> str | None:
        first, second = (side.outputs for side in self._sides)
        if list(first) != list(second):
            return "the set of outputs"
        for name, number in first.items():
            if not self._tried(self._same_value(number, second[name])):
                return f"the output {name!r}"
        return None

    def _tried(self, pairs: list[tuple[Any, Any]] | None) -> bool:
        """Whether the pairs are equal here. If so, they must be wherever the comparison counts."""
        needed: list[Condition] = []
        if pairs is None or not all(self._equal(a, b, needed) for a, b in pairs):
            return False
        self.conditions += needed
        return True

    def _equal(self, a: Any, b: Any, needed: list[Condition]) -> bool:
        if isinstance(a, FreeSize) or isinstance(b, FreeSize):
            if not all(map(_is_whole, (a, b))):
                return False
            gap = a - b
            if isinstance(gap, FreeSize):
                needed.append(Condition(gap, "==", True))
            return bool(evaluated(gap, self._point) == 0)
        if isinstance(a, slice) and isinstance(b, slice):
            a, b = ((x.start, x.stop, x.step) for x in (a, b))
        if isinstance(a, tuple | list) and isinstance(b, tuple | list):
            pairs = zip(a, b, strict=False)
            return len(a) == len(b) and all(self._equal(x, y, needed) for x, y in pairs)
        return bool(a == b or (a != a and b != b))

    def _same_value(self, a: int | None, b: int | None) -> list[tuple[Any, Any]] | None:
        """The pairs that must be equal for two values to be, or None if they cannot be."""
        if a is None or b is None:
            return [] if a is b else None
        specs = self._sides[0].specs[a], self._sides[1].specs[b]
        if a in self._labels[0] and b in self._labels[1]:
            return [specs] if self._labels[0][a] == self._labels[1][b] else None
        if a not in self._constants[0] or b not in self._constants[1]:
            return None
        x, y = self._constants[0][a], self._constants[1][b]
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return [specs] if x is y or x.numpy().tobytes() == y.numpy().tobytes() else None
        if any(isinstance(each, Tensor) and each.size != 1 for each in (x, y)):
            return None
        size, other = (y, x) if isinstance(x, Tensor) else (x, y)
        if not isinstance(other, Tensor):
            return [specs, (size, other)]
        number = evaluated(size, self._point)  # which a float may hold only roughly
        is_same = np.asarray(number).astype(other.dtype) == other.numpy()
        return [specs, (size, number)] if is_same else None

    def _match(self, a: Node, b: Node) -> bool:
        forms = [b, b._replace(inputs=b.inputs[::-1])] if b.op.name == "equal" else [b]
        return any(self._tried(self._same_node(a, form)) for form in forms)

    def _same_node(self, a: Node, b: Node) -> list[tuple[Any, Any]] | None:
        if a.op is not b.op or len(a.inputs) != len(b.inputs):
            return None
        specs = self._sides[0].specs[a.outputs[0]], self._sides[1].specs[b.outputs[0]]
        # With its axes kept, a sum's shape says all: it may or may not name an axis of size one.
        first = int(a.op.name == "sum" and a.attr_values[1])
        pairs: list[tuple[Any, Any]] = [specs, (a.attr_values[first:], b.attr_values[first:])]
        for numbers in zip(a.inputs, b.inputs, strict=True):
            if (more := self._same_value(*numbers)) is None:
                return None
            pairs += more
        return pairs

    def _skip(self, side: int, queue: deque[Node]) -> bool:
        """Pass over a node that changes nothing here, as code does for a batch of one."""
        op, inputs, attrs, (result, *_), _ = queue[0]
        if op.name not in _VIEWS or inputs[0] is None:
            return False
        specs = self._sides[side].specs
        pairs: list[tuple[Any, Any]] = [(specs[inputs[0]], specs[result])]
        if op.name == "sum":
            pairs.append((attrs[-1], 1))
        elif op.name == "index":
            pairs += [(part.step or 1, 1) for part in attrs[0] if isinstance(part, slice)]
        return self._tried(pairs) and self._pass_on(side, queue)

    def _skip_reshape(self, side: int, queue: deque[Node]) -> bool:
        """It keeps the elements in order, and shapes are compared wherever a value is used."""
        return queue[0].op.name == "reshape" and self._pass_on(side, queue)

    def _pass_on(self, side: int, queue: deque[Node]) -> bool:
        """Drop the next node, and let its result stand for its input."""
        _, inputs, _, (result, *_), _ = queue.popleft()
        tables: list[dict[Any, Any]] = [self._labels[side], self._constants[side]]
        for known in tables:
            if inputs[0] in known:
                known[result] = known[inputs[0]]
        return True
