"""A graph as people read it."""

from collections.abc import Iterator
from textwrap import indent

from .graph import Graph


class Listing:
    """The ops of a traced function. Print it, or give `to_dot()` to Graphviz."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def _described(self, value: int) -> str:
        graph = self._graph
        shape, dtype = graph.specs[value]
        name = "bfloat16" if value in graph.in_bfloat16 else dtype
        sizes = list(shape) if isinstance(shape, tuple) else shape
        return f"%{value}: {name}{sizes}" + (
            f" on {graph.devices[value]}" if value in graph.devices else ""
        )

    def _rows(self) -> Iterator[tuple[str, tuple[int | None, ...], tuple[int, ...]]]:
        graph = self._graph
        used = {value for node in graph.nodes for value in node.inputs} | set(graph.results)
        numbers: dict[int, int] = {}
        yield from (("argument", (), (value,)) for value in graph.arguments)
        for value, tensor in graph.constants.items():
            if value in used:
                shown = tensor.size == 1 and value not in graph.devices
                yield f"constant {tensor.item():g}" if shown else "constant", (), (value,)
        for node in graph.nodes:
            names = [f" variable{numbers.setdefault(v.id, len(numbers))}" for v in node.variables]
            bodies = [f" {{\n{indent(repr(Listing(x)), '  ')}\n}}" for x in node.subgraphs]
            yield node.op.label + "".join(names + bodies), node.inputs, node.outputs
        yield "return", tuple(graph.results), ()

    def __repr__(self) -> str:
        lines = []
        for label, inputs, outputs in self._rows():
            operands = ", ".join(f"%{value}" for value in inputs if value is not None)
            made = ", ".join(map(self._described, outputs))
            lines.append(f"{made}{' = ' * bool(made)}{label} {operands}".rstrip())
        return "\n".join(lines)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        lines, makers = ["digraph {", "  node [shape=box];"], dict[int, int]()
        for place, (label, inputs, outputs) in enumerate(self._rows()):
            text = "\\n".join(
                [label.replace("\\", "/").replace('"', "'"), *map(self._described, outputs)]
            )
            lines.append(f'  n{place} [label="{text}"];')
            lines += [f"  n{makers[value]} -> n{place};" for value in inputs if value is not None]
            makers.update(dict.fromkeys(outputs, place))
        return "\n".join([*lines, "}"])
