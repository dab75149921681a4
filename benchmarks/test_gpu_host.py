"""The host's share of work on a GPU, and the memory that it plans. These need no GPU."""

import pytest

from .cases import gpu_host, gpu_model
from .harness.worker import call_in_new_process

pytest.importorskip("numba_cuda")
GROUP = "GPU, on a driver that does nothing"
MOST_LAUNCHES = {"gru": 449, "gpt": 253}
# PyTorch at its best, as measured on an H100: the milliseconds of a step, and its launches.
PYTORCH_AT_ITS_BEST = {
    "resnet18": (1.41, None),
    "mobile": (1.24, None),
    "lstm": (1.13, None),
    "llama": (0.86, None),
    "resnet18_large": (7.1, 359),
    "mobile_large": (9.8, 507),
    "lstm_large": (9.5, 1220),
    "llama_large": (17.9, 781),
}


def test_gpu_host_calls(bench):
    for name, time in call_in_new_process(gpu_host.call_microseconds).items():
        bench.figure(GROUP, name, time, "µs", at_most=10 if name.startswith("kernels") else 5)


@pytest.mark.parametrize("name", ["mlp", "cnn", "gpt", "gru"])
def test_gpu_host_steps(bench, name):
    times, launches = call_in_new_process(gpu_host.step_costs, name)
    for mode, time in times.items():
        bench.figure(GROUP, f"{name}, {mode}", time, "µs", 40 if mode == "as a graph" else None)
    bench.figure(GROUP, f"{name}, traced", launches, "launches", MOST_LAUNCHES.get(name))


@pytest.mark.parametrize("name", ["attention", "conv2d"])
def test_gpu_host_memory(bench, name):
    taken, ends = call_in_new_process(gpu_host.planned_megabytes, name)
    bound = 300 if name == "attention" else 4 * ends
    bench.figure(GROUP, f"{name}, both passes", taken, "MB", bound)


@pytest.mark.parametrize("name", PYTORCH_AT_ITS_BEST)
def test_gpu_modelled_steps(bench, name):
    step, (time, launches) = (
        call_in_new_process(gpu_model.planned_step, name),
        PYTORCH_AT_ITS_BEST[name],
    )
    group, most_time = "GPU, a step under autocast, modelled", time * (1.1 if launches else 1)
    bench.figure(group, f"{name}, launches", len(step.works), "launches", launches)
    bench.figure(group, f"{name}, bytes", sum(x.nbytes for x in step.works) / 1e9, "GB")
    bench.figure(group, f"{name}, time", 1e3 * sum(x.seconds for x in step.works), "ms", most_time)
    bench.figure(group, f"{name}, streams", step.streams, "streams")
    bench.figure(group, f"{name}, critical path", 1e3 * step.critical_seconds, "ms")
    most_memory = 8 if name == "llama_large" else None
    bench.figure(group, f"{name}, memory", step.planned_bytes / 1e9, "GB", most_memory)
