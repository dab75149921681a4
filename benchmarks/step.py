"""Times or profiles one model's step by itself: `python -m benchmarks.step resnet18 --profile`."""

import argparse
import contextlib
import os
import statistics
import sys

from . import frameworks
from .cases.torch_loops import PUBLISHED
from .cases.training import ALL_MODELS, Inference, Step
from .harness import allocator, release
from .harness.tables import format_time
from .harness.timing import take_turn, time_calls, time_per_call
from .harness.worker import Worker

CASES = {name: Step(name) for name in ALL_MODELS} | {"inference": Inference()} | PUBLISHED
ROUNDS = 4


def make_step(name, library="hotgrad"):
    """The function that the benchmarks time. For the traced step, `library` is "traced"."""
    return CASES[name].prepare(library)


def run_alone(name, options):
    """In this process, so that a profiler such as perf can watch it."""
    step = make_step(name, options.library)
    first = time_calls(step)
    seconds = min(time_per_call(step, options.seconds / ROUNDS) for _ in range(ROUNDS))
    print(
        f"{name}: {format_time(seconds)} a step, "
        f"{CASES[name].flops / seconds / 1e9:.0f} GFLOP/s in products, "
        f"first call {format_time(first)}"
    )
    if options.profile:
        import hotgrad as hg

        with hg.profile() as profile:
            time_calls(step, max(1, min(100, round(options.seconds / ROUNDS / seconds))))
        print(profile)


def run_beside_release(name, options):
    """In two processes that take turns."""
    turn = take_turn, CASES[name], options.library, options.seconds / ROUNDS, statistics.median
    with (
        contextlib.closing(Worker(**dict(release.variables()))) as theirs,
        contextlib.closing(Worker()) as ours,
    ):
        theirs.call(release.check_imported)
        rounds = [(ours.call(*turn), theirs.call(*turn)) for _ in range(ROUNDS)]
    now, then = map(min, zip(*rounds, strict=True))
    print(f"{name}: {format_time(now)} a step, the release {format_time(then)}, {then / now:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=CASES)
    parser.add_argument("--library", choices=frameworks.LIBRARIES, default="hotgrad")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to run each model")
    parser.add_argument("--system-allocator", action="store_true", help="do without tcmalloc")
    extras = parser.add_mutually_exclusive_group()
    extras.add_argument("--profile", action="store_true", help="print hotgrad's time per op")
    extras.add_argument("--release", action="store_true", help="take turns with the last release")
    options = parser.parse_args()
    try:
        if not (options.system_allocator or allocator.is_preloaded()):
            allocator.preload_in_children()
            os.execv(sys.executable, sys.orig_argv)  # a library is preloaded only at the start
        for name in options.models:
            (run_beside_release if options.release else run_alone)(name, options)
    except (allocator.MissingAllocator, release.ReleaseError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
