"""Taking what is inside an `autograd.Function`, a checkpoint or a `vmap`, where that is exact.

Such calls are changed in a copy of Dynamo's graph. Those that are not taken stay in PyTorch.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.checkpoint import noop_context_fn

from ... import ops
from ...autodiff.recompute import checkpoint
from ...core.dispatch import Op, record
from ...core.tensor import Tensor
from ...ops.basic import filled_like
from . import partition, segments
from .aten_nodes import Block, example_of, memory_of, name_of, step_of
from .aten_program import Program
from .aten_tracing import UntraceableError, examples_of_inputs, in_aten_ops, is_idle_dropout
from .changing_numbers import has_changing_floats
from .function_in_pytorch import Passes, apply_in_pytorch, is_once_differentiable
from .known_calls import (
    DATA_ATTRIBUTE,
    KNOWN,
    changes_a_layout,
    dynamo_example,
    is_known_call,
    is_plain,
)
from .modes import MODE_CALLS, visit_under_modes
from .taped_passes import MODIFIED

Function = Callable[..., Any]
Translate = Callable[[fx.GraphModule], Function]
_VMAP_CALLS = set(
    "_add_batch_dim _remove_batch_dim _vmap_decrement_nesting _vmap_increment_nesting".split()
)


def _body_of(call: fx.Node, place: int) -> fx.GraphModule:
    name: Any = call.args[place].target  # type: ignore[union-attr]
    return segments.copy_of(operator.attrgetter(name)(call.graph.owning_module))


def _outputs_of(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _traced_whole(body: fx.GraphModule, outputs: Sequence[Any]) -> fx.Graph | None:
    """The ATen ops that give these outputs, if hotgrad takes all and none writes to an input."""
    graph, calls = body.graph, segments.calls_of(body.graph)
    inputs = graph.find_nodes(op="placeholder")
    if (
        graph.find_nodes(op="get_attr")
        or not all(is_plain(dynamo_example(x)) for x in (*inputs, *outputs))
        or segments.unknown_calls(graph)
        or segments.before_unseen_changes(graph)
        or has_changing_floats(inputs)
    ):
        return None
    try:
        traced = in_aten_ops(segments.extract(calls, inputs, outputs).module).graph
    except UntraceableError:
        return None
    if traced.find_nodes(op="get_attr") or partition.written_inputs(traced):
        return None
    reasons = partition.reasons_to_stay(traced)
    return traced if set(reasons.values()) <= {None, partition.REAL_VIEW} else None


def _are_new_tensors(graph: fx.Graph, outputs: Sequence[fx.Node]) -> bool:
    """Whether each has memory of its own, so that no write to one could reach another tensor."""
    seen = {at for node in graph.find_nodes(op="placeholder") for at in memory_of(node)}
    own = {at for node in outputs for at in memory_of(node)}
    return len(own - seen) == len(outputs)


def _on_hotgrad(graph: fx.Graph) -> Callable[..., list[Any]]:
    program = Program(graph, step_of)
    return lambda *inputs: program.run(list(inputs), True)[0]


def _become(call: fx.Node, target: Function, inputs: Sequence[Any]) -> None:
    """The call no longer takes its bodies, since `target` holds them."""
    bodies = [x for x in call.all_input_nodes if x not in inputs and len(x.users) == 1]
    call.target, call.args, call.kwargs = target, tuple(inputs), {}
    for body in bodies:
        call.graph.erase_node(body)
    if isinstance(target, Block):
        call.meta[KNOWN] = True


class _CustomGradient(Block):
    """A Function, whose forward graph gives `count` outputs, and then what it saves.

    Its backward graph gives the gradients of the inputs at `places`.
    """

    __name__ = "autograd_function"

    def __init__(
        self, in_pytorch: Function, graphs: list[fx.Graph], count: int, places: list[int]
    ) -> None:
        self._in_pytorch, self.graph, self._count, self._places = (
            in_pytorch,
            graphs[0],
            count,
            places,
        )
        self._forward, self._backward = map(_on_hotgrad, graphs)
        self._nodes = [*graphs[0].find_nodes(op="placeholder"), *_outputs_of(graphs[0])]

    def __call__(self, *inputs: Any) -> Any:
        return self._in_pytorch(*inputs)

    def on_hotgrad(self, *inputs: Any) -> list[Any]:
        given = [ops.stop_gradient(x) if isinstance(x, Tensor) else x for x in inputs]
        results, first_saved = self._forward(*given), len(inputs) + self._count
        outputs = tuple(map(ops.stop_gradient, results[: self._count]))
        values, start = [*inputs, *results[self._count :]], len(inputs)
        numbers = {at: x for at, x in enumerate(values) if not isinstance(x, Tensor)}

        def backward(g: Any, out: Any, inputs: Any) -> list[Tensor | None]:
            kept = [numbers.get(at, x) for at, x in enumerate(inputs)]
            # A saved input or output is read as such, so that a second derivative can follow it.
            held = [*kept[:start], *out, *kept[start:]]
            saved = [held[self._nodes.index(node)] for node in self._nodes[first_saved:]]
            upstream = [filled_like(y, 0) if x is None else x for x, y in zip(g, out, strict=True)]
            found = dict(zip(self._places, self._backward(*upstream, *saved), strict=True))
            return [found[at].astype(x.dtype) if at in found else None for at, x in enumerate(kept)]

        tensors = tuple(x if isinstance(x, Tensor) else None for x in values)
        record(Op(self.__name__, None, "*inputs", backward=backward), tensors, (), outputs)
        return list(outputs)


def _without_outer_modes(body: fx.GraphModule) -> fx.GraphModule:
    """Dynamo has a Function's passes turn gradients off, which would lose second derivatives."""
    calls = segments.calls_of(body.graph)
    if len(calls) > 1 and calls[0].target is calls[-1].target is torch._C._set_grad_enabled:
        body.graph.erase_node(calls[0])
        body.graph.erase_node(calls[-1])
        body.recompile()
    return body


def _shape_of(node: Any) -> str:
    return str(getattr(dynamo_example(node), "shape", None))


def _take_function(call: fx.Node) -> None:
    """Make it a custom gradient, with the Function's own backward pass as the rule."""
    forward, backward = (_without_outer_modes(_body_of(call, place)) for place in (0, 1))
    options, inputs, only_once = dict(call.kwargs), call.args[2:], is_once_differentiable(backward)

    def autograd_function(*inputs: Any) -> Any:
        return apply_in_pytorch(Passes(forward, backward, options), only_once, *inputs)

    _become(call, autograd_function, inputs)
    (outputs, saved), gradients = _outputs_of(forward.graph), _outputs_of(backward.graph)
    if only_once or options["non_differentiable_idx"] or options.get("dirty_idx"):
        return
    wanted = [at for at, x in enumerate(inputs) if getattr(dynamo_example(x), "requires_grad", 0)]
    places = [at for at in wanted if gradients[at] is not None]
    if any(_shape_of(gradients[at]) != _shape_of(inputs[at]) for at in places):
        return
    with torch.no_grad():
        first = _traced_whole(forward, [*outputs, *saved])
        with torch.autocast("cpu", enabled=False):
            second = _traced_whole(backward, [gradients[at] for at in places])
    if first is None or second is None or any(map(_is_random, second.nodes)):
        return
    graphs, made = [first, second], _outputs_of(first)[: len(outputs)]
    if _are_new_tensors(first, made) and all(example_of(x).is_floating_point() for x in made):
        _become(call, _CustomGradient(autograd_function, graphs, len(outputs), places), inputs)


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _checkpointed(function: Function, policy: Function = noop_context_fn) -> Function:
    """Under PyTorch's checkpoint. Dynamo's own op would draw other random numbers the second time.

    Dynamo also makes buffers arguments, which PyTorch would not let the function itself write to.
    """

    def checkpoint(*inputs: Any) -> Any:
        held = {at: x for at, x in enumerate(inputs) if torch.is_tensor(x) and not x.requires_grad}
        versions = {at: x._version for at, x in held.items() if not x.is_inference()}

        def run(*given: Any) -> Any:
            if any(held[at]._version != version for at, version in versions.items()):
                raise RuntimeError(MODIFIED)
            results = function(*(held.get(at, x) for at, x in enumerate(given)))
            for at in [at for at, version in versions.items() if held[at]._version != version]:
                del versions[at]
            return results

        others = [None if at in held else x for at, x in enumerate(inputs)]
        return torch_checkpoint.checkpoint(
            run, *others, use_reentrant=False, early_stop=False, context_fn=policy
        )

    return checkpoint


class _Checkpoint(Block):
    __name__ = "checkpoint"

    def __init__(self, body: fx.GraphModule, graph: fx.Graph) -> None:
        self._body, self.graph, self._run = body, graph, checkpoint(_on_hotgrad(graph))

    def __call__(self, *inputs: Any) -> Any:
        return _checkpointed(self._body.forward)(*inputs)

    def on_examples(self, *inputs: Any) -> Any:
        return self._body.forward(*inputs)

    def on_hotgrad(self, *inputs: Any) -> list[Any]:
        outputs: list[Any] = self._run(*inputs)
        return outputs


def _mark_floats(body: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Only the outermost graph's inputs say which tensors stand for Python's floats."""
    for inner, outer in zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True):
        inner.meta["grapharg"] = getattr(outer, "meta", {}).get("grapharg")


def _take_region(call: fx.Node, translate: Translate | None) -> None:
    """A `nested_compile_region` is an ordinary call, which Dynamo's own op cannot make."""
    body, inputs = _body_of(call, 0), call.args[2:]
    _mark_floats(body, inputs)
    function = translate(body) if translate else body.forward

    def nested_compile_region(*inputs: Any) -> Any:
        return function(*inputs)

    _become(call, nested_compile_region, inputs)


def _is_one_part(graph: fx.Graph) -> bool:
    return len(set(partition.assign_parts(dict.fromkeys(segments.calls_of(graph))).values())) == 1


def _take_checkpoint(call: fx.Node, translate: Translate | None) -> None:
    """Make it `hg.checkpoint` if its body is one part, or else PyTorch's, around our parts."""
    body, inputs = _body_of(call, 0), call.args[1:]
    policy = body.meta.get("_checkpoint_context_fn")  # which chooses among PyTorch's own ops
    if policy or not translate:
        _become(call, _checkpointed(body.forward, policy or noop_context_fn), inputs)
        return
    _mark_floats(body, inputs)
    take_insides(body.graph, translate)
    body.recompile()
    graph = _traced_whole(body, _outputs_of(body.graph))
    if graph and _is_one_part(graph) and _are_new_tensors(graph, _outputs_of(graph)):
        _become(call, _Checkpoint(body, graph), inputs)
    else:
        _become(call, _checkpointed(translate(body)), inputs)


def _only_runs_ops(node: fx.Node) -> bool:
    is_special = node.target in (DATA_ATTRIBUTE, *MODE_CALLS) or changes_a_layout(node)
    is_ordinary = not (is_special or is_idle_dropout(node.target, node.args, node.kwargs))
    return name_of(node) in _VMAP_CALLS or (is_known_call(node) and is_ordinary)


def _is_cast_again(node: fx.Node) -> bool:
    """Whether autocast, whose casts a trace of `vmap` already has, would act on the op."""
    op, key = node.target, torch.DispatchKey.AutocastCPU
    is_listed = isinstance(op, OpOverload) and op.has_kernel_for_dispatch_key(key)
    return is_listed and torch.is_autocast_enabled("cpu")


def _take_vmap(region: list[fx.Node]) -> None:
    """Replace it with the ops on whole batches that PyTorch would run and differentiate."""
    if not all(map(_only_runs_ops, region)):
        return
    mapped = segments.extract(region)
    if not all(is_plain(dynamo_example(x)) for x in (*mapped.inputs, *mapped.outputs)):
        return
    try:
        trace = make_fx(mapped.module, tracing_mode="symbolic")
        batched = trace(*examples_of_inputs(mapped.module))
    except Exception:  # whatever the cause, PyTorch can run it
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
        return
    if not (
        partition.written_inputs(batched.graph) or any(map(_is_cast_again, batched.graph.nodes))
    ):
        batched.graph.eliminate_dead_code()  # what autograd saved
        batched.recompile()

        def vmap(*inputs: Any) -> Any:
            return batched.forward(*inputs)

        mapped.replace_with(vmap).meta[KNOWN] = True


def take_insides(graph: fx.Graph, translate: Translate) -> None:
    """`translate` gives a function that runs a graph of Dynamo's, as far as it can on hotgrad."""
    for node in segments.calls_of(graph):
        if name_of(node) == "requires_grad_" and not dynamo_example(node.args[0]).is_leaf:
            node.replace_all_uses_with(node.all_input_nodes[0])  # it has a gradient already
            graph.erase_node(node)
        elif name_of(node) == "lazy_load_decompositions":  # which Dynamo has called by now
            graph.erase_node(node)
    fixed = segments.before_unseen_changes(graph)
    regions = segments.transformed_regions(graph)
    starts = {region[0]: region for region in regions if fixed.keys().isdisjoint(region)}
    transformed = {node for region in regions for node in region}

    def take(node: fx.Node) -> None:
        if node in starts:
            _take_vmap(starts[node])
        elif node.op != "call_function" or node in transformed:
            pass
        elif name_of(node) == "tag_activation_checkpoint":
            _take_checkpoint(node, None if node in fixed else translate)
        elif name_of(node) == "invoke_subgraph":
            _take_region(node, None if node in fixed else translate)
        elif name_of(node) == "autograd_function_apply" and node not in fixed:
            _take_function(node)

    visit_under_modes(graph.nodes, take)
