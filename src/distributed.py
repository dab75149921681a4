"""Data-parallel training on MPI. Without a launcher such as `mpiexec`, this is a world of one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from . import _mpi, ops
from ._public import publish
from .core.context import changed
from .core.dispatch import Op, apply
from .core.promotion import as_float, as_tensor, convert
from .core.structure import flatten, unflatten
from .core.tensor import Tensor, Variable
from .core.typing import NumpyArray, Structure, TensorLike
from .kernels.arrays.array import Array, empty, scalar
from .kernels.launchers.elementwise import Formula, copy
from .kernels.launchers.views import narrow, reshape
from .nn._members import variables_of
from .nn._module import Module
from .ops.arguments import integer

__all__ = ["DistributedOptimizer", "all_reduce", "broadcast", "rank", "size"]

_BUFFER_BYTES = 1 << 25
_MESSAGE_ELEMENTS = 1 << 28  # MPI counts in an int
_REDUCTIONS = {"mean": "SUM", "sum": "SUM", "max": "MAX", "min": "MIN"}
_DIVIDE = Formula("all_reduce", 2, "divide")
_WEIGHTED = "weighted mean"  # a reduction whose last array is this rank's weight


def rank() -> int:
    """This process's number, from 0."""
    return 0 if _mpi.library() is None else int(_mpi.library().COMM_WORLD.rank)


def size() -> int:
    """How many processes there are."""
    return 1 if _mpi.library() is None else int(_mpi.library().COMM_WORLD.size)


def _batches(arrays: Sequence[Array]) -> Iterator[list[int]]:
    """The indices of arrays that share a buffer: of one dtype, and of a bounded size together."""
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        batch, nbytes = list[int](), 0
        for index, array in enumerate(arrays):
            if array.dtype == dtype:
                if batch and nbytes + array.size * dtype.itemsize > _BUFFER_BYTES:
                    yield batch
                    batch, nbytes = [], 0
                batch.append(index)
                nbytes += array.size * dtype.itemsize
        yield batch


def _total_weight(weights: Sequence[float]) -> float:
    if not (all(weight >= 0 for weight in weights) and 0 < sum(weights) < math.inf):
        raise ValueError(
            "DistributedOptimizer.step: the ranks' weights must be finite, not negative and not "
            f"all 0, got {list(weights)}"
        )
    return sum(weights)


def _check_lone_weight(weight: Array) -> Array:
    return scalar(_total_weight([weight.numpy().item()]), np.float64)


_CHECK_LONE_WEIGHT = Op("check_weight", _check_lone_weight, "weight", on_host=True, can_fail=True)


def _reduce_to_extremes(world: _mpi.Communicator, values: NumpyArray, how: str) -> None:
    """MPI's min and max treat NaN inconsistently, so floats go as order-preserving integers."""
    mpi, keys = _mpi.library(), values.view(f"i{values.itemsize}")
    values[np.isnan(values)] = math.copysign(math.nan, 1 if how == "max" else -1)
    magnitude = np.iinfo(keys.dtype).max
    np.bitwise_xor(keys, magnitude, out=keys, where=keys < 0)
    world.Allreduce(mpi.IN_PLACE, keys, getattr(mpi, _REDUCTIONS[how]))
    np.bitwise_xor(keys, magnitude, out=keys, where=keys < 0)


def _exchange(*arguments: Any) -> tuple[Array, ...]:
    """Arrays, then "broadcast" or a reduction, the root, and which of the caller's were None."""
    (*arrays, how, root, absent), mpi = arguments, _mpi.library()
    name = "broadcast" if how == "broadcast" else "all_reduce"
    world = _mpi.agreed_world(name, (how, root, absent, [(x.shape, x.dtype) for x in arrays]))
    results, divisor = list(arrays), world.size
    if how == _WEIGHTED:
        weight, weights = arrays.pop().numpy(), np.empty(world.size)
        world.Allgather(weight, weights)  # so that a bad one raises on every rank
        total = _total_weight(weights.tolist())
        results[-1], how = scalar(total, np.float64), "mean"
        if weight == 0:  # an empty shard's gradients may be NaN
            arrays = [scalar(0, x.dtype).broadcast_to(x.shape) for x in arrays]
        else:
            divisor = total / weight.item()
    for batch in _batches(arrays):
        buffer, start = empty((sum(arrays[at].size for at in batch),), arrays[batch[0]].dtype), 0
        divide_by = scalar(divisor, buffer.dtype) if how == "mean" else None
        for at in batch:
            part = narrow(buffer, 0, start, start := start + arrays[at].size)
            results[at] = part = reshape(part, arrays[at].shape)
            if divide_by is not None:  # on the way in, which saves a pass
                _DIVIDE(arrays[at], divide_by, out=part)
            else:
                copy(arrays[at], part)
        values = buffer.numpy(writable=True)
        for start in range(0, values.size, _MESSAGE_ELEMENTS):
            message = values[start : start + _MESSAGE_ELEMENTS]
            message = message.view(np.uint8) if message.dtype == bool else message
            if how == "broadcast":
                world.Bcast(message, root)
            elif how in ("max", "min") and message.dtype in (np.float32, np.float64):
                _reduce_to_extremes(world, message, how)
            else:
                world.Allreduce(mpi.IN_PLACE, message, getattr(mpi, _REDUCTIONS[how]))
    return tuple(results)


def _exchange_back(g: Any, abstract_out: Any, how: str) -> Any:
    if how not in ("sum", "mean"):
        raise TypeError(f"all_reduce: {how!r} has no gradient; use hotgrad.stop_gradient")
    return all_reduce(
        [ops.zeros_like(y) if x is None else x for x, y in zip(g, abstract_out, strict=True)], how
    )


_EXCHANGE = Op(
    "all_reduce",
    _exchange,
    "*tensors",
    "how root absent",
    backward=_exchange_back,
    on_host=True,
    keeps_inputs=False,
    can_fail=True,
)


def _exchanged(tensors: Sequence[Tensor | None], how: str, root: int = 0) -> list[Tensor | None]:
    """Tensors on other devices travel through the host."""
    present = [x for x in tensors if x is not None]
    if size() > 1:
        absent = tuple(x is None for x in tensors)
        made = apply(_EXCHANGE, tuple(x.to("cpu") for x in present), (how, root, absent))
    else:
        made = present
    results = iter(made)
    return [x if x is None else next(results).to(x.device) for x in tensors]


def all_reduce(tensors: Structure, op: str = "mean") -> Structure:
    """The "mean", "sum", "max" or "min" over the ranks, of a tensor or a nested structure of them.

    Every rank must make the call, with the same shapes and with None in the same places. A NaN on
    any rank gives NaN on all.
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"all_reduce: op must be one of {list(_REDUCTIONS)}, not {op!r}")
    leaves, structure = flatten("all_reduce", tensors)
    with changed(device=None):
        given = [x if x is None else as_tensor("all_reduce", x) for x in leaves]
        for index, x in enumerate(given):
            if x is not None and not x._is_float and op in ("mean", "sum"):
                given[index] = convert("all_reduce", x, np.float32 if op == "mean" else np.int64)
        return unflatten(structure, _exchanged(given, op))


def broadcast(variables: Module | Structure, root: int = 0) -> None:
    """Give Variables the values that they have on rank `root`.

    It takes a nested structure of Variables, or a module, whose buffers are sent too.
    """
    if not 0 <= (root := integer("broadcast: root", root)) < size():
        raise ValueError(f"broadcast: root {root} is not one of {size()} ranks")
    held = variables_of(variables) if isinstance(variables, Module) else variables
    leaves = list({id(each): each for each in flatten("broadcast", held)[0]}.values())
    for leaf in leaves:
        if not isinstance(leaf, Variable):
            raise TypeError(f"broadcast: expected Variables, not {type(leaf).__name__}")
    with changed(recorders=(), device=None):
        values = _exchanged(leaves, "broadcast", root)
    for variable, value in zip(leaves, values, strict=True):
        variable.assign(value)


def _as_weight(weight: float | Tensor) -> Tensor:
    name = "DistributedOptimizer.step: weight"
    with changed(recorders=()):
        given: Tensor = convert(name, weight, np.float64).to("cpu")
    if given.ndim:
        raise ValueError(f"{name} must be one number, got shape {given.shape}")
    return given


class SupportsStep(Protocol):
    """What `DistributedOptimizer` needs of the optimiser that it wraps."""

    @property
    def params(self) -> Sequence[Variable]: ...

    def step(self, grads: Sequence[TensorLike | None], /) -> None: ...


class DistributedOptimizer:
    """An optimiser whose `step` first averages the gradients over the ranks.

    Making it gives every rank the first one's parameters. All else is the wrapped optimiser's.
    """

    def __init__(self, optimizer: SupportsStep) -> None:
        if not (hasattr(optimizer, "step") and hasattr(optimizer, "params")):
            raise TypeError(f"DistributedOptimizer: expected an optimiser, not {optimizer!r}")
        vars(self)["optimizer"] = optimizer
        broadcast(optimizer.params)

    def step(self, grads: Sequence[TensorLike | None], *, weight: float | Tensor = 1) -> None:
        """Update the parameters from the mean of each gradient. A sparse one becomes dense.

        This rank counts in proportion to `weight`. With its number of samples as the weight and
        a mean as the loss, unequal shards give the whole batch's gradient.
        """
        if size() > 1 and isinstance(grads, list | tuple):
            with changed(device=None):
                given = [x if x is None else as_float("step", x) for x in grads]
                grads = _exchanged([*given, _as_weight(weight)], _WEIGHTED)[:-1]
        elif isinstance(weight, int | float):
            _total_weight([weight])
        else:
            with changed(device=None):
                _CHECK_LONE_WEIGHT(_as_weight(weight))
        self.optimizer.step(grads)

    def _averaged_over_ranks(self, metric: Tensor) -> Structure:
        """For `ReduceLROnPlateau`, which must decide alike on every rank."""
        return all_reduce(metric)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.optimizer, name, value)


publish(globals())
