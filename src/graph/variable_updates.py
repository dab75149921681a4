"""Doing `cache.assign(cache.at[key].set(values))` in the Variable's own memory."""

from dataclasses import replace

from ..core.tensor import Variable
from ..ops.shape.updates import UPDATE_VARIABLE, UPDATES
from .graph import ASSIGN, READ, Graph, Node


def update_variables_in_place(graph: Graph) -> Graph:
    """It applies where the assignment comes right after the update, so no op can tell.

    Lowering still copies the Variable first if its old value is used later.
    """
    current: dict[Variable, set[int | None]] = {}  # the values that each one holds now
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op is READ:
            current.setdefault(node.variables[0], set()).add(node.output)
        elif node.op is ASSIGN:
            (variable,), update = node.variables, nodes[-1] if nodes else node
            held, current[variable] = current.get(variable, set()), set(node.inputs)
            if (
                update.op in UPDATES
                and update.outputs == node.inputs
                and update.inputs[0] in held
                and update.output not in graph.devices
            ):
                attrs = update.op, update.attr_values
                nodes[-1] = Node(UPDATE_VARIABLE, update.inputs[1:], attrs, (), node.variables)
                node = Node(READ, (), (), update.outputs, node.variables)
        else:
            for variable in node.variables:
                current.pop(variable, None)
        nodes.append(node)
    return replace(graph, nodes=nodes).pruned()
