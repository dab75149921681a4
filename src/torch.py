"""A back end for PyTorch's compiler: `torch.compile(model, backend="hotgrad")`."""

from __future__ import annotations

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
from .interop.torch import call_checks, outside_graphs
from .interop.torch.aten_nodes import name_of
from .interop.torch.known_calls import gives_data_a_gradient
from .interop.torch.translation import translate

__all__ = ["Explanation", "backend", "explain"]

# Without this, Dynamo leaves a checkpointed block to eager PyTorch if it sets any attribute, as the
# layers of `transformers` do. With it, the block's Python runs once, as in `hg.checkpoint`.
torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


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


def _compile(module: fx.GraphModule, explanation: Explanation) -> Callable[..., Any]:
    if gives_data_a_gradient(module):
        raise SkipFrame("it writes a tensor that has a gradient through .data")
    explanation.graphs += 1
    with _disable_saved_tensors_hooks_during_tracing(), _disable_current_modes():
        return call_checks.outside_modes(translate(module, explanation._note))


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
