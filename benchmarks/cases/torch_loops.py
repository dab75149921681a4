"""Ordinary PyTorch loops, for the back end: our own models, and pretrained ones."""

import os
import sys
import tempfile
from dataclasses import dataclass

import numpy as np

from .. import frameworks
from ..harness.machine import resident_megabytes
from ..harness.timing import time_calls
from ..harness.worker import ROOT
from .data import integers
from .training import Step, Training


@dataclass(frozen=True)
class TwoPools(Step):
    """With hotgrad's own threads beside PyTorch's, for the rest of the process."""

    def prepare(self, library):
        import hotgrad.torch  # noqa: F401
        from hotgrad.kernels.system import threads

        threads.link_openmp(0, 0)
        return super().prepare(library)


@dataclass(frozen=True, kw_only=True)
class FineTuning(Training):
    """`predicts_tokens` says whether it has a loss at each position, or one for each text."""

    repository: str
    kind: str
    predicts_tokens: bool
    batch: int
    length: int
    width: int
    layers: int
    tokens: int
    learning_rate = 2e-5

    @property
    def name(self):
        return self.repository.partition("/")[2]

    @property
    def flops(self):
        """Only the arithmetic that the back end cannot leave out."""
        places = self.batch * self.length
        attention = self.layers * self.length * (1 if self.predicts_tokens else 2)  # half if causal
        # After its last attention, a classifier needs only the first token of each text.
        for_each_text = 0 if self.predicts_tokens else 9 * self.width
        linear = 12 * self.layers * self.width + self.predicts_tokens * self.tokens - for_each_text
        # The two products of the backward pass skip the padding.
        unpadded = int(self.data().get("attention_mask", np.ones(places)).sum())
        unskipped = 3 * (places * attention + self.batch * for_each_text)
        return 2 * self.width * (linear * (places + 2 * unpadded) + unskipped)

    def data(self):
        ids = integers((self.batch, self.length), 1, self.tokens)
        if self.predicts_tokens:
            return {"input_ids": ids, "labels": ids}
        lengths = np.linspace(self.length // 2, self.length, self.batch)
        mask = (np.arange(self.length) < lengths[:, None]).astype(np.int64)
        return {"input_ids": ids, "attention_mask": mask, "labels": integers(self.batch, 2, 2)}

    def prepare(self, library):
        return frameworks.published_step(self, library)


PUBLISHED = {
    "minilm": FineTuning(
        repository="sentence-transformers/all-MiniLM-L6-v2",
        kind="AutoModelForSequenceClassification",
        predicts_tokens=False,
        batch=16,
        length=64,
        width=384,
        layers=6,
        tokens=30522,
    ),
    "gpt2": FineTuning(
        repository="distilbert/distilgpt2",
        kind="AutoModelForCausalLM",
        predicts_tokens=True,
        batch=4,
        length=128,
        width=768,
        layers=6,
        tokens=50257,
    ),
}


def first_step_seconds(case, library):
    """With Inductor's cache empty, as it is for a new model."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        return time_calls(case.prepare(library))


def example_peak_megabytes(*options):
    """Of a process that runs a few steps of `examples/finetune_in_pytorch.py`."""
    sys.path.append(str(ROOT / "examples"))
    import finetune_in_pytorch

    with tempfile.TemporaryDirectory() as folder:
        finetune_in_pytorch.main([str(ROOT / "README.md"), "--out", folder, "--steps=3", *options])
    return resident_megabytes(peak=True)
