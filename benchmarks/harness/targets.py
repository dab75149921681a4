"""What each group of races aims for, and the arithmetic that judges it."""

from statistics import geometric_mean
from typing import NamedTuple

AT_THE_LIMIT = 0.9  # a case at this share of the machine's limit meets any floor


class Target(NamedTuple):
    """Ratios are the fastest peer's time over ours."""

    mean: float | None = None
    floor: float | None = None
    coverage: float = 1.0  # the share of the cases that must reach the floor


TARGETS = {
    "models, traced": Target(1.8, 1.3),
    "resized models, traced": Target(1.8, 1.3),
    "the PyTorch back end beside our traced step": Target(floor=1 / 1.15),
    "the PyTorch back end, fine-tuning": Target(floor=1.3),
    "the PyTorch back end on many architectures, beside eager": Target(1.5, 1),
    "the PyTorch back end on many architectures, beside Inductor": Target(floor=0.9),
    "the PyTorch back end on second derivatives": Target(floor=1),
    "the PyTorch back end on changing shapes": Target(floor=1),
    "inference, traced": Target(floor=1),
    "layers, forward and backward": Target(floor=0.9),
    "U-Net, traced": Target(floor=1.5),
    "generation": Target(floor=3),
    "numerical programs": Target(1.5, 0.9),
    "cliffs": Target(floor=0.9),
    "matmul": Target(1.25, 0.95),
    "bias_add": Target(1.5, 0.95),
    "broadcast_mul": Target(1.5, 0.95),
    "cross-entropy": Target(4, 2),
    "sweep": Target(floor=0.95, coverage=0.95),
    "awkward kinds": Target(floor=0.95, coverage=0.95),
    "AVX2 beside OpenBLAS's Haswell kernel": Target(mean=1),
    "strided operands beside a copy": Target(floor=1),
    "in numba.njit beside Python": Target(floor=1),
    "linear_cross_entropy beside the unfused ops": Target(floor=1),
    "overhead per op": Target(floor=10),
    "ops on a million elements": Target(floor=1),
    "public calls, plain": Target(floor=0.7),
    "public calls, traced": Target(floor=0.7),
    "steps, plain": Target(1.75, 1.1),
    "steps, traced": Target(3, 1.25),
    "other sizes, plain": Target(1.75, 1.1),
    "other sizes, traced": Target(3, 1.25),
    "distilgpt2, plain": Target(floor=1.5),
    "distilgpt2, traced": Target(floor=1.5),
    "sparse embedding": Target(),
    "two ranks, for each batch": Target(floor=1.7),
    "products in bfloat16, beside PyTorch's": Target(floor=1.1),
    "models under autocast, beside PyTorch at its best": Target(1.5, 1.15),
    "GPU, networks beside PyTorch at its best": Target(floor=0.8),
    "GPU, networks beside PyTorch's eager autocast": Target(floor=1),
    "GPU, cross-entropy": Target(mean=2),
    "GPU, the Numba matmul": Target(mean=0.7),
}
SHARE_TARGETS = {
    ("matmul", "1024x1024x1024"): 0.88,
    ("matmul", "2048x2048x2048"): 0.88,
    ("steps, traced", "wide"): 0.75,
    ("products in bfloat16, beside PyTorch's", "1024x1024x1024, autocast"): 0.8,
    ("products in bfloat16, beside PyTorch's", "2048x2048x2048, autocast"): 0.8,
}
# Cases with a ratio of their own to reach.
CASE_TARGETS = {
    "products in bfloat16, beside float32": {"1x4096x4096, stored": 1.6},
    "steps under autocast, beside float32": {"wide": 1.5, "lstm": 1.5, "llama": 1.5},
}
RELEASE_MEAN = 1 / 1.03  # no group's mean may be more than 3% slower than the last release's


def by_group(rows):
    groups = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    return groups


def ratio(row):
    return min(row["peers"].values()) / row["ours"] if row["peers"] else None


def bfloat16_ratio(row):
    return min(row["bfloat16"].values()) / row["ours"] if row["bfloat16"] else None


def release_ratio(row):
    return row["release"] / row["ours"] if row["release"] else None


def share_of_limit(row, limits):
    """The least time that arithmetic or memory allows, over ours. Caches set no known limit."""
    from_memory = row["bytes"] if row["bytes"] > 2 * limits["cache"] else 0
    rate = ("in bfloat16" in row["group"] and limits.get("bfloat16_flops")) or limits["flops"]
    least = max(row["flops"] / rate, from_memory / limits["bandwidth"])
    return least / row["ours"] or None


def reaches_floor(row, limits):
    at_the_limit = (share_of_limit(row, limits) or 0) >= AT_THE_LIMIT
    return at_the_limit or ratio(row) >= (TARGETS[row["group"]].floor or 0)


def _word(met):
    return "met" if met else "short"


def verdicts(group, rows, limits):
    """Yields (what was measured, its value, the target, "met" or "short") for one group."""
    target = TARGETS.get(group, Target())
    if raced := [row for row in rows if row["peers"]]:
        mean = geometric_mean(map(ratio, raced))
        aim = (f"{target.mean}x", _word(mean >= target.mean)) if target.mean else ("", "")
        yield "geometric mean", f"{mean:.2f}x", *aim
        if target.floor:
            count = sum(reaches_floor(row, limits) for row in raced)
            share = count / len(raced)
            yield (
                f"cases at {target.floor:.3g}x or at the limit",
                f"{count} of {len(raced)} ({share:.0%})",
                f"{target.coverage:.0%}",
                _word(share >= target.coverage),
            )
    if ratios := list(filter(None, map(release_ratio, rows))):
        mean = geometric_mean(ratios)
        aim = f"{RELEASE_MEAN:.2f}x", _word(mean >= RELEASE_MEAN)
        yield "mean over the release", f"{mean:.2f}x", *aim
    for row in rows:
        if aim := CASE_TARGETS.get(group, {}).get(row["case"]):
            yield row["case"], f"{ratio(row):.2f}x", f"{aim}x", _word(ratio(row) >= aim)
        if aim := SHARE_TARGETS.get((group, row["case"])):
            share = share_of_limit(row, limits)
            what = f"{row['case']}, share of the limit"
            yield what, f"{share:.0%}", f"{aim:.0%}", _word(share >= aim)


def figure_verdict(figure):
    """The target and the verdict of a measurement that is not a race."""
    value, unit, most = figure["value"], figure["unit"], figure["at_most"]
    if (least := figure.get("at_least")) is not None:
        return f"at least {least:.4g} {unit}", _word(value >= least)
    return ("", "") if most is None else (f"at most {most:.4g} {unit}", _word(value <= most))
