"""A pure function's two passes for one call, run op by op on a tape, with nothing planned."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from ...autodiff.tape import Tape
from ...core.context import changed
from ...core.dispatch import Op, Runner, peek
from ...core.tensor import Tensor, stand_in, wrap
from ...core.typing import Attributes, Inputs, Results
from ...kernels.arrays.array import Array, scalar
from ...kernels.arrays.buffers import Storage
from ...kernels.arrays.planning import Planning, alias, planned_like
from ...tracing.two_passes import Gradients
from .functional_passes import Function
from .seeded_draws import Seeded

_NO_VALUES = wrap(scalar(0, "float32"))
MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: it is an input of a compiled function"
)


def _only_views(op: Op, arrays: list[Array | None], attrs: Attributes) -> bool:
    if op.on_host:
        return False
    with Planning() as launches:
        op.cpu(*[None if x is None else planned_like(x) for x in arrays], *attrs)
    return not launches


class _Refusing(Runner):
    """Raises if an op reads these storages. A tape also keeps some that it will never read."""

    def __init__(self, storages: Container[Storage]) -> None:
        super().__init__()
        self._storages = storages

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        arrays = [None if x is None else peek(x) for x in inputs]
        is_given = any(x is not None and x.storage in self._storages for x in arrays)
        if is_given and not _only_views(op, arrays, attrs):
            raise RuntimeError(MODIFIED)
        results: Results = super().run(op, inputs, attrs)
        return results


def _apart(tensor: Tensor) -> Tensor:
    """With an array of its own, so that its storage's count of holders says who else has it."""
    return wrap(alias(peek(tensor)))


class Recording(NamedTuple):
    """A tape, and stand-ins by which it knows the outputs and the inputs."""

    tape: Tape
    ends: list[Tensor]
    sources: list[Tensor]

    def backward(self, upstream: Gradients, keep: bool, modified: Container[Storage]) -> Gradients:
        """Unless asked to `keep` the tape, it is freed on the way."""
        if self.tape.spent:
            raise RuntimeError("Trying to backward through the graph again, after that failed")
        ends = [y for y, g in zip(self.ends, upstream, strict=True) if g is not None]
        seeds = [g for g in upstream if g is not None]
        with changed(recorders=(), **({"runner": _Refusing(modified)} if modified else {})):
            found = self.tape.backward(ends, seeds, self.sources, keep)
        return [None if g is None else _apart(g) for g in found]


class TapedPasses:
    """Means the same as `FunctionalPasses`. `differentiable` is known after the forward pass."""

    def __init__(self, function: Function, wanted: Sequence[int], output_count: int) -> None:
        self._function, self._wanted, self._output_count = function, wanted, output_count
        self.differentiable: list[int] = []

    def function(self, tensors: list[Tensor]) -> list[Tensor]:
        """Of the seed and the inputs. It repeats the forward pass's draws."""
        with changed(runner=Seeded(lambda: tensors[0])):
            return self._function(tensors[1:])

    def forward(
        self, inputs: list[Tensor], seed: Callable[[], Tensor]
    ) -> tuple[list[Tensor], Recording]:
        tape, sources = Tape(), [inputs[at] for at in self._wanted]
        for source in sources:
            tape.follow(source)
        recorders = (tape,) if sources else ()
        with changed(runner=Seeded(seed), recorders=recorders, device=None, autocast=False):
            outputs = self._function(inputs)
        given = outputs[: self._output_count]  # a gradient that does not exist is left out
        self.differentiable = [at for at, y in enumerate(given) if tape.tracks(y)]
        ends = [stand_in(outputs[at], _NO_VALUES) for at in self.differentiable]
        starts = [stand_in(x, _NO_VALUES) for x in sources]
        return list(map(_apart, outputs)), Recording(tape, ends, starts)
