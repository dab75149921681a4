"""A subgraph's backward pass under `create_graph=True`, as one more step of PyTorch's autograd.

What the forward pass saved cannot be differentiated, since its ops were fused. So the step is a
function of the original inputs and the upstream gradients, which runs the forward pass again under
a tape. It is planned like any other function, and so has derivatives of any order.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from ...autodiff.tape import Tape
from ...core.context import changed, context
from ...core.dispatch import IDENTITY
from ...core.tensor import Tensor, wrap
from ...kernels.arrays.array import Array, scalar
from ...tracing.two_passes import Gradients
from .functional_passes import FunctionalPasses

_UNKNOWN_VERSION = -1


class _Kept(NamedTuple):
    tensor: torch.Tensor | None  # None if the saved-tensor hooks have it
    witness: torch.Tensor  # which shares the input's count of writes
    version: int


def _kept(x: torch.Tensor, has_hooks: bool) -> _Kept:
    if x.requires_grad and x.is_leaf:  # which autograd holds anyway
        return _Kept(x, x, x._version)
    if x.is_inference():
        return _Kept(x, x, _UNKNOWN_VERSION)
    witness = x.detach()
    if has_hooks:
        witness.data = witness.new_empty(0)
        return _Kept(None, witness, x._version)
    if not x.requires_grad:
        return _Kept(witness, witness, x._version)
    # After `x += f(x)`, `x` or a view of it would hold the step that holds it, and never be freed.
    with torch.enable_grad():
        return _Kept(torch.ops.aten._unsafe_view.default(x, x.shape), witness, x._version)


class KeptInputs:
    """The inputs on whose values a call's gradients depend, in case those are differentiated.

    They are not saved in PyTorch's way, which would make a write to one an error for an ordinary
    backward pass too. Make this before the call writes to the inputs that it has `updated`.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        places: Sequence[int],
        updated: Container[int],
        has_hooks: bool,
    ) -> None:
        self._kept = {
            at: _kept(tensors[at].clone(), False)
            if at in updated
            else _kept(tensors[at], has_hooks)
            for at in places
        }
        # The places of those to save, so that the hooks can move them, or recompute them.
        self.for_hooks = [at for at, x in self._kept.items() if x.tensor is None]

    def modified(self) -> list[int]:
        """The places of those that may have been written to since."""
        return [
            at
            for at, (_, witness, version) in self._kept.items()
            if version == _UNKNOWN_VERSION or witness._version != version
        ]

    def restored(
        self, places: Sequence[int], from_hooks: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        if set(places).intersection(self.modified()):
            raise RuntimeError(
                "create_graph=True needs the inputs of the compiled function as they were, but "
                "one has been modified by an inplace operation, or was made in inference mode. "
                "Pass a clone of it"
            )
        unpacked = dict(zip(self.for_hooks, from_hooks, strict=True))
        return [unpacked[at] if (x := self._kept[at].tensor) is None else x for at in places]


def is_asked_for(step: Any) -> bool:
    """Whether the backward pass that is running needs the gradient that goes to this step."""
    try:
        return bool(torch._C._will_engine_execute_node(step))  # type: ignore[attr-defined]
    except RuntimeError:  # its answer for a leaf that `torch.autograd.grad` was asked about
        return True


def _zeros(shape: Sequence[int], dtype: Any) -> Tensor:
    return wrap(scalar(0, dtype).broadcast_to(tuple(shape)))


class GradientPasses(FunctionalPasses):
    """The two passes of the gradient of `passes`, by its `asked` inputs, from its `ends`.

    The function takes the seed of the original call, the inputs that `gradients_read` lists, and
    the upstream gradients. Its outputs are the gradients of the inputs in `places`.
    """

    def __init__(
        self,
        passes: FunctionalPasses,
        asked: Sequence[int],
        ends: Sequence[int],
        examples: Sequence[Array],
        wanted: Sequence[int],
    ) -> None:
        self.places: list[int] = []
        original, specs, read = passes.function, passes.input_specs, passes.gradients_read

        def function(tensors: list[Tensor]) -> list[Tensor]:
            given, tape = dict(zip(read, tensors[1:], strict=False)), Tape()
            inputs = [
                IDENTITY(given[at] if at in given else _zeros(*spec))
                for at, spec in enumerate(specs)
            ]
            for at in asked:
                tape.follow(inputs[at])
            with changed(recorders=(*context().recorders, tape)):
                outputs = original([tensors[0], *inputs])
            targets, sources = [outputs[at] for at in ends], [inputs[at] for at in asked]
            found = tape.backward(targets, tensors[1 + len(read) :], sources, False)
            self.places[:] = [at for at, g in zip(asked, found, strict=True) if g is not None]
            return [IDENTITY(g) for g in found if g is not None]

        super().__init__(function, examples, wanted, len(asked))
        self._wanted, self._tracked = wanted, self.differentiable
        # In PyTorch, a gradient such as relu's has a derivative of zero, and not none at all.
        self.differentiable = list(range(len(self.places)))

    def backward(self, saved: list[Tensor], upstream: Gradients) -> Gradients:
        found = super().backward(saved, [upstream[at] for at in self._tracked])
        pairs = zip(self._wanted, found, strict=True)
        return [_zeros(*self.input_specs[at]) if g is None else g for at, g in pairs]
