"""A back end for PyTorch's compiler: `torch.compile(model, backend="hotgrad")`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("hotgrad.torch needs PyTorch: pip install 'hotgrad[torch]'") from error
from torch import fx
from torch._dynamo.exc import SkipFrame
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch.utils._python_dispatch import _disable_current_modes

from ._public import publish
from .interop.torch import aten_tracing, call_checks, outside_graphs, partition
from .interop.torch.aten_nodes import is_bookkeeping, name_of
from .interop.torch.subgraph import Subgraph

__all__ = ["Explanation", "backend", "explain"]


@dataclass
class Explanation:
    """Which ops of a model ran on hotgrad, and which stayed in PyTorch. Print it."""

    graphs: int = 0
    on_hotgrad: Counter[str] = field(default_factory=Counter)
    in_pytorch: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)
    outside_graphs: Counter[str] = field(default_factory=Counter)
    graph_breaks: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        ours, outside = (
            ", ".join(f"{name} ({count})" for name, count in ops.most_common()) or "none"
            for ops in (self.on_hotgrad, self.outside_graphs)
        )
        return "\n".join(
            [
                f"Graphs: {self.graphs}",
                f"{self.on_hotgrad.total()} ops ran on hotgrad: {ours}",
                f"{self.in_pytorch.total()} ops stayed in PyTorch",
                *(
                    f"  {x} ({count}): {self.reasons[x]}"
                    for x, count in self.in_pytorch.most_common()
                ),
                f"{self.outside_graphs.total()} ops ran in PyTorch outside the graphs: {outside}",
                *(f"  Graph break: {reason}" for reason in self.graph_breaks),
            ]
        )

    def _note(self, node: fx.Node, reason: str | None) -> None:
        name = name_of(node).partition(".")[0]
        (self.on_hotgrad if reason is None else self.in_pytorch)[name] += 1
        if reason is not None:
            self.reasons.setdefault(name, reason)


def _translated(module: fx.GraphModule, explanation: Explanation) -> Callable[..., Any]:
    traced = aten_tracing.in_aten_ops(module)
    reasons = partition.reasons_to_stay(traced.graph)
    run: Callable[..., Any] = module.forward
    if partition.takes_any_op(reasons):
        whole = partition.split(traced, partition.assign_parts(reasons), Subgraph)
        written = partition.written_inputs(traced.graph)
        run = call_checks.unless_inputs_overlap(module, whole.forward, written)
    for node, reason in reasons.items():
        if not is_bookkeeping(node):
            explanation._note(node, reason)
    return run


def _compile(module: fx.GraphModule, explanation: Explanation) -> Callable[..., Any]:
    if aten_tracing.gives_data_a_gradient(module):
        raise SkipFrame("it writes a tensor that has a gradient through .data")
    explanation.graphs += 1
    try:
        aten_tracing.check_calls(module)
        with _disable_saved_tensors_hooks_during_tracing(), _disable_current_modes():
            return call_checks.outside_modes(_translated(module, explanation))
    except aten_tracing.UntraceableError as error:
        reason = str(error)
    except Exception as error:  # whatever the cause, PyTorch can run the graph
        reason = f"its graph could not be translated ({error!r})"
        warnings.warn(f"hotgrad left a model to PyTorch: {reason}", RuntimeWarning, 2)
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            explanation._note(node, reason)
    return call_checks.outside_modes(module.forward)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """The function that `torch.compile` finds under the name "hotgrad".

    `mode` and `options` tune PyTorch's own compiler, and have no effect here.
    """
    return _compile(module, Explanation())


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Compile a model and call it once, and report which ops ran on hotgrad.

    It clears the caches of `torch.compile`, so models that were compiled will be compiled again.
    """
    explanation, earlier = Explanation(), outside_graphs.refusals()

    def noting(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        return outside_graphs.uncounted(_compile(graph, explanation))

    # Dynamo compiles a function only a few times, and lets the shapes that it has seen decide how.
    torch.compiler.reset()
    try:
        plain = getattr(model, "_orig_mod", model)  # if it is compiled already
        compiled = torch.compile(plain, backend=noting)
        with outside_graphs.EagerOps(explanation.outside_graphs):
            compiled(*args, **kwargs)
        explanation.graph_breaks = outside_graphs.described(outside_graphs.refusals() - earlier)
    finally:
        torch.compiler.reset()
    return explanation


publish(globals())
