"""PyTorch's ATen ops in hotgrad's, with PyTorch's values, gradients and checks.

This is the list of all that hotgrad takes, with the layers and losses of `aten_layers.py`. A rule
gets every argument of the op's schema, in order, and must `require` what it does not cover. Its
result is cast to the dtype that PyTorch would give. `python -m fuzz.operator_database` checks them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ... import ops
from ...core.dispatch import is_differentiated
from ...core.tensor import Tensor
from ...kernels.launchers.indexing import REFUSED
from ...ops.arguments import along
from ...ops.shape.indexing import GATHER

# "result": its tensors are first cast to the result's dtype. "common": to the one that PyTorch
# promotes them to. "keyword": it is given the result's dtype as `dtype`.
Casting = Literal["result", "common", "keyword"] | None
# "floats": operands of one float dtype. "fractions": any that give a float. "numbers": any but
# booleans. Indices and masks do not count as operands.
Dtypes = Literal["floats", "fractions", "numbers", "any"]


class AtenRule(NamedTuple):
    function: Callable[..., Any]
    dtype: Casting
    takes: Dtypes


class Updated(NamedTuple):
    """The result of an op that also changes some of its arguments, by their places."""

    result: Tensor
    arguments: dict[int, Tensor]


RULES: dict[str, AtenRule] = {}

# PyTorch itself computes and differentiates these by way of other ops, and checks no value on the
# way. Any other decomposition may be right only for the forward pass, or only for valid inputs.
COMPOSITES = frozenset(
    """
    absolute adjoint atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to chunk clip
    column_stack concat concatenate diff divide dsplit dstack einsum fliplr flipud ger greater
    greater_equal hsplit hstack inner kron l1_loss less less_equal linalg_matmul linalg_vecdot mH mT
    matrix_H meshgrid moveaxis movedim multiply narrow negative not_equal numpy_T outer pad positive
    ravel relu6 reshape_as row_stack selu special_expit split
    subtract sum_to_size swapaxes swapdims tensor_split tensordot tile true_divide unflatten view_as
    vsplit vstack
    """.split()
)


def rule(
    names: str, dtype: Casting = None, takes: Dtypes = "floats"
) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        RULES.update(dict.fromkeys(names.split(), AtenRule(function, dtype, takes)))

    return register


def require(condition: object, otherwise: str) -> None:
    """Unless the condition holds, leave the call to PyTorch. `otherwise` names what is refused."""
    if not condition:
        raise NotImplementedError(otherwise)


def _axes(axes: Sequence[int] | None) -> tuple[int, ...] | None:
    return tuple(axes) if axes else None  # an empty list means all


# Elementwise.

for _name in ("cos erf exp expm1 log log1p reciprocal rsqrt sigmoid sin sqrt tan tanh").split():
    rule(_name, "result", "fractions")(getattr(ops, _name))
for _name in "ceil floor relu square".split():
    rule(_name, "result", "numbers")(getattr(ops, _name))
for _name in "gelu hardswish leaky_relu mish silu".split():
    rule(_name)(getattr(ops, _name))
for _name in "eq ne lt le gt ge".split():
    rule(f"{_name}.Tensor {_name}.Scalar", "common", "any")(getattr(operator, _name))
for _name in "isnan isinf isfinite logical_not logical_and logical_or".split():
    rule(_name, takes="any")(getattr(ops, _name))
rule("__and__.Tensor bitwise_and.Tensor", "result", "any")(operator.and_)
rule("__or__.Tensor bitwise_or.Tensor", "result", "any")(operator.or_)
rule("bitwise_not", takes="any")(operator.invert)
rule("neg", "result", "numbers")(ops.negative)
rule("mul.Tensor mul.Scalar", "result", "any")(ops.multiply)
rule("div.Tensor div.Scalar", "result", "fractions")(ops.divide)
rule("minimum min.other", "result", "any")(ops.minimum)
rule("maximum max.other", "result", "any")(ops.maximum)
rule("where.self where.ScalarOther where.ScalarSelf where.Scalar", "keyword", "any")(
    lambda condition, a, b, dtype: ops.where(condition, ops.astype(a, dtype), ops.astype(b, dtype))
)
rule("dropout")(lambda x, p, training: ops.dropout(x, p, training=bool(training)))
rule("log_sigmoid")(lambda x: -ops.softplus(-x))
rule("addcmul")(lambda x, a, b, factor: x + _scaled(a, factor) * b)
rule("addcdiv")(lambda x, a, b, factor: x + _scaled(a, factor) / b)


def _scaled(x: Any, factor: float) -> Any:
    if type(factor) is int and factor == 1:
        return x
    is_float = x._is_float if isinstance(x, Tensor) else isinstance(x, float)
    require(is_float and not isinstance(factor, bool), "a factor for integers")
    return x * factor


rule("add.Tensor add.Scalar", "result", "any")(lambda a, b, alpha: a + _scaled(b, alpha))
rule("sub.Tensor sub.Scalar", "result", "numbers")(lambda a, b, alpha: a - _scaled(b, alpha))
rule("rsub.Tensor rsub.Scalar", "result", "numbers")(lambda a, b, alpha: b - _scaled(a, alpha))


@rule("abs", "result", "numbers")
def _abs(x: Tensor) -> Tensor:
    """PyTorch's gradient at NaN is zero, which lets a loss mask out targets that are missing."""
    return abs(ops.where(ops.isnan(x), ops.stop_gradient(x), x) if is_differentiated(x) else x)


@rule("pow.Tensor_Scalar", "result", "numbers")
def _power(x: Tensor, exponent: float) -> Tensor:
    require(x._is_float or exponent >= 0, "a negative power of integers")
    require(exponent != 0, "the power 0")  # whose gradient is zero even at NaN
    roots = {0.5: ops.sqrt, -0.5: ops.rsqrt}  # which differ from a power at -0 and -inf
    return roots[exponent](x) if exponent in roots else ops.pow(x, exponent)


@rule("pow.Scalar", "result", "fractions")
def _exponential(base: float, x: Tensor) -> Tensor:
    require(base > 0, "a base that is not positive")
    return ops.pow(base, x)


@rule("masked_fill.Scalar masked_fill.Tensor", takes="any")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):  # PyTorch checks that its value fits
        require(value.dtype == x.dtype, "a value of another dtype")
    return ops.where(mask, ops.astype(value, x.dtype), x)


@functools.cache
def _passes_at_bounds(op: Callable[..., torch.Tensor], bounds: tuple[float | None, ...]) -> bool:
    """Whether the installed PyTorch gives a gradient to an element that is exactly at a bound."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.tensor([each for each in bounds if each is not None], device="cpu")
        clamped = op(x.requires_grad_(), *bounds)
        slopes = set(torch.autograd.grad(clamped.sum(), x)[0].tolist())
    require(slopes in ({0}, {1}), "this PyTorch's gradient at a bound")
    return slopes == {1}


def _clamp(op: Callable[..., torch.Tensor], x: Tensor, *bounds: float | None) -> Tensor:
    """`op` is PyTorch's, and takes the same arguments. Its gradient at NaN is zero."""
    low, high = bounds
    require(low is None or high is None or low < high, "bounds that are equal or out of order")
    require(all(each == each for each in bounds), "a bound of NaN")
    clamped = ops.clip(ops.stop_gradient(x), low, high)
    if not x._is_float:
        return clamped
    probe = None if low is None else 0.0, None if high is None else 1.0
    below = operator.le if _passes_at_bounds(op, probe) else operator.lt
    tests = [below(a, b) for a, b in ((low, x), (x, high)) if a is not None and b is not None]
    return ops.where(functools.reduce(operator.and_, tests), x, clamped)


def _clamp_min(x: torch.Tensor, low: float, _: None) -> torch.Tensor:
    return x.clamp_min(low)


def _clamp_max(x: torch.Tensor, _: None, high: float) -> torch.Tensor:
    return x.clamp_max(high)


rule("clamp", "result", "numbers")(functools.partial(_clamp, torch.clamp))
rule("clamp_min", "result", "numbers")(lambda x, low: _clamp(_clamp_min, x, low, None))
rule("clamp_max", "result", "numbers")(lambda x, high: _clamp(_clamp_max, x, None, high))
rule("hardtanh")(functools.partial(_clamp, torch.nn.functional.hardtanh))


@rule("hardsigmoid")
def _hardsigmoid(x: Tensor) -> Tensor:
    require(x.dtype != "float64", "float64")  # where PyTorch's slope is still float32's sixth
    return ops.where(abs(x) < 3, x + 3, ops.clip(ops.stop_gradient(x) + 3, 0, 6)) / 6


@rule("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    require(input_scale == 1, "a scale for the input")
    is_nan = ops.isnan(x)  # where PyTorch passes the gradient on
    return _scaled(ops.where(is_nan, x, ops.elu(ops.where(is_nan, 0, x), alpha)), scale)


@rule("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    require(beta == 1 and threshold <= 80, "a beta, or a threshold at which PyTorch overflows")
    return ops.where(x > threshold, x, ops.softplus(x))


@rule("glu")
def _glu(x: Tensor, axis: int) -> Tensor:
    values, gates = ops.split(x, 2, axis)
    return values * ops.sigmoid(gates)


# Casts, copies and new tensors.

rule("to.dtype to.device to.dtype_layout to.other type_as _to_copy", "keyword", "any")(
    lambda x, *_, dtype: ops.astype(x, dtype)
)
rule("clone contiguous alias lift_fresh_copy", takes="any")(lambda x, *_: x)
rule("detach", takes="any")(ops.stop_gradient)
_FILLED: dict[str, Callable[..., Tensor]] = {
    "zeros": lambda shape, *_, dtype: ops.zeros(shape, dtype),
    "ones": lambda shape, *_, dtype: ops.ones(shape, dtype),
    "full": lambda shape, value, *_, dtype: ops.full(shape, value, dtype),
    "scalar_tensor": lambda value, *_, dtype: ops.full((), value, dtype),
    "zeros_like": lambda x, *_, dtype: ops.zeros(x.shape, dtype),
    "ones_like": lambda x, *_, dtype: ops.ones(x.shape, dtype),
    "full_like": lambda x, value, *_, dtype: ops.full(x.shape, value, dtype),
    "new_zeros": lambda x, shape, *_, dtype: ops.zeros(shape, dtype),
    "new_ones": lambda x, shape, *_, dtype: ops.ones(shape, dtype),
    "new_full": lambda x, shape, value, *_, dtype: ops.full(shape, value, dtype),
}
for _name, _make in _FILLED.items():
    rule(_name, "keyword", "any")(_make)


@rule("arange.start_step", "keyword", "numbers")
def _arange(start: float, stop: float, step: float, *_: object, dtype: str) -> Tensor:
    is_whole = all(isinstance(each, int) for each in (start, stop, step))
    require(is_whole or "float" in dtype, "a range of integers that is given in floats")
    require(step and (stop - start) * step >= 0, "a step that leads away from the end")
    return ops.arange(start, stop, step, dtype)


_range = RULES["arange.start_step"].function
rule("arange", "keyword", "numbers")(lambda stop, *_, dtype: _range(0, stop, 1, dtype=dtype))
rule("arange.start", "keyword", "numbers")(lambda a, b, *_, dtype: _range(a, b, 1, dtype=dtype))

# Shapes and indexing.

rule("view reshape _unsafe_view", takes="any")(ops.reshape)
rule("permute", takes="any")(ops.permute_dims)
rule("transpose.int", takes="any")(ops.swapaxes)
rule("t", takes="any")(ops.permute_dims)
rule("unsqueeze", takes="any")(ops.expand_dims)
rule("squeeze", takes="any")(ops.squeeze)
rule("squeeze.dim", takes="any")(lambda x, axis: ops.squeeze(x, axis) if x.shape[axis] == 1 else +x)
rule("expand_as", takes="any")(lambda x, other: ops.broadcast_to(x, other.shape))
rule("repeat", takes="any")(ops.tile)
rule("repeat_interleave.self_int", takes="any")(
    lambda x, count, axis, _: ops.repeat(x, count, axis)
)
rule("stack", "result", "any")(ops.stack)
rule("unbind.int", takes="any")(ops.unstack)
rule("tril", takes="any")(ops.tril)
rule("triu", takes="any")(ops.triu)
rule("select.int", takes="any")(lambda x, axis, index: x[along(axis % x.ndim, index)])
rule("flip", takes="any")(lambda x, axes: ops.flip(x, tuple(axes)))
rule("index.Tensor", takes="any")(
    lambda x, keys: x[tuple(slice(None) if k is None else k for k in keys)]
)


@rule("cat", "result", "any")
def _cat(tensors: list[Tensor], axis: int) -> Tensor:
    """PyTorch passes over an empty vector, whatever the others' shape, but for its gradient."""
    shape = list(next((x.shape for x in tensors if x.shape != (0,)), (0,)))
    shape[axis] = 0
    kept = [x for x in tensors if x.shape != (0,) or is_differentiated(x)] or tensors
    return ops.concat([x.reshape(shape) if x.shape == (0,) else x for x in kept], axis)


@rule("slice.Tensor", takes="any")
def _slice(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return x[along(axis % x.ndim, slice(start, stop, step))]


@rule("expand", takes="any")
def _expand(x: Tensor, sizes: list[int], implicit: bool) -> Tensor:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return ops.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


@rule("flatten.using_ints", takes="any")
def _flatten(x: Tensor, first: int, last: int) -> Tensor:
    first, end = first % max(x.ndim, 1), last % max(x.ndim, 1) + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])


@rule("split.Tensor", takes="any")
def _split(x: Tensor, size: int, axis: int) -> list[Tensor]:
    return ops.split(x, list(range(size, x.shape[axis], size)), axis)


@rule("split_with_sizes", takes="any")
def _split_with_sizes(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    return ops.split(x, [sum(sizes[:count]) for count in range(1, len(sizes))], axis)


@rule("gather", takes="any")
def _gather(x: Tensor, axis: int, indices: Tensor, sparse: bool) -> Tensor:
    require(not sparse, "a sparse gradient")
    require(x.ndim == indices.ndim > 0, "indices with another number of axes, or none")
    sizes = [None if at == axis % x.ndim else size for at, size in enumerate(indices.shape)]
    return GATHER(x[tuple(map(slice, sizes))], indices, axis % x.ndim, True, REFUSED, "gather")


@rule("index_select", takes="any")
def _index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    require(x.size and x.ndim and indices.ndim <= 1, "these shapes")
    return GATHER(x, indices.reshape(-1), axis % x.ndim, False, REFUSED, "index_select")


@rule("roll", takes="any")
def _roll(x: Tensor, shifts: list[int], axes: list[int]) -> Tensor:
    require(len(shifts) == max(len(axes), 1), "shifts that do not match the axes")
    return ops.roll(x, tuple(shifts), tuple(axes)) if axes else ops.roll(x, shifts[0])


@rule("constant_pad_nd", takes="any")
def _pad(x: Tensor, widths: list[int], value: float) -> Tensor:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return ops.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, constant_values=value)


@rule("embedding", takes="any")
def _embedding(
    weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    require(not (by_frequency or sparse), "a sparse gradient, or one scaled by frequency")
    return ops.embedding(ids, weight, padding_idx=None if padding < 0 else padding)


# Reductions.

rule("sum", "result", "any")(lambda x, _: ops.sum(x))
rule("sum.dim_IntList", "result", "any")(lambda x, axes, keep, _: ops.sum(x, _axes(axes), keep))
rule("mean", "result", "fractions")(lambda x, _: ops.mean(x))
rule("mean.dim", "result", "fractions")(lambda x, axes, keep, _: ops.mean(x, _axes(axes), keep))
rule("softmax.int", "result", "fractions")(lambda x, axis, _: ops.softmax(x, axis))
rule("log_softmax.int", "result", "fractions")(lambda x, axis, _: ops.log_softmax(x, axis))


@rule("cumsum", "result", "any")
def _cumsum(x: Tensor, axis: int, _: object) -> Tensor:
    require(x.dtype != "bool", "a result of booleans")
    return ops.cumulative_sum(x, axis)


def _extreme(op: Callable[..., Tensor], x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if is_differentiated(x):  # one NaN makes PyTorch's gradient NaN for all that it is reduced with
        x = x * ops.where(ops.any(ops.isnan(x), _axes(axes), True), math.nan, 1.0).astype(x.dtype)
    return op(x, _axes(axes), keep)


rule("amax", takes="any")(functools.partial(_extreme, ops.max))
rule("amin", takes="any")(functools.partial(_extreme, ops.min))
