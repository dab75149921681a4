"""Check random calls of hotgrad against PyTorch, on each instruction set that this machine has."""

import argparse
import sys
from collections import Counter

import hotgrad as hg

from .checks import check_case
from .paths import path_names
from .runs import NESTING, WEIGHTS, run_cases, schedule, schedule_nestings

FULL_RUN = 20_000
CASES_PER_NESTING = 4


def parse_arguments():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("case", nargs="*", help="run just these, as NAME:SEED, in this process")
    parser.add_argument(
        "--cases",
        type=int,
        default=FULL_RUN,
        help="how many to run. From %(default)s, the default, a path that none took is a failure",
    )
    parser.add_argument(
        "--nestings",
        type=int,
        help=f"how many nested programs to add. By default one to {CASES_PER_NESTING} cases,"
        " and none with --only",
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
    usual = 0 if arguments.only else len(cases) // CASES_PER_NESTING
    nestings = schedule_nestings(
        usual if arguments.nestings is None else arguments.nestings, arguments.seed
    )
    isas = arguments.isa or hg.get_config()["available_isas"]
    counts, failures, closest = Counter(dict.fromkeys(path_names(), 0)), [], (0.0, "none")
    for at, isa in enumerate(isas):
        share, nested = (
            x[at * len(x) // len(isas) : (at + 1) * len(x) // len(isas)] for x in (cases, nestings)
        )
        print(f"{len(share):,} cases and {len(nested):,} nested programs on {isa}", flush=True)
        for outcome in run_cases(share + nested, isa, arguments.jobs):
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
    bad_nestings = sum(case.startswith(f"{NESTING}:") for case in failures)
    bad_cases = len(failures) - bad_nestings
    print(f"{len(nestings) - bad_nestings:,} nested programs passed and {bad_nestings:,} failed.")
    print(
        f"{len(cases) - bad_cases:,} cases passed and {bad_cases:,} failed. "
        f"They took {len(counts) - len(missed)} of {len(counts)} paths."
    )
    if must_cover := missed and len(cases) >= FULL_RUN and not arguments.only:
        print("FAILED, since no case took:", *missed, sep="\n  ")
    return int(bool(failures or must_cover))


if __name__ == "__main__":
    sys.exit(main())
