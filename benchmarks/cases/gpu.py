"""The kernels and the steps on a GPU."""

from dataclasses import dataclass

import numpy as np

from .. import frameworks
from ..harness.timing import Case, fastest
from .data import integers, normal
from .kernels import Kernel, _peer_spellings
from .networks import HEADLINE, LARGE
from .training import Step, Training

# hotgrad's spelling and PyTorch's, of the module, a matrix, and the numbers of some of its rows.
OPS = {
    "sort": (lambda hg, x, _: hg.sort(x), lambda _, x, __: x.sort().values),
    "top_k": (lambda hg, x, _: hg.top_k(x, 10)[0], lambda _, x, __: x.topk(10).values),
    "random.normal": (
        lambda hg, x, _: hg.random.normal(x.shape, device="cuda"),
        lambda torch, x, _: torch.randn_like(x),
    ),
    "dropout": (
        lambda hg, x, _: hg.dropout(x, 0.3),
        lambda torch, x, _: torch.dropout(x, 0.3, True),
    ),
    "max_pool2d": (
        lambda hg, x, _: hg.max_pool2d(x.reshape((64, 64, 64, -1)), 2),
        lambda torch, x, _: torch.max_pool2d(x.reshape((64, 64, 64, -1)), 2),
    ),
    "max_pool2d, channels last": (
        lambda hg, x, _: hg.max_pool2d(hg.moveaxis(x.reshape((64, 64, 64, -1)), 3, 1), 2),
        lambda torch, x, _: torch.max_pool2d(x.reshape((64, 64, 64, -1)).movedim(3, 1), 2),
    ),
    "a gather of rows": (lambda _, x, ids: x[ids],) * 2,
    "argmax": (lambda module, x, _: module.argmax(x, 1),) * 2,
    "var": (lambda hg, x, _: hg.var(x, 1), lambda _, x, __: x.var(1, correction=0)),
    "sum of each column": (lambda module, x, _: module.sum(x, 0),) * 2,
    "layer_norm": (
        lambda hg, x, _: hg.layer_norm(x),
        lambda torch, x, _: torch.layer_norm(x, x.shape[1:]),
    ),
}
_RANDOM = "random.normal", "dropout"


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


@dataclass(frozen=True)
class GpuOp(_Queued):
    """One of OPS, on a square matrix."""

    name: str
    side = 4096

    def prepare(self, library):
        ours, theirs = OPS[self.name]
        arrays = normal((self.side, self.side), 1), integers(self.side, 2, self.side)
        if library == "hotgrad":
            import hotgrad as hg

            x, ids = (hg.tensor(each, device="cuda") for each in arrays)
            return self._repeated(lambda: ours(hg, x, ids), x.device.synchronize)
        import torch

        x, ids = (torch.tensor(each, device="cuda") for each in arrays)
        return self._repeated(lambda: theirs(torch, x, ids), torch.cuda.synchronize)

    def evidence(self, work):
        result = work().to("cpu").numpy()
        # Each library has random numbers of its own, so only their spread can agree.
        return [result.std(dtype=float).round(1) if self.name in _RANDOM else result]


class GpuStep(Step):
    flops = 0  # the measured limit is the CPU's

    def prepare(self, library):
        return frameworks.training_step(self.model, library, device="cuda")


@dataclass(frozen=True)
class GpuNetwork(Training):
    name: str
    tolerance = 0.05  # the differences of losses are compared, under autocast too

    @property
    def later_steps(self):
        """In two, this one's loss falls too little to stand out from bfloat16's rounding."""
        return 8 if self.name == "mobile_large" else 2

    def prepare(self, library):
        return frameworks.network_step((HEADLINE | LARGE)[self.name], library, device="cuda")
