"""Work in bfloat16, for a contestant whose name ends in "-bf16", and else the same in float32."""

from dataclasses import dataclass

import numpy as np

from ..harness.timing import Case
from .data import normal


@dataclass(frozen=True)
class NarrowProduct(Case):
    """`x @ weight.T`. In bfloat16 the weight is `stored` so, or else both are under autocast."""

    rows: int
    size: int
    stored: bool = False
    released = False

    @property
    def name(self):
        return f"{self.rows}x{self.size}x{self.size}, {'stored' if self.stored else 'autocast'}"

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
