"""A language model's head: a linear layer, its mean cross-entropy, and both gradients."""

from dataclasses import dataclass

from .. import frameworks
from ..harness.machine import resident_megabytes
from ..harness.timing import Case, time_calls
from .data import integers, normal


@dataclass(frozen=True)
class LinearLoss(Case):
    rows: int
    features: int
    classes: int
    fused: bool = True

    @property
    def name(self):
        return f"{self.rows}x{self.features}x{self.classes}"

    @property
    def flops(self):
        return 6 * self.rows * self.features * self.classes

    def prepare(self, library):
        import hotgrad as hg

        weight = normal((self.classes, self.features), 2)
        weight *= self.features**-0.5
        sources = hg.asarray(normal((self.rows, self.features), 1)), hg.asarray(weight)
        labels = hg.tensor(integers(self.rows, 3, self.classes))

        def work():
            with hg.GradientTape() as tape:
                tape.watch(sources)
                if self.fused:
                    loss = hg.linear_cross_entropy(*sources, labels)
                else:
                    loss = hg.softmax_cross_entropy(hg.linear(*sources), labels)
            return [x.numpy() for x in (loss, *tape.gradient(loss, sources))]

        return work


def extra_megabytes(case):
    """The peak resident memory of a call, beyond its operands and their gradients."""
    frameworks.load("hotgrad")
    work = case.prepare("hotgrad")
    with_operands = resident_megabytes()
    time_calls(work)
    gradients = 4 * (case.rows + case.classes) * case.features / 1e6
    return resident_megabytes(peak=True) - with_operands - gradients
