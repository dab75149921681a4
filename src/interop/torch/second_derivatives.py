"""A subgraph's backward pass under `create_graph=True`, as one more step of PyTorch's autograd.

What the forward pass saved cannot be differentiated, since its ops were fused. So the step is a
function of the original inputs and the upstream gradients, which runs the forward pass again under
a tape. It runs like any other function, planned if the forward pass was, and so has derivatives of
any order.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...autodiff.tape import Tape
from ...core.context import changed, context
from ...core.dispatch import IDENTITY
from ...core.tensor import Tensor, wrap
from ...kernels.arrays.array import scalar
from .functional_passes import Function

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
        return bool(torch._C._will_engine_execute_node(step))
    except RuntimeError:  # its answer for a leaf that `torch.autograd.grad` was asked about
        return True


class GradientFunction:
    """The gradient of a function of a seed and inputs, by the `asked` inputs, from the `ends`.

    It takes the seed, the inputs that `read` lists, and the upstream gradients. `specs` has
    every input's shape and dtype, and `asked` maps places to strides. After a call, `places` lists
    the inputs whose gradients it gave, and `orders` their strides.
    """

    def __init__(
        self,
        original: Function,
        specs: Sequence[tuple[Sequence[int], Any]],
        read: Sequence[int],
        asked: Mapping[int, Sequence[int]],
        ends: Sequence[int],
    ) -> None:
        self._original, self._specs, self._read = original, specs, read
        self._asked, self._ends = asked, ends
        self.places, self.orders = list[int](), list[Sequence[int]]()

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        given, tape = dict(zip(self._read, tensors[1:], strict=False)), Tape()
        inputs = [
            IDENTITY(given[at] if at in given else wrap(scalar(0, dtype).broadcast_to((*shape,))))
            for at, (shape, dtype) in enumerate(self._specs)
        ]
        sources = [inputs[at] for at in self._asked]
        for source in sources:
            tape.follow(source)
        with changed(recorders=(*context().recorders, tape)):
            outputs = self._original([tensors[0], *inputs])
        targets = [outputs[at] for at in self._ends]
        found = tape.backward(targets, tensors[1 + len(given) :], sources, False)
        self.places[:] = [at for at, g in zip(self._asked, found, strict=True) if g is not None]
        self.orders[:] = [self._asked[at] for at in self.places]
        return [IDENTITY(g) for g in found if g is not None]
