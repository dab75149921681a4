"""The models that are written with layers: training, its memory, and inference."""

import pytest

from .cases.networks import HEADLINE, RESIZED
from .cases.training import Inference, Step
from .harness.arena import Pace
from .harness.plugin import needs_proc
from .test_training import OURS, both_modes, memory


@both_modes
@pytest.mark.parametrize("name", HEADLINE)
def test_models(bench, name, mode):
    bench.race_peers(f"models, {mode}", Step(name), bench.model_peers, Pace(8, 0.25), OURS[mode])


@both_modes
@pytest.mark.parametrize("name", RESIZED)
def test_resized(bench, name, mode):
    group = f"resized models, {mode}"
    bench.race_peers(group, Step(name), bench.model_peers, Pace(4, 0.25), OURS[mode])


@needs_proc
@both_modes
@pytest.mark.parametrize("name", [*HEADLINE, *RESIZED])
def test_peak(bench, name, mode):
    peak = memory(name, OURS[mode], 0)[0]
    bound = memory(name, "torch", 0)[0] if "torch" in bench.peers else None
    group = "the models' peak resident memory above the import, against PyTorch's"
    bench.figure(group, f"{name}, {mode}", peak, "MB", bound)


@both_modes
def test_inference(bench, mode):
    peers = ["onnxruntime", "torch"]
    bench.race_peers(f"inference, {mode}", Inference(), peers, Pace(8, 0.15), OURS[mode])
