"""Gives the real cuDNN the problems that hotgrad makes, for an H100 that is only described.

It replaces the driver, so `test_real_cudnn.py` runs it in a process of its own. `h100.json` is
what `cudnn.create_device_properties(0).serialize()` gave on that GPU.
"""

import json
import sys
from pathlib import Path

import numpy as np

import hotgrad as hg
from benchmarks.cases.gpu_host import idle_driver
from benchmarks.cases.networks import LARGE, NETWORKS, ImageNetwork
from benchmarks.frameworks.hotgrad_side import network_step
from hotgrad.kernels.cuda.cudnn import library, plans, running

# cuDNN 9.19 wrote the H100's description, and later versions also want these.
LATER_PROPERTIES = {
    "smCountOrigin": 0,  # the whole device
    "oversizedSharedMemoryPerBlock": 0,
    "memoryBusWidth": 5120,
}


def start():
    """The real frontend, and the arguments that describe the GPU to it."""
    cudnn = library.frontend()
    assert not isinstance(cudnn, Exception), cudnn
    idle_driver()
    hg.devices.configure_cuda(cudnn="always")
    recorded = json.loads(Path(__file__).with_name("h100.json").read_text())
    described = cudnn.create_device_properties(json.dumps(recorded | LATER_PROPERTIES))
    return cudnn, {"device_property": described, "sm_version": 90}


def convolutions():
    cudnn, where = start()
    for sizes in (NETWORKS | LARGE).values():
        for precision in ("bfloat16", "tf32", "float32") * isinstance(sizes, ImageNetwork):
            hg.devices.configure_cuda(tf32=precision == "tf32")
            network_step(sizes, False, precision == "bfloat16", "cuda")()
    for _, problem in running._plans:
        plans.build(cudnn, problem, **where)
        print(problem)


def attentions():
    """For a process that has `described_runtime.c` in place of CUDA's runtime."""
    sys.modules["torch"] = None  # the frontend would import it, and it needs the real runtime
    cudnn, where = start()
    for name in ("llama", "llama_odd", "llama_large"):
        network_step((NETWORKS | LARGE)[name], False, True, "cuda")()
    q, k = hg.ones((2, 4, 61, 32), device="cuda"), hg.ones((2, 1, 50, 32), device="cuda")
    for shape in (2, 1, 1, 50), (61, 50), (4, 61, 50):
        for causal in (False, True):
            options = {"mask": np.ones(shape, bool), "causal": causal}
            with hg.autocast():
                out, pull_back = hg.vjp(
                    lambda *x, given=options: hg.attention(*x, **given), q, k, k
                )
            pull_back(out)
    for _, problem in running._plans:
        graph, _ = plans.described(cudnn, problem, **where)
        graph.validate()
        graph.build_operation_graph()  # the steps after this one need a driver
        print(problem)


if __name__ == "__main__":
    {"convolutions": convolutions, "attentions": attentions}[sys.argv[1]]()
