"""Runs one model's training step by itself, for a profiler: `python -m benchmarks.step gpt`."""

import argparse

from . import frameworks
from .cases.models import MODELS
from .harness.tables import format_time
from .harness.timing import time_calls, time_per_call


def make_step(name, library="hotgrad"):
    """The function that the benchmarks time. For the traced step, `library` is "traced"."""
    return frameworks.training_step(MODELS[name], library)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--library", choices=frameworks.LIBRARIES, default="hotgrad")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to run each model")
    parser.add_argument("--profile", action="store_true", help="print hotgrad's time per op")
    options = parser.parse_args()
    for name in options.models:
        step = make_step(name, options.library)
        first, seconds = time_calls(step), time_per_call(step, options.seconds)
        print(
            f"{name}: {format_time(seconds)} a step, "
            f"{MODELS[name].flops / seconds / 1e9:.0f} GFLOP/s in products, "
            f"first call {format_time(first)}"
        )
        if options.profile:
            import hotgrad as hg

            with hg.profile() as profile:
                time_calls(step, max(1, min(100, round(options.seconds / seconds))))
            print(profile)


if __name__ == "__main__":
    main()
