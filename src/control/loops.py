"""The op behind scan and while_loop, on flat lists of tensors, with its rules.

Its inputs are the carries, then the sequences, and then what the body captured. It gives the last
carries, and the body's other results stacked. Each rule is another loop, over another body.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..autodiff.batching import AsTheyAre, Batching
from ..autodiff.callbacks import unknown_results
from ..autodiff.forward import MissingRule
from ..autodiff.streams import reserve, settle
from ..core.device import CPU
from ..core.dispatch import IDENTITY, Op, is_differentiated
from ..core.op import BY_DECOMPOSITION
from ..core.tensor import Tensor
from ..core.typing import TensorSpec
from ..kernels.arrays.array import Array, empty
from ..kernels.launchers.elementwise import writable
from ..ops.draws import ADVANCE
from ..ops.host import is_exporting
from ..ops.math.logic import where
from ..ops.shape.creation import zeros
from ..ops.shape.manipulation import concat, moveaxis, reshape
from . import fission, loop_derivatives, unstaged
from .buffers import reading_first, updated_carries
from .derivatives import Maybe
from .loop_derivatives import Pair
from .loop_info import WHILE, LoopInfo
from .marks import chosen, spread
from .placing import replaying_device
from .repeating import Loop
from .running import control, for_batch, plan_of
from .staging import Body, Staging, levels_of_derivatives, staged_or
from .unstaged import Step

# A trace on a device unrolls a shorter scan, whose gradient then computes no step again.
FEWEST_REPEATED = 16


def loop(
    step: Step, init: Sequence[Tensor], xs: Sequence[Tensor], length: int, reverse: bool = False
) -> Pair:
    """Run `step(carries, slices) -> (carries, outputs)` for each step, staged if it can be."""
    info = LoopInfo(len(init), len(xs), length, reverse)

    def in_python() -> Pair:
        with unstaged.as_a_body(info.name):
            if length == WHILE:
                return unstaged.repeat(step, list(init)), []
            return unstaged.unroll(step, list(init), xs, length, reverse)

    if is_exporting() and length:
        return in_python()
    return staged_or(partial(_staged_loop, step, list(init), list(xs), info), in_python)


def _staged_loop(step: Step, init: list[Tensor], xs: list[Tensor], info: LoopInfo) -> Pair:
    length = info.length
    # What runs outside must not be able to fail, or to give NaN, where the body never runs.
    staging = Staging(info.name, hoists=length > 0, never_runs=not length)
    carries: list[Any] = [staging.argument(x) for x in init]
    slices: list[Tensor] = [staging.argument(x, first_axis=1) for x in xs]
    with staging.active():
        following, outputs = step(list(carries), list(slices))
        if draws := staging.stream.start is not None:
            carries, following = [*carries, staging.stream.start], [*following, ADVANCE(0)]
    if not length:
        if outputs and staging.guessed:
            raise unknown_results("scan", staging.guessed)
        return list(map(IDENTITY, init)), [
            zeros((0, *y.shape), y.dtype, device=y.device) for y in outputs
        ]
    count = staging.stream.count
    count = count * length if count == 0 or (count and length != WHILE) else None
    init = [*init, reserve(count)] if draws else init
    # A carry that is only passed on, such as a table of weights, is as good as captured.
    changes = [new is not old for new, old in zip(following, carries, strict=True)]
    changes[:1] = [True] if length == WHILE else changes[:1]
    # An op needs a result, even where the body only checks indices.
    spare = [] if outputs or any(changes) else [zeros((0,), device="cpu")]
    staging.captured |= {
        staging.value_of(x): y
        for x, y, is_new in zip(carries, init, changes, strict=True)
        if not is_new
    }
    first, results = chosen(init, changes), chosen(following, changes) + outputs + spare
    body, captured = staging.finish(chosen(carries, changes) + slices, results)

    def run(body: Body, xs: list[Tensor]) -> Pair:
        if not body.results:  # all has moved out of it
            return [], []
        op = _WHILE if length == WHILE else _SCAN
        own = LoopInfo(len(first), len(xs), length, info.reverse)
        made = op([body], first + xs + captured, own, is_short=0 < length < FEWEST_REPEATED)
        return made[: len(first)], made[len(first) :]

    last, stacked = fission.in_stages(run, reading_first(body), xs, captured, length)
    pairs = zip(init, spread(last, changes), strict=True)
    last = [IDENTITY(old) if new is None else new for old, new in pairs]
    if count is None:
        settle(init[-1], last[-1])
    return last[: info.carries], stacked[: len(outputs)]


def _specs(body: Body, info: LoopInfo) -> list[TensorSpec]:
    specs = [body.specs[value] for value in body.results]
    stacked = [TensorSpec((info.length, *x.shape), x.dtype) for x in specs[info.carries :]]
    return specs[: info.carries] + stacked


def _on_cpu(*arguments: Any) -> tuple[Array, ...]:
    *arrays, body, info = arguments
    (init, xs, captured), count = info.parts(arrays), info.carries
    carries, outputs = list(map(writable, init)), [empty(*x) for x in _specs(body, info)[count:]]
    slices = [x.view(x.shape[1:], x.strides[1:]) for x in xs]
    places, buffers = {at: at for at in range(count)}, updated_carries(body, count)
    planned = plan_of(body, carries + slices + captured, places, buffers)
    repeat = Loop(*planned, info.sequences, info.length, info.reverse)
    repeat(info.name, carries + xs + captured, planned.spares(carries), outputs)
    return (*carries, *outputs)


def _unrolled(*arguments: Any) -> list[Tensor]:
    *inputs, body, info = arguments
    init, xs, captured = info.parts(inputs)

    def step(carries: list[Tensor], slices: list[Tensor]) -> Pair:
        results = body(carries + slices + captured)
        return results[: info.carries], results[info.carries :]

    if info.length == WHILE:
        while init[0].item():
            init = step(init, [])[0]
        return list(map(IDENTITY, init))
    last, stacked = unstaged.unroll(step, init, xs, info.length, info.reverse)
    return last + stacked


def _keeping_carries(*arguments: Any) -> tuple[Tensor, ...]:
    """A scan that is differentiated also gives what its gradient needs of each step."""
    *inputs, body, info = arguments
    if any(x.device is not CPU for x in inputs) and not replaying_device([body]):
        return tuple(_unrolled(*arguments))
    if levels_of_derivatives() < 2 or not (steps := _steps_from_constants(inputs, body, info)):
        return tuple(_keeping(inputs, body, info))
    # Among the kept carries, a constant would get a derivative of zero, which is not the same.
    (init, xs, captured), count = info.parts(inputs), info.carries
    cut = info.length - steps if info.reverse else steps
    parts = [[x[:cut] for x in xs], [x[cut:] for x in xs]]
    head, tail = parts[::-1] if info.reverse else parts
    first = _unrolled(*init, *head, *captured, body, info._replace(length=steps))
    if steps == info.length:
        return tuple(first)
    rest = _keeping(
        first[:count] + tail + captured, body, info._replace(length=info.length - steps)
    )
    pairs = zip(first[count:], rest[count:], strict=True)
    return (*rest[:count], *(concat(pair[::-1] if info.reverse else pair) for pair in pairs))


def _carries_take_turns(inputs: Sequence[Tensor], body: Body, info: LoopInfo) -> bool:
    """Whether the carries that depend on some carry keep changing, as when two swap places."""
    floats = [x._is_float for x in inputs[: info.carries]]
    others = [False] * (len(inputs) - info.carries)
    for start in chosen(range(info.carries), floats):
        marks, seen = [at == start for at in range(info.carries)], []
        while marks not in seen:
            seen.append(marks)
            marks = list(map(min, body.reached_by(marks + others), floats))
        if marks != seen[-1]:
            return True
    return False


def _steps_from_constants(inputs: Sequence[Tensor], body: Body, info: LoopInfo) -> int:
    """How many steps start from a carry that is not differentiated, but later is."""
    if _carries_take_turns(inputs, body, info):  # then any step may
        return info.length
    marks, steps = list(map(is_differentiated, inputs)), 0
    while steps < info.length:
        reached = zip(body.reached_by(marks)[: info.carries], inputs, strict=False)
        later = [
            at for at, (mark, x) in enumerate(reached) if mark and x._is_float and not marks[at]
        ]
        if not later:
            break
        marks, steps = [mark or at in later for at, mark in enumerate(marks)], steps + 1
    return steps


def _keeping(inputs: Sequence[Tensor], body: Body, info: LoopInfo) -> list[Tensor]:
    kept = loop_derivatives.values_to_keep(body, info)
    keeping = body.cache.get("keeping", lambda: replace(body, results=body.results + kept))
    made = _KEEPING([keeping], inputs, info._replace(kept=len(kept)))
    return made[: len(body.results)]


def _backward(
    needs: Sequence[bool], g: Maybe, out: Any, inputs: Any, body: Body, info: LoopInfo
) -> list[Any]:
    return loop_derivatives.gradients(loop, needs, g, out, inputs, body, info)


def _no_backward(g: Maybe) -> list[Any]:
    raise MissingRule(
        "while_loop: it has no reverse-mode gradient, since its steps are not kept. "
        "Use jvp or jacfwd, or a scan of a fixed length"
    )


def example_by_example(batch: Batching, op: Op, inputs: Any, attrs: dict[str, Any]) -> Any:
    """A rule for vmap that scans over the examples, so that each runs only its own ops."""
    marks = list(map(batch.owns, inputs))

    def step(_: list[Tensor], slices: list[Tensor]) -> Pair:
        pairs = zip(inputs, spread(slices, marks), strict=True)
        return [], list(op(*(x if own is None else own for x, own in pairs), **attrs))

    return tuple(loop(step, [], [x.value for x in chosen(inputs, marks)], batch.size)[1])


def _batch(batch: Batching, op: Op, inputs: Any, attrs: dict[str, Any]) -> Any:
    body, info = attrs["body"], attrs["info"]
    marks = info.with_reached_carries(body, list(map(batch.owns, inputs)))
    ends_apart = info.length == WHILE and marks[0]
    if ends_apart and not body.is_harmless:  # an example that has ended must not raise or hang
        return example_by_example(batch, op, inputs, attrs)
    if ends_apart:
        marks[: info.carries] = [True] * info.carries
    wanted = marks[: info.carries] + body.reached_by(marks)[info.carries :]
    init, xs, captured = info.parts(
        [batch.whole(x) if mark else x for x, mark in zip(inputs, marks, strict=True)]
    )
    xs = [
        moveaxis(x, 0, 1) if mark else x for x, mark in zip(xs, info.parts(marks)[1], strict=True)
    ]

    def step(carries: list[Tensor], slices: list[Tensor]) -> Pair:
        results = for_batch(body, batch.size, carries + slices + captured, marks, wanted)
        return results[: len(init)], results[len(init) :]

    def step_of_those_going(carries: list[Tensor], _: list[Tensor]) -> Pair:
        going, old = carries[1], carries[1:]
        new = [
            where(reshape(going, (batch.size, *[1] * (x.ndim - 1))), x, before)
            for x, before in zip(step(old, [])[0], old, strict=True)
        ]
        return [new[0].any(), *new], []

    if ends_apart:
        made = loop(step_of_those_going, [init[0].any(), *init], [], WHILE)[0][1:]
    else:
        last, outputs = loop(step, init, xs, info.length, info.reverse)
        stacked = zip(outputs, wanted[len(init) :], strict=True)
        made = last + [moveaxis(y, 1, 0) if want else y for y, want in stacked]
    pairs = zip(made, wanted, strict=True)
    return AsTheyAre(tuple(batch.example_of(y) if want else y for y, want in pairs))


_PARTS = "body info", _on_cpu, _unrolled, _specs
_RULES: dict[str, Any] = {"jvp": partial(loop_derivatives.tangents, loop), "batch": _batch}
_SCAN = control("scan", *_PARTS, vjp=BY_DECOMPOSITION, decomposition=_keeping_carries, batch=_batch)
_KEEPING = control("scan_keeping_carries", *_PARTS, backward=_backward, **_RULES)
_WHILE = control("while_loop", *_PARTS, backward=_no_backward, **_RULES)
