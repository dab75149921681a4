"""The passes that every graph goes through before it is planned, in their order."""

import math

from ..core.context import changed
from ..core.dispatch import IDENTITY, apply
from ..core.transform import as_tuple
from ..ops.basic import PERMUTE
from . import (
    epilogues,
    gpu_norms,
    linear_losses,
    lookup_products,
    messages,
    norm_gradients,
    products,
    rotations,
    row_norms,
    slices,
)
from .activations import keep_activations_in_bfloat16
from .graph import Graph, Node
from .neighbours import bring_together, recompute_gate
from .rewriting import Rewriter, rewrite, rule
from .used_rows import used_rows_rule
from .variable_updates import update_variables_in_place

# A larger constant would hold its memory for good, where an intermediate shares the arena's.
LARGEST_FOLDED = 1 << 14


@rule(IDENTITY)
def skip_identity(graph: Rewriter, node: Node) -> int | None:
    return node.inputs[0]


@rule(PERMUTE)
def cancel_permutations(graph: Rewriter, node: Node) -> int | None:
    """PyTorch's losses take the classes on axis 1, so programs move them there and back."""
    if first := graph.producer(node.inputs[0], PERMUTE):
        order = [first.attrs.axes[axis] for axis in node.attrs.axes]
        if order == sorted(order):
            return first.inputs[0]
    return None


@rule()
def fold_constants(graph: Rewriter, node: Node) -> None:
    """Run a small op now, if all its inputs are constants."""
    constants = graph.constants
    for value in node.inputs:
        if value is not None and value not in constants:
            return
    if node.variables or node.op.on_host or node.subgraphs:
        return
    if all(math.prod(graph.shape(value)) <= LARGEST_FOLDED for value in node.outputs):
        inputs = tuple([x if x is None else constants[x] for x in node.inputs])
        with changed(recorders=(), runner=None, device=None):
            made = apply(node.op, inputs, node.attr_values)
        constants.update(zip(node.outputs, as_tuple(made), strict=True))
        graph.remove(node)


PASSES = (
    [used_rows_rule()],
    [skip_identity, cancel_permutations, fold_constants],
    rotations.RULES,
    [slices.join_slices],
    epilogues.INTO_CONVOLUTIONS,
    [linear_losses.fuse_linear_loss],
    [epilogues.relu_grad_before_unpooling],
    [row_norms.residual_into_row_norm],
    [products.as_product, *epilogues.INTO_PRODUCTS],
    lookup_products.RULES,
    messages.RULES,
    norm_gradients.RULES,
    [row_norms.sums_into_row_norm_grad],
    epilogues.INTO_NORMS,
    gpu_norms.RULES,
    [products.stack_shallow_products],
    [recompute_gate],
    [slices.lay_out_for_slices],
)


def simplify(graph: Graph) -> Graph:
    graph = bring_together(update_variables_in_place(rewrite(graph, *PASSES)))
    return keep_activations_in_bfloat16(gpu_norms.track_running_statistics(graph))
