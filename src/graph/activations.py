"""Which activations of a float32 graph its plan keeps in bfloat16, under autocast.

An op takes part by declaring `Activations` (`core/op.pyx`). A value is kept in bfloat16 only if its
producer can make that and all its consumers can read it, so no cast is ever added. It must also be

- a factor that all its consumers would round anyway, or
- on a path from one autocast op to another, of which at least one really rounds.

Such a path ends where a float32 operand joins it, as in PyTorch's promotion, so a float32 residual
stream stays float32. It ends with the autocast block, and at any op that declares nothing, such as
`exp`, softmax, a loss or an optimiser, which is why no weight's gradient is ever on one.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

from ..core.device import CPU
from ..core.op import Activations
from ..kernels.arrays.array import is_float_dtype
from ..kernels.arrays.planning import Planning, planned
from ..kernels.launchers import microkernels
from ..ops.basic import SUM_TO
from .graph import Graph, Node
from .operands import SUMS, activations_of, only_moves

# A smaller value stays in L2 either way. Rounding those made small steps 3% slower (Zen 5).
FEWEST_ELEMENTS = 1 << 18


class _Link(IntEnum):
    """The most that a value is known to come from, or to lead to."""

    NOTHING = 0
    AUTOCAST = 1  # an op that may round its factors
    ROUNDING = 2  # one that does


class _Member:
    """A node that can read or write bfloat16, with those of its values that may be."""

    def __init__(self, graph: Graph, node: Node, declared: Activations) -> None:
        names = node.op.inputs * (len(node.inputs) if node.op.arity < 0 else 1)
        given = [(name, x) for name, x in zip(names, node.inputs, strict=True) if x is not None]
        self.moves, self.is_sum = only_moves(node.op), node.op in SUMS
        self.is_elementwise = self.moves or node.op.jvp == "elementwise"
        self.takes = [x for name, x in given if name in declared.takes]
        self.refuses = [x for name, x in given if name not in declared.takes]
        groups = [range(len(node.outputs))] if self.moves else declared.makes.values()
        self.groups = [[node.outputs[at] for at in x if at < len(node.outputs)] for x in groups]
        self.makes = [value for group in self.groups for value in group]
        # A bias or a scalar is not a term, and does not make the sum a float32 one.
        self.terms = [
            x
            for name, x in given
            if (self.is_sum and math.prod(graph.specs[x].shape) > 1)
            or (name == "addend" and len(graph.specs[x].shape) > 1)
        ]
        self.link = _Link.NOTHING
        if "autocast" in node.op.attributes:
            self.link = _Link.ROUNDING if _rounds(graph, node) else _Link.AUTOCAST
        # Whether its result is just the sum of its terms, with no norm or relu in between.
        self.adds_up = bool(self.terms and (self.is_sum or self.link)) and not getattr(
            node.attrs, "relu", False
        )
        # The inputs that it reads at their full precision.
        rounded = declared.factors if self.link is _Link.ROUNDING else ()
        self.needs_whole = [x for name, x in given if name not in rounded]
        self.factors = [x for name, x in given if name in rounded]
        # On a GPU, a bias's gradient may be summed from the bfloat16 that its products read.
        self.sums_gradient = node.op is SUM_TO and graph.target is not CPU


def _rounds(graph: Graph, node: Node) -> bool:
    if graph.target is not CPU:
        return True
    with Planning() as launches:
        node.op.cpu(*_arguments(graph, node))
    exact = 0, microkernels.plain("float32").address
    return any(getattr(x.settings, "microkernel", 0) not in exact for x in launches)


def _arguments(graph: Graph, node: Node) -> list[object]:
    arrays = [x if x is None else planned(*graph.specs[x]) for x in node.inputs]
    return [*arrays, *node.attr_values]


def _may_round(graph: Graph, node: Node) -> bool:
    is_declared = "autocast" in node.op.attributes and activations_of(node.op, graph.target)
    return bool(is_declared and node.attrs.autocast)


def _member(graph: Graph, node: Node) -> _Member | None:
    declared = activations_of(node.op, graph.target)
    if declared is None or ("autocast" in node.op.attributes and not _may_round(graph, node)):
        return None
    dtypes = {graph.specs[x].dtype for x in node.inputs + node.outputs if x is not None}
    if [dtype.name for dtype in dtypes if is_float_dtype(dtype)] != ["float32"]:
        return None
    if declared.suits and not declared.suits(*_arguments(graph, node)):
        return None
    return _Member(graph, node, declared)


def _origins(graph: Graph, members: list[_Member]) -> dict[int, _Link]:
    """What each value comes from, with no float32 operand joining on the way."""
    origins = defaultdict[int, _Link](lambda: _Link.NOTHING)
    for member in members:
        sizes = {x: math.prod(graph.specs[x].shape) for x in member.takes}
        # A broadcast factor, such as a gate or a cosine, only scales the others.
        least = 0 if member.moves else max(sizes.values(), default=0)
        large = [origins[x] for x in sizes if sizes[x] >= least]
        links = [origins[x] for x in member.terms] + ([member.link] if member.link else large)
        may_round = member.moves or graph.under_autocast.issuperset(member.makes)
        if may_round and links and all(links):
            origins.update(dict.fromkeys(member.makes, max(links)))
    return origins


def _justified(graph: Graph, members: list[_Member], fixed: set[int | None]) -> set[int]:
    """The values whose rounding autocast allows. The `fixed` ones have to be float32."""
    origins, leads = _origins(graph, members), defaultdict[int, _Link](lambda: _Link.NOTHING)
    read_whole, exact, factors, summed = set(fixed), set[int](), set[int](), set[int]()
    totals = {x for member in members if member.adds_up for x in member.makes}
    for member in members:
        if member.moves and not totals.isdisjoint(member.takes):
            totals.update(member.makes)
    streams = set[int]()  # what is added to a float32 sum, as a step is to a weight
    for member in reversed(members):
        onward = max([leads[x] for x in member.makes], default=_Link.NOTHING)
        for value in member.takes:
            own = _Link.NOTHING if value in member.terms else member.link
            leads[value] = max(leads[value], onward, own)
        is_on_path = onward and any(origins[x] for x in member.makes)
        feeds_stream = not streams.isdisjoint(member.makes)
        if feeds_stream and member.is_elementwise:
            streams.update(member.takes)
        if feeds_stream or not is_on_path:
            streams.update(member.terms)
        if not member.moves:
            (summed if member.sums_gradient else read_whole).update(member.needs_whole)
            factors.update(member.factors)
            # Rounding a running total after each term would let the errors add up.
            exact.update(totals.intersection(member.terms))
            if member.is_elementwise and not onward:
                exact.update(member.takes)
            continue
        for passed_on in read_whole, exact, factors, summed:
            if not passed_on.isdisjoint(member.makes):
                passed_on.update(member.takes)

    def is_on_a_path(value: int) -> bool:
        ends = origins[value], leads[value]
        return all(ends) and _Link.ROUNDING in ends and not (value in exact or value in streams)

    read_whole.update(summed - factors)
    made = [x for member in members if not member.moves for x in member.makes]
    return {x for x in made if x not in read_whole or is_on_a_path(x)}


def _tied(members: list[_Member]) -> Iterator[set[int]]:
    """The sets of values that must have one dtype, such as a value and its views."""
    neighbours = defaultdict[int, list[int]](list)
    for member in members:
        for group in [member.takes + member.makes] if member.moves else member.groups:
            for value in group:
                neighbours[value].append(group[0])
                neighbours[group[0]].append(value)
    while neighbours:
        tied, stack = set[int](), [next(iter(neighbours))]
        while stack:
            tied.add(value := stack.pop())
            stack += neighbours.pop(value, ())
        yield tied


def keep_activations_in_bfloat16(graph: Graph) -> Graph:
    """The same nodes, with the values that lowering is to keep in bfloat16."""
    if graph.devices or not any(_may_round(graph, x) and _rounds(graph, x) for x in graph.nodes):
        return graph
    members, fixed = list[_Member](), set[int | None](graph.results)
    for node in graph.nodes:
        member = _member(graph, node)
        members += [member] if member else []
        fixed.update(member.refuses if member else node.inputs)
    allowed = _justified(graph, members, fixed)
    allowed.update(*[member.makes for member in members if member.moves])
    allowed -= fixed
    fewest = FEWEST_ELEMENTS if graph.target is CPU else 0  # a GPU would need a launch to round it
    chosen = [
        tied
        for tied in _tied(members)
        if tied <= allowed and max(math.prod(graph.specs[x].shape) for x in tied) >= fewest
    ]
    return replace(graph, in_bfloat16=frozenset[int]().union(*chosen))
