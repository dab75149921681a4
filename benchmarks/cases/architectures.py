"""Training steps of `frameworks/torch_architectures.py`, eagerly and on each backend.

`python -m benchmarks.cases.architectures gcn` gives a quick look at one of them.
"""

import itertools
import sys
from dataclasses import dataclass

import numpy as np

from ..harness.timing import time_per_call
from .training import Training

NAMES = """
    dynamic_llama annealed_vae bloom mamba checkpointed_llama unet dcgan mixtral lstm_cell gcn gat
    dlrm mobilenet_v2
""".split()
SECOND_ORDER = ["gradient_penalty", "force_field"]  # which Inductor cannot run
BACKENDS = {"torch": None, "compile": "inductor", "torch-on-hotgrad": "hotgrad"}
STEPS_TO_COMPILE = 3  # Dynamo compiles again when it first sees a number change


def passes(name, library):
    """The parameters, and a function that runs the next step's two passes and gives the loss."""
    import torch

    from ..frameworks.torch_architectures import ARCHITECTURES

    torch.manual_seed(0)
    (model, arguments, dynamic), steps = ARCHITECTURES[name](), itertools.count()
    if backend := BACKENDS[library]:
        torch.compiler.reset()
        # hotgrad sets this, and Inductor also needs it to compile checkpointed layers.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        model = torch.compile(model, backend=backend, dynamic=dynamic)

    def run():
        for parameter in parameters:
            parameter.grad = None
        (loss := model(*arguments(next(steps)))).backward()
        return loss.item()

    parameters = list(model.parameters())
    return parameters, run


@dataclass(frozen=True)
class ArchitectureStep(Training):
    name: str

    def prepare(self, library):
        import torch

        parameters, run = passes(self.name, library)
        optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

        def step():
            loss = run()
            optimizer.step()
            return loss

        step.parameters = parameters
        return step

    def evidence(self, work):
        first = work()
        gradients = np.concatenate([x.grad.flatten() for x in work.parameters])
        later = [work() for _ in range(STEPS_TO_COMPILE)]
        return [np.array(first), gradients, first - np.array(later)]


def share_in_pytorch(name):
    """Of the time of both passes, what PyTorch's profiler finds in PyTorch's own ops."""
    import torch

    _, run = passes(name, "torch-on-hotgrad")
    for _ in range(2 * STEPS_TO_COMPILE):
        run()
    with torch.profiler.profile() as profile, torch.profiler.record_function("passes"):
        for _ in range(5):
            run()
    events = {x.key: x for x in profile.key_averages()}
    whole = events["passes"].cpu_time_total
    ops = {key: x.self_cpu_time_total / whole for key, x in events.items() if "aten::" in key}
    return sum(ops.values()), ops


def main(name):
    share, ops = share_in_pytorch(name)
    largest = ", ".join(f"{key} {ops[key]:.1%}" for key in sorted(ops, key=ops.get)[:-7:-1])
    print(f"{share:.1%} of {name}'s passes stays in PyTorch: {largest}")
    steps = [ArchitectureStep(name).prepare(x) for x in ("torch", "torch-on-hotgrad")]
    for step in steps * STEPS_TO_COMPILE:
        step()
    rounds = [[time_per_call(step, 0.1, min) for step in steps] for _ in range(3)]
    eager, ours = np.min(rounds, axis=0)
    print(f"eager {1e3 * eager:.2f} ms, hotgrad {1e3 * ours:.2f} ms: {eager / ours:.2f}x")


if __name__ == "__main__":
    for each in sys.argv[1:] or NAMES:
        main(each)
