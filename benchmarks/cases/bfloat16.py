"""Work in bfloat16, for a contestant whose name ends in "-bf16", and else the same in float32."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from ..harness.machine import resident_megabytes
from ..harness.timing import Case, time_calls
from .data import normal


@dataclass(frozen=True)
class NarrowProduct(Case):
    """`x @ weight.T`. In bfloat16 the weight is `stored` so, or else both are under autocast."""

    rows: int
    size: int
    stored: bool = False

    @property
    def name(self):
        return f"{self.rows}x{self.size}x{self.size}, {'stored' if self.stored else 'autocast'}"

    @property
    def flops(self):
        return 2 * self.rows * self.size**2

    def evidence(self, work):
        result = work()
        return [np.asarray(result.float() if hasattr(result, "float") else result)]

    def prepare(self, library):
        x, weight = normal((self.rows, self.size), 1), normal((self.size, self.size), 2)
        side, _, narrow = library.partition("-")
        return getattr(self, f"_in_{side}")(x, weight, bool(narrow))

    def _in_hotgrad(self, x, weight, narrow):
        import hotgrad as hg

        x, weight = hg.tensor(x), hg.tensor(weight, "bfloat16" if narrow and self.stored else None)

        def run():
            with hg.autocast(narrow and not self.stored):
                return hg.linear(x, weight)

        return run

    def _in_torch(self, x, weight, narrow):
        import torch

        x, weight = torch.tensor(x), torch.tensor(weight)
        if self.stored:
            x, weight = x.bfloat16(), weight.bfloat16()
        return torch.autocast("cpu", enabled=narrow)(lambda: torch.nn.functional.linear(x, weight))


def save_weights(path, layers=16, size=2048):
    import hotgrad as hg

    weight = hg.tensor(normal((size, size), 1), "bfloat16")
    hg.save(path, {f"{layer}.weight": weight * layer for layer in range(layers)})


def loading_megabytes(path):
    """How far the peak rises while a file is loaded as it is, and every weight is then read."""
    import hotgrad as hg

    x = hg.tensor(normal((1, 2048), 2))
    hg.linear(x, x.astype("bfloat16"))  # imports what it needs, which is no part of the file's cost
    before = resident_megabytes()
    for weight in hg.load(path, widen=False).values():
        hg.linear(x, weight)
    return resident_megabytes(peak=True) - before


def autocast_slowdown(case, seconds=2, least_pairs=9):
    """Calls alternate in one process, since the noise between two processes would hide 3%."""
    import hotgrad as hg

    step = case.prepare("traced")

    def without():
        step()

    def under_autocast():
        with hg.autocast():
            step()

    without(), under_autocast()  # each is traced at its first call
    ratios, end = [], time.perf_counter() + seconds
    while len(ratios) < least_pairs or time.perf_counter() < end:
        ratios.append(time_calls(under_autocast) / time_calls(without))
    return statistics.median(ratios)
