"""Running a graph op by op through the dispatch, where tapes, transforms and tracers see it."""
from ..core.context cimport Context, context
from ..core.dispatch cimport apply

from ..core.context import changed
from ..core.dispatch import IDENTITY, assign, record, update
from .graph import ASSIGN, READ
from .liveness import last_uses


def interpret(graph, arguments, known=None):
    """The graph's results for these arguments. `known` is as for `run_nodes`."""
    cdef dict values = dict(zip(graph.arguments, arguments, strict=True))
    values.update(graph.constants)
    run_nodes(graph, graph.nodes, values, graph.results, known)
    return [values[value] for value in graph.results]


def run_nodes(graph, list nodes, dict values, keep=None, known=None):
    """Add the outputs of some of the graph's nodes to `values`, which maps values to tensors.

    With `keep`, every other value is dropped after its last use. A node whose output is in `known`
    does not run: the tapes are only told that it gave that tensor.
    """
    cdef dict last = {} if keep is None else last_uses(nodes, keep)
    cdef tuple inputs, outputs
    cdef set under_autocast = graph.under_autocast
    cdef Context state = context()
    with changed(device=None, autocast=False):  # the nodes include every copy between devices
        for place, (op, inputs, attrs, outputs, variables) in enumerate(nodes):
            state.autocast = len(outputs) > 0 and outputs[0] in under_autocast
            operands = tuple([None if value is None else values[value] for value in inputs])
            if known and outputs[0] in known:
                record(op, operands, attrs, made := IDENTITY(known[outputs[0]]))
            elif variables:
                made = use_variables(op, variables, operands, attrs)
            else:
                made = apply(op, operands, attrs)
            for value, tensor in zip(outputs, made if type(made) is tuple else (made,)):
                values[value] = tensor
            operands = made = tensor = None
            for value in inputs + outputs:
                if last.get(value) == place:
                    values.pop(value, None)


cdef object use_variables(op, tuple variables, tuple operands, tuple attrs):
    if op is READ:
        return IDENTITY(variables[0])
    if op is ASSIGN:
        assign(variables[0], operands[0])
    else:
        update(op, variables, operands, *attrs)
    return ()
