"""Loading a checkpoint that the same build saved, so with its checksums, from the page cache."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..harness.timing import Case
from .data import normal


@dataclass(frozen=True)
class Loading(Case):
    tensors: int
    side: int

    @property
    def name(self):
        return f"load {self.tensors} tensors of {self.side}x{self.side}"

    def prepare(self, library):
        import hotgrad as hg

        folder = tempfile.TemporaryDirectory()  # which lasts as long as the function below
        weight = hg.tensor(normal((self.side, self.side), 1))
        hg.save(Path(folder.name, "state"), {str(at): weight + at for at in range(self.tensors)})
        return lambda: hg.load(Path(folder.name, "state"))[str(self.tensors - 1)]
