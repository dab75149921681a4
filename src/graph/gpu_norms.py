"""Joining more to a batch norm than the CPU does, since a GPU pays for each launch and each pass.

The ops here exist only in a GPU's plans, so they have no CPU code.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.device import CPU
from ..core.dispatch import Op
from ..core.op import with_activations
from ..core.tensor import Variable
from ..ops.basic import ADD, MULTIPLY, SUBTRACT
from ..ops.math.reductions import SUM
from ..ops.nn.fused_norms import ACTIVATED_BATCH_NORM
from ..ops.nn.normalization import BATCH_NORM, BATCH_NORM_GRAD, MOMENTS
from .graph import ASSIGN, READ, Graph, Node
from .rewriting import Rewriter, rule
from .uses import UseIndex

# The moments of x. Its Variables are the running mean, the running variance, and perhaps the count
# of batches. Its other inputs are scalars: what makes the variance unbiased, each average's
# momentum, and what is added to the count.
TRACKED_MOMENTS = Op(
    "tracked_moments",
    None,
    "x correction mean_rate variance_rate tick",
    "eps",
    dtypes=MOMENTS.dtypes,
)
# An activated batch norm, and each of its images' sums over `divisor`, which have that `shape`.
POOLED_BATCH_NORM = Op(
    "pooled_batch_norm",
    None,
    " ".join(ACTIVATED_BATCH_NORM.inputs),
    "eps activation shape divisor",
    dtypes=with_activations("x addend", dtype=[0], pooled_dtype=[1]),
)
# Both steps of a batch norm's gradient, from `(upstream + addend) * gate + offset`. It gives those
# of x, the weight and the bias, and if it `keeps` also that of the norm's result.
ACTIVATED_BATCH_NORM_GRAD = Op(
    "activated_batch_norm_grad",
    None,
    "upstream addend gate offset rectified x center variance own weight bias",
    "eps activation keeps",
    dtypes=with_activations("upstream addend rectified x", dtype=[0], kept_dtype=[3]),
    overwrites=True,
)


def _terms(graph: Rewriter, value: int | None) -> dict[str, int | None]:
    """The upstream gradient, as two terms if it is the sum of two whole ones."""
    add = graph.private_producer(value, ADD)
    if add and all(graph.specs[x] == graph.specs[add.output] for x in add.inputs if x is not None):
        return {"upstream": add.inputs[0], "addend": add.inputs[1]}
    return {"upstream": value}


def in_one_step(graph: Rewriter, sums: Node, norm_grad: Node) -> Node:
    """The node for all of a norm's gradient, given the one for its first step."""
    keeps = not graph.has_one_use(sums.output)
    named = sums.operands._asdict() | sums.attrs._asdict() | _terms(graph, sums.operands.upstream)
    outputs = norm_grad.outputs + sums.outputs[:keeps]
    return Node.of(ACTIVATED_BATCH_NORM_GRAD, outputs, keeps=keeps, **named)


@rule(BATCH_NORM_GRAD)
def sum_into_norm_grad(graph: Rewriter, node: Node) -> Node | None:
    """The gradients of a branch and of its shortcut are added as they are read."""
    named = node.operands._asdict() | node.attrs._asdict()
    terms = _terms(graph, named.pop("g"))
    if graph.target is CPU or len(terms) == 1 or graph.touches_bfloat16(node):
        return None
    named |= terms | {"activation": None, "keeps": False}
    return Node.of(ACTIVATED_BATCH_NORM_GRAD, node.outputs, **named)


@rule(SUM)
def global_pooling_into_norm(graph: Rewriter, node: Node) -> int | None:
    norm = graph.producer(node.operands.x, BATCH_NORM, ACTIVATED_BATCH_NORM)
    pixel_axes = list(range(2, len(graph.shape(node.operands.x))))
    if graph.target is CPU or not (norm and pixel_axes) or graph.touches_bfloat16(node):
        return None
    if sorted(node.attrs.axes) != pixel_axes:
        return None
    named = {"activation": None} | norm.operands._asdict() | norm.attrs._asdict()
    named |= {"shape": graph.shape(node.output), "divisor": node.attrs.divisor}
    graph.replace(norm, Node.of(POOLED_BATCH_NORM, (norm.output, node.output), **named))
    return node.output


def _step(uses: UseIndex, read: Node, assign: Node) -> int | None:
    """What is added, if the two nodes are those of `variable.assign(variable + step)`."""
    add = uses.producer(assign.inputs[0], ADD)
    return add.inputs[1] if add and add.inputs[0] == read.output else None


def _average(uses: UseIndex, read: Node, assign: Node) -> tuple[int | None, int | None]:
    """The target and the momentum, if the step is `momentum * (target - variable)`."""
    product = uses.producer(_step(uses, read, assign), MULTIPLY)
    distance = product and uses.producer(product.inputs[1], SUBTRACT)
    if not (product and distance) or distance.inputs[1] != read.output:
        return None, None
    return distance.inputs[0], product.inputs[0]


def _next_assignments(nodes: Sequence[Node], start: int) -> list[int]:
    """The places of up to three assignments, each after that of its Variable's only read.

    They are the first effects after `start`, and no other node sees their Variables on the way.
    """
    places, reads = list[int](), defaultdict[Variable, list[int]](list)
    for at in range(start, len(nodes)):
        node = nodes[at]
        if node.op is READ:
            reads[node.variables[0]].append(at)
        elif node.op is ASSIGN and len(places) < 6 and len(reads[node.variables[0]]) == 1:
            places += [*reads[node.variables[0]], at]
        elif node.has_effect or node.subgraphs:
            break
    return places


def _tracked(uses: UseIndex, moments: Node, later: Sequence[Node]) -> Node | None:
    """`later` may be a read and an assignment for each running statistic."""

    def is_scalar(value: int | None, dtype: object) -> bool:
        is_ready = uses.position(value) < uses.position(moments.output)
        return value is not None and is_ready and uses.specs[value] == ((), dtype)

    if len(later) < 4:
        return None
    (mean, rate), (unbiased, other_rate) = _average(uses, *later[:2]), _average(uses, *later[2:4])
    product, spec = uses.producer(unbiased, MULTIPLY), uses.specs[moments.output]
    if not product or (mean, product.inputs[0]) != moments.outputs[:2]:
        return None
    scalars, reads = (product.inputs[1], rate, other_rate), later[::2]
    if not all(is_scalar(x, spec.dtype) for x in scalars):
        return None
    if any(uses.specs[read.output] != spec for read in reads[:2]):
        return None
    tick = _step(uses, *later[4:]) if len(later) == 6 else None
    whole = np.dtype(np.int64)
    if not (is_scalar(tick, whole) and uses.specs[reads[2].output] == ((), whole)):
        tick, reads = None, reads[:2]
    variables, inputs = tuple([x.variables[0] for x in reads]), (*moments.inputs, *scalars, tick)
    return Node(TRACKED_MOMENTS, inputs, moments.attr_values, moments.outputs, variables)


def track_running_statistics(graph: Graph) -> Graph:
    """Have the kernel that finishes a batch's moments also move the running ones, in place.

    Their reads move ahead of it, and lowering keeps an old value that something else still uses.
    """
    if graph.target is CPU or all(node.op is not MOMENTS for node in graph.nodes):
        return graph
    uses, replaced = UseIndex(graph), dict[int, list[Node]]()
    for at, node in enumerate(graph.nodes):
        if node.op is not MOMENTS:
            continue
        later = _next_assignments(graph.nodes, at)
        if tracked := _tracked(uses, node, [graph.nodes[x] for x in later]):
            taken = later[: 2 * len(tracked.variables)]
            replaced |= {x: [] for x in taken}
            replaced[at] = [*(graph.nodes[x] for x in taken[::2]), tracked]
    nodes = [new for at, node in enumerate(graph.nodes) for new in replaced.get(at, [node])]
    return replace(graph, nodes=nodes).pruned()


RULES = sum_into_norm_grad, global_pooling_into_norm
