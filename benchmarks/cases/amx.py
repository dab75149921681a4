"""What a step under autocast would do on AMX, found on any processor with the software model.

With the tile instructions stubbed out every sum is zero, so the results mean nothing. What is left
is the packing, the epilogues and all the other kernels, which take the time that they would take.
"""

from ..harness.timing import time_calls, time_per_call
from .training import Step


def _stubbed_model():
    """The build of the model that packs as the real kernel does, if this processor runs it."""
    from hotgrad.kernels.launchers import microkernels

    name = "amx_model" if "amx_model" in microkernels.available() else "amx model"
    microkernels.prefer(name)
    kernel = microkernels.load(name)
    kernel.module.stub_tiles(True)
    return kernel


def step_seconds(name, stubbed, seconds=0.5):
    """A traced step under autocast without its tile instructions, or else one in float32."""
    if stubbed:
        _stubbed_model()
    step = Step(name).prepare("traced-bf16" if stubbed else "traced")
    time_calls(step, 2)
    return min(time_per_call(step, seconds / 4) for _ in range(4))


def tile_shares(name):
    """The share of a step's multiplications that go through tiles, and how full those are."""
    import hotgrad as hg
    from hotgrad.kernels.launchers import microkernels

    kernel, counts = _stubbed_model(), []
    hg.set_num_threads(1)
    for forced in (None, kernel):  # forced, it takes every product, however small
        microkernels.force(forced)
        step = Step(name).prepare("traced-bf16")
        step()
        kernel.module.stub_tiles(True)
        step()
        counts.append(kernel.module.stub_tiles(True))
    (wanted, padded), (in_all, _) = counts
    return wanted / in_all, wanted / padded
