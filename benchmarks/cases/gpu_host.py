"""What the host spends on the GPU's work, with a driver, a cuBLAS and a cuDNN that do nothing."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from ..frameworks import hotgrad_side
from ..harness.timing import time_per_call
from .models import MODELS

# The bodies of the functions that must answer. Every other one only succeeds.
COUNTS_A_LAUNCH = "() { launches++;"
H100_ATTRIBUTES = "(int[]){[16] = 132, [75] = 9, [76] = 0, [97] = 232448}"
BODIES = {
    "cuDeviceGetCount": "(int *count) { *count = 1;",
    "cuDeviceGetAttribute": f"(int *x, int which) {{ *x = {H100_ATTRIBUTES}[which];",
    "cuMemAlloc_v2": "(long *address, long size) { *address = (1L << 40) + taken; taken += size;",
    "cuMemcpyDtoH_v2": "(void *to, long from, long size) { __builtin_memset(to, 0, size);",
    "cuLaunchKernel": COUNTS_A_LAUNCH,
    "cublasGemmStridedBatchedEx": COUNTS_A_LAUNCH,
}


CUDNN_WORKSPACE = 270_000_000  # the largest that was seen on an H100


def _accept_every_plan():
    from hotgrad.kernels.cuda.cudnn import checking, library, plans, running

    def build(cudnn, problem, **where):
        tensors = list(range(len(problem.results + problem.operands)))
        return plans.Plan(
            SimpleNamespace(execute=lambda *_, handle: None), tensors, CUDNN_WORKSPACE
        )

    library.frontend = functools.cache(mock.Mock)
    running.build, checking.fault_of = build, lambda *_: ""


@functools.cache
def idle_driver():
    """Put it in the real one's place. It counts `launches`, and the bytes that were `taken`."""
    from hotgrad.kernels.cuda.runtime import compiler, cublas, driver

    names = [*driver.PROTOTYPES, *cublas.PROTOTYPES]
    functions = [f"int {name}{BODIES.get(name, '() {')} return 0; }}" for name in names]
    with tempfile.TemporaryDirectory() as folder:
        source, driver.LIBRARY = Path(folder, "idle.c"), f"{folder}/idle.so"
        source.write_text("\n".join(["long launches, taken;", *functions]))
        flags = "-O2", "-shared", "-fPIC", "-o", driver.LIBRARY
        subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags, source], check=True)
        library = driver.load().library
    cublas.library = lambda: library
    _accept_every_plan()
    compiler.cached_ptx = lambda program, capability: ".entry kernel"
    return library


def _count(name):
    return ctypes.c_long.in_dll(idle_driver(), name).value


def _microseconds(work):
    for _ in range(3):
        work()
    return 1e6 * min(time_per_call(work, 0.03) for _ in range(8))


def call_microseconds():
    """Of a plain op, and of each of `hotgrad.kernels`."""
    import hotgrad as hg
    from hotgrad import kernels

    idle_driver()
    x, row = hg.ones((64, 64), device="cuda"), hg.ones(64, device="cuda")
    labels = hg.zeros(64, "int64", device="cuda")
    calls = {
        "x + x": lambda: x + x,
        "x * 0.5": lambda: x * 0.5,
        "kernels.matmul": lambda: kernels.matmul(x, x),
        "kernels.bias_add": lambda: kernels.bias_add(x, row),
        "kernels.broadcast_mul": lambda: kernels.broadcast_mul(x, row),
        "kernels.softmax_cross_entropy": lambda: kernels.softmax_cross_entropy(x, labels),
    }
    return {name: _microseconds(call) for name, call in calls.items()}


def step_costs(name):
    """The microseconds of a step in each mode, and the launches of a traced one."""
    import hotgrad as hg

    idle_driver()
    step, *batch = hotgrad_side.step_and_batch(MODELS[name], "cuda")
    traced, times = hg.function(step), {}
    for mode, run in {"plain": step, "as a graph": traced, "traced": traced}.items():
        hg.devices.configure_cuda(graphs=mode == "as a graph")
        times[mode] = _microseconds(functools.partial(run, *batch))
    before = _count("launches")
    traced(*batch)
    return times, _count("launches") - before


def planned_megabytes(name):
    """All the memory that both passes of an op take, and that of its first input and its output."""
    import hotgrad as hg

    idle_driver()
    function, shapes = {
        "attention": (functools.partial(hg.attention, causal=True), [(8, 12, 1024, 64)] * 3),
        "conv2d": (functools.partial(hg.conv2d, padding=1), [(64, 64, 56, 56), (64, 64, 3, 3)]),
    }[name]
    operands = [hg.ones(shape, device="cuda") for shape in shapes]
    result, pull_back = hg.vjp(function, *operands)
    pull_back(hg.ones(result.shape, device="cuda"))
    return _count("taken") / 1e6, 4 * (operands[0].size + result.size) / 1e6
