"""What the loops and the branch share: their plans on the CPU, and their ops' records."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..autodiff.batching import Batching
from ..autodiff.conditional import TAKES_CONDITIONALS
from ..core.context import changed
from ..core.device import CPU
from ..core.dispatch import Op, moved, peek
from ..core.op import ANY_DTYPE
from ..core.tensor import Tensor, Transformed, wrap
from ..core.typing import TensorSpec
from ..graph.lowering import fills_storage, lower
from ..graph.passes import simplify
from ..kernels.arrays.array import Array, empty
from ..kernels.arrays.planning import Planning, alias
from ..kernels.launchers.elementwise import copy
from ..tracing.replay import Plan
from .buffers import copying_views
from .placing import replaying_device, wholly_on
from .staging import Body, is_on_cpu


class BodyPlan(NamedTuple):
    plan: Plan
    in_place: list[bool]  # for each carry

    def spares(self, carries: Sequence[Array]) -> list[Array]:
        pairs = zip(carries, self.in_place, strict=True)
        return [empty((0,) if stays else x.shape, x.dtype) for x, stays in pairs]


def carries_first(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[at] for at in places] + [x for at, x in enumerate(items) if at not in places]


def plan_of(
    body: Body, arguments: Sequence[Array], carries: Mapping[int, int], buffers: Sequence[int]
) -> BodyPlan:
    """`carries` maps a result's index to its argument's. The plan and `arguments` have them first.

    Each result is row-major, in memory of its own. Only one of the `buffers`, which are places
    among the carries, may be left where its argument is.
    """

    def plan() -> BodyPlan:
        graph = replace(
            body,
            arguments=carries_first(body.arguments, list(carries.values())),
            results=carries_first(body.results, list(carries)),
        )
        graph = copying_views(graph, buffers) if buffers else graph
        donated = [graph.arguments[at] for at in buffers]
        lowered = lower(simplify(graph), list(map(wrap, arguments)), donated=donated)
        taken, in_place = {array.storage for array in lowered.arguments}, [False] * len(carries)
        with Planning() as copies:
            for place, x in enumerate(lowered.results):
                fills_it = x.contiguous and fills_storage(x)
                if place in buffers and fills_it and x.storage is lowered.arguments[place].storage:
                    lowered.results[place], in_place[place] = empty((0,), x.dtype), True
                elif x.storage in taken or not (x.storage.planned and fills_it):
                    lowered.results[place] = copy(x, empty(x.shape, x.dtype))
                taken.add(x.storage)
        lowered.steps += copies
        return BodyPlan(Plan(lowered), in_place)

    key = tuple(array.strides for array in arguments), *carries.items()
    found: BodyPlan = body.cache.get(key, plan)
    return found


class Control(NamedTuple):
    """An op with bodies. Its twin `in_python` is for bodies that call back, and for devices."""

    native: Op
    in_python: Op
    unrolled: Callable[..., Sequence[Tensor]]

    def __call__(
        self, bodies: Sequence[Body], inputs: Sequence[Tensor], *attrs: Any, is_short: bool = False
    ) -> list[Tensor]:
        """On a device, a trace has the ops of each step if the loop `is_short`."""
        on_cpu = all(map(is_on_cpu, bodies))
        has_values = not any(isinstance(x, Transformed) for x in inputs)
        if not (is_short and has_values) and (device := replaying_device(bodies)):
            places = [bodies[0].devices.get(value, CPU) for value in bodies[0].results]
            with changed(device=None):
                given = [moved(x, device) for x in inputs]
                made = self.in_python(*given, *(wholly_on(device, x) for x in bodies), *attrs)
                return list(map(moved, made, places))
        if has_values and not on_cpu:
            return list(self.unrolled(*inputs, *bodies, *attrs))
        is_native = on_cpu and not any(body.needs_python for body in bodies)
        op = self.native if is_native else self.in_python
        return list(op(*inputs, *bodies, *attrs))


def control(
    name: str,
    attributes: str,
    cpu: Callable[..., tuple[Array, ...]],
    unrolled: Callable[..., Sequence[Tensor]],
    specs: Callable[..., Sequence[TensorSpec]],
    **rules: Any,
) -> Control:
    """`unrolled` does the op's work op by op, and `specs` takes its attributes."""
    count = len(attributes.split())

    def on_host(*arguments: Any) -> tuple[Array, ...]:
        with changed(recorders=(), runner=None, transform=None, device=None):
            made = unrolled(*map(wrap, arguments[:-count]), *arguments[-count:])
        return tuple(alias(peek(tensor)) for tensor in made)

    def decomposition(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(unrolled(*arguments))

    rules = {
        "label": name.partition("_keeping")[0],
        "decomposition": decomposition,
        "result_specs": lambda *arguments: list(specs(*arguments[-count:])),
        "dtypes": ANY_DTYPE,
        **rules,
    }
    twin = Op(f"{name}_in_python", on_host, "*inputs", attributes, on_host=True, **rules)
    native = Op(name, cpu, "*inputs", attributes, overwrites=True, **rules)
    TAKES_CONDITIONALS.update((native, twin))
    return Control(native, twin, unrolled)


def for_batch(
    body: Body,
    size: int,
    arguments: Sequence[Tensor],
    batched: Sequence[bool],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The marked arguments, and the `wanted` results, have the examples on their first axis."""
    batch = Batching(size)
    pairs = zip(arguments, batched, strict=True)
    examples = [batch.example_of(x) if mark else x for x, mark in pairs]
    with batch.active():
        results = body(examples)
    return [batch.whole(y) if want else y for y, want in zip(results, wanted, strict=True)]
