"""Races: libraries check their results against each other, then take turns on the clock."""

import statistics
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from .timing import Case, sampled_results, take_turn
from .worker import Worker

# Each peer, and the packages that it needs.
PEERS = {
    "numpy": ["numpy"],
    "torch": ["torch"],
    "compile": ["torch"],
    "torch-bf16": ["torch"],
    "compile-bf16": ["torch"],
    "jax": ["jax", "optax"],
    "onnxruntime": ["onnxruntime", "onnx", "torch"],
}
BFLOAT16_PEERS = ("torch-bf16", "compile-bf16")
# bfloat16 has 8 bits, and what is compared includes the difference of two losses.
BFLOAT16_TOLERANCE = 0.05


class Entry(NamedTuple):
    """A contestant: `library` doing `case`, in a process that has these environment variables."""

    library: str
    case: Case
    variables: tuple = ()


class Pace(NamedTuple):
    """How long a race is. A contestant's time is that of its best round."""

    rounds: int
    seconds: float
    average: object = statistics.median

    def quickened(self):
        return self._replace(rounds=min(self.rounds, 2), seconds=self.seconds / 2)


STEADY = Pace(rounds=12, seconds=0.04)
BRISK = Pace(rounds=5, seconds=0.007)


class WorkerClock:
    """The timer that pytest-benchmark reads. It advances by the times that workers measure."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


def installed(peer):
    return all(find_spec(package) for package in PEERS[peer])


def check_agreement(results, tolerance):
    """Raises unless every contestant's sampled results match the first one's."""
    (first, expected), *others = results.items()
    for other, actual in others:
        allowed = BFLOAT16_TOLERANCE if "-bf16" in first + other else tolerance
        for (kind, values), (other_kind, other_values) in zip(expected, actual, strict=True):
            assert kind == other_kind, f"{first} gives {kind}, but {other} gives {other_kind}"
            error, scale = np.abs(values - other_values).max(), np.abs(other_values).max()
            assert error <= allowed * scale, (
                f"{first} and {other} differ by {error:.3g} on values up to {scale:.3g}"
            )


class Arena:
    """Keeps one worker per library and environment for the whole run."""

    def __init__(self):
        self._workers = {}

    def worker(self, library, variables=()):
        key = library, variables
        if key not in self._workers or not self._workers[key].alive:
            self._workers[key] = Worker(**dict(variables))
        return self._workers[key]

    def _call(self, entry, function, *args):
        worker = self.worker(entry.library, entry.variables)
        return worker.call(function, entry.case, entry.library, *args)

    def race(self, benchmark, entries, pace):
        """Returns each entry's time. The first entry's rounds go to pytest-benchmark too."""
        ours, *rivals = entries
        results = {name: self._call(entry, sampled_results) for name, entry in entries.items()}
        check_agreement(results, entries[ours].case.tolerance)
        times = {name: [] for name in entries}

        def turn(name):
            times[name].append(self._call(entries[name], take_turn, pace.seconds, pace.average))

        def one_round():
            for name in (*rivals, ours):
                turn(name)
            WorkerClock.now += times[ours][-1]

        benchmark.pedantic(one_round, rounds=pace.rounds)
        return {name: min(rounds) for name, rounds in times.items()}

    def close(self):
        for worker in self._workers.values():
            worker.close()
