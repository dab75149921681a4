"""Check random calls of hotgrad against PyTorch, on each instruction set that this machine has."""

import argparse
import sys
from collections import Counter

import hotgrad as hg

from .checks import check_case
from .paths import path_names
from .runs import WEIGHTS, run_cases, schedule

FULL_RUN = 20_000


def parse_arguments():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("case", nargs="*", help="run just these, as NAME:SEED, in this process")
    parser.add_argument(
        "--cases",
        type=int,
        default=FULL_RUN,
        help="how many to run. From %(default)s, the default, a path that none took is a failure",
    )
    parser.add_argument("--seed", type=int, default=0, help="each seed gives other cases")
    parser.add_argument("--only", nargs="+", choices=WEIGHTS, metavar="NAME", help="these entries")
    parser.add_argument("--isa", nargs="+", choices=hg.get_config()["available_isas"])
    parser.add_argument("--jobs", type=int, default=hg.get_num_threads(), help="processes")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    for case in arguments.case:
        name, _, seed = case.rpartition(":")
        print(f"{case} passed, at {check_case(name, int(seed)):.2f} of its error bound")
    if arguments.case:
        return 0

    cases = schedule(arguments.cases, arguments.seed, arguments.only)
    isas = arguments.isa or hg.get_config()["available_isas"]
    counts, failures, closest = Counter(dict.fromkeys(path_names(), 0)), [], (0.0, "none")
    for at, isa in enumerate(isas):
        share = cases[at * len(cases) // len(isas) : (at + 1) * len(cases) // len(isas)]
        print(f"{len(share):,} cases on {isa}", flush=True)
        for outcome in run_cases(share, isa, arguments.jobs):
            counts.update(outcome.path_counts)
            closest = max(closest, (outcome.share_of_bound, f"{outcome.case} on {isa}"))
            if outcome.failure:
                failures.append(outcome.case)
                print(f"\nFAILED {outcome.case}\n{outcome.failure}", flush=True)

    print("\nTimes that each path was taken:")
    for name, count in sorted(counts.items()):
        print(f"{count:13,}  {name}")
    missed = [name for name, count in counts.items() if not count]
    print(f"\nThe largest error that passed is {closest[0]:.2f} of its bound, in {closest[1]}.")
    print(
        f"{len(cases) - len(failures):,} cases passed and {len(failures):,} failed. "
        f"They took {len(counts) - len(missed)} of {len(counts)} paths."
    )
    if must_cover := missed and len(cases) >= FULL_RUN and not arguments.only:
        print("FAILED, since no case took:", *missed, sep="\n  ")
    return int(bool(failures or must_cover))


if __name__ == "__main__":
    sys.exit(main())
