"""The GPU's launchers of attention, which choose between cuDNN and our own kernels.

cuDNN multiplies a hidden value by zero, which spreads a NaN, and it keeps only one statistic for
each softmax. So our kernels follow it, and make again any tile that those may have spoiled.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...arrays.array import Array, empty, is_bfloat16
from ...arrays.planning import planned
from ...launchers import attention as common
from ...launchers.elementwise import copy
from ..kernels.attention import launching as own
from ..kernels.rounding import in_bfloat16
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call, launcher
from . import library, running
from .checking import Reference, Values
from .plans import Problem, layout_of

_FEWEST_QUERIES = 16  # that repay a plan. Decoding has fewer, and would need one for each length
_LARGEST_MASK = 1 << 27  # elements, if it has to be written out for each query
_ROW_MAJOR, _HEADS_INSIDE = (4, 3, 2, 1), (4, 2, 3, 1)  # as strides that only give the order


def _compact(mask: Array) -> Array:
    """It keeps an axis for the queries, since cuDNN's gradients are wrong if it broadcasts that."""
    outer = (size if step else 1 for size, step in zip(mask.shape[:2], mask.strides, strict=False))
    return mask.view((*outer, *mask.shape[2:]), mask.strides)


def _obstacle(q: Array, k: Array, v: Array, *rest: Any, **options: Any) -> str | None:
    mask, draw, offset = rest
    if options["precision"] != "bfloat16" and not all(is_bfloat16(x.dtype) for x in (q, k, v)):
        return "it needs bfloat16 or autocast"
    if draw is not None:
        return "its dropout would not follow the seed"
    if offset is not None:
        return "it takes no query_offset"
    if any(not size or size % 8 for size in (q.shape[3], v.shape[3])):
        return "it needs features in multiples of eight"
    if k.shape[2] < 2 or (options["causal"] and q.shape[2] < 2):
        return "it needs more than one key to be seen"
    if not 0 < options["scale"] < math.inf:
        return "it needs a positive scale"
    if mask and 0 in mask.strides[2:] and _compact(mask).size > _LARGEST_MASK:
        return "its mask would take too much memory"
    return None


def _is_chosen(q: Array, k: Array, v: Array, *rest: Any, **options: Any) -> bool:
    if not math.prod(q.shape[:3]) * v.shape[3]:
        return False
    obstacle = _obstacle(q, k, v, *rest, **options)
    return library.is_chosen("attention", obstacle, q.shape[2] >= _FEWEST_QUERIES)


def _order_of(x: Array) -> tuple[int, ...]:
    return _HEADS_INSIDE if 0 < x.strides[1] < x.strides[2] else _ROW_MAJOR


def _operand(x: Array) -> Array:
    """In bfloat16, with each row of features dense and aligned. Gaps between rows may stay."""
    steps = [step for size, step in zip(x.shape[:3], x.strides, strict=False) if size > 1]
    has_rows = x.strides[3] == 1 and all(step >= x.shape[3] and not step % 8 for step in steps)
    return x if has_rows and is_bfloat16(x.dtype) else in_bfloat16(x, _order_of(x))


def _sample(problem: Problem, has_mask: bool, place: int, noise: Values) -> Values:
    """Scores are of about one. A mask hides some keys, but never the first."""
    q, k = (x.shape for x in problem.operands[:2])
    if has_mask and place == len(problem.operands) - 1:
        rows = np.resize(np.where(noise < -1, -np.inf, noise), (509, k[2]))
        rows[:, 0] = 0
        return rows.ravel()
    gain: float = dict(problem.options)["attn_scale"] * math.sqrt(q[3])
    return noise if place else noise / np.float32(gain)


def _run(
    gpu: Gpu, results: list[Array], operands: list[Array], mask: Array | None, **options: Any
) -> bool:
    (q, k, v), is_forward = operands[:3], len(results) == 2
    operands = [*operands, mask] if mask else operands
    layouts = (tuple(layout_of(x, (3, 2, 1, 0)) for x in each) for each in (results, operands))
    made, taken = layouts
    given = ("attn_scale", options["scale"]), ("use_causal_mask", options["causal"])
    problem = Problem("sdpa" if is_forward else "sdpa_backward", "bfloat16", made, taken, given)
    flops = own.flops_of(q, k, v, options["causal"], *((1, 1) if is_forward else (3, 2)))
    unit = "attention" if is_forward else "attention's gradient"
    work = Work(f"cuDNN's {unit}", bytes_of(*results, *operands), flops, unit)
    reference = Reference(
        functools.partial(_own_forward if is_forward else _own_backward, **options),
        functools.partial(_sample, problem, mask is not None),
    )
    return running.run(gpu, problem, [*results, *operands], work, reference)


def _own_forward(gpu: Gpu, out: Array, sums: Array, *operands: Array, **options: Any) -> Any:
    """With cuDNN's arguments. Returns ours, from the statistics on."""
    q, k, v, *masks = operands
    mask = masks[0].broadcast_to((*q.shape[:3], k.shape[2])) if masks else None
    given = planned((*q.shape[:2], 2, q.shape[2]), np.float32), q, k, v, mask, None, None
    own.attend_into(gpu, out, *given, after=own.Earlier(None), **options)
    own.terms_of(gpu, out, out, given[0], sums)
    return given


def _own_backward(gpu: Gpu, *arrays: Array, **options: Any) -> None:
    gradients, (q, k, v, out, g, sums, *masks) = arrays[:3], arrays[3:]
    given = _own_forward(gpu, out, sums, q, k, v, *masks, **options)
    terms = own.terms_of(gpu, out, g, given[0], None)
    own.gradients_into(gpu, *gradients, g, terms, *given, after=own.Earlier(None), **options)


@gpu_call(writes=2)
def _attend(gpu: Gpu, out: Array, statistics: Array, *given: Any, **options: Any) -> None:
    *operands, mask, bias = given
    sums = planned((*out.shape[:3], 1), np.float32)
    has_run = _run(gpu, [out, sums], operands, bias, **options)
    rest = *operands, mask, None, None
    own.attend_into(
        gpu, out, statistics, *rest, after=own.Earlier(sums if has_run else None), **options
    )


@gpu_call(writes=3)
def _attend_grad(gpu: Gpu, *arrays: Any, **options: Any) -> None:
    *gradients, g, out, statistics, q, k, v, mask, bias = arrays
    sums = planned((*out.shape[:3], 1), np.float32)
    terms = own.terms_of(gpu, out, g, statistics, sums)
    has_run = _run(gpu, gradients, [q, k, v, out, g, sums], bias, **options)
    rest = g, terms, statistics, q, k, v, mask, None, None
    own.gradients_into(
        gpu, *gradients, *rest, after=own.Earlier(sums if has_run else None), **options
    )


def _operands(q: Array, k: Array, v: Array, mask: Array | None) -> list[Any]:
    """The mask comes twice: as it is for our kernels, and then for cuDNN."""
    return [*map(_operand, (q, k, v)), mask, mask and in_bfloat16(_compact(mask), _ROW_MAJOR)]


def _widened(x: Array, dtype: Any) -> Array:
    return x if is_bfloat16(dtype) else copy(x, empty(x.shape, dtype, x.strides))


@launcher("attention")
def attend(*inputs: Any, dtype: Any = None, **options: Any) -> tuple[Array, Array]:
    if not _is_chosen(*inputs, **options):
        return common.attend(*inputs, dtype=dtype, run=own.list_attention, **options)
    operands = _operands(*inputs[:4])
    out, statistics = common.attend(*operands, run=_attend, **options)
    return _widened(out, inputs[0].dtype if dtype is None else dtype), statistics


@launcher("attention_grad")
def gradients(*inputs: Any, dtype: Any = None, **options: Any) -> tuple[Array, ...]:
    g, out, statistics, *given = inputs
    if not _is_chosen(*given, **options):
        return common.attend_grad(*inputs, dtype=dtype, run=own.list_gradients, **options)
    g, out = (in_bfloat16(x, _order_of(out)) for x in (g, out))  # cuDNN wants one layout for both
    made = common.attend_grad(
        g, out, statistics, *_operands(*given[:4]), run=_attend_grad, **options
    )
    return tuple(_widened(x, given[0].dtype if dtype is None else dtype) for x in made)
