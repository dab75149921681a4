"""Training steps as cases, and what is measured on them besides time."""

import statistics
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from .. import frameworks
from ..harness.machine import resident_megabytes
from ..harness.timing import Case, time_calls, time_per_call
from .data import integers, normal
from .models import MODELS
from .networks import NETWORKS, RESNET18_224

ALL_MODELS = NETWORKS | MODELS


class Training(Case):
    """Work that returns a loss. How far it falls checks the gradients and the update too."""

    tolerance = 2e-3
    later_steps = 2

    def evidence(self, work):
        first, *later = (work() for _ in range(1 + self.later_steps))
        return [np.array(first), first - np.array(later)]


@dataclass(frozen=True)
class Step(Training):
    name: str
    batches: int = 1  # how many times the model's usual batch

    @property
    def model(self):
        return replace(ALL_MODELS[self.name], batch=ALL_MODELS[self.name].batch * self.batches)

    @property
    def flops(self):
        return self.model.flops

    def prepare(self, library):
        make = frameworks.network_step if self.name in NETWORKS else frameworks.training_step
        return make(self.model, library)


@dataclass(frozen=True)
class Inference(Case):
    """ResNet-18 in evaluation mode, on one image of 224 pixels a side."""

    name = "resnet18, batch 1, 224 pixels"
    flops = 2 * sum(RESNET18_224.products())

    def prepare(self, library):
        return frameworks.inference(RESNET18_224, library)


@dataclass(frozen=True)
class SparseStep(Training):
    """Adam on 1,024 rows of an embedding."""

    rows: int
    width = 64

    @property
    def name(self):
        return f"{self.rows:,} rows"

    def prepare(self, library):
        table, ids = normal((self.rows, self.width), 1), integers(1024, 2, self.rows)
        return frameworks.load(library).sparse_step(table, ids)


def memory_megabytes(name, library, seconds):
    """The peak above the import, the growth over `seconds` of further steps, and their count."""
    frameworks.load(library)
    normal(1, 0)  # fills the pool of random numbers, which is no part of any library's cost
    imported = resident_megabytes()
    step = Step(name).prepare(library)
    time_calls(step, 3)
    peak, settled = resident_megabytes(peak=True), resident_megabytes()
    end, count = perf_counter() + seconds, 0
    while perf_counter() < end:
        step()
        count += 1
    return peak - imported, resident_megabytes() - settled, count


def tensor_megabytes(name, library):
    """The most that hotgrad's buffers hold at once, from the first call on, to 10 kB."""
    import hotgrad as hg

    time_calls(Step(name).prepare(library), 3)
    return round(hg.memory_stats()["peak"] / 1e6, 2)


def leaked_megabytes(library, steps):
    step = Step("tiny").prepare(library)
    time_calls(step, 1000)
    settled = resident_megabytes()
    time_calls(step, steps)
    return resident_megabytes() - settled


def first_call_seconds(name):
    """The first call of the traced step, and the plain step once it is warm."""
    first = time_calls(Step(name).prepare("traced"))
    return first, time_per_call(Step(name).prepare("hotgrad"), 0.1)


def subnormal_slowdown(size=1 << 16, steps=2000, window=200):
    """Adam's slowest stretch while its moments decay to nothing, over its ordinary time."""
    import hotgrad as hg

    ordinary, decaying = (hg.optim.Adam([hg.Variable(normal(size, 1))]) for _ in range(2))
    # The small end of this range leaves the second moment subnormal too.
    decaying.step([hg.tensor(np.logspace(-19, 0, size, dtype=np.float32))])
    usual, zero = [hg.tensor(normal(size, 2))], [hg.zeros(size)]
    ratios = [
        time_calls(lambda: decaying.step(zero)) / time_calls(lambda: ordinary.step(usual))
        for _ in range(steps)
    ]
    return max(statistics.median(ratios[at : at + window]) for at in range(0, steps, window))
