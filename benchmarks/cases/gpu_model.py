"""The launches, bytes and modelled time of a training step on an H100. It needs no GPU.

`python -m benchmarks.cases.gpu_model llama_large` lists them for each kernel.
"""

import sys
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

from ..frameworks import hotgrad_side
from .gpu_host import idle_driver
from .networks import HEADLINE, LARGE


class Step(NamedTuple):
    works: list  # of each command
    planned_bytes: int  # all that is in use on the GPU
    streams: int
    critical_seconds: float  # if the streams did not slow each other


def planned_step(name, autocast=True):
    import hotgrad as hg
    from hotgrad.devices import _cuda_replay

    idle_driver()
    step = hotgrad_side.network_step((HEADLINE | LARGE)[name], True, autocast, "cuda")
    with mock.patch.object(_cuda_replay, "_branches_of", wraps=_cuda_replay._branches_of) as made:
        for _ in range(3):
            step()
    recording, branches = made.call_args.args[1], _cuda_replay._branches_of(*made.call_args.args)
    in_use = hg.zeros(1, device="cuda").device.memory_stats()["in_use"]
    streams = len({turn.stream for turn in branches.turns})
    return Step(recording.works, in_use, streams, branches.seconds)


def main(name, *flags):
    step, by_kernel = planned_step(name, "--float32" not in flags), defaultdict(list)
    for work in step.works:
        by_kernel[work.name].append(work)
    ranked = sorted(by_kernel.items(), key=lambda item: -sum(x.seconds for x in item[1]))
    listed = [(work.name, [work]) for work in step.works] if "--in-order" in flags else ranked
    for kernel, works in [*listed, ("all", step.works)]:
        nbytes, seconds = sum(x.nbytes for x in works), sum(x.seconds for x in works)
        print(f"{len(works):5} {nbytes / 1e6:9.1f} MB {1e3 * seconds:8.3f} ms  {kernel[:100]}")
    print(f"{step.planned_bytes / 1e9:.2f} GB are in use")
    print(f"{1e3 * step.critical_seconds:.3f} ms is the critical path, on {step.streams} streams")


if __name__ == "__main__":
    main(*sys.argv[1:])
