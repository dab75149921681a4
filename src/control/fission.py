"""Taking out of a scan what need not wait for the step before, to do it for all steps at once.

On small tensors a launch costs more than its arithmetic. So the ops that depend on no carry run
before the loop, and those that no carry depends on run after it, both under vmap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..autodiff.batching import Batching
from ..autodiff.forward import Tangents
from ..core.context import context
from ..core.dispatch import is_differentiated
from ..core.tensor import Tensor
from ..graph.graph import Node
from ..graph.interpreter import run_nodes
from ..kernels.launchers.elementwise import Formula
from .placing import replaying_device
from .staging import Body, is_on_cpu

FEWEST_STEPS = 16
# Larger values gain nothing, and this bounds the memory of each that is kept for all steps.
MOST_PER_STEP, MOST_IN_ALL = 1024, 1 << 21
# Beside the formulas, these ops have a rule for vmap that is one launch or none.
_BATCHED_WELL = frozenset(
    """
    astype broadcast_to cholesky cholesky_grad concat det identity index index_add inv linear
    logsumexp logsumexp_grad matmul max min minus_product permute_dims reshape slogdet softmax
    solve solve_triangular split stop_gradient sum take tensor
    """.split()
)
# These have no infinite slope. Under a tape, no other op moves ahead of the loop: the last
# carry may be unused, and zero times that slope would be NaN.
_NEVER_STEEP = frozenset(
    """
    add astype broadcast_to concat cos exp identity index linear logsumexp matmul multiply negative
    permute_dims relu reshape sigmoid sin softmax split square stop_gradient subtract sum take tanh
    """.split()
)
_VIEWS = "broadcast_to", "index", "permute_dims", "reshape"
# Runs a body on the sequences, and gives its last carries and stacked outputs.
Run = Callable[[Body, list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def fits(size: int, length: int) -> bool:
    """Whether to keep a value for all steps. Inside a transform, its final size is not known."""
    is_small = size <= MOST_PER_STEP and size * length <= MOST_IN_ALL
    return is_small and length >= FEWEST_STEPS and context().transform is None


def _inputs_of(nodes: Iterable[Node]) -> set[Any]:
    return {value for node in nodes for value in node.inputs}


def _stages(
    body: Body, carries: int, length: int, watched: set[Any]
) -> tuple[list[Node], list[Node], list[Node]]:
    """The nodes to run before the loop, in it, and after it. Those with no use are left out.

    `watched` has the arguments that are differentiated.
    """
    shared = {None, *body.arguments[carries:]}

    def can_move(node: Node) -> bool:
        values = [x for x in (*node.inputs, *node.outputs) if x is not None and x not in shared]
        return (
            not node.op.on_host
            and (type(node.op.cpu) is Formula or node.op.name in _BATCHED_WELL)
            and all(fits(math.prod(body.specs[x].shape), length) for x in values)
        )

    before, rest, early = [], [], set(shared)
    for node in body.pruned().nodes:
        is_watched = not watched.isdisjoint(node.inputs)
        watched.update(x for x in node.outputs if is_watched and body.specs[x].dtype.kind in "fV")
        is_steep = is_watched and node.op.name not in _NEVER_STEEP and node.output in watched
        if early.issuperset(node.inputs) and can_move(node) and not is_steep:
            early.update(node.outputs)
            before.append(node)
        else:
            rest.append(node)
    inside, after, awaited = [], [], set[Any](body.results[:carries])
    late = set[Any](body.results[carries:])
    for node in reversed(rest):
        leaves = awaited.isdisjoint(node.outputs) and can_move(node)
        # A view is made again outside, since the loop would have to copy it.
        if leaves or (node.op.name in _VIEWS and node.output in late and can_move(node)):
            late.update(node.inputs)
            after.append(node)
        if not leaves:
            awaited.update(node.inputs)
            inside.append(node)
    return before, inside[::-1], after[::-1]


def in_stages(
    run: Run, body: Body, xs: Sequence[Tensor], captured: Sequence[Tensor], length: int
) -> tuple[list[Tensor], list[Tensor]]:
    """What `run(body, xs)` gives, with less in the loop."""
    # Forward mode splits its own loop, where it is known which steps have no tangent.
    has_tangents = any(isinstance(each, Tangents) for each in context().recorders)
    if has_tangents or not (fits(0, length) and (is_on_cpu(body) or replaying_device([body]))):
        return run(body, list(xs))
    first_captured = len(body.arguments) - len(captured)
    carries, steps = first_captured - len(xs), Batching(length)
    pairs = zip(body.arguments[carries:], (*xs, *captured), strict=True)
    watched = {value for value, x in pairs if is_differentiated(x)}
    before, inside, after = _stages(body, carries, length, watched)
    outer = body.arguments[first_captured:]
    given = [*map(steps.example_of, xs), *captured]
    values: dict[Any, Any] = {None: None, **dict(zip(body.arguments[carries:], given, strict=True))}
    with steps.active():
        run_nodes(body, before, values)
    needed = _inputs_of(inside) | {*body.results[:carries]}
    slices = sorted(needed & values.keys() - {None, *outer})
    made_after = {value for node in after for value in node.outputs}
    outputs = sorted((_inputs_of(after) | {*body.results[carries:]}) - values.keys() - made_after)
    if inside and not (outputs or carries):  # they only check values, and an op needs a result
        outputs = [inside[-1].output]
    lighter = replace(
        body,
        nodes=inside,
        arguments=body.arguments[:carries] + slices + outer,
        results=body.results[:carries] + outputs,
    )
    last, stacked = run(lighter, [steps.whole(values[x]) for x in slices])
    values.update(zip(outputs, map(steps.example_of, stacked), strict=True))
    with steps.active():
        run_nodes(body, after, values)
    return last, [steps.whole(values[x]) for x in body.results[carries:]]
