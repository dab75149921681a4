"""The kernels and the steps on a GPU."""

from dataclasses import dataclass

import numpy as np

from .. import frameworks
from ..harness.timing import Case, fastest
from .data import integers, normal
from .kernels import Kernel, _peer_spellings
from .training import Step


def has_gpu():
    import hotgrad as hg

    try:
        hg.zeros(1, device="cuda")
    except RuntimeError:
        return False
    return True


class _Queued(Case):
    """Calls are queued several at a time, as in training, and then waited for."""

    units = 20

    def evidence(self, work):
        results = super().evidence(work)
        return [x.copy_to_host() if hasattr(x, "copy_to_host") else x.cpu() for x in results]

    def _repeated(self, call, wait):
        def work():
            for _ in range(self.units):
                result = call()
            wait()
            return result

        return work


@dataclass(frozen=True)
class GpuKernel(_Queued):
    case: Kernel
    tolerance = 1e-3

    @property
    def name(self):
        return self.case.name

    def prepare(self, library):
        case = self.case
        stored = [case.a.stored(1, case.dtype), case.b.stored(2, case.dtype)]
        if case.kernel == "softmax_cross_entropy":
            stored[1] = integers(case.b.shape, 2, below=case.a.shape[-1])
        if library == "hotgrad":
            import hotgrad as hg

            a, b = (hg.tensor(x, device="cuda") for x in stored)
            spellings, wait = [getattr(hg.kernels, case.kernel)], a.device.synchronize
        else:
            import torch

            a, b = (torch.tensor(x, device="cuda") for x in stored)
            spellings, wait = _peer_spellings(case.kernel, torch), torch.cuda.synchronize
        a, b = case.a.view(a), case.b.view(b)
        return fastest([self._repeated(lambda f=f: f(a, b), wait) for f in spellings])


@dataclass(frozen=True)
class GpuCopy(_Queued):
    """PyTorch's copy of 1 GB, whose rate is the limit of a memory-bound kernel."""

    moved = 2 << 30

    def prepare(self, library):
        import torch

        x = torch.tensor(normal(self.moved // 8, 1, np.float32), device="cuda")
        return self._repeated(x.clone, torch.cuda.synchronize)


class GpuStep(Step):
    flops = 0  # the measured limit is the CPU's

    def prepare(self, library):
        return frameworks.training_step(self.model, library, device="cuda")
