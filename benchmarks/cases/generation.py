"""Generating text from SmolLM2, by the example's model and by `transformers`."""

import sys
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ..harness.machine import resident_megabytes
from ..harness.timing import Case
from ..harness.worker import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [6403, 1980, 253, 655, 28, 665, 436, 253]
TOKENS = 64


@dataclass(frozen=True)
class Generation(Case):
    """The likeliest tokens after a short prompt. Times are for each token."""

    slots: int = len(PROMPT) + TOKENS
    name = "SmolLM2-135M, for each token"
    units = TOKENS

    def prepare(self, library):
        return self._in_hotgrad() if library == "hotgrad" else self._in_transformers(library)

    def _in_hotgrad(self):
        sys.path.append(str(ROOT / "examples"))
        from llama import Generator, Llama

        generator = Generator(Llama(MODEL), self.slots)
        return lambda: list(islice(generator.tokens(PROMPT), TOKENS))

    def _in_transformers(self, library):
        import torch
        import transformers

        dtype = torch.bfloat16 if library == "torch-bf16" else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
        return lambda: model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()

    def evidence(self, work):
        return [np.array(work()[:3])]  # later on, bfloat16's rounding may choose other words


def peak_megabytes(slots):
    """Of the whole process."""
    Generation(slots).prepare("hotgrad")()
    return resident_megabytes(peak=True)


def largest_logit_error():
    """Against float32 `transformers`, as a share of the largest logit."""
    import torch
    import transformers

    sys.path.append(str(ROOT / "examples"))
    from llama import Llama

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    theirs = model(torch.tensor([PROMPT])).logits.numpy(force=True)
    return float(np.abs(Llama(MODEL)([PROMPT]).numpy() - theirs).max() / np.abs(theirs).max())
