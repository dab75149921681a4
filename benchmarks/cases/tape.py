"""Work whose cost is the autodiff layer's, not the kernels'."""

from dataclasses import dataclass

import numpy as np

from ..harness.machine import resident_megabytes
from ..harness.timing import Case, time_calls
from .data import normal


@dataclass(frozen=True)
class Chain(Case):
    """`x = x * c + c` on 8 floats, forward and backward, per op."""

    operand: str = "tensor"  # c is a "tensor", a "differentiated" tensor or a Python "float"
    units: int = 1000
    tolerance = 1e-3

    @property
    def name(self):
        return f"x * c + c, c: {self.operand}"

    def _forward(self, x, c):
        for _ in range(self.units // 2):
            x = x * c + c
        return x.sum()

    def _operands(self, tensor):
        # Just under one, so that neither values nor gradients leave the normal range.
        c = 1 - 1 / self.units
        x = tensor(normal(8, 1))
        c = c if self.operand == "float" else tensor(np.full(8, c, np.float32))
        return x, c, [x, c] if self.operand == "differentiated" else [x]

    def prepare(self, library):
        if library == "torch":
            import torch

            x, c, sources = self._operands(torch.tensor)
            for source in sources:
                source.requires_grad_()
            return lambda: torch.autograd.grad(self._forward(x, c), sources)

        import hotgrad as hg

        x, c, sources = self._operands(hg.tensor)

        def differentiate():
            with hg.GradientTape() as tape:
                for source in sources:
                    tape.watch(source)
                total = self._forward(x, c)
            return tape.gradient(total, sources)

        return differentiate


def aggregation_megabytes(count, megabytes):
    """The peak memory, above the tensor's own, when `count` gradients reach one tensor."""
    import hotgrad as hg

    x = hg.ones(megabytes * 250_000)
    before = resident_megabytes()
    with hg.GradientTape() as tape:
        tape.watch(x)
        total = sum(hg.sum(x * 2.0) for _ in range(count))
    gradient = tape.gradient(total, x).numpy()
    peak = resident_megabytes(peak=True)
    assert gradient.min() == gradient.max() == 2 * count
    return peak - before


def backward_seconds_per_slice(count):
    """The backward pass alone, of a sum over the `count` rows of one tensor."""
    import hotgrad as hg

    x = hg.tensor(normal((count, 64), 1))
    with hg.GradientTape(persistent=True) as tape:
        tape.watch(x)
        total = sum(x[row] for row in range(count)).sum()
    assert (tape.gradient(total, x).numpy() == 1).all()
    return min(time_calls(lambda: tape.gradient(total, x)) for _ in range(5)) / count


def first_call_seconds_per_op(count):
    """Tracing, planning and running a graph of about `count` ops, half of them backward."""
    import hotgrad as hg

    # Orthogonal weights and a small input keep values and gradients in the normal range.
    weight = hg.Variable(np.linalg.qr(normal((8, 8), 1)).Q)
    bias = hg.Variable(np.zeros(8, np.float32))
    x = hg.tensor(normal((4, 8), 2) / 100)

    def gradients(x):
        with hg.GradientTape() as tape:
            for _ in range(count // 9):  # three ops forward, and six backward
                x = hg.tanh(hg.bias_add(x @ weight, bias))
            total = hg.sum(x)
        return tape.gradient(total, [weight, bias])

    return min(time_calls(lambda: hg.function(gradients)(x)) for _ in range(2)) / count
