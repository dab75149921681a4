"""Each kernel and step beside PyTorch on a GPU, if there is one."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from .cases import gpu
from .cases.kernels import bias_add, broadcast_mul, cross_entropy
from .cases.models import STEPS
from .cases.networks import HEADLINE, LARGE
from .cases.shapes import LISTED
from .harness.arena import STEADY, Entry, Pace
from .harness.machine import core_count
from .harness.timing import sampled_results
from .harness.worker import WorkerError, call_in_new_process
from .test_kernels import case_id

pytestmark = pytest.mark.gpu
MEMORY_BOUND = [
    bias_add((16384, 16384)),
    broadcast_mul((16384, 16384), (16384, 1)),
    cross_entropy(4096, 50257),
]
MODES = {
    "plain": ("hotgrad", ()),
    "traced": ("traced", (("HOTGRAD_CUDA_GRAPHS", "0"),)),
    "as graphs": ("traced", ()),
}
has_gpu = functools.cache(lambda: call_in_new_process(gpu.has_gpu))


@pytest.fixture(autouse=True, scope="module")
def needs_a_gpu():
    if not has_gpu():
        pytest.skip("needs a GPU and the cuda extra")


@pytest.fixture(scope="module")
def compiled_ahead():
    """Inductor takes about a minute for a network, so fill its cache for all of them at once."""

    def compile_one(name):
        with contextlib.suppress(WorkerError):  # its race compiles it again, and shows the error
            call_in_new_process(sampled_results, gpu.GpuNetwork(name), "compile-graph-bf16")

    with ThreadPoolExecutor(max(core_count() // 2, 1)) as pool:
        list(pool.map(compile_one, HEADLINE | LARGE))


@pytest.mark.parametrize("name", HEADLINE | LARGE)
def test_gpu_networks_under_autocast(bench, request, name):
    """These come first, so that a run that is cut short has them."""
    if not {"torch-bf16", "compile-bf16"} <= set(bench.peers):
        pytest.skip("needs PyTorch")
    request.getfixturevalue("compiled_ahead")
    libraries, case = ("traced-bf16", "compile-graph-bf16", "torch-bf16"), gpu.GpuNetwork(name)
    times = bench.times({library: Entry(library, case) for library in libraries}, Pace(4, 0.15))
    ours, best, eager = map(times.get, libraries)
    bench.row("GPU, networks beside PyTorch at its best", name, ours, {"compiled, a graph": best})
    bench.row("GPU, networks beside PyTorch's eager autocast", name, ours, {"eager": eager})


def beside_pytorch(bench, group, ours, pace):
    peers = {"torch": Entry("torch", ours.case)} if "torch" in bench.peers else {}
    bench.race(f"GPU, {group}", {"hotgrad": ours} | peers, pace)


@pytest.mark.parametrize(
    ("group", "case"), [(group, case) for group in LISTED for case in LISTED[group]], ids=case_id
)
def test_gpu_kernels(bench, group, case):
    beside_pytorch(bench, group, Entry("hotgrad", gpu.GpuKernel(case)), STEADY)


@pytest.mark.parametrize("case", LISTED["matmul"], ids=case_id)
def test_gpu_numba_matmul(bench, case):
    ours = Entry("hotgrad", gpu.GpuKernel(case), (("HOTGRAD_CUDA_MATMUL", "numba"),))
    beside_pytorch(bench, "the Numba matmul", ours, STEADY)


@pytest.mark.parametrize("case", MEMORY_BOUND, ids=case_id)
def test_gpu_bandwidth(bench, case):
    if "torch" not in bench.peers:
        pytest.skip("the copy is PyTorch's")
    (ours,) = bench.own_times("hotgrad", [gpu.GpuKernel(case)], STEADY)
    (copy,) = bench.own_times("torch", [gpu.GpuCopy()], STEADY)
    slowdown = (ours / case.bytes_moved) / (copy / gpu.GpuCopy.moved)
    bench.figure("GPU, time for a byte over a copy's", case.name, slowdown, "x", at_most=1 / 0.8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", STEPS)
def test_gpu_steps(bench, name, mode):
    library, variables = MODES[mode]
    ours = Entry(library, gpu.GpuStep(name), variables)
    beside_pytorch(bench, f"steps, {mode}", ours, Pace(8, 0.15))


@pytest.mark.parametrize("name", gpu.OPS)
def test_gpu_ops(bench, name):
    beside_pytorch(bench, "other ops", Entry("hotgrad", gpu.GpuOp(name)), STEADY)


@pytest.mark.parametrize("name", HEADLINE | LARGE)
def test_gpu_networks(bench, name):
    """Neither library rounds below float32."""
    bench.race_peers("GPU, networks", gpu.GpuNetwork(name), ["torch"], Pace(4, 0.15), "traced")
