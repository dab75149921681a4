"""Single layers, a U-Net's step, and generating text, beside PyTorch."""

import pytest

from .cases.generation import Generation, largest_logit_error, peak_megabytes
from .cases.layers import LAYERS, Layer
from .cases.training import Step
from .harness.arena import BRISK, Entry, Pace
from .harness.plugin import needs_proc
from .harness.tables import PEER_NAMES
from .harness.worker import call_in_new_process
from .test_training import OURS, both_modes


@pytest.mark.parametrize("name", LAYERS)
def test_layer(bench, name):
    bench.race_peers(
        "layers, forward and backward", Layer(name), ["torch"], BRISK._replace(seconds=0.03)
    )


@both_modes
def test_unet(bench, mode):
    bench.race_peers(
        f"U-Net, {mode}", Step("unet"), ["torch", "compile"], Pace(6, 0.25), OURS[mode]
    )


def test_generation(bench):
    case, peers = Generation(), [x for x in ("torch", "torch-bf16") if x in bench.peers]
    times = bench.times({x: Entry(x, case) for x in ("hotgrad", *peers)}, Pace(2, 0.1))
    bench.row("generation", case.name, times["hotgrad"], {PEER_NAMES[x]: times[x] for x in peers})
    if peers:
        error = call_in_new_process(largest_logit_error)
        bench.figure(
            "generation's costs", "error of the logits, over the largest", error, "x", 1e-4
        )


def test_generation_with_a_long_cache(bench):
    short, long = bench.own_times("hotgrad", [Generation(), Generation(2048)], Pace(5, 0.1))
    bench.figure("generation's costs", "2,048 slots, over 72", long / short, "x", at_most=1.05)


@needs_proc
def test_generation_memory(bench):
    peak = call_in_new_process(peak_megabytes, 2048)
    bench.figure("generation's costs", "peak of the process, with 2,048 slots", peak, "MB", 500)
