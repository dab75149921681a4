"""A subgraph that hotgrad runs, as a function in PyTorch's autograd that replays two plans."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from ...core.dispatch import peek
from ...core.tensor import Tensor, wrap
from ...kernels.arrays.array import Array, dtype_named, empty, from_numpy, is_bfloat16
from ...kernels.arrays.planning import may_change
from ...kernels.launchers.elementwise import copy
from ...tracing.plans import PlanCache
from ...tracing.two_passes import Forward
from .aten_nodes import DTYPES, Values, example_of, hint, run_graph
from .functional_passes import FunctionalPasses
from .second_derivatives import GradientPasses, KeptInputs, is_asked_for
from .threads import run_on_torch_threads

# Each holds plans, but none of a step's memory.
_MAX_SHAPES = 256
_MAX_GRADIENTS = 8  # of one set of shapes, by other inputs or from other outputs


def _as_ndarray(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The same memory. This way is several times quicker than PyTorch's `__dlpack__`."""
    if tensor.dtype is torch.bfloat16:
        bits = tensor.detach().resolve_neg().view(torch.int16).numpy()
        return bits.view(dtype_named("bfloat16"))
    return tensor.numpy(force=True)


def _shared(tensor: torch.Tensor) -> Tensor:
    return wrap(from_numpy(_as_ndarray(tensor)))


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Those that leave no gaps, with the axes in memory in the order of the strides `order`."""
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=order.__getitem__):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _lies_like(array: Array, order: Sequence[int]) -> bool:
    axes = zip(array.strides, _dense_strides(array.shape, order), array.shape, strict=True)
    return all(step == wanted or size == 1 for step, wanted, size in axes)


def _writable(tensor: Tensor, strides: Sequence[int]) -> Array:
    """An array that its holder may write to, with its axes in memory in the order of `strides`."""
    array = peek(tensor)
    if may_change(array) and (array.strides == strides or _lies_like(array, strides)):
        return array
    return copy(array, empty(array.shape, array.dtype, strides))


def _exported(array: Array) -> torch.Tensor:
    values = array.numpy(writable=True)
    if is_bfloat16(values.dtype):  # bfloat16, which PyTorch does not take from NumPy
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def _for_hooks(tensor: Tensor) -> torch.Tensor:
    array = peek(tensor)
    is_flipped = min(array.strides, default=0) < 0  # which PyTorch's tensors cannot be
    return _exported(copy(array, empty(array.shape, array.dtype)) if is_flipped else array)


class _Traced(NamedTuple):
    """The subgraph for one set of shapes."""

    passes: FunctionalPasses
    numbers: dict[int, Any]  # the outputs that are not tensors, by their places
    updated: list[int]  # the input tensors whose new values follow the outputs
    strides: list[tuple[int, ...]]  # of the outputs that are tensors
    gradients: PlanCache[_Traced]  # its backward pass as a function, for `create_graph=True`


class Subgraph(torch.nn.Module):
    """Stands in for a graph whose every op hotgrad can run."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self._graph, self._traces = graph, PlanCache[_Traced | None](_MAX_SHAPES)
        nodes: Any = graph.output_node().args[0]
        examples = [x for x in map(example_of, nodes) if isinstance(x, torch.Tensor)]
        self._orders = [tuple(max(hint(step), 1) for step in x.stride()) for x in examples]
        self._dtypes, self._output_count = [DTYPES[x.dtype] for x in examples], len(nodes)

    def forward(self, *inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        tracked = tensors if torch.is_grad_enabled() else []
        wanted = [at for at, x in enumerate(tracked) if x.requires_grad]
        key = *[x.shape if isinstance(x, torch.Tensor) else repr(x) for x in inputs], *wanted
        traced = self._traces.get(key, lambda: self._trace(inputs, wanted))
        if traced is not None:
            try:
                made = iter(_AutogradFunction.apply(traced, wanted, *tensors))  # type: ignore[no-untyped-call]
            except (IndexError, ValueError):  # a bad index, for which PyTorch has its own error
                pass
            else:
                numbers, places = traced.numbers, range(self._output_count)
                return [numbers[at] if at in numbers else next(made) for at in places]
        return self._in_pytorch(inputs)

    def _in_pytorch(self, inputs: Sequence[Any]) -> Any:
        interpreter = fx.Interpreter(self, graph=self._graph)
        interpreter.extra_traceback = False
        return interpreter.run(*inputs)

    def _trace(self, inputs: Sequence[Any], wanted: list[int]) -> _Traced | None:
        """None if an op that took the first sizes refuses these. PyTorch then runs the graph."""
        numbers: dict[int, Any] = {}
        updated: list[int] = []
        shapes: list[Sequence[int]] = []
        placeholders = self._graph.find_nodes(op="placeholder")
        holders = [
            x
            for x, given in zip(placeholders, inputs, strict=True)
            if isinstance(given, torch.Tensor)
        ]

        others = [None if isinstance(x, torch.Tensor) else x for x in inputs]

        def function(tensors: list[Tensor]) -> list[Tensor]:
            """It is kept, and may be traced again, for second derivatives."""
            given = dict(zip(holders, tensors, strict=True))
            values: Values = {}
            arguments = [given.get(node, x) for node, x in zip(placeholders, others, strict=True)]
            lent = {peek(x).storage for x in tensors}
            outputs = run_graph(self._graph, arguments, values, lent)
            numbers.update({at: x for at, x in enumerate(outputs) if not isinstance(x, Tensor)})
            updated[:] = [at for at, node in enumerate(holders) if values[node] is not given[node]]
            shapes[:] = [x.shape for x in outputs if isinstance(x, Tensor)]
            made = zip([x for x in outputs if isinstance(x, Tensor)], self._dtypes, strict=True)
            return [x.astype(dtype) for x, dtype in made] + [values[holders[at]] for at in updated]

        examples = [peek(_shared(x)) for x in inputs if isinstance(x, torch.Tensor)]
        try:
            passes = FunctionalPasses(function, examples, wanted, len(self._orders))
        except (NotImplementedError, TypeError, ValueError, IndexError, OverflowError) as error:
            warnings.warn(f"hotgrad left a call to PyTorch: {error!r}", RuntimeWarning, 2)
            return None
        strides = list(map(_dense_strides, shapes, self._orders))
        return _Traced(passes, numbers, updated, strides, PlanCache(_MAX_GRADIENTS))


class _AutogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, traced: _Traced, wanted: list[int], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        memories, count = list(map(_as_ndarray, tensors)), len(traced.strides)
        inputs = [wrap(from_numpy(memory)) for memory in memories]
        seed = int(torch.randint(1 << 62, (), device="cpu")) if traced.passes.is_random else 0

        def run() -> tuple[Forward, list[Array]]:
            made = traced.passes.forward(inputs, seed)
            return made, list(map(_writable, made.outputs[:count], traced.strides))

        (results, saved), arrays = run_on_torch_threads(run)
        outputs = tuple(map(_exported, arrays))
        ctx.has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        kept = KeptInputs(tensors, traced.passes.gradients_read, traced.updated, ctx.has_hooks)
        for place, value in zip(traced.updated, results[count:], strict=True):
            memories[place][...] = peek(value).numpy()
        if ctx.has_hooks:  # which may copy, move or recompute each saved tensor
            ctx.kept, ctx.saved_count = kept, len(saved)
            ctx.save_for_backward(*map(_for_hooks, saved), *[tensors[at] for at in kept.for_hooks])
        else:
            # PyTorch frees this after the backward pass, and checks that those inputs are the same.
            holder, storages = torch.empty(0), {peek(x).storage for x in saved}
            vars(holder).update(saved=saved, kept=kept)
            pairs = zip(tensors, inputs, strict=True)
            ctx.save_for_backward(holder, *[x for x, y in pairs if peek(y).storage in storages])
        ctx.mark_non_differentiable(
            *(x for at, x in enumerate(outputs) if at not in traced.passes.differentiable)
        )
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.gradients, ctx.seed = traced.passes, traced.gradients, seed
        ctx.strides, ctx.input_count = {at: tensors[at].stride() for at in wanted}, len(tensors)
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # as a compiled function may call it
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(ctx, upstream)
        used = [upstream[place] for place in ctx.passes.differentiable]
        held = ctx.saved_tensors
        saved = list(map(_shared, held[: ctx.saved_count])) if ctx.has_hooks else held[0].saved
        given = [None if g is None else _shared(g.to_dense() if g.is_sparse else g) for g in used]

        def run() -> dict[int, Array]:
            pairs = zip(ctx.strides.items(), ctx.passes.backward(saved, given), strict=True)
            return {at: _writable(g, strides) for (at, strides), g in pairs if g is not None}

        found: list[torch.Tensor | None] = [None] * ctx.input_count
        for place, array in run_on_torch_threads(run).items():
            found[place] = _exported(array)
        return None, None, *found


def _differentiable_gradients(
    ctx: Any, upstream: Sequence[torch.Tensor | None]
) -> list[torch.Tensor | None]:
    """The backward pass under `create_graph=True`. See `second_derivatives.py`."""
    held = ctx.saved_tensors
    kept = (
        ctx.kept.restored(held[ctx.saved_count :]) if ctx.has_hooks else held[0].kept.restored(())
    )
    given = {at: g for at in ctx.passes.differentiable if (g := upstream[at]) is not None}
    asked = tuple([at for at in ctx.strides if is_asked_for(ctx.next_functions[at][0])])
    tensors = [torch.tensor([ctx.seed], device="cpu"), *kept]
    tensors += [g.to_dense() if g.is_sparse else g for g in given.values()]
    wanted = [at for at, x in enumerate(tensors) if x.requires_grad]

    def trace() -> _Traced:
        examples = [peek(_shared(x)) for x in tensors]
        passes = GradientPasses(ctx.passes, asked, list(given), examples, wanted)
        strides = [ctx.strides[at] for at in passes.places]
        return _Traced(passes, {}, [], strides, PlanCache(_MAX_GRADIENTS))

    traced = ctx.gradients.get((asked, tuple(given), *wanted), trace)
    made = _AutogradFunction.apply(traced, wanted, *tensors)  # type: ignore[no-untyped-call]
    found = dict(zip(traced.passes.places, made, strict=True))
    return [found.get(at) for at in range(ctx.input_count)]
