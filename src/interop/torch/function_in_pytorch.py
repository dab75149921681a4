"""An `autograd.Function` that PyTorch runs, from the two graphs that Dynamo made of it.

Dynamo's own op keeps saved tensors where autograd cannot see them. It would miss a write to one,
hide them from checkpointing, and hold them until Python next collects garbage.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

_ONCE_DIFFERENTIABLE = re.compile(r'autograd.function\.py", line \d+, in wrapper\n')


def is_once_differentiable(backward: fx.GraphModule) -> bool:
    """The decorator leaves no call in the graph, only its frame in the others' tracebacks."""
    traces = (node.stack_trace or "" for node in backward.graph.nodes)
    return any(map(_ONCE_DIFFERENTIABLE.search, traces))


class Passes(NamedTuple):
    """`forward` gives the outputs and the saved values. `options` are those of Dynamo's op."""

    forward: fx.GraphModule
    backward: fx.GraphModule
    options: Mapping[str, Any]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Any) -> Any:
        outputs, saved = passes.forward.forward(*inputs)
        places = passes.options["saved_for_backward_idx"]  # the others were attributes of `ctx`
        ctx.save_for_backward(*[x if at in places else None for at, x in enumerate(saved)])
        ctx.attributes = {at: x for at, x in enumerate(saved) if at not in places}
        ctx.mark_dirty(*[outputs[at] for at in passes.options.get("dirty_idx", ())])
        ctx.mark_non_differentiable(
            *[outputs[at] for at in passes.options["non_differentiable_idx"]]
        )
        ctx.passes = passes
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # as a compiled function may call it
    def backward(ctx: Any, *upstream: Any) -> Any:
        saved = [ctx.attributes.get(at, x) for at, x in enumerate(ctx.saved_tensors)]
        return None, *ctx.passes.backward.forward(*upstream, *saved)


class _OnceDifferentiable(_Function):
    backward = staticmethod(torch.autograd.function.once_differentiable(_Function.backward))


def apply_in_pytorch(passes: Passes, only_once: bool, *inputs: Any) -> Any:
    function = _OnceDifferentiable if only_once else _Function
    return function.apply(passes, *inputs)  # type: ignore[no-untyped-call]
