"""The bytes that a traced step writes, worked out from its plan."""

import sys
from collections import Counter
from unittest import mock

UPDATES = "weights and moments"  # which an optimiser changes in place


def plan_of(case, library):
    """The step's plan, and the lowered graph that it was made from."""
    from hotgrad.tracing import traces
    from hotgrad.tracing.replay import Plan

    made = []

    def planning(lowered):
        made.append((Plan(lowered), lowered))
        return made[-1][0]

    planner = sys.modules.get("hotgrad.tracing.plans", traces)  # the last release has no `plans`
    with mock.patch.object(planner, "Plan", planning):
        step = case.prepare(library)
        step(), step()
    return made[-1]


def _bytes(array):
    return array.size * array.dtype.itemsize


def _operands(call):
    operands = call.outputs + call.inputs if hasattr(call, "outputs") else call.operands
    return [x for x in operands if x is not None]


def written_bytes(case, library):
    """By the name of the op. What a kernel keeps in its threads' scratch space is left out.

    A kernel writes its first operand, and any other whose memory nothing has written yet.
    """
    plan, lowered = plan_of(case, library)
    seen = {x.storage for x in [*lowered.arguments, *lowered.variables.values()]}
    commits = [step.array for step in lowered.steps if hasattr(step, "variable")]
    users = Counter(x.storage for x in lowered.results + commits)
    for call in plan.calls:
        users.update({x.storage for x in _operands(call)})
    counts = Counter({UPDATES: sum(_bytes(lowered.variables[x]) for x in lowered.written)})
    for call in plan.calls:
        if hasattr(call, "launches"):  # a chain, with tiles for a formula's private result
            arrays = [
                x.operands[0]
                for x in call.launches
                if x.kernel.name != "map" or users[x.operands[0].storage] > 1
            ]
        else:
            first, *others = _operands(call)
            arrays = [first, *[x for x in others if x.storage.planned and x.storage not in seen]]
        seen.update(x.storage for x in arrays)
        counts[call.op_name] += sum(map(_bytes, {id(x): x for x in arrays}.values()))
    return counts


def written_with_amx(case):
    """Under autocast, with the kernels that a processor with AMX would choose."""
    from hotgrad.kernels.launchers import microkernels

    microkernels.prefer("amx_model")
    microkernels.load("amx_model").module.stub_tiles(True)  # only the plan matters
    return written_bytes(case, "traced-bf16")
