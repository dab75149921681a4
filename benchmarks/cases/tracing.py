"""What tracing itself costs: its guards, and inputs whose shapes keep changing."""

import warnings

import numpy as np

from ..harness.timing import time_calls, time_per_call
from .data import integers, normal
from .models import MODELS


def guard_seconds(name):
    """The time of all the checks before a replay, and that of the whole traced step."""
    import hotgrad as hg
    from hotgrad.tracing.places import Call

    from ..frameworks.hotgrad_side import step_and_batch

    step, *batch = step_and_batch(MODELS[name])
    traced = hg.function(step)
    traced(*batch)
    guards, call = traced._traces[0].guards, Call(step, tuple(batch), {}, None)
    assert guards.read(call) is not None
    return [
        min(time_per_call(work, 0.1) for _ in range(5))
        for work in (lambda: guards.read(call), lambda: traced(*batch).item())
    ]


def _lstm_step(features, classes):
    import hotgrad as hg

    lstm, head = hg.nn.LSTM(features, 64), hg.nn.Linear(64, classes)
    optimizer = hg.optim.Adam([*lstm.parameters(), *head.parameters()])

    def step(x, labels):
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(head(lstm(x)[0][:, -1]), labels)
        optimizer.step(tape.gradient(loss, optimizer.params))
        return loss

    return step


def changing_lengths_slowdown(epochs, batch=16, features=32, classes=10):
    """An LSTM's traced time over its plain time, from the first call on, on 60 shuffled lengths."""
    import hotgrad as hg

    warnings.filterwarnings("ignore", ".*keeps changing")
    sequences = [hg.tensor(normal((batch, length, features), length)) for length in range(5, 65)]
    labels, shuffler = hg.tensor(integers(batch, 2, classes)), np.random.default_rng(0)
    steps = {"plain": _lstm_step(features, classes)}
    steps["plain"](sequences[-1], labels)  # loads the kernels
    steps["traced"] = hg.function(_lstm_step(features, classes))
    seconds = dict.fromkeys(steps, 0.0)
    for _ in range(epochs):
        for place in shuffler.permutation(len(sequences)):
            for mode, step in steps.items():
                seconds[mode] += time_calls(lambda: step(sequences[place], labels))  # noqa: B023
    return seconds["traced"] / seconds["plain"]
