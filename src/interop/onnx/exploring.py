"""Finding one recording that is right at every size, and the sizes that the function takes.

A run on free sizes holds wherever the conditions that it met hold. For each of those, the function
is run again at sizes that give the other answer. There it must fail, or have the same ops. The
exported model checks that its sizes meet the conditions of a run that was found to be the same, so
a case that the search misses ends in an error, and never in a wrong result.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.typing import NumpyArray, TensorSpec
from .comparing import Comparison, arithmetic
from .recording import Call, ExportGraph, Refusal, record
from .sizes import (
    TRIAL,
    Condition,
    FreeSize,
    Point,
    SizeTrial,
    evaluated,
    free_size,
    parts_of,
    with_sizes,
)

Conditions = list[Condition]  # all of which hold

_MOST_RUNS = 48
_SWEEP = [*range(1, 2050), *(2**n + d for n in range(12, 31) for d in (0, 1))]
_GRID_POINTS = 4096


class _TrialRun(NamedTuple):
    point: Point
    conditions: Conditions
    recording: ExportGraph | None  # None if the function fails there


def names_in(value: object) -> list[str]:
    """Those of the free axes that a size, or a structure of them, depends on."""
    parts: list[str | int] = []
    with_sizes(value, lambda size: parts.extend(parts_of(size)))
    return list(dict.fromkeys(part for part in parts if isinstance(part, str)))


def resized(specs: Mapping[str, TensorSpec], point: Point) -> dict[str, TensorSpec]:
    return {name: with_sizes(x, lambda size: evaluated(size, point)) for name, x in specs.items()}


def _solutions(conditions: Conditions, near: Point) -> dict[str, NumpyArray]:
    """Sizes that meet the conditions, from a grid of small ones and from lines through `near`."""
    numbers = {abs(n) for x in conditions for n in parts_of(x.size) if isinstance(n, int)}
    ratios = {a // b + d for a in numbers for b in (*numbers, 1) if b for d in (-1, 0, 1)}
    sweep = np.array([*_SWEEP, *(n for n in ratios if 0 < n < 2**31)])[:, None]
    side = range(1, max(int(_GRID_POINTS ** (1 / len(near))), 2) + 1)
    grid = list(itertools.islice(itertools.product(side, repeat=len(near)), _GRID_POINTS))
    moving = [*np.eye(len(near), dtype=bool), np.ones(len(near), bool)]
    points = np.concatenate([grid, *(np.where(x, sweep, list(near.values())) for x in moving)])
    points = points[points.astype(float).prod(1) < 2**40]  # so that formulas do not overflow
    for condition in conditions:
        holds = condition.holds(dict(zip(near, points.T, strict=True)))
        points = points[np.broadcast_to(holds, len(points))]
    points = points[np.argsort(points.sum(1), kind="stable")]
    return dict(zip(near, points.T, strict=True))


def _smallest(conditions: Conditions, near: Point) -> Point | None:
    if not near:
        return None
    found = _solutions(conditions, near)
    if not len(next(iter(found.values()))):
        return None
    return {name: int(sizes[0]) for name, sizes in found.items()}


def _refusal(reason: str, names: Sequence[str]) -> Refusal:
    ways = [
        "export with dynamic_batch=False"
        if name == "batch"
        else f"take {name!r} out of dynamic_axes"
        for name in names
    ]
    return Refusal(f"{reason}. To fix the size at that of the example, {' and '.join(ways)}")


def _shown(point: Point) -> str:
    return ", ".join(f"{name} = {size}" for name, size in point.items())


def _run(call: Call, specs: Mapping[str, TensorSpec], point: Point) -> _TrialRun:
    """On free sizes, and again on numbers, to see that the function took the first for such."""
    try:
        plain = record(call, resized(specs, point), SizeTrial({}))
    except (Refusal, NotImplementedError):
        raise
    except Exception:  # the function does not take these sizes
        plain = None
    trial, recording, failure = SizeTrial(point), None, None
    try:
        recording = record(call, specs, trial)
    except Exception as error:
        failure = error
    if plain is None:
        return _TrialRun(point, list(trial.conditions.values()), None)
    if trial.needed_number is not None:
        size, place = trial.needed_number
        reason = f"the function needs {size!s:.60} as a number ({place}), which ONNX cannot follow"
        raise _refusal(reason, names_in(size))
    if recording is None:
        reason = f"the function fails on a size that is left free ({failure})"
        raise _refusal(reason, list(point)) from failure
    if difference := Comparison(recording, plain, point).difference:
        reason = f"{difference} changes between two calls, or when a size is left free"
        raise _refusal(reason, list(point)) if point else Refusal(reason)
    return _TrialRun(point, list(trial.conditions.values()), recording)


def _all_runs(call: Call, specs: Mapping[str, TensorSpec], example: Point) -> list[_TrialRun]:
    runs: list[_TrialRun] = []
    waiting = [(example, 0)]  # with the number of conditions that it shares with earlier runs
    while waiting:
        point, shared = waiting.pop(0)
        runs.append(_run(call, specs, point))
        if len({tuple(arithmetic(run.recording)) for run in runs if run.recording}) > 1:
            break  # these two are enough for a refusal
        asked = runs[-1].conditions
        for at in range(shared, len(asked)):
            if other := _smallest([*asked[:at], asked[at].opposite()], point):
                waiting.append((other, at + 1))
        if waiting and len(runs) == _MOST_RUNS:
            last = runs[-1].conditions[-1]
            reason = f"the function tells too many sizes apart, as by {last} ({last.place})"
            raise _refusal(reason, names_in(last.size))
    return runs


def _difference(general: ExportGraph, run: _TrialRun) -> str | None:
    """Where `general` cannot do the work of a run. What it needs to do so joins the conditions."""
    assert run.recording is not None
    comparison = Comparison(general, run.recording, run.point)
    if comparison.difference:
        return comparison.difference
    for condition in {x.question: x for x in comparison.conditions}.values():
        if other := _smallest([*run.conditions, condition.opposite()], run.point):
            return Comparison(general, run.recording, other).difference or "a size"
        run.conditions.append(condition)
    return None


def _merged(options: list[Conditions]) -> list[Conditions]:
    """The same sizes, without the questions to which either answer will do."""
    if not options or not all(options):
        return [[]] if options else []
    groups: dict[tuple[object, bool], list[Conditions]] = {}
    for conditions in options:
        groups.setdefault((conditions[0].question, conditions[0].answer), []).append(conditions)
    rests = {key: _merged([x[1:] for x in group]) for key, group in groups.items()}
    merged: list[Conditions] = []
    for (question, answer), rest in rests.items():
        if _keys(rests.get((question, not answer), [])) != _keys(rest):
            merged += [[groups[question, answer][0][0], *each] for each in rest]
        elif answer:
            merged += rest
    return merged


def _keys(options: list[Conditions]) -> list[list[object]]:
    return [[(x.question, x.answer) for x in conditions] for conditions in options]


def _accepted_when_empty(
    call: Call, specs: Mapping[str, TensorSpec], general: ExportGraph, near: Point, name: str
) -> list[Conditions]:
    """Code has many special cases for a size of zero, so the model refuses it if it meets one."""
    others = {key: size for key, size in near.items() if key != name}
    sizes = {key: free_size(key) for key in others} | {name: 0}

    def change(size: FreeSize) -> object:
        return evaluated(size, sizes)

    token = TRIAL.set(SizeTrial(others))
    try:
        run = _run(call, resized(specs, sizes), others)
        emptied = replace(
            general,
            nodes=[
                x._replace(attr_values=with_sizes(x.attr_values, change)) for x in general.nodes
            ],
            specs=with_sizes(general.specs, change),
            constants={n: with_sizes(x, change) for n, x in general.constants.items()},
        )
        if run.recording is None or _difference(emptied, run):
            return []
    except (Refusal, NotImplementedError):
        return []
    finally:
        TRIAL.reset(token)
    return [[Condition(free_size(name), "==", True), *_positive(others), *run.conditions]]


def _positive(point: Point) -> Conditions:
    return [Condition(free_size(name) - 1, ">=", True) for name in point]


def generalize(
    call: Call, specs: Mapping[str, TensorSpec], example: Point
) -> tuple[ExportGraph, list[Conditions]]:
    """A recording, and lists of conditions. It is right at any sizes that meet one of the lists."""
    runs = [run for run in _all_runs(call, specs, example) if run.recording is not None]
    if not runs:
        raise Refusal("the function fails when it is called again")
    if not example:
        assert runs[0].recording is not None
        return runs[0].recording, [[]]
    reaches = [_solutions(run.conditions, run.point) for run in runs]
    counts = [len(next(iter(reach.values()))) for reach in reaches]
    # The example may be a special case, as a batch of one often is.
    widest = counts.index(max(counts))
    general = runs[widest]
    assert general.recording is not None
    for run in runs:
        if run is not general and (difference := _difference(general.recording, run)):
            pairs = zip(general.conditions, run.conditions, strict=False)
            fork = next((a for a, b in pairs if a.answer != b.answer), general.conditions[0])
            reason = (
                f"{difference} depends on whether {fork} ({fork.place}), which ONNX cannot follow"
            )
            raise _refusal(reason, names_in(fork.size))
    for name in example:
        if len({int(n) for reach in reaches for n in np.unique(reach[name])[:3]} - {1}) < 2:
            reason = (
                f"the function works only with {name} = {example[name]}. If another axis has to "
                "follow that size, name it in dynamic_axes"
            )
            raise _refusal(reason, [name])
    accepted = [[*_positive(example), *x] for x in _merged([run.conditions for run in runs])]
    for name in example:
        accepted += _accepted_when_empty(call, specs, general.recording, general.point, name)
    return general.recording, accepted
