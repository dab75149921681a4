"""bfloat16 weights and autocast, beside our own float32 and beside PyTorch."""

import pytest

from .cases.bfloat16 import NarrowProduct, autocast_slowdown, loading_megabytes, save_weights
from .cases.networks import HEADLINE
from .cases.training import ALL_MODELS, Step
from .harness.arena import STEADY, Entry, Pace
from .harness.tables import PEER_NAMES
from .harness.worker import call_in_new_process

PRODUCTS = [
    *(NarrowProduct(size, size) for size in (1024, 2048)),
    *(NarrowProduct(rows, 4096, stored=True) for rows in (1, 64)),
]


def race(bench, case, ours, peers, pace):
    """Our time in bfloat16, then the same in float32 and the peers' times, each by its heading."""
    libraries = [f"{ours}-bf16", ours, *(peer for peer in peers if peer in bench.peers)]
    times = bench.times({library: Entry(library, case) for library in libraries}, pace)
    narrow, wide = times.pop(f"{ours}-bf16"), {"hotgrad in float32": times.pop(ours)}
    return narrow, wide, {PEER_NAMES[peer]: time for peer, time in times.items()}


@pytest.mark.parametrize("case", PRODUCTS, ids=lambda case: case.name.replace(", ", "-"))
def test_bfloat16_products(bench, case):
    ours, wide, peers = race(bench, case, "hotgrad", ["torch-bf16"], STEADY)
    bench.row("products in bfloat16, beside float32", case.name, ours, wide)
    if not case.stored:
        bench.row("products in bfloat16, beside PyTorch's", case.name, ours, peers, case.flops)


@pytest.mark.parametrize("name", [*HEADLINE, "wide"])
def test_autocast_steps(bench, name):
    rivals = bench.model_peers if name in HEADLINE else []
    ours, wide, peers = race(bench, Step(name), "traced", rivals, Pace(4, 0.25))
    bench.row("steps under autocast, beside float32", name, ours, wide)
    if peers:
        bench.row("models under autocast, beside PyTorch at its best", name, ours, peers)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_autocast_slows_no_step(bench, name):
    slowdown = call_in_new_process(autocast_slowdown, Step(name))
    bench.figure("a step's time under autocast, over that without", name, slowdown, "x", 1.03)


def test_loading_a_bfloat16_file(bench, tmp_path):
    path = tmp_path / "weights.safetensors"
    call_in_new_process(save_weights, path)
    share = 1e6 * call_in_new_process(loading_megabytes, path) / path.stat().st_size
    bench.figure("memory", "loading a bfloat16 file, over its size", share, "x", at_most=1.2)
