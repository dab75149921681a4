"""PyTorch's own training loops under `torch.compile(model, backend="hotgrad")`."""

import pytest

from .cases import architectures, changing_shapes
from .cases.networks import HEADLINE
from .cases.torch_loops import PUBLISHED, TwoPools, example_peak_megabytes, first_step_seconds
from .cases.training import Step
from .harness.arena import Entry, Pace
from .harness.worker import call_in_new_process

pytest.importorskip("transformers")
BACKEND = "torch-on-hotgrad"
APART = (("THREAD_POOLS", "2"),)  # only to get a process of its own


@pytest.mark.parametrize("name", HEADLINE)
def test_backend_beside_traced(bench, name):
    entries = {library: Entry(library, Step(name)) for library in (BACKEND, "traced")}
    bench.race("the PyTorch back end beside our traced step", entries, Pace(8, 0.25))


@pytest.mark.parametrize("name", PUBLISHED)
def test_backend_fine_tuning(bench, name):
    group = "the PyTorch back end, fine-tuning"
    bench.race_peers(group, PUBLISHED[name], ["torch", "compile"], Pace(5, 0.5), BACKEND)


@pytest.mark.parametrize("name", PUBLISHED)
def test_backend_first_step(bench, name):
    case, group = PUBLISHED[name], "the back end's first step, against a third of Inductor's"
    ours = call_in_new_process(first_step_seconds, case, BACKEND, CC="false", CXX="false")
    bound = None
    if "compile" in bench.peers:
        bound = call_in_new_process(first_step_seconds, case, "compile") / 3
    bench.figure(group, case.name, ours, "s", bound)


def test_backend_gradient_checkpointing(bench):
    group = "the peak memory of examples/finetune_in_pytorch.py"
    bench.figure(group, "as it is", plain := call_in_new_process(example_peak_megabytes), "MB")
    less = call_in_new_process(example_peak_megabytes, "--gradient-checkpointing")
    bench.figure(group, "with gradient checkpointing", less, "MB", plain)


@pytest.mark.parametrize("name", ["mobile", "llama"])
def test_backend_spinning(bench, name):
    """What it would cost to run beside PyTorch's threads, which spin after the optimiser's step."""
    cases = {"shared": Entry(BACKEND, Step(name)), "apart": Entry(BACKEND, TwoPools(name), APART)}
    times = bench.times(cases, Pace(8, 0.25))
    group = "the back end's step on two thread pools, over that on one"
    bench.figure(group, name, times["apart"] / times["shared"], "x")


@pytest.mark.parametrize("name", architectures.NAMES)
def test_backend_architectures(bench, name):
    case, peers = architectures.ArchitectureStep(name), {"torch": "eager", "compile": "Inductor"}
    libraries = [BACKEND, *(peer for peer in peers if peer in bench.peers)]
    times = bench.times({library: Entry(library, case) for library in libraries}, Pace(6, 0.15))
    for peer in libraries[1:]:
        group = f"the PyTorch back end on many architectures, beside {peers[peer]}"
        bench.row(group, name, times[BACKEND], {peer: times[peer]})
    share, _ = bench.arena.worker(BACKEND).call(architectures.share_in_pytorch, name)
    bench.figure("the share of both passes that stays in PyTorch", name, 100 * share, "%", 5)


@pytest.mark.parametrize("name", architectures.SECOND_ORDER)
def test_backend_second_derivatives(bench, name):
    group, case = "the PyTorch back end on second derivatives", architectures.ArchitectureStep(name)
    bench.race_peers(group, case, ["torch"], Pace(6, 0.15), BACKEND)


@pytest.mark.parametrize("name", changing_shapes.RACES)
def test_backend_changing_shapes(bench, name):
    eager, ours = call_in_new_process(changing_shapes.RACES[name])
    bench.row("the PyTorch back end on changing shapes", name, ours, {"torch": eager})


def test_backend_memory_on_changing_shapes(bench):
    growth = call_in_new_process(changing_shapes.ragged_growth)
    bench.figure("the back end's growth on changing shapes", "ragged batches", growth, "MB", 100)
