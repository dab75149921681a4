"""A function of hotgrad's tensors as one step of PyTorch's autograd, with a plan or without."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ...core.dispatch import peek
from ...core.tensor import Tensor, wrap
from ...kernels.arrays.array import Array, scalar
from ...kernels.arrays.buffers import Storage
from ...kernels.arrays.planning import planned_like
from ...tracing.plans import PlanCache
from ...tracing.two_passes import Gradients
from .batched_gradients import is_batched, row_by_row
from .functional_passes import FunctionalPasses
from .second_derivatives import GradientFunction, KeptInputs, is_asked_for
from .shared_memory import as_ndarray, exported, has_moved, overwrite, shared, writable
from .taped_passes import MODIFIED, TapedPasses
from .threads import run_on_torch_threads

_MOST_GRADIENTS = 8  # of one set of shapes, by other inputs or from other outputs
Orders = Sequence[Sequence[int]]  # for each output, strides that say how its axes lie in memory
Outputs = Sequence[torch.Tensor]


class Planned:
    """`updated` lists the inputs whose new values follow the outputs.

    If the outputs are the gradients of another step's inputs, `gradients_of` lists those.
    """

    def __init__(
        self,
        passes: FunctionalPasses,
        orders: Orders,
        updated: list[int],
        gradients_of: Sequence[int] = (),
    ) -> None:
        self.gradients_of = gradients_of
        self.passes, self.orders, self.updated = passes, orders, updated
        self.gradients = PlanCache[Planned](_MOST_GRADIENTS)  # for `create_graph=True`

    @property
    def nbytes(self) -> int:
        return self.passes.nbytes + sum(each.nbytes for each in self.gradients.values())


class Unplanned(NamedTuple):
    """For one call, which fills in `updated`. Only `create_graph=True` may need its `plan`."""

    passes: TapedPasses
    orders: Orders
    updated: list[int]
    plan: Callable[[], Planned]
    gradients_of: Sequence[int] = ()


class _Seed:
    """It is taken from PyTorch's generator only if the function draws."""

    value: int | None = None

    def __call__(self) -> Tensor:
        if self.value is None:
            self.value = int(torch.randint(1 << 62, (), device="cpu"))
        return wrap(scalar(self.value, "int64").broadcast_to((1,)))


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def run_step(
    way: Planned | Unplanned, tensors: list[torch.Tensor], inputs: list[Tensor], wanted: list[int]
) -> Outputs:
    """`inputs` share the memory of `tensors`, and the `wanted` ones get gradients."""
    if wanted:
        outputs: Outputs = _AutogradFunction.apply(way, inputs, wanted, *tensors)  # type: ignore[no-untyped-call]
        return outputs
    outputs, updates, _ = _forward(way, inputs, _Seed())
    _write_updates(way, tensors, updates)
    return outputs


def _forward(
    way: Planned | Unplanned, inputs: list[Tensor], seed: _Seed
) -> tuple[Outputs, list[Tensor], Any]:
    """The outputs, the new values of the updated inputs, and what the backward pass needs."""

    def run() -> tuple[list[Array], list[Tensor], Any]:
        results, saved = way.passes.forward(inputs, seed)
        arrays = list(map(writable, map(peek, results), way.orders))
        return arrays, results[len(arrays) :], saved

    arrays, updates, saved = run_on_torch_threads(run)
    return tuple(map(exported, arrays)), updates, saved


def _write_updates(way: Planned | Unplanned, tensors: Outputs, updates: list[Tensor]) -> None:
    for place, value in zip(way.updated, updates, strict=True):
        overwrite(tensors[place], peek(value))


class _Saved(NamedTuple):
    """What the backward pass needs, unless saved-tensor hooks have it."""

    values: Any
    storages: dict[int, Storage]  # of the inputs whose memory is among them, by their places
    kept: KeptInputs


class _AutogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        way: Planned | Unplanned,
        inputs: list[Tensor],
        wanted: list[int],
        *tensors: torch.Tensor,
    ) -> Outputs:
        ctx.way, ctx.seed, ctx.has_hooks = way, _Seed(), has_saved_tensor_hooks()
        outputs, updates, saved = _forward(way, inputs, ctx.seed)
        read: Sequence[int]
        if isinstance(way, Planned):
            read, used = way.passes.gradients_read, {peek(x).storage for x in saved}
            storages = {at: x for at, y in enumerate(inputs) if (x := peek(y).storage) in used}
        else:
            read, storages = range(len(inputs)), dict(enumerate([peek(x).storage for x in inputs]))
        kept = KeptInputs(tensors, read, way.updated, ctx.has_hooks)
        _write_updates(way, tensors, updates)
        if ctx.has_hooks:  # which may copy, move or recompute each saved tensor
            for at in storages:
                as_ndarray(tensors[at])  # so that its memory stays where the hooks will look
            ctx.kept, ctx.saved_count = kept, len(saved)
            ours = [exported(peek(x)) for x in saved]
            ctx.save_for_backward(*ours, *[tensors[at] for at in kept.for_hooks])
        else:
            # PyTorch frees this after the backward pass, and checks that those inputs are the same.
            holder = torch.empty(0, device="cpu")
            vars(holder)["saved"] = _Saved(saved, storages, kept)
            checked = [tensors[at] for at in storages] if isinstance(way, Planned) else ()
            ctx.save_for_backward(holder, *checked)
        differentiable = way.passes.differentiable
        ctx.zeros = {}
        if way.gradients_of:  # in PyTorch, relu's has a derivative of zero, and not none at all
            # Without a plan, an input may be one that no gradient reads, so its history is spared.
            places = [at for at in wanted if isinstance(way, Planned) or tensors[at].is_leaf]
            ctx.zeros = {at: (tensors[at].shape, tensors[at].dtype) for at in places}
        elif len(differentiable) < len(outputs):
            others = [x for at, x in enumerate(outputs) if at not in differentiable]
            ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        ctx.strides, ctx.input_count = {at: tensors[at].stride() for at in wanted}, len(tensors)
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # as a compiled function may call it
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, upstream)):
            raise NotImplementedError("hotgrad's backward pass does not take dual tensors")
        dense = [g.to_dense() if g is not None and g.is_sparse else g for g in upstream]
        held, has_rows = ctx.saved_tensors, is_batched(dense)
        if torch.is_grad_enabled():
            find = partial(_differentiable_gradients, ctx, held)
        else:
            keep = has_rows or torch._C._autograd._get_current_graph_task_keep_graph()
            find = partial(_gradients, ctx, _backward_pass(ctx, held, keep))
        found = row_by_row(find, dense) if has_rows else find(dense)
        for at in ctx.zeros.keys() - found.keys():
            found[at] = torch.zeros(ctx.zeros[at][0], dtype=ctx.zeros[at][1], device="cpu")
        return None, None, None, *map(found.get, range(ctx.input_count))


def _has_tangent(g: torch.Tensor | None) -> bool:
    return g is not None and forward_ad.unpack_dual(g).tangent is not None


def _backward_pass(ctx: Any, held: Any, keep: bool) -> Callable[[Gradients], Gradients]:
    """`held` are the saved tensors. If asked to `keep` what it needs, it can be called again."""
    way = ctx.way
    if ctx.has_hooks:
        values = list(map(shared, held[: ctx.saved_count]))
    else:
        values, storages, kept = held[0].saved
        modified = set(filter(has_moved, storages.values()))
        if isinstance(way, Unplanned):
            modified.update(storages[at] for at in kept.modified())
            return lambda given: values.backward(given, keep, modified)
        if modified:
            raise RuntimeError(MODIFIED)
    return lambda given: way.passes.backward(values, given)


def _gradients(
    ctx: Any, backward: Callable[[Gradients], Gradients], upstream: Sequence[torch.Tensor | None]
) -> dict[int, torch.Tensor]:
    used = [upstream[place] for place in ctx.way.passes.differentiable]
    given = [None if g is None else shared(g) for g in used]

    def run() -> dict[int, Array]:
        pairs = zip(ctx.strides.items(), backward(given), strict=True)
        return {at: writable(peek(g), strides) for (at, strides), g in pairs if g is not None}

    return {at: exported(array) for at, array in run_on_torch_threads(run).items()}


def _differentiable_gradients(
    ctx: Any, held: Any, upstream: Sequence[torch.Tensor | None]
) -> dict[int, torch.Tensor]:
    """The backward pass under `create_graph=True`. See `second_derivatives.py`."""
    way = ctx.way
    kept: KeptInputs = ctx.kept if ctx.has_hooks else held[0].saved.kept
    from_hooks = held[ctx.saved_count :] if ctx.has_hooks else ()
    # Only a plan knows which inputs it can do without.
    if isinstance(way, Unplanned) and (kept.modified() or has_saved_tensor_hooks()):
        way = way.plan()
    read = way.passes.gradients_read if isinstance(way, Planned) else range(ctx.input_count)
    given = {at: g for at in way.passes.differentiable if (g := upstream[at]) is not None}
    asked = {at: x for at, x in ctx.strides.items() if is_asked_for(ctx.next_functions[at][0])}
    originals = kept.restored(read, from_hooks)
    tensors = [torch.tensor([ctx.seed.value or 0], device="cpu"), *originals, *given.values()]
    inputs = list(map(shared, tensors))
    wanted = [at for at, x in enumerate(tensors) if x.requires_grad]
    examples = [planned_like(peek(x)) for x in inputs]
    specs, ends = [(x.shape, x.dtype) for x in examples[1:]], tuple(given)
    specs = way.passes.input_specs if isinstance(way, Planned) else specs[: ctx.input_count]
    function = GradientFunction(way.passes.function, specs, read, asked, ends)

    orders, places = function.orders, function.places

    def plan() -> Planned:
        # Narrowing it again would lose any custom gradient.
        passes = FunctionalPasses(function, examples, wanted, len(asked), has_blocks=True)
        return Planned(passes, orders, [], places)

    step: Planned | Unplanned
    if isinstance(way, Planned):
        step = way.gradients.get((tuple(asked), ends, *wanted), plan)
    else:
        step = Unplanned(TapedPasses(function, wanted, len(asked)), orders, [], plan, places)
    outputs = run_step(step, tensors, inputs, wanted)
    return dict(zip(step.gradients_of, outputs, strict=True))
