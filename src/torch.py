"""A back end for PyTorch's compiler: `torch.compile(model, backend="hotgrad")`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("hotgrad.torch needs PyTorch: pip install 'hotgrad[torch]'") from error
from torch import fx

from ._public import publish
from .interop import aten_tracing, torch_partition
from .interop.aten_nodes import is_bookkeeping, name_of
from .interop.torch_function import Stretch

__all__ = ["Explanation", "backend", "explain"]


@dataclass
class Explanation:
    """Which ops of a model ran on hotgrad, and which stayed in PyTorch. Print it."""

    graphs: int = 0
    on_hotgrad: Counter[str] = field(default_factory=Counter)
    in_pytorch: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        ours = ", ".join(f"{name} ({count})" for name, count in self.on_hotgrad.most_common())
        return "\n".join(
            [
                f"Graphs: {self.graphs}. Code that Dynamo leaves outside them runs in PyTorch.",
                f"{self.on_hotgrad.total()} ops ran on hotgrad: {ours or 'none'}",
                f"{self.in_pytorch.total()} ops stayed in PyTorch",
                *(
                    f"  {x} ({count}): {self.reasons[x]}"
                    for x, count in self.in_pytorch.most_common()
                ),
            ]
        )

    def _note(self, node: fx.Node, reason: str | None) -> None:
        name = name_of(node).partition(".")[0]
        (self.on_hotgrad if reason is None else self.in_pytorch)[name] += 1
        if reason is not None:
            self.reasons.setdefault(name, reason)


def _translated(module: fx.GraphModule, explanation: Explanation) -> fx.GraphModule:
    module = aten_tracing.in_aten_ops(module)
    reasons = torch_partition.reasons_to_stay(module.graph)
    parts = torch_partition.assign_parts(module.graph, reasons)
    whole = torch_partition.split(module, parts, Stretch)
    for node, reason in reasons.items():
        if not is_bookkeeping(node):
            explanation._note(node, reason)
    return whole


def _compile(module: fx.GraphModule, explanation: Explanation) -> Callable[..., Any]:
    explanation.graphs += 1
    if (reason := aten_tracing.why_not_at_all(module)) is None:
        try:
            return _translated(module, explanation).forward
        except Exception as error:  # whatever the cause, PyTorch can run the graph
            reason = f"its graph could not be translated ({error!r})"
            warnings.warn(f"hotgrad left a model to PyTorch: {reason}", RuntimeWarning, 2)
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            explanation._note(node, reason)
    return module.forward


def backend(module: fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    """The function that `torch.compile` finds under the name "hotgrad"."""
    return _compile(module, Explanation())


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Compile a model and call it once, and report which ops ran on hotgrad."""
    explanation = Explanation()
    torch.compile(model, backend=lambda module, _: _compile(module, explanation))(*args, **kwargs)
    return explanation


publish(globals())
