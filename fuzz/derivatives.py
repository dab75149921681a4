"""A function's values and derivatives, worked out by each library.

`sources` are the places of the operands that derivatives are taken by. `upstream` has a gradient
for each float result, and `directions` a tangent for each source.
"""

from typing import NamedTuple

import numpy as np
import torch

import hotgrad as hg


class Point(NamedTuple):
    """The arrays or tensors that one evaluation takes."""

    operands: list
    upstream: list
    directions: list

    def map(self, function):
        return Point(*([x if x is None else function(x) for x in part] for part in self))


def flat(result):
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in flat(part)]
    return [] if result is None else [result]


def to_torch(array):
    return torch.from_numpy(np.array(array, "f8" if array.dtype.kind == "f" else None, order="C"))


def _pull_back(function, tensors, upstream):
    with hg.GradientTape() as tape:
        tape.watch(tensors)
        results = function(*tensors)
    return tape.gradient(results, tensors, output_gradients=upstream, unconnected="zero")


def in_hotgrad(function, sources):
    """For each kind of result, a function from a point's three lists to a list of tensors."""

    def values(operands, upstream, directions):
        return flat(function(*operands))

    def of_sources(operands):
        def float_results(*moved):
            replaced = dict(zip(sources, moved, strict=True))
            results = flat(function(*(replaced.get(at, x) for at, x in enumerate(operands))))
            return [y for y in results if y.dtype.kind == "f"]

        return float_results, [operands[at] for at in sources]

    def gradients(operands, upstream, directions):
        return _pull_back(*of_sources(operands), upstream)

    def forward_mode(operands, upstream, directions):
        return hg.jvp(*of_sources(operands), directions)[1]

    def reverse_over_reverse(operands, upstream, directions):
        inner, tensors = of_sources(operands)
        count = len(tensors)
        return _pull_back(
            lambda *both: _pull_back(inner, list(both[:count]), list(both[count:])),
            [*tensors, *upstream],
            directions,
        )

    def forward_over_reverse(operands, upstream, directions):
        inner, tensors = of_sources(operands)
        return hg.jvp(lambda *moved: _pull_back(inner, list(moved), upstream), tensors, directions)[
            1
        ]

    derivatives = gradients, forward_mode, reverse_over_reverse, forward_over_reverse
    return {kind.__name__: kind for kind in (values, *(derivatives if sources else ()))}


def torch_pull_back(results, tensors, upstream, create_graph=True):
    pairs = [(y, g) for y, g in zip(results, upstream, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in tensors]
    results, upstream = zip(*pairs, strict=True)
    return torch.autograd.grad(
        results, tensors, upstream, create_graph=create_graph, materialize_grads=True
    )


def in_torch(results, tensors, upstream, directions):
    """The derivatives of `results` by `tensors`, under the names that `in_hotgrad` gives them.

    A gradient is linear in the upstream gradient, so its own gradient by that is the tangent.
    """
    upstream = [g.requires_grad_() for g in upstream]
    gradients = torch_pull_back(results, tensors, upstream)
    second = torch_pull_back(gradients, [*tensors, *upstream], directions)
    return {
        "gradients": gradients,
        "forward_mode": second[len(tensors) :],
        "reverse_over_reverse": second,
        "forward_over_reverse": second[: len(tensors)],
    }
