"""Times public calls beside PyTorch's: `python -m benchmarks.call sum "nn.Conv*"`.

Both run in this process, on one thread and by CPU time, so a busy machine disturbs them little.
"""

import argparse
import fnmatch
import os
import statistics
import sys
import time

from .cases.operands import SIZES
from .cases.public_calls import NAMES, cases_of
from .harness import allocator
from .harness.arena import check_agreement
from .harness.tables import format_time
from .harness.timing import sampled_results, take_turn

LIBRARIES = "torch", "hotgrad", "traced"
ONE_THREAD = {f"{x}_NUM_THREADS": "1" for x in ("HOTGRAD", "OMP", "MKL", "OPENBLAS")}


def best_times(case, rounds, seconds):
    check_agreement({x: sampled_results(case, x) for x in LIBRARIES}, case.tolerance)
    turn = seconds, statistics.median, time.thread_time
    times = [[take_turn(case, library, *turn) for library in LIBRARIES] for _ in range(rounds)]
    return map(min, zip(*times, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="names of rows, which may have wildcards")
    parser.add_argument("--size", choices=SIZES, help="only this size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.01, help="the length of each turn")
    parser.add_argument("--system-allocator", action="store_true", help="do without tcmalloc")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.names if not fnmatch.filter(NAMES, pattern)]:
        parser.error(f"no row is named {', '.join(unknown)}")
    before = dict(os.environ)
    os.environ.update(ONE_THREAD)
    if not options.system_allocator:
        try:
            allocator.preload_in_children()
        except allocator.MissingAllocator as error:
            parser.error(str(error))
    if os.environ != before:
        os.execv(sys.executable, sys.orig_argv)  # these settings are read only at the start

    names = dict.fromkeys(x for pattern in options.names for x in fnmatch.filter(NAMES, pattern))
    print(f"{'':50}{'PyTorch':>10}{'hotgrad':>10}{'':8}{'traced':>10}")
    failed = False
    for case in (case for name in names for case in cases_of(name)):
        if options.size not in (None, case.size):
            continue
        try:
            theirs, *ours = best_times(case, options.rounds, options.seconds)
        except Exception as error:  # the other cases are still worth timing
            print(f"{case.name:50}failed: {error!r}")
            failed = True
            continue
        cells = (f"{format_time(x):>10}{theirs / x:7.2f}x" for x in ours)
        print(f"{case.name:50}{format_time(theirs):>10}", *cells, sep="", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
